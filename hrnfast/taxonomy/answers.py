"""Predictions as CSV rows, for `hrnfast decode` and `hrnfast predict`."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from hrnfast.taxonomy.lookup import SEPARATOR
from hrnfast.taxonomy.tree import Taxonomy

_MOST_RANKS = 32  # beyond this, a pair of columns for each rank would bury the answer


class Answers:
    """The answer and its lineage, then a name and a confidence for each rank, then for each of the `top`."""

    def __init__(self, taxonomy: Taxonomy, top: int = 0) -> None:
        self._taxonomy, self._top = taxonomy, top
        self._rank_of: list[int] = taxonomy.rank_of.tolist()
        self._extras = {}
        if taxonomy.display_names != taxonomy.names:
            self._extras["display_name"] = taxonomy.display_names
        if any(taxonomy.source_ids):
            self._extras["source_id"] = taxonomy.source_ids
        self._ranks = taxonomy.ranks if len(taxonomy.ranks) <= _MOST_RANKS else ()
        self._template = lru_cache(2**16)(self._fill)
        self._name = lru_cache(2**16)(lambda node: taxonomy.full_name(node) if node >= 0 else "")
        self._top_width = 2 + ("display_name" in self._extras)

        self.header = ["node", "name", "rank", "confidence", "lineage", *self._extras]
        for rank in self._ranks:
            self.header += [
                f"{rank}_name" if rank in (*self.header, "path", "row") else rank,
                f"{rank}_confidence",
            ]
        for place in range(1, top + 1):
            self.header += [
                f"top{place}{end}" for end in ("", "_confidence", "_display_name")[: self._top_width]
            ]

    def rows(
        self, node: Any, confidence: Any, path: Any, prob: Any, best: Any = None
    ) -> Iterator[list[object]]:
        """One row for each of a `Prediction`'s, given as tensors or arrays. `best` is from `topk`."""
        # Flat lists: one for each row would keep the garbage collector busy for longer than the writing.
        marginals, width = prob.flatten().tolist() if self._ranks else [], prob.shape[1]
        top, cells = self._top_cells(best), self._top * self._top_width
        for at, (answer, sure) in enumerate(zip(node.tolist(), confidence.tolist())):
            template, slots = self._template(answer)
            row = template + top[cells * at : cells * (at + 1)]
            row[3] = f"{sure:.6g}"
            for depth, slot in slots:
                row[slot] = f"{marginals[at * width + depth]:.6g}"
            yield row

    def _top_cells(self, best: Any) -> list[object]:
        """Name, confidence and perhaps display name, again and again, for a whole batch. Padding is blank."""
        if not self._top:
            return []
        nodes, shares = (part.flatten().tolist() for part in best)
        step, shown = self._top_width, self._taxonomy.display_names
        cells: list[object] = [""] * (step * len(nodes))
        cells[::step] = map(self._name, nodes)
        cells[1::step] = [f"{share:.6g}" if node >= 0 else "" for node, share in zip(nodes, shares)]
        if step > 2:
            cells[2::step] = [shown[node] if node >= 0 else "" for node in nodes]
        return cells

    def _fill(self, node: int) -> tuple[list[object], list[tuple[int, int]]]:
        """A node's row without its numbers, and the column of the marginal at each depth."""
        taxonomy, start = self._taxonomy, 5 + len(self._extras)
        row: list[object] = [node, *[""] * (start - 1 + 2 * len(self._ranks))]
        slots = []
        if node >= 0:
            rank = taxonomy.ranks[self._rank_of[node]] if self._rank_of[node] >= 0 else ""
            extras = (values[node] for values in self._extras.values())
            row[1:start] = taxonomy.full_name(node), rank, "", SEPARATOR.join(taxonomy.path(node)), *extras
            for depth, above in enumerate(taxonomy.lineage(node) if self._ranks else ()):
                if self._rank_of[above] >= 0:
                    column = start + 2 * self._rank_of[above]
                    row[column] = taxonomy.names[above]
                    slots.append((depth, column + 1))
        return row, slots
