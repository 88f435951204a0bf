"""Tree passes in plain torch, from gathers and dense reductions alone. `Families` describes the tables.

ONNX Runtime and TensorRT accept every operator here, and autograd differentiates them to any order.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from hrnfast.taxonomy.families import Families, Groups

# TensorRT inlines a sum of gathers into the next, which doubles its code each time. A reduction ends that.
MOST_INLINED = 5


def masked(values: Tensor, keep: Tensor) -> Tensor:
    """-inf where ``keep`` is false. ONNX Runtime takes six times as long over a `where`."""
    kept = keep.to(values.dtype)
    return values + (kept - 1) / kept


def _finite(peak: Tensor) -> Tensor:
    return peak.clamp(min=torch.finfo(peak.dtype).min)


def _log(total: Tensor) -> Tensor:
    """Of a sum of exponentials that peak at 1. An empty sum gets a finite log and no gradient."""
    return total.clamp(min=0.5).log()


def logsumexp(values: Tensor, dim: int) -> Tensor:
    """Unlike torch's, its gradient is 0 rather than NaN where all are -inf."""
    peak = values.detach().amax(dim, keepdim=True)
    return peak.squeeze(dim) + _log((values - _finite(peak)).exp().sum(dim))


class Reduction(NamedTuple):
    identity: float
    along: Callable[[Tensor, int], Tensor]

    def of(self, items: Tensor, table: Tensor) -> Tensor:
        """[B, items] -> [B, rows]: over the items that each row of the table names."""
        if table.shape[1] == 1:
            return items.index_select(1, table[:, 0])
        table, dim = (table.T, 1) if table.shape[1] <= 4 else (table, 2)  # a short last axis is slow
        return self.along(items.index_select(1, table.flatten()).unflatten(1, table.shape), dim)


SUM = Reduction(0.0, torch.sum)
MAX = Reduction(-math.inf, torch.amax)
LOGSUMEXP = Reduction(-math.inf, logsumexp)


def padded(values: Tensor, blank: float) -> Tensor:
    return torch.cat([values, torch.full_like(values[:, :1], blank)], 1)


def reduce_groups(items: Tensor, groups: Groups, reduction: Reduction) -> Tensor:
    """[B, items] -> [B, groups]"""
    items = padded(items, reduction.identity)
    parts = [reduction.of(items, bucket) for bucket in groups.buckets]
    parts.append(torch.full_like(items[:, :1], reduction.identity))
    return torch.cat(parts, 1).index_select(1, groups.rows)


def with_heads(values: Tensor, of_heads: Tensor, families: Families) -> Tensor:
    """[B, N]: the leaves' entries of ``values``, and for the other nodes those of ``of_heads``, [B, F]."""
    return torch.cat([values, of_heads], 1).index_select(1, families.place)


def _sums_to_heads(values: Tensor, families: Families) -> Tensor:
    """[B, F]: the sum from the top down to each family's head. Each jump doubles the levels summed."""
    sums = padded(values, 0).index_select(1, families.heads)
    for count, jump in enumerate(families.jumps):
        above = sums.index_select(1, jump)
        sums = (
            sums + above if count < MOST_INLINED else torch.cat([sums, above], 1).unflatten(1, (2, -1)).sum(1)
        )
    return sums


def path_sum(values: Tensor, families: Families) -> Tensor:
    return values + _sums_to_heads(values, families).index_select(1, families.family)


def reduce_below_heads(values: Tensor, families: Families, reduction: Reduction) -> Tensor:
    """[B, F]: over each head and all below it. Column 0 is over the whole forest."""
    stages = [padded(reduce_groups(values, families.head_and_leaves, reduction), reduction.identity)]
    for halves in families.subtrees.joins:
        stages.append(reduction.of(stages[-1], halves))
    return torch.cat(stages, 1).index_select(1, families.subtrees.rows)


def subtree_reduce(values: Tensor, families: Families, reduction: Reduction) -> Tensor:
    return with_heads(values, reduce_below_heads(values, families, reduction), families)


def conditional_ends(scores: Tensor, families: Families) -> Tensor:
    """Each family's log-softmax, summed down each path; -inf at a node that has a child above -inf."""
    peak = _finite(reduce_groups(scores.detach(), families.members, MAX))
    # First, or a huge peak would swallow the log of the sum.
    scores = scores - peak.index_select(1, families.family)
    total = reduce_groups(scores.exp(), families.members, SUM)
    given_parent = scores - _log(total).index_select(1, families.family)
    to_heads = _sums_to_heads(given_parent, families)
    to_leaves = given_parent + to_heads.index_select(1, families.family)
    return with_heads(to_leaves, masked(to_heads, total == 0), families)


def ancestors(node: Tensor, families: Families) -> Tensor:
    """[B, 1] -> [B, at least D]: the node, its parent and so on, and N past the top."""
    upwards = families.family[node]
    for jump in families.jumps:
        upwards = torch.cat([upwards, jump[upwards]], 1)
    return torch.cat([node, families.heads[upwards]], 1)
