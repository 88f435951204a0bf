"""What the networks with one output for each node have in common."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hrnfast.models.blocks import Standardize
from hrnfast.models.method import Backbone, Method, Schedule
from hrnfast.ops import path_sum
from hrnfast.taxonomy.tree import Taxonomy

TINY = 1e-7
MANY_SCORES = 1 << 15
# The networks' schedules start from this. In 40 epochs of a hundred samples, a sigmoid for each node learns
# only how common its label is: hence the fewest steps.
ADAM = Schedule(40, 64, 1e-3, partial(torch.optim.Adam, fused=True), min_steps=500)


class PerNode(Method):
    """A network whose outputs may contradict each other, with scores that never do.

    A class scores the sum of the logits on its path. The softmax of those sums is the network's independent
    outputs (a sigmoid for each node, or a softmax for each level) given that they form one whole path.
    """

    kind = "flat"

    def logits(self, features: Tensor) -> Tensor:
        """[B, N], in node order."""
        raise NotImplementedError

    def score(self, features: Tensor) -> Tensor:
        sums = path_sum(self.logits(features).float(), self.taxonomy.plan)
        return sums.index_select(1, self.taxonomy.classes)

    def node_scores(self, features: Tensor) -> Tensor:
        return self.logits(features).float().sigmoid()


def check_sizes(**sizes: object) -> None:
    for name, size in sizes.items():
        if not isinstance(size, int) or size < 1:
            raise ValueError(f"{name} must be a whole number of at least 1, not {size!r}")


def logit(probability: Tensor) -> Tensor:
    probability = probability.float().clamp(TINY, 1 - TINY)
    return (probability / (1 - probability)).log()


def is_memory_bound(logits: Tensor) -> bool:
    """Whether passes over the logits count for more than the number of calls."""
    return logits.is_cpu and logits.numel() >= MANY_SCORES


def softplus_sum(x: Tensor) -> Tensor:
    return _SoftplusSum.apply(x) if is_memory_bound(x) else F.softplus(x).sum()


class _SoftplusSum(torch.autograd.Function):
    """F.softplus(x).sum(), whose log1p and second exponential would take longer than the rest of the loss."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        work = x.abs()
        return -work.sigmoid_().log_().sum() + torch.clamp_min(x, 0, out=work).sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return ctx.saved_tensors[0].sigmoid() * grad


class Impute(Standardize):
    """The tabular benchmarks' preparation: the mean for a missing value (NaN), then variance exactly 1."""

    def fit(self, features: Tensor) -> None:
        self.scale.fill_(1)
        self.mean.copy_(features.nanmean(0).nan_to_num())
        deviation = self(features).std(0, correction=0)
        self.scale.copy_(1 / deviation.where(deviation > TINY, 1))

    def forward(self, features: Tensor) -> Tensor:
        return super().forward(features.where(~features.isnan(), self.mean))


class LabelSets(PerNode):
    """A network over pooled or tabular features that can give a sample several labels."""

    label_sets = True

    def __init__(self, taxonomy: Taxonomy, backbone: Backbone, pretrained: bool, **options: Any) -> None:
        super().__init__(taxonomy, backbone, pretrained, **options)
        self.standardise = Impute(self.width)

    def prepare(self, features: Tensor | None, target: Tensor) -> None:
        if features is not None:
            self.standardise.fit(features.to(self.standardise.mean))

    def label_set(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """bool [B, N], the nodes that pass 0.5 along with all their ancestors; and each node's score."""
        scores = self.node_scores(features)
        return path_sum((scores > 0.5).logical_not().float(), self.taxonomy.plan) == 0, scores
