"""Finding a node from what people call it."""

from __future__ import annotations

import difflib
import operator
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from hrnfast.taxonomy.draft import as_text, as_whole, tidy

if TYPE_CHECKING:
    from hrnfast.taxonomy.tree import Taxonomy

Label = str | int | Sequence[str]
SEPARATOR = " > "


class Positions:
    """Positions by key. Only keys that repeat get a list: a million lists would cost seconds."""

    def __init__(self, keys: Iterable[Hashable]) -> None:
        self._first: dict[Hashable, int] = {}
        self._later: dict[Hashable, list[int]] = {}
        for position, key in enumerate(keys):
            if self._first.setdefault(key, position) != position:
                self._later.setdefault(key, []).append(position)

    def __getitem__(self, key: Hashable) -> list[int]:
        return [self._first[key], *self._later.get(key, ())] if key in self._first else []

    def repeats(self) -> Iterator[list[int]]:
        return map(self.__getitem__, self._later)

    def unique(self) -> dict[Hashable, int]:
        return {key: position for key, position in self._first.items() if key not in self._later}


class Lookup:
    """Name indexes of one taxonomy, each built when it is first needed."""

    def __init__(self, taxonomy: Taxonomy) -> None:
        self.names, self.ranks = taxonomy.names, taxonomy.ranks
        self._source_ids, self._display_names = taxonomy.source_ids, taxonomy.display_names
        self.parents: list[int] = taxonomy.parents.tolist()
        self.rank_of: list[int] = taxonomy.rank_of.tolist()

    def lineage(self, node: int) -> list[int]:
        nodes = []
        while node >= 0:
            nodes.append(node)
            node = self.parents[node]
        return nodes[::-1]

    def path(self, node: int) -> tuple[str, ...]:
        return tuple(self.names[above] for above in self.lineage(node))

    def rank(self, node: int) -> str:
        return self.ranks[self.rank_of[node]] if self.rank_of[node] >= 0 else ""

    def full_name(self, node: int) -> str:
        name, parent = self.names[node], self.parents[node]
        epithet = name.islower() and name.replace("-", "").isalpha() and self.rank(node) == "species"
        return (
            f"{self.names[parent]} {name}"
            if epithet and parent >= 0 and self.rank(parent) == "genus"
            else name
        )

    def checked(self, node: int) -> int:
        if isinstance(node, bool):
            raise TypeError("a node is given by its name, path or id, not by a bool")
        node = operator.index(node)
        if not 0 <= node < len(self.names):
            raise IndexError(f"node {node} is out of range for a taxonomy of {len(self.names)} nodes")
        return node

    def find(self, label: Label, lenient: bool, rank: str | None = None) -> int:
        if isinstance(label, int) or not isinstance(label, Iterable) or getattr(label, "shape", None) == ():
            return self.checked(label)  # type: ignore[arg-type]
        found = self.candidates(label, lenient, rank)
        if len(found) == 1:
            return found[0]
        path = [name for name in _names(label) if name]
        if not path:
            raise ValueError("an empty path names no node")
        raise self._ambiguous(path, found) if found else self._unknown(path)

    def candidates(self, label: str | Sequence[str], lenient: bool, rank: str | None) -> list[int]:
        if isinstance(label, str) and (found := self.called(label.strip())):
            if len(found) > 1:
                found = self._of_rank(found, rank) or found
            return self._finest(found) if lenient and len(found) > 1 else found
        if isinstance(label, str) and SEPARATOR not in label:
            return []
        path = _names(label)
        if len(path) == len(self.ranks) and not rank:
            # One cell a rank, so the place of the last name tells namesakes apart.
            rank = next((rank for rank, name in zip(self.ranks[::-1], path[::-1]) if name), None)
        path = [name for name in path if name]
        found = self.at(path)
        if lenient and path and not self._of_rank(found, rank):
            named = self.called(path[-1]) or self.called(" ".join(path[-2:]))  # an epithet, after its genus
            passing = [node for node in named if self._passes(node, path[:-1])]
            found = passing or found or self._by_id[SEPARATOR.join(path)]  # a learned tree's ids are paths
        return self._of_rank(found, rank) or found

    def nearest(self, name: str) -> list[str]:
        spellings = self._spellings
        key = name.casefold()
        # difflib needs a second for 100,000 names, so a large taxonomy offers only likely ones.
        pool = (
            spellings
            if len(spellings) < 20_000
            else [s for s in spellings if s[:3] == key[:3] or s[-5:] == key[-5:]]
        )
        return [spellings[close] for close in difflib.get_close_matches(key, pool, cutoff=0.5)]

    def called(self, name: str) -> list[int]:
        if not name:
            return []
        if found := self._by_name[name]:
            return found
        name = tidy(name)
        return (
            self._by_name[name]
            or self._by_full_name[name]
            or self._by_id[name]
            or self._by_display_name[name]
            or self._by_number(name)
        )

    def _by_number(self, name: str) -> list[int]:
        """1004 and 1004.0 are one code, whichever of the two files went through pandas."""
        other = f"{name}.0" if name.isdecimal() else as_whole(name)
        return self._by_name[other] or self._by_id[other]

    def at(self, path: Sequence[Hashable]) -> list[int]:
        nodes = [-1] if path else []
        for name in path:
            nodes = [child for parent in nodes for child in self._by_parent[parent, name]]
        return nodes

    def _of_rank(self, nodes: list[int], rank: str | None) -> list[int]:
        return [node for node in nodes if rank is None or self.rank(node).casefold() == rank.casefold()]

    def _passes(self, node: int, names: list[str]) -> bool:
        ancestors = iter(self.path(node)[:-1])
        return all(name in ancestors for name in names)

    def _finest(self, nodes: list[int]) -> list[int]:
        """A group that is named after one of its members, as in person > person, means the member."""
        lineage = max(map(self.lineage, nodes), key=len)
        return lineage[-1:] if set(nodes) <= set(lineage) else nodes

    def _ambiguous(self, path: list[str], nodes: list[int]) -> ValueError:
        listed = "; ".join(SEPARATOR.join(self.path(node)) for node in nodes[:10])
        more = "; ..." if len(nodes) > 10 else ""
        return ValueError(
            f"{SEPARATOR.join(path)!r} names {len(nodes)} nodes, so give its path: {listed}{more}"
        )

    def _unknown(self, path: list[str]) -> ValueError:
        label = f"{SEPARATOR.join(path)!r} is not in the taxonomy"
        missing = next((name for name in path[::-1] if not self.called(name)), None)
        if missing is not None and (close := self.nearest(missing)):
            label += f"; nearest to {missing!r}: {', '.join(map(repr, close))}"
        if namesakes := self.called(path[-1]):
            label += f"; it has {'; '.join(SEPARATOR.join(self.path(node)) for node in namesakes[:3])}"
        return ValueError(label)

    @cached_property
    def _by_name(self) -> Positions:
        return Positions(self.names)

    @cached_property
    def _by_parent(self) -> Positions:
        return Positions(zip(self.parents, self.names))

    @cached_property
    def full_names(self) -> Sequence[str]:
        return tuple(map(self.full_name, range(len(self.names)))) if "genus" in self.ranks else self.names

    @cached_property
    def _by_full_name(self) -> Positions:
        return Positions(self.full_names if "genus" in self.ranks else ())

    @cached_property
    def _by_id(self) -> Positions:
        return Positions(self._source_ids)

    @cached_property
    def _by_display_name(self) -> Positions:
        return Positions(self._display_names if self._display_names is not self.names else ())

    @cached_property
    def _spellings(self) -> dict[str, str]:
        return {name.casefold(): name for name in {*self.names, *self.full_names, *self._display_names}}


def _names(label: str | Sequence[str]) -> list[str]:
    """The names along a path, blanks included."""
    parts = label.split(SEPARATOR) if isinstance(label, str) else label
    return [name.strip() if isinstance(name, str) else as_text(name) for name in parts]
