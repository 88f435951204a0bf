"""What is probably wrong in a taxonomy file that loads all the same."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from hrnfast.taxonomy.label_rows import read_label_rows
from hrnfast.taxonomy.lookup import SEPARATOR, Positions
from hrnfast.taxonomy.readers import Source
from hrnfast.taxonomy.readers.paths import SEVEN_RANKS
from hrnfast.taxonomy.spelling import folded, one_edit_apart
from hrnfast.taxonomy.table import blaming
from hrnfast.taxonomy.tree import Taxonomy


class Check:
    """Each method yields one sentence for each finding of its kind."""

    def __init__(self, source: Source) -> None:
        self.source, self.taxonomy = source, source.taxonomy
        self.parents: list[int] = self.taxonomy.parents.tolist()
        self.names = self.taxonomy.full_names

    def several_parents(self) -> Iterator[str]:
        yield from self.source.several_parents
        for namesakes in Positions(self.names).repeats():
            # A group that is named after one of its members is no mistake.
            group = [
                v for v in namesakes if self.parents[v] < 0 or self.names[self.parents[v]] != self.names[v]
            ]
            if len(group) < 2:
                continue
            under = [self._under(node) for node in group[:8]]
            if len(set(under)) < len(under):  # the parents are namesakes too
                under = [self._under(node, whole=True) for node in group[:8]]
            places = " and ".join(f"{place}{self._line(node)}" for place, node in zip(under, group))
            more = f" and {len(group) - 8:,} more" if len(group) > 8 else ""
            yield f"{self.names[group[0]]!r} stands {places}{more}"

    def near_duplicates(self) -> Iterator[str]:
        names, parents = self.taxonomy.names, np.array(self.parents)
        alike = Positions(map(folded, self.names)).repeats()
        pairs = {(first, node) for first, *others in alike for node in others}
        pairs.update(one_edit_apart(names, parents))
        # In an edge list, a misspelt parent becomes a new top-level node.
        if self.parents.count(-1) > 1 and (inner := sorted(set(self.parents) - {-1})):
            for one, other in one_edit_apart([names[node] for node in inner], np.zeros(len(inner), np.int64)):
                if min(self.parents[inner[one]], self.parents[inner[other]]) < 0:
                    pairs.add((inner[one], inner[other]))
        for (_, first), (_, second) in sorted(
            sorted((self.source.lines[v], v) for v in pair) for pair in pairs
        ):
            related = first == self.parents[second] or second == self.parents[first]
            if not related and self.names[first] != self.names[second]:
                yield f"{self._named(first)} and {self._named(second)} are spelt nearly alike"

    def rank_gaps(self) -> Iterator[str]:
        ranks, rank_of = self.taxonomy.ranks, self.taxonomy.rank_of.tolist()
        if ranks[0] == "level0" and not ranks[-1].startswith("level"):
            return  # a learned tree: its classes are one rank, however deep each hangs
        # Among Linnaean ranks, those such as "subfamily" are optional.
        main = [at for at, rank in enumerate(ranks) if rank in SEVEN_RANKS]
        expected = main if len(main) > 1 else range(len(ranks))
        above = [-1] * (len(rank_of) + 1)  # the rank of the nearest ranked node at or above each
        for node in self.taxonomy.depths.argsort(stable=True).tolist():
            rank, start = rank_of[node], above[self.parents[node]]
            above[node] = rank if rank >= 0 else start
            if rank > start + 1 and (missing := [ranks[at] for at in expected if start < at < rank]):
                gap = " or ".join(missing)
                yield f"{ranks[rank]} {self._named(node)} stands {self._under(node)} with no {gap}"

    def _line(self, node: int) -> str:
        return f" (line {self.source.lines[node]})" if self.source.lines[node] else ""

    def _named(self, node: int) -> str:
        return f"{self.names[node]!r}{self._line(node)}"

    def _under(self, node: int, whole: bool = False) -> str:
        if (parent := self.parents[node]) < 0:
            return "at the top level"
        return f"under {SEPARATOR.join(self.taxonomy.path(parent)) if whole else self.names[parent]!r}"


def missing_labels(path: str | os.PathLike[str], taxonomy: Taxonomy, limit: int) -> Iterator[str]:
    """The labels of a label file that name no node. The first `limit` come with the nearest names."""
    with blaming(Path(path)):
        rows = read_label_rows(Path(path), taxonomy, None)
    found = 0
    for label, line in rows.first_lines().items():
        if found >= limit and not taxonomy.find_all(label, rows.rank_of(label)):
            yield f"{rows.unit} {line}: {label!r} is not in the taxonomy"
            continue
        try:
            rows.match(label, line, taxonomy)
        except ValueError as error:
            found += 1
            yield str(error)
