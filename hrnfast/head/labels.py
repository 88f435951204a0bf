"""From each row's totals to the loss: ignoring, weighing and reducing as `tree_loss` does."""

import math
from functools import cache
from typing import NamedTuple

from torch import Tensor

from hrnfast.head.smoothing import Smoothing
from hrnfast.losses import tree_loss
from hrnfast.taxonomy.tree import Taxonomy

NEITHER, IGNORED = 2, -100


@cache
def _two_sides() -> Taxonomy:
    return Taxonomy.from_parents([-1, -1], ["inside", "outside"])


def _contest(totals: Tensor, winner: Tensor, kind: str, reduction: str) -> Tensor:
    """The totals are themselves scores, of two nodes. Only `"hrn"` adds "none of these" to them."""
    kind = "hrn" if kind == "hrn" else "flat"
    return tree_loss(totals[..., :2].flatten(0, 1), winner, _two_sides(), kind, None, IGNORED, reduction)


class Labels(NamedTuple):
    """Anything that can wait is worked out later, while a GPU is busy with the scores."""

    target: Tensor  # [B]
    node: Tensor  # [B]: the target, or -1 or the last node where it is no node
    ignore_index: int
    node_weight: Tensor | None

    @classmethod
    def read(cls, target: Tensor, size: int, ignore_index: int, node_weight: Tensor | None) -> "Labels":
        node = target.clamp(-1, size - 1)
        if ignore_index >= 0:
            node = node.masked_fill(target == ignore_index, -1)
        labels = cls(target, node, ignore_index, node_weight)
        if target.is_cpu and (unknown := target[labels.winner == NEITHER]).numel():
            raise IndexError(f"target {int(unknown[0])} is not a node id: the taxonomy has {size} nodes")
        return labels

    @property
    def kept(self) -> Tensor:
        return self.target != self.ignore_index

    @property
    def winner(self) -> Tensor:
        """The contest's target: 0 for the inside, IGNORED, or NEITHER for a label that is no node."""
        return ((self.target != self.node.clamp(min=0)) * NEITHER).where(self.kept, IGNORED)

    @property
    def weight(self) -> Tensor:
        return self.kept if self.node_weight is None else self.node_weight[self.node].where(self.kept, 0)

    def mean(self, summed: Tensor) -> Tensor:
        total = self.weight.sum()
        return (summed / total.masked_fill(total == 0, 1)).where(total != 0, 0)

    def loss(self, totals: Tensor, kind: str, reduction: str, smoothing: Smoothing | None = None) -> Tensor:
        """From the totals [B, G, 2 or 3] of `row_totals`."""
        if smoothing is None and self.node_weight is None and totals.shape[1] == 1:
            return _contest(totals, self.winner, kind, reduction)  # the same, in one launch
        contests, weight = totals, self.weight.to(totals.dtype)
        if smoothing is not None:
            totals, weight = totals.where(self.kept[:, None, None], 0), weight * (1 - smoothing.amount)
            contests = totals[:, : -1 - len(smoothing.masses)] if kind == "conditional" else totals
        winner = self.winner[:, None].expand(contests.shape[:2]).flatten()
        losses = _contest(contests, winner, kind, "none").view(contests.shape[:2]).sum(1)
        losses = losses.masked_fill((weight == 0) & losses.isinf(), 0) * weight  # 0 cancels even infinity
        if smoothing is not None:
            losses = losses + smoothing.loss(totals, kind)
        losses = losses.masked_fill(losses.isinf(), math.inf)  # no gradient from an impossible target
        losses = losses.where(self.kept, 0)
        if reduction == "none":
            return losses
        return self.mean(losses.sum()) if reduction == "mean" else losses.sum()
