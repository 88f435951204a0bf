"""What confidences are worth: reliability, and the trade of specificity for correctness."""

import math

import torch
from torch import Tensor

from hrnfast.metrics.counts import ratio
from hrnfast.taxonomy.relations import Relations

BINS = 15
# Above a half, the nodes that reach a threshold form one path, so a single pass serves every threshold.
THRESHOLDS = (0.51, 0.55, 0.6, 0.65, 0.7, 0.75, 0.8, 0.85, 0.9, 0.925, 0.95, 0.97, 0.98, 0.99, 0.995, 0.999)


class Reliability:
    """Confidence against correctness in bins of equal width, for each of several columns."""

    def __init__(self, columns: int, device: torch.device) -> None:
        self._sums = torch.zeros(3, columns, BINS, dtype=torch.float64, device=device)

    def update(self, confidence: Tensor, right: Tensor, counted: Tensor) -> None:
        """All three are [B, columns]."""
        bins = (confidence * BINS).ceil_().long().sub_(1).clamp_(0, BINS - 1)
        values = torch.stack([counted, confidence * counted, right & counted]).double()
        self._sums.scatter_add_(2, bins.T.expand(3, -1, -1), values.mT)

    def error(self, column: int) -> float | None:
        """The expected calibration error."""
        count, confidence, right = self._sums[:, column]
        return ratio((confidence - right).abs().sum(), count.sum())

    def curve(self, column: int) -> dict[str, list[float]]:
        """The bins that hold a sample."""
        count, confidence, right = self._sums[:, column, self._sums[0, column] > 0]
        return {
            "confidence": (confidence / count).tolist(),
            "accuracy": (right / count).tolist(),
            "count": count.long().tolist(),
        }


def specificities(tree: Relations) -> Tensor:
    """[N + 1]: 1 - log(leaves under a node) / log(all leaves). That is 0 for no answer and 1 for a leaf."""
    leaves_before = torch.zeros_like(tree.enter)
    leaves_before[tree.enter[tree.is_leaf] + 1] = 1
    leaves_before.cumsum_(0)
    leaves = leaves_before[tree.leave] - leaves_before[tree.enter.clamp_min(0)]
    values = 1 - leaves.double().log() / math.log(max(2, int(leaves[-1])))
    values[-1] = 0
    return values


class SpecificityCurve:
    """The share of right answers and their mean specificity, as ``decode`` gives them at each threshold."""

    def __init__(self, tree: Relations, specificity: Tensor) -> None:
        self._tree, self._gain = tree, specificity - specificity[tree.parents]
        self._thresholds = specificity.new_tensor(THRESHOLDS)
        # Mistakes and gains in specificity, each at the highest threshold that its node reaches.
        self._sums = specificity.new_zeros(2, len(THRESHOLDS))
        self._count = 0

    def update(self, marginals: Tensor, target: Tensor) -> None:
        tree = self._tree
        rows, nodes = (marginals >= THRESHOLDS[0]).nonzero(as_tuple=True)
        reached = torch.bucketize(marginals[rows, nodes], self._thresholds.to(marginals.dtype), right=True)
        label = target[rows]
        first_wrong = tree.contradicts(nodes, label) & ~tree.contradicts(tree.parents[nodes], label)
        self._sums.index_add_(1, reached - 1, torch.stack([first_wrong, self._gain[nodes]]))
        self._count += len(target)

    def compute(self) -> dict[str, list[float]] | None:
        if not self._count:
            return None
        wrong, specificity = self._sums.flip(1).cumsum(1).flip(1) / self._count
        return {
            "threshold": list(THRESHOLDS),
            "correct": (1 - wrong).tolist(),
            "specificity": specificity.tolist(),
        }
