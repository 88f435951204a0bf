"""Trees given as whole paths: "A > B > C" lines, folders, and iNaturalist's folder names."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from hrnfast.taxonomy.draft import Draft, plain_ids, tidy
from hrnfast.taxonomy.readers.titles import title_length

SEVEN_RANKS = ("kingdom", "phylum", "class", "order", "family", "genus", "species")
SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}
_INAT_FOLDER = re.compile(r"\d{5}(_[^_/]*){7,}")
_ARROW = re.compile(r"[^<]*>")
_ID_THEN_PATH = re.compile(r"(\d+,00?|\S+?)(?:\s+[-:\u2013\u2014]\s+|\s*\t\s*|(?<=\d)\s*[,;]\s*)(.+)")


def mostly_arrows(texts: Sequence[str]) -> bool:
    sample = [text for text in texts[:500] if text]
    return 4 * sum(bool(_ARROW.match(text)) for text in sample) > len(sample)


def split_paths(texts: Sequence[str]) -> Iterator[tuple[str, ...]]:
    """Split at ">" or, where no text has one, at "/"."""
    separator = next((mark for mark in (" > ", ">") if any(mark in text for text in texts)), "/")
    return (tuple(map(str.strip, text.split(separator))) for text in texts)


def inat_paths(names: Sequence[str]) -> list[list[str]] | None:
    """The seven ranks in names such as 00000_K_P_C_O_F_Genus_epithet, if all are of that form."""
    if not names or not all(map(_INAT_FOLDER.fullmatch, names)):
        return None
    return [name.split("_", 7)[1:] for name in names]


def read_path_lines(
    texts: Sequence[str], lines: Sequence[int], ranks: Sequence[str] | None, unit: str, titled: bool = False
) -> Draft:
    """One path a line, perhaps after an id. If `titled`, a title may stand above them."""
    draft, ids = Draft(ranks=ranks or (), unit=unit), None
    if inat_paths(folders := [text.split("/")[0] for text in texts]):
        return _read_inat(dict(zip(folders, lines)), unit)
    matches = [found for text in texts if (found := _ID_THEN_PATH.fullmatch(text))]
    # An id stands for one path. A top-level name with a dash in it starts many.
    named = {found[1]: found[2] for found in matches}
    if 2 * len(matches) > len(texts) and 2 * len(named) > len({found[0] for found in matches}) + 1:
        title = next(at for at, text in enumerate(texts) if ">" in text or _ID_THEN_PATH.fullmatch(text))
        lines = lines[title:]
        for text, line in zip(texts[title:], lines):
            if not _ID_THEN_PATH.fullmatch(text):
                raise ValueError(f"{unit} {line} has no id before its path, as the others have: {text!r}")
        ids, texts = [found[1] for found in matches], [found[2] for found in matches]
    paths = list(split_paths(texts))
    start = title_length(paths, lines) if titled and not ids else 0
    ends = draft.add_paths(paths[start:], lines[start:])
    draft.source_ids = draft.spread(ends, plain_ids(ids)) if ids else []
    return draft


def walk_folders(root: Path) -> Iterator[tuple[str, tuple[str, ...], Path, list[str]]]:
    """(split, class path, folder, file names) of every visible folder, in sorted order."""

    def visible(names: list[str]) -> list[str]:
        return sorted(name for name in names if not name.startswith((".", "__MACOSX")))

    def fail(error: OSError) -> None:
        raise error

    split = False
    for folder, folders, files in os.walk(root, onerror=fail, followlinks=True):
        parts = tuple(map(tidy, Path(folder).relative_to(root).parts))
        folders[:] = visible(folders)
        if not parts:
            split = bool(folders) and {name.lower() for name in folders} <= SPLITS
        yield parts[0].lower() if split and parts else "", parts[split:], Path(folder), visible(files)


def read_folders(root: Path) -> Draft:
    """Class folders, nested or with iNaturalist's names."""
    paths = sorted({parts for _, parts, _, _ in walk_folders(root) if parts})
    if inat_paths(names := ["/".join(parts) for parts in paths]):
        return _read_inat(dict.fromkeys(names, 0), "folder")
    draft = Draft(unit="folder")
    draft.add_paths(paths, range(1, len(paths) + 1))
    return draft


def _read_inat(lines: dict[str, int], unit: str) -> Draft:
    names = sorted(lines)  # they start with the class index
    draft = Draft(ranks=SEVEN_RANKS, unit=unit)
    draft.classes = draft.add_paths(inat_paths(names) or (), map(lines.__getitem__, names))
    draft.source_ids = draft.spread(draft.classes, names)
    return draft
