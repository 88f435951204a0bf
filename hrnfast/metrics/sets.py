"""Metrics for samples that have several labels."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from hrnfast.metrics.counts import harmonic_mean, macro, macro_by_rank, pooled, ratio
from hrnfast.metrics.membership import mask_of, membership, nodes_of
from hrnfast.metrics.ranking import UNKNOWN, AveragePrecision, MeanAveragePrecision
from hrnfast.ops import subtree_max
from hrnfast.taxonomy.relations import Relations

if TYPE_CHECKING:
    from hrnfast.taxonomy.tree import Taxonomy


class LabelSetMetrics:
    """Accumulates the multi-label figures, in memory that depends on the taxonomy alone.

    C-P, C-R, O-P, O-R, their F1s and mAP cover the taxonomy's classes; the other figures cover every node.
    Nodes below a coarse label are unknown and not scored, unless the labels are ``complete``: then
    whatever is not labelled is absent, as the published multi-label benchmarks have it.
    """

    def __init__(self, taxonomy: Taxonomy, complete: bool = False) -> None:
        self.taxonomy, self.complete = taxonomy, complete
        self._tree = Relations(taxonomy)
        self._classes = taxonomy.classes.unique()
        self._totals: Counter[str] = Counter()
        # Hits, answers and labels of each node; right and scored rows of each rank.
        self._counts = torch.zeros(3, len(taxonomy), dtype=torch.int64, device=taxonomy.device)
        self._ranks = self._counts.new_zeros(2, len(taxonomy.ranks))
        self._pooled_ranking = AveragePrecision(taxonomy.device)
        self._class_ranking = MeanAveragePrecision(len(self._classes), taxonomy.device)

    @torch.no_grad()
    def update(self, chosen: Tensor, target: Tensor, scores: Tensor | None = None) -> Tensor:
        """Add a batch, and return how many nodes each of its labelled rows has wrong or missing.

        Args:
            chosen: bool [B, N], the predicted nodes.
            target: node ids, [B] or [B, K] padded with -1, or a bool mask [B, N]. Ancestors are implied,
                and a row with no label is left out.
            scores: [B, N] in [0, 1], for mAP and AU(PRC).
        """
        labelled = self.as_mask(target)
        for name, values in ("chosen", chosen), ("target", labelled), ("scores", scores):
            if values is not None and values.shape != (len(labelled), self._tree.size):
                raise ValueError(
                    f"{name} must be [{len(labelled)}, {self._tree.size}], got {[*values.shape]}"
                )
        if chosen.dtype != torch.bool:
            raise TypeError(f"chosen must be a bool mask, not {chosen.dtype}")
        chosen, scores = chosen.to(labelled.device), None if scores is None else scores.to(labelled.device)
        if not (kept := labelled.any(1)).all():
            return self.update(chosen[kept], labelled[kept], None if scores is None else scores[kept])
        truth, settled = membership(nodes_of(labelled), self.taxonomy, self.complete)
        closed = subtree_max(chosen.float(), self.taxonomy.plan) > 0
        # Sets are small beside the tree, so they are counted from their members and not from the masks.
        labels, added = truth.nonzero(as_tuple=True), (closed ^ chosen).nonzero()[:, 0]
        unknown = None if settled.all() else ~settled
        if scores is not None:
            self._pooled_ranking.update(scores, labels, unknown)
            known_scores = scores if unknown is None else scores.masked_fill(unknown, UNKNOWN)
            self._class_ranking.update(known_scores[:, self._classes], truth[:, self._classes])
        if unknown is not None:
            chosen, closed = chosen & ~unknown, closed & ~unknown

        answers, wrong = chosen.nonzero(as_tuple=True), (chosen ^ truth).nonzero(as_tuple=True)
        for counts, nodes in zip(self._counts, (labels[1][chosen[labels]], answers[1], labels[1])):
            counts += nodes.bincount(minlength=len(counts))
        differs, scored = self._ranks_of(len(truth), *wrong), self._ranks_of(len(truth), *labels)
        self._ranks += torch.stack([scored & ~differs, scored]).sum(1)
        self._totals.update(
            count=len(truth),
            hits=int(closed[labels].sum()),
            claims=int(closed.count_nonzero()),
            labels=len(labels[0]),
            exact=len(truth) - int((closed ^ truth).any(1).sum()),
            consistent=len(truth) - len(added.unique()),
        )
        return wrong[0].bincount(minlength=len(truth))

    def as_mask(self, target: Tensor) -> Tensor:
        """bool [B, N] for labels in any of the forms that `update` takes."""
        if target.dtype == torch.bool:
            return target.to(self.taxonomy.device)
        nodes = self._tree.checked(target, "target")
        return mask_of(nodes[..., None], self._tree.size)

    def _ranks_of(self, count: int, rows: Tensor, nodes: Tensor) -> Tensor:
        """bool [count, R]: the ranks at which each row has a node."""
        found = rows.new_zeros(count, self._tree.ranks + 1, dtype=torch.bool)
        found[rows, self._tree.rank_of[nodes]] = True
        return found[:, :-1]

    def compute(self) -> dict[str, Any]:
        """The figures so far, as plain JSON. docs/metrics.md defines each."""
        totals, ranks, classes = self._totals, self.taxonomy.ranks, self._counts[:, self._classes]
        right, scored = self._ranks.tolist()
        per_class = macro(classes)
        per_class["f1"] = harmonic_mean(per_class["precision"], per_class["recall"])
        return {
            "count": totals["count"],
            "accuracy": dict(zip(ranks, map(ratio, right, scored))),
            "support": dict(zip(ranks, scored)),
            **macro_by_rank(self._counts, self.taxonomy),
            "auprc": self._pooled_ranking.compute(),
            "hierarchical": pooled(totals["hits"], totals["claims"], totals["labels"]),
            "exact_match": ratio(totals["exact"], totals["count"]),
            "consistency": ratio(totals["consistent"], totals["count"]),
            **{f"class_{name}": value for name, value in per_class.items()},
            **{f"overall_{name}": value for name, value in pooled(*classes.sum(1)).items()},
            "map": self._class_ranking.compute(),
        }
