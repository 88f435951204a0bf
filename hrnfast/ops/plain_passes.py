"""Tree passes in plain torch, a level at a time, from gathers and dense reductions alone.

ONNX Runtime and TensorRT accept every operator here, and autograd differentiates them to any order.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from hrnfast.taxonomy.plan import Groups, Plan


def logsumexp(values: Tensor) -> Tensor:
    """Over the last axis. Unlike torch's, its gradient is 0 rather than NaN where all are -inf."""
    shift = values.detach().amax(-1, keepdim=True).clamp(min=torch.finfo(values.dtype).min)
    total = (values - shift).exp().sum(-1)
    empty = total == 0
    return torch.where(empty, -math.inf, torch.where(empty, 1, total).log() + shift.squeeze(-1))


class Reduction(NamedTuple):
    identity: float
    many: Callable[[Tensor], Tensor]  # over the last axis
    pair: Callable[[Tensor, Tensor], Tensor]


SUM = Reduction(0.0, lambda values: values.sum(-1), torch.add)
MAX = Reduction(-math.inf, lambda values: values.amax(-1), torch.maximum)
LOGSUMEXP = Reduction(-math.inf, logsumexp, lambda a, b: logsumexp(torch.stack([a, b], -1)))


def reduce_groups(items: Tensor, groups: Groups, reduction: Reduction) -> Tensor:
    """[B, items] -> [B, groups]"""
    blank = torch.full_like(items[:, :1], reduction.identity)
    items = torch.cat([items, blank], 1)
    parts = []
    for bucket in groups.buckets:
        members = items.index_select(1, bucket.flatten())
        parts.append(members if bucket.shape[1] == 1 else reduction.many(members.unflatten(1, bucket.shape)))
    return torch.cat([*parts, blank], 1).index_select(1, groups.rows)


def split_levels(values: Tensor, plan: Plan) -> list[Tensor]:
    return list(values.index_select(1, plan.order).split([level.size for level in plan.levels], 1))


def join_levels(levels: list[Tensor], plan: Plan) -> Tensor:
    return torch.cat(levels, 1).index_select(1, plan.position)


def path_sum(values: Tensor, plan: Plan) -> Tensor:
    levels = split_levels(values, plan)
    for d in range(1, plan.depth):
        levels[d] = levels[d] + levels[d - 1].index_select(1, plan.levels[d].parent)
    return join_levels(levels, plan)


def subtree_reduce(values: Tensor, plan: Plan, reduction: Reduction) -> Tensor:
    levels = split_levels(values, plan)
    for d in range(plan.depth - 1, 0, -1):
        below = reduce_groups(levels[d], plan.levels[d].families, reduction)
        levels[d - 1] = reduction.pair(levels[d - 1], below)
    return join_levels(levels, plan)


def sibling_log_softmax(scores: Tensor, plan: Plan) -> tuple[Tensor, Tensor]:
    """Log-softmax within each family, and whether a node has no child above -inf."""
    family = plan.parents + 1
    peak = reduce_groups(scores.detach(), plan.families, MAX).clamp(min=torch.finfo(scores.dtype).min)
    scores = scores - peak.index_select(1, family)  # first, or a huge peak would swallow the log of the sum
    total = reduce_groups(scores.exp(), plan.families, SUM)
    childless = total == 0
    return scores - torch.where(childless, 1, total).log().index_select(1, family), childless[:, 1:]
