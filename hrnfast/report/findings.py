"""What the report shows beyond the figures: which nodes are confused, and the worst mistakes."""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from torch import Tensor

from hrnfast.taxonomy.relations import Relations

if TYPE_CHECKING:
    from hrnfast.taxonomy.tree import Taxonomy

WORST = 24
MOST_RANKS = 20  # a deeper tree gets confusion matrices for the ranks that have the most nodes


@dataclass(frozen=True)
class Mistake:
    """A sample with the most specific nodes of its label and of the answer."""

    severity: int
    confidence: float
    sample: Path | str
    labels: list[int]
    answers: list[int]


class Findings:
    """Gathers them batch by batch."""

    def __init__(self, taxonomy: Taxonomy) -> None:
        self._tree = Relations(taxonomy)
        sizes = (taxonomy.rank_of + 1).bincount(minlength=len(taxonomy.ranks) + 1)[1:]
        ranks = sizes.argsort(descending=True, stable=True)[:MOST_RANKS].sort().values.tolist()
        # For each of those, how often (label, answer) occurred. An answer that stops above the rank is -1.
        self.confusions: dict[int, Counter[tuple[int, int]]] = {rank: Counter() for rank in ranks}
        self.worst: list[Mistake] = []

    def count_confusions(self, answer: Tensor, target: Tensor) -> None:
        labels, answers = (self._tree.by_rank(self._tree.lineages(nodes)).T for nodes in (target, answer))
        for rank, pairs in self.confusions.items():
            known = labels[rank] >= 0
            pairs.update(zip(labels[rank, known].tolist(), answers[rank, known].tolist()))

    def keep_worst(
        self,
        samples: Sequence[Path | str],
        severity: Tensor,
        confidence: Tensor,
        target: Tensor,
        answer: Tensor,
    ) -> None:
        """``target`` and ``answer`` are [B, K] node ids among -1s. A row of severity 0 is no mistake."""
        rows = confidence.argsort(descending=True, stable=True)
        rows = rows[severity[rows].argsort(descending=True, stable=True)[:WORST]]
        rows = rows[severity[rows] > 0]
        columns = (values[rows].tolist() for values in (severity, confidence, target, answer))
        found = [
            Mistake(height, sure, samples[row], self._most_specific(labels), self._most_specific(answers))
            for row, height, sure, labels, answers in zip(rows.tolist(), *columns)
        ]
        self.worst = heapq.nlargest(WORST, self.worst + found, key=lambda m: (m.severity, m.confidence))

    def _most_specific(self, nodes: list[int]) -> list[int]:
        return sorted(set(nodes) - {-1, *self._tree.parents[nodes].tolist()})
