"""Class prototypes in whitened feature space, which turn coarse labels into guesses at the class.

A prototype is the mean of a class's samples. It starts from those that are labelled with the class. Then,
in rounds, each coarsely labelled sample is shared among the classes under its label by its similarity to
their prototypes, and the means are taken again. A sample is always left out of the prototype that it is
compared with, or it would only confirm its first guess. Classes are as likely as their labels are frequent.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from hrnfast.models.blocks import compress
from hrnfast.taxonomy.tree import Taxonomy

ROUNDS = 8
GUESSES = 16  # classes kept for a sample
DIMENSIONS, SAMPLES_A_DIMENSION = 1024, 5
SAMPLE = 16384  # rows from which the covariance is estimated
CHUNK = 1 << 22  # similarities held at a time
# Similarities are in units of their standard deviation. The best scale for the labelled samples alone is
# too sharp once prototypes also hold guesses, so it is cut by SOFTEN.
DEFAULT_SCALE, SOFTEN = 1.3, 0.6


class Prototypes:
    """Fit to ``features`` [n, F] and ``target`` [n]. Sample i is of class ``nodes[i, k]`` with probability
    ``shares[i, k]``. A label with no labelled leaf under it stays as it is, and so do all without ``refine``.
    """

    def __init__(self, features: Tensor, target: Tensor, taxonomy: Taxonomy, refine: bool = True) -> None:
        plan, target = taxonomy.to(features.device).plan, target.to(features.device)
        fine = torch.isin(target, taxonomy.leaves.to(target.device))
        # In depth-first order, the classes under a label are a range of columns.
        places, column, counts = plan.enter[target[fine]].unique(return_inverse=True, return_counts=True)
        self.classes = torch.empty_like(counts).index_put_((column,), target[fine])
        self.nodes, self.shares = target[:, None], torch.ones_like(target[:, None], dtype=torch.float32)
        self.usable = len(self.classes) > 1
        if not self.usable:
            return
        self.whiten(features)
        self.columns = target.new_zeros(len(target), min(GUESSES, len(self.classes)))
        self.weights = torch.zeros_like(self.columns, dtype=torch.float32)
        self.columns[fine, 0], self.weights[fine, 0] = column, 1
        self.gauge = _spread(fine.nonzero()[:, 0], max(1, CHUNK // len(self.classes)))
        self.average()
        self.scale = self.fit_scale(self.gauge[counts[self.columns[self.gauge, 0]] > 1])

        first, last = (torch.searchsorted(places, ends[target]) for ends in (plan.enter, plan.leave))
        vague = ~fine & (first < last)
        if not refine or not vague.any():
            return
        # Rows with ranges of like size and place go together, so that a chunk needs few of the classes.
        rows = vague.nonzero()[:, 0]
        rows = rows[((last - first)[rows].log2().long() * len(places) + first[rows]).argsort(stable=True)]
        prior = counts.log()
        for _ in range(ROUNDS):
            for part in rows.split(max(1, CHUNK // len(places))):
                self.share_out(part, first[part, None], last[part, None], prior)
            self.average()
        self.nodes = torch.where(vague[:, None], self.classes[self.columns], target[:, None])
        self.shares = torch.where(vague[:, None], self.weights, 1 / self.weights.shape[1])

    def whiten(self, features: Tensor) -> None:
        sample = compress(features[_spread(torch.arange(len(features)), SAMPLE)])
        self.center = sample.mean(0)
        kept = min(DIMENSIONS, max(32, len(sample) // SAMPLES_A_DIMENSION))
        variance, axes = principal_axes(sample - self.center, kept)
        self.projection = axes / (variance + 0.02 * variance.mean() + 1e-12).sqrt()
        points = torch.cat(
            [(compress(part) - self.center) @ self.projection for part in features.split(SAMPLE)]
        )
        self.radius = points.norm(dim=1).median().clamp_min(1e-12)
        self.points = F.normalize(points)

    def share_out(self, rows: Tensor, first: Tensor, last: Tensor, prior: Tensor) -> None:
        """Share each of ``rows`` among the columns from its ``first`` to before its ``last``."""
        guesses = self.columns.shape[1]
        stop = max(int(last.max()), guesses)
        start = min(int(first.min()), stop - guesses)
        columns = torch.arange(start, stop, device=rows.device)
        logits = self.similarity(rows, start, stop) * self.factor() + prior[start:stop]
        best, chosen = logits.masked_fill_((columns < first) | (last <= columns), -torch.inf).topk(guesses)
        self.columns[rows], self.weights[rows] = chosen + start, best.softmax(1)

    def average(self) -> None:
        rows, slots = self.weights.nonzero(as_tuple=True)
        columns, order = self.columns[rows, slots].sort(stable=True)
        starts = torch.searchsorted(columns, torch.arange(len(self.classes), device=columns.device))
        weights = self.weights[rows, slots][order]
        self.sums = F.embedding_bag(rows[order], self.points, starts, mode="sum", per_sample_weights=weights)
        self.unit = self.similarity(self.gauge).std().clamp_min(1e-6)

    def similarity(self, rows: Tensor, start: int = 0, stop: int | None = None) -> Tensor:
        """Cosines [rows, stop - start] with those prototypes, less the sample's own part in each."""
        sums = self.sums[start:stop]
        dots = self.points[rows] @ sums.T
        columns = (self.columns[rows] - start).clamp_(0, len(sums) - 1)  # one outside has no weight
        own = torch.zeros_like(dots).scatter_add_(1, columns, self.weights[rows])
        squares = sums.square().sum(1) - 2 * own * dots + own.square()
        return ((dots - own) / squares.clamp_min(1e-4).sqrt()).clamp_(-1, 1)

    def fit_scale(self, rows: Tensor) -> float:
        """The scale under which the labels of ``rows`` are most probable."""
        if len(rows) < 20:
            return DEFAULT_SCALE
        logits, scales = self.similarity(rows) / self.unit, torch.logspace(-1.5, 0.8, 40).tolist()
        return min(scales, key=lambda scale: float(F.cross_entropy(logits * scale, self.columns[rows, 0])))

    def factor(self) -> Tensor:
        return SOFTEN * self.scale / self.unit

    def linear(self) -> tuple[Tensor, Tensor]:
        """The logits of ``classes`` as a weight and a bias on `compress` of the features."""
        weight = F.normalize(self.sums) @ self.projection.T * (self.factor() / self.radius)
        return weight, -weight @ self.center


def principal_axes(centred: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The ``count`` largest variances and their axes [F, count], by the smaller of the two Gram matrices."""
    samples, width = centred.shape
    count = min(count, samples - 1, width)
    values, vectors = torch.linalg.eigh(centred.T @ centred if width <= samples else centred @ centred.T)
    values, vectors = values[-count:].clamp_min(0), vectors[:, -count:]
    return values / samples, vectors if width <= samples else F.normalize(centred.T @ vectors, dim=0)


def _spread(rows: Tensor, most: int) -> Tensor:
    """At most ``most`` of ``rows``, from all over them: label files are often sorted."""
    return rows[:: -(-len(rows) // most)]
