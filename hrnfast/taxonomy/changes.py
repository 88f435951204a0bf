"""Which node of one release of a taxonomy is which node of the next."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from hrnfast.taxonomy.columns import key
from hrnfast.taxonomy.lookup import SEPARATOR, Label, Positions
from hrnfast.taxonomy.table import TITLE_ROWS, blaming, read_rows
from hrnfast.taxonomy.tree import Taxonomy

Renames = Mapping[Label, Label] | Iterable[tuple[Label, Label]] | str | os.PathLike[str]
_OLD = ("old", "oldname", "from", "before", "modeltaxonid")
_NEW = ("new", "newname", "to", "after", "taxonid")


@dataclass(frozen=True, repr=False)
class Changes:
    """`removed` holds ids of `old`; the other lists hold ids of `new`."""

    old: Taxonomy
    new: Taxonomy
    source: list[int]  # for each new node, the old one that it continues, or -1
    added: list[int]
    removed: list[int]
    moved: list[int]  # under another parent; their descendants move along and are not listed
    renamed: list[int]

    header = ("change", "old", "new")

    def rows(self) -> Iterator[tuple[str, str, str]]:
        """(change, old path, new path)."""
        for change, nodes in (("new", self.added), ("moved", self.moved), ("renamed", self.renamed)):
            for node in nodes:
                before = self.old.path(self.source[node]) if self.source[node] >= 0 else ()
                yield change, SEPARATOR.join(before), SEPARATOR.join(self.new.path(node))
        for node in self.removed:
            yield "removed", SEPARATOR.join(self.old.path(node)), ""

    def __repr__(self) -> str:
        return (
            f"{len(self.new) - len(self.added):,} nodes kept ({len(self.moved):,} moved, "
            f"{len(self.renamed):,} renamed), {len(self.added):,} new, {len(self.removed):,} removed"
        )


def compare(old: Taxonomy, new: Taxonomy, renames: Renames = ()) -> Changes:
    """Match nodes by `renames`, then by path, then by a name that both trees use once, then by source id.

    `renames` holds (old, new) names or paths, or is a CSV file of them.
    """
    matcher = _Matcher(old, new)
    pairs = _resolve(renames, old, new)
    matcher.match(taken={before for before, _ in pairs})
    for before, after in pairs:
        if matcher.source[after] < 0:  # where two nodes merge, the one that stayed keeps its place
            matcher.source[after] = before
    matcher.match()
    matcher.match(by=lambda tree: tree.full_names)
    # Some ids spell a position and are reused. Trust them only if no matched node changed its own.
    known = (
        (node, before)
        for node, before in enumerate(matcher.source)
        if before >= 0 and (before, node) not in pairs
    )
    if all(new.source_ids[node] == old.source_ids[before] for node, before in known):
        matcher.match(by=lambda tree: tree.source_ids)

    source, kept = matcher.source, [node for node, before in enumerate(matcher.source) if before >= 0]
    return Changes(
        old,
        new,
        source,
        added=[node for node, before in enumerate(source) if before < 0],
        removed=sorted(set(range(len(old))) - set(source)),
        moved=[node for node in kept if matcher.old_parent(node) != matcher.old_parents[source[node]]],
        renamed=[node for node in kept if new.names[node] != old.names[source[node]]],
    )


class _Matcher:
    def __init__(self, old: Taxonomy, new: Taxonomy) -> None:
        self.old, self.new = old, new
        self.old_parents, self.new_parents = old.parents.tolist(), new.parents.tolist()
        self.source = [-1] * len(new)
        self.top_down = new.depths.argsort(stable=True).tolist()
        self.children = Positions(zip(self.old_parents, old.names)).unique()

    def old_parent(self, node: int) -> int | None:
        """The old id of a new node's parent: -1 at the top level, None if the parent is new."""
        parent = self.new_parents[node]
        return -1 if parent < 0 else self.source[parent] if self.source[parent] >= 0 else None

    def match(self, by: Callable[[Taxonomy], Iterable[str]] | None = None, taken: Iterable[int] = ()) -> None:
        """Give each open node its namesake under the matched parent, or else its twin under `by`."""
        if -1 not in self.source:
            return
        twins = {}
        if by is not None:
            olds, news = (Positions(by(tree)).unique() for tree in (self.old, self.new))
            twins = {node: olds[text] for text, node in news.items() if text and text in olds}
        taken = {*taken, *self.source}
        for node in self.top_down:
            if self.source[node] < 0:
                for before in (
                    self.children.get((self.old_parent(node), self.new.names[node])),
                    twins.get(node),
                ):
                    if before is not None and before not in taken:
                        self.source[node] = before
                        taken.add(before)
                        break


def _resolve(renames: Renames, old: Taxonomy, new: Taxonomy) -> dict[tuple[int, int], None]:
    """The renames as an ordered set of (old id, new id)."""
    if not isinstance(renames, str | os.PathLike):
        pairs = renames.items() if isinstance(renames, Mapping) else renames
        return dict.fromkeys((old.index(before), new.index(after)) for before, after in pairs)  # type: ignore[misc]
    found: dict[tuple[int, int], None] = {}
    with blaming(Path(renames)):
        table = read_rows(Path(renames))
        header = next(
            (
                at
                for at, row in enumerate(table.rows[:TITLE_ROWS])
                if {*map(key, row)} & {*_OLD} and len(row) > 1
            ),
            None,
        )
        table = table.without_title() if header is None else table.under_header(header)
        before, after = table.find(_OLD) or 0, table.find(_NEW)
        for row, line in zip(table.rows, table.lines):
            try:
                if after is None and len(row) != 2:
                    raise ValueError("expected two cells, the old name and the new one")
                found[old.index(row[before]), new.index(row[1 - before if after is None else after])] = None
            except ValueError as error:
                raise ValueError(f"line {line}: {error}") from None
    return found
