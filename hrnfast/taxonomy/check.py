"""What is probably wrong in a taxonomy file that loads all the same."""

import itertools
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from pathlib import Path

from hrnfast.taxonomy.label_rows import read_label_rows
from hrnfast.taxonomy.lookup import SEPARATOR
from hrnfast.taxonomy.readers import Source
from hrnfast.taxonomy.readers.paths import SEVEN_RANKS
from hrnfast.taxonomy.table import blaming
from hrnfast.taxonomy.tree import Taxonomy

# Shorter words that differ in one letter, as in "Type A" and "Type B", are seldom misspelt.
_LONG_WORD = re.compile(r"(?<!\w)[^\W\d_]{5,40}(?!\d)|(?<=_)[^\W\d_]{5,40}(?!\d)")


class Check:
    """Each method yields one sentence for each finding of its kind."""

    def __init__(self, source: Source) -> None:
        self.source, self.taxonomy = source, source.taxonomy
        self.parents: list[int] = self.taxonomy.parents.tolist()
        self.names = [self.taxonomy.full_name(node) for node in range(len(self.parents))]

    def several_parents(self) -> Iterator[str]:
        yield from self.source.several_parents
        # A group that is named after one of its members is no mistake.
        nodes = (
            v for v, parent in enumerate(self.parents) if parent < 0 or self.names[parent] != self.names[v]
        )
        for group in _repeats(nodes, self.names.__getitem__):
            under = [self._under(node) for node in group[:8]]
            if len(set(under)) < len(under):  # the parents are namesakes too
                under = [self._under(node, whole=True) for node in group[:8]]
            places = " and ".join(f"{place}{self._line(node)}" for place, node in zip(under, group))
            more = f" and {len(group) - 8:,} more" if len(group) > 8 else ""
            yield f"{self.names[group[0]]!r} stands {places}{more}"

    def near_duplicates(self) -> Iterator[str]:
        pairs: set[tuple[int, int]] = set()
        everyone = range(len(self.names))
        for group in _repeats(everyone, lambda node: _folded(self.names[node])):
            pairs.update((group[0], node) for node in group[1:])
        for siblings in _repeats(everyone, self.parents.__getitem__):
            pairs.update(self._one_edit_apart(siblings))
        # In an edge list, a misspelt parent becomes a new top-level node.
        if self.parents.count(-1) > 1:
            inner = self._one_edit_apart(sorted(set(self.parents) - {-1}))
            pairs.update(pair for pair in inner if min(self.parents[node] for node in pair) < 0)
        for (_, first), (_, second) in sorted(
            sorted((self.source.lines[v], v) for v in pair) for pair in pairs
        ):
            related = first == self.parents[second] or second == self.parents[first]
            if not related and self.names[first] != self.names[second]:
                yield f"{self._named(first)} and {self._named(second)} are spelt nearly alike"

    def rank_gaps(self) -> Iterator[str]:
        ranks, rank_of = self.taxonomy.ranks, self.taxonomy.rank_of.tolist()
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

    def _one_edit_apart(self, nodes: list[int]) -> Iterator[tuple[int, int]]:
        """Such names agree once each loses at most one letter, which hashing finds in linear time."""
        seen: dict[str, int] = {}
        for node in nodes:
            name = self.taxonomy.names[node].casefold()[:200]
            cuts = (at for word in _LONG_WORD.finditer(name) for at in range(*word.span()))
            for variant in {name, *(name[:at] + name[at + 1 :] for at in cuts)}:
                other = seen.setdefault(variant, node)
                if other != node and _is_one_edit(name, self.taxonomy.names[other].casefold()):
                    yield other, node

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
        if found >= limit and not taxonomy.find_all(
            label if isinstance(label, str) else [*filter(None, label)][-1]
        ):
            yield f"{rows.unit} {line}: {label!r} is not in the taxonomy"
            continue
        try:
            rows.match(label, line, taxonomy)
        except ValueError as error:
            found += 1
            yield str(error)


def _repeats(nodes: Iterable[int], key: Callable[[int], Hashable]) -> Iterator[list[int]]:
    first: dict[Hashable, int] = {}
    later = defaultdict(list)
    for node in nodes:
        if (start := first.setdefault(key(node), node)) != node:
            later[start].append(node)
    return ([start, *others] for start, others in later.items())


def _folded(name: str) -> str:
    """Without case, accents, and the spaces and marks between letters. Those beside a digit may matter."""
    bare = re.sub(r"[\u0300-\u036f]", "", unicodedata.normalize("NFKD", name.casefold()))
    return re.sub(r"(?<!\d)[\s_.,'-]+(?!\d)", "", bare)


def _is_one_edit(first: str, second: str) -> bool:
    """One letter added, dropped or changed, or two neighbours swapped."""
    start = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first, second)))
    first, second = sorted((first[start:], second[start:]), key=len)
    return second[1:] in (first, first[1:]) or first == second[1::-1] + second[2:]
