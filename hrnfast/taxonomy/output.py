"""Writing files: whole or not at all, and with text that a spreadsheet will not run."""

import csv
import io
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_SUSPECT = {"'", *FORMULA_STARTS}  # the first letter clears nearly every cell


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A temporary file beside `path` that takes its place if the block ends without an error."""
    if Path(path).exists() and not Path(path).is_file():  # a pipe or a device is written in place
        yield Path(path)
        return
    path = Path(path).resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.stem}.{os.getpid()}{path.suffix}")
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def guard(row: Iterable[object]) -> list[object]:
    """Put ' before text that a spreadsheet would take for a formula."""
    return [
        f"'{cell}" if isinstance(cell, str) and cell[:1] in _SUSPECT and _is_formula(cell) else cell
        for cell in row
    ]


def _is_formula(cell: str) -> bool:
    return cell.lstrip("'").startswith(FORMULA_STARTS)


def unguard(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _is_formula(cell) else cell


@contextmanager
def csv_writer(
    path: str | os.PathLike[str] | None, header: Sequence[str]
) -> Iterator[Callable[[Iterable[Iterable[object]]], None]]:
    """A function that appends rows to a new CSV file, or to standard output if `path` is None."""
    with ExitStack() as stack:
        stream = sys.stdout
        if path is not None:
            temporary = stack.enter_context(replacing(path))
            stream = stack.enter_context(temporary.open("w", encoding="utf-8", newline=""))
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="surrogateescape")  # a file's name keeps the bytes that it has on disk
        tabs = path is not None and Path(path).suffix.lower() == ".tsv"
        writer = csv.writer(stream, delimiter="\t" if tabs else ",", lineterminator="\n")

        def write(rows: Iterable[Iterable[object]]) -> None:
            writer.writerows(map(guard, rows))

        write([header])
        yield write


def refuse_overwriting(output: Path | None, *inputs: Path | None) -> None:
    if (
        output is not None
        and output.exists()
        and any(given and given.exists() and output.samefile(given) for given in inputs)
    ):
        raise ValueError(f"{output} is also an input: choose another name for the output")
