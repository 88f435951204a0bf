"""Delimited text as people save it: any common delimiter, a title, empty rows, padded cells."""

import csv
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter
from pathlib import Path
from typing import TextIO

from hrnfast.taxonomy.columns import IMAGE_SUFFIXES, is_heading, key, lists_labels
from hrnfast.taxonomy.draft import as_text, tidy
from hrnfast.taxonomy.forest import MAX_FILE_BYTES
from hrnfast.taxonomy.output import unguard

Row = tuple[str, ...]  # unlike a million lists, a million tuples of text cost the garbage collector nothing
_SAMPLE = 200  # lines from which the layout is judged
TITLE_ROWS = 8
# Wording that no taxon has.
TITLE = re.compile(
    r"\b(taxonomy|hierarchy|as of|version\W*\d+|\d{4}-\d\d-\d\d|\d\d?[./]\d\d?[./]\d{4})\b|:$"
    r"|^(exported|generated|updated|created)\b.*(\d| by | from )|, \w+ (19|20)\d\d$",
    re.IGNORECASE,
)
_NOT_UTF8 = "this is not UTF-8 text; save it as UTF-8 (in Excel: CSV UTF-8)"


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Put the file's name in front of whatever is wrong with its content."""
    try:
        yield
    except UnicodeDecodeError:
        raise ValueError(f"{path}: {_NOT_UTF8}") from None
    except RecursionError:
        raise ValueError(
            f"{path}: the nesting is past the limit of depth; list ids and parents instead"
        ) from None
    except json.JSONDecodeError as error:
        raise ValueError(f"{path}: this is not valid JSON: {error}") from None
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path}: {error}") from None


def open_text(path: Path) -> TextIO:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"the file is past the limit of {MAX_FILE_BYTES // 2**30} GiB")
    return path.open(encoding="utf-8-sig")


@dataclass
class Table:
    """Rows of stripped cells with their line numbers. Under a header, all are as wide as it is."""

    rows: list[Row]
    lines: list[int]
    header: Sequence[str] = ()
    unit: str = "line"

    @classmethod
    def from_records(cls, records: Sequence[Mapping[str, object]]) -> "Table":
        """JSON objects as rows. Members that are lists or objects themselves are left out."""
        scalars = (
            name for item in records for name, value in item.items() if not isinstance(value, list | dict)
        )
        header = list(dict.fromkeys(scalars))
        rows = [tuple(as_text(item.get(name)) for name in header) for item in records]
        return cls(rows, list(range(1, len(rows) + 1)), header, "record")

    @cached_property
    def keys(self) -> list[str]:
        return [key(heading) for heading in self.header]

    @cached_property
    def _columns(self) -> dict[str, int]:
        return {word: at for at, word in reversed(list(enumerate(self.keys)))}

    def find(self, words: Iterable[str]) -> int | None:
        """The column under the first of these keys that the header has."""
        return next((self._columns[word] for word in words if word in self._columns), None)

    def require(self, heading: str) -> int:
        if (at := self.find([key(heading)])) is None:
            raise ValueError(f"there is no column {heading!r}; the header has {', '.join(self.header)}")
        return at

    def column(self, at: int) -> list[str]:
        return [row[at] for row in self.rows]

    def select(self, columns: Iterable[int]) -> Iterator[tuple[str, ...]]:
        return zip(*(map(itemgetter(at), self.rows) for at in columns))

    def take(self, positions: Iterable[int]) -> "Table":
        kept = list(positions)
        return Table([self.rows[at] for at in kept], [self.lines[at] for at in kept], self.header, self.unit)

    @property
    def width(self) -> int:
        """The usual number of cells in a row, not counting blanks at its end."""
        widths = Counter(map(len, self.rows[:_SAMPLE]))
        return max(widths, key=lambda width: (widths[width], width))

    def find_header(self, expected: Sequence[str] = ()) -> int | None:
        """The position of a row near the top that has the `expected` headings, or else known ones."""
        for at, row in enumerate(self.rows[:TITLE_ROWS]):
            if expected and {*map(key, expected)} <= {*map(key, row)}:
                return at
        for at, row in enumerate(self.rows[:TITLE_ROWS]):
            if sum(map(is_heading, row)) >= min(self.width, 2) and self._can_head(at):
                return at
        return None

    def _can_head(self, at: int) -> bool:
        """A taxon may be called "Product" or "Photo", so the rows above a header must not look like data."""
        row = self.rows[at]
        if self.width == 1:
            return at == self._title_rows() and not any(
                other[0].startswith(f"{row[0]} >") for other in self.rows
            )
        wide = [above for above in range(at) if len(self.rows[above]) >= len(row)]
        cells = ((cell, above) for above in (*wide, at) for cell in self.rows[above])
        return not wide or (len(row) == 2 and not any(self.recurs(*cell) for cell in cells))

    def _title_rows(self) -> int:
        """How many rows at the top are comments, or stand apart from the rest and are no part of any path."""
        rows, lines, start = self.rows, self.lines, 0
        for at in range(len(rows) - 1):
            text = rows[at][0]
            if text.startswith("# " if at > start else "#"):  # below a header, "#1 sellers" is a name
                start = at + 1
                continue
            listed = len(rows[at]) > 1 or ">" in text or ("/" in text and " " not in text)
            if listed or at >= start + TITLE_ROWS or any(text in row[0] for row in rows[at + 1 :]):
                break
            double_spaced = lines[-1] - lines[at] >= 2 * (len(rows) - 1 - at)
            if not start and lines[at + 1] > lines[at] + 1 and not double_spaced:
                start = at + 1
        return start

    def below(self, start: int) -> "Table":
        return self.take(range(start, len(self.rows))) if start else self

    def without_title(self) -> "Table":
        """For rows of several cells: drop the comments and titles at the top, which nothing refers to."""
        for at, row in enumerate(self.rows):
            if row[0].startswith("#"):
                continue
            # A title's own comma may split it, but then an empty row has to follow.
            apart = self.lines[at + 1 : at + 2] > [self.lines[at] + 1] and self.width == 2
            titled = len(row) == 1 < self.width or (apart and (len(row) > 2 or TITLE.search(", ".join(row))))
            if not titled or at >= TITLE_ROWS or any(self.recurs(cell, at) for cell in row):
                break
        return self.below(at)

    def recurs(self, cell: str, after: int = 0) -> bool:
        return any(
            cell in row and row != self.rows[after] for row in itertools.islice(self.rows, after + 1, None)
        )

    def distinct(self) -> "Table":
        first: dict[Row, int] = {}
        return self.take(at for at, row in enumerate(self.rows) if first.setdefault(row, at) == at)

    def with_header(self, header: Sequence[str]) -> "Table":
        return Table([tuple(header), *self.rows], [0, *self.lines]).under_header(0)

    def under_header(self, at: int) -> "Table":
        """The rows below row `at`, with that row as their header."""
        header, width = self.rows[at], len(self.rows[at])
        table = self.take(below for below in range(at + 1, len(self.rows)) if self.rows[below] != header)
        if not table.rows:
            raise ValueError(f"there are no rows below the header on line {self.lines[at]}")
        for row, line in zip(table.rows, table.lines):
            if len(row) > width:
                raise ValueError(
                    f"line {line} has {len(row)} cells, but the header has {width}; "
                    "a name that holds the delimiter needs quotes"
                )
        table.rows = [row + ("",) * (width - len(row)) for row in table.rows]
        table.header = header
        return table


def read_rows(path: Path, delimiter: str | None = None) -> Table:
    """The rows that hold anything, without the blank cells at their ends. No header is taken off."""
    table = Table([], [])
    with open_text(path) as stream:
        sample = list(itertools.islice(stream, _SAMPLE))
        if any("\0" in line for line in sample):
            raise ValueError(_NOT_UTF8)
        if sample and len(hint := sample[0].strip("\n")) == 5 and hint.startswith("sep="):  # Excel's own hint
            delimiter, sample[0] = hint[4], "\n"
        delimiter = delimiter or _delimiter(sample)
        reader = csv.reader(itertools.chain(sample, stream), delimiter=delimiter, skipinitialspace=True)
        line = 1
        for cells in reader:
            row = list(map(str.strip, cells))
            if "'" in (text := "".join(row)) or not text.isascii():
                # A file's name has to stay as it is on the disk.
                row = [
                    cell if cell.lower().endswith(IMAGE_SUFFIXES) else tidy(cell)
                    for cell in map(unguard, row)
                ]
            if reader.line_num > line:
                _check_quotes(row, delimiter, line, table)
            while row and not row[-1]:
                row.pop()
            if row and not text.startswith("```"):  # the fence of a table copied from Markdown
                table.rows.append(tuple(row))
                table.lines.append(line)
            line = reader.line_num + 1
    if not table.rows:
        raise ValueError("the file is empty")
    return table


def _delimiter(sample: list[str]) -> str:
    """The one that splits the most lines, and most evenly. A file of single cells gets a tab."""
    filled = [line for line in sample if line.strip() and not line.startswith("# ")]
    scores = {}
    for delimiter in "\t;,|":
        widths = Counter(len(row) for row in csv.reader(filled, delimiter=delimiter, skipinitialspace=True))
        del widths[1]
        scores[delimiter] = widths.total() + max(widths.values(), default=0)
    best = max(scores, key=scores.__getitem__)
    top = list(csv.reader(filled[:TITLE_ROWS], delimiter=best))
    if any(map(lists_labels, top)) and not any(sum(map(is_heading, row)) > 1 for row in top):
        return "\t"  # under that one heading, ";" parts a set's labels and "," is part of a name
    return best if scores[best] >= 0.7 * len(filled) else "\t"


def _check_quotes(row: list[str], delimiter: str, line: int, above: Table) -> None:
    """A cell may span lines, but one that holds whole rows comes from a stray quote."""
    needed = above.width - 1 if above.rows else 1
    if any(part.count(delimiter) >= needed for cell in row for part in cell.split("\n")[1:]):
        raise ValueError(f"line {line} opens a quote that it does not close")
