"""Nodes in the order in which a source names them, before they are checked and numbered."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from hrnfast.taxonomy.forest import MAX_NODES, check_depth, check_size

_WHOLE_NUMBER = re.compile(r"-?\d+[.,]0{1,2}")
_FRACTION = re.compile(r"\d+\.\d*[1-9]")


@dataclass
class Draft:
    """What every reader returns. Optional lists are empty or have one entry a node."""

    names: list[str] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)
    lines: list[int] = field(default_factory=list)  # where each node first stands
    ranks: Sequence[str] = ()
    rank_of: list[int] = field(default_factory=list)
    source_ids: list[str] = field(default_factory=list)
    display_names: list[str] = field(default_factory=list)
    classes: list[int] | None = None  # the node of each model column, where the source has an order
    several_parents: list[str] = field(default_factory=list)  # a sentence on each node that lost a parent
    unit: str = "line"  # what `lines` counts

    def describe(self, node: int) -> str:
        return f"{self.names[node]!r} ({self.unit} {self.lines[node]})"

    def spread(self, nodes: Iterable[int], values: Iterable[str]) -> list[str]:
        """One text a node, from one a row: the first that is not blank."""
        result = [""] * len(self.names)
        for node, value in zip(nodes, values):
            if node >= 0 and not result[node]:
                result[node] = value
        return result

    def add_paths(self, paths: Iterable[Sequence[str]], lines: Iterable[int]) -> list[int]:
        """Fill the draft from names that run from the top down, with "" for a missing rank.

        Returns the node at which each path ends, -1 for one that is all blank.
        """
        names, ranked = self.names, bool(self.ranks)
        children: dict[tuple[int, int, str], int] = {}

        def child(parent: int, rank: int, name: str, line: int) -> int:
            if not name:
                return parent
            node = children.setdefault((parent, rank if ranked else 0, name), len(names))
            if node == len(names):
                if node == MAX_NODES:
                    check_size(node + 1)
                names.append(name)
                self.parents.append(parent)
                self.lines.append(line)
                if ranked:
                    self.rank_of.append(rank)
            return node

        ends = []
        stems: dict[tuple[str, ...], int] = {}  # siblings share all but their last name: walk that once
        for path, line in zip(paths, lines):
            stem = tuple(path[:-1])
            node = stems.get(stem)
            if node is None:
                check_depth(len(path))
                if ranked and any(path[len(self.ranks) :]):
                    raise ValueError(
                        f"{self.unit} {line} has {len(path)} names, but the ranks are {', '.join(self.ranks)}"
                    )
                node = -1
                for rank, name in enumerate(stem):
                    node = child(node, rank, name, line)
                stems[stem] = node
            ends.append(child(node, len(stem), path[-1], line) if path else -1)
        return ends

    def hang_unranked(self, names: Iterable[str], lines: Iterable[int]) -> None:
        """Put each class whose ranks are all blank, such as "vehicle", at the top level under its name."""
        added: dict[str, int] = {}
        for column, (node, name, line) in enumerate(zip(classes := self.classes or [], names, lines)):
            if node >= 0:
                continue
            if not name:
                raise ValueError(f"{self.unit} {line} is a model column with no name at any rank")
            classes[column] = added.setdefault(name, len(self.names))
            if classes[column] == len(self.names):
                self.names.append(name)
                self.parents.append(-1)
                self.lines.append(line)
                self.rank_of.append(-1)


def tidy(name: str) -> str:
    """One spelling for names that look the same: accents composed, no-break spaces plain."""
    return unicodedata.normalize("NFC", name).replace("\N{NO-BREAK SPACE}", " ").strip()


def as_text(value: object) -> str:
    """A value from Python, JSON or a DataFrame as a name or an id; None and NaN are blank."""
    if isinstance(value, str):
        return tidy(value)
    if value is None or (isinstance(value, float) and value != value):
        return ""
    # pandas turns a column of whole numbers into floats as soon as one is missing.
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def as_whole(text: str) -> str:
    """1004 for the 1004.0 of pandas or a spreadsheet. Other text stays, as does 1,000."""
    return text.rstrip("0")[:-1] if _WHOLE_NUMBER.fullmatch(text) else text


def plain_ids(cells: list[str]) -> list[str]:
    """`as_whole` for a column of ids, unless they number an outline: 1.0, 1.1, 1.2."""
    text = "\n".join(cells)
    if (".0" not in text and ",0" not in text) or any(map(_FRACTION.match, cells)):
        return cells
    return list(map(as_whole, cells))


def as_row(row: Sequence[Any], width: int | None = None) -> list[str]:
    """`as_text` for a path or an edge from Python."""
    if isinstance(row, str):
        raise TypeError(f"expected a tuple of names, not the one string {row!r}")
    if width is not None and len(row) != width:
        raise ValueError(f"an edge is a (parent, child) pair, got {row!r}")
    try:
        return list(map(str.strip if "".join(row).isascii() else tidy, row))
    except TypeError:
        return list(map(as_text, row))
