"""Decoding when each rank has only its own scores: ranks add up the crown and compare their best nodes."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hrnfast.decoding import Prediction, TopK
from hrnfast.head.layout import CLASSES, Layout
from hrnfast.head.sharded.shard import Shard
from hrnfast.ops import path_sum, subtree_sum

LAST_ID = (1 << 31) - 1


class Beliefs(NamedTuple):
    log_ends: Tensor  # [B, local nodes]; -inf on the spine, which other ranks answer for
    marginals: Tensor  # [B, local nodes], complete
    sound: Tensor  # [B, 1]: no score on any rank was NaN or +inf


def _conditional_ends(scores: Tensor, shard: Shard) -> Tensor:
    group = (shard.plan.parents % (shard.plan.size + 1)).expand_as(scores)
    own, own_group = scores[:, shard.height :], group[:, shard.height :]
    lowest = torch.finfo(scores.dtype).min
    peak = scores.new_full((len(scores), shard.plan.size + 1), lowest).scatter_reduce_(
        1, own_group, own, "amax"
    )
    terms = (own - peak.gather(1, own_group)).exp_().double()  # a family may have a million
    totals = torch.zeros_like(peak, dtype=torch.float64).scatter_add_(1, own_group, terms).log_()
    totals = shard.merge_crown(totals.to(peak.dtype) + peak, log=True)
    logs = path_sum(scores - totals.gather(1, group).clamp_(min=lowest), shard.plan)
    return logs.where(totals[:, :-1] == -math.inf, -math.inf)


def beliefs(scores: Tensor, shard: Shard, kind: str, may_end: Tensor | None) -> Beliefs:
    """From the local tree's scores; for `"flat"` those of nodes without a column are -inf.

    `may_end` [B, the run] conditions on a mask.
    """
    sound = (scores < math.inf).all(1, keepdim=True)
    if kind == "conditional":
        ends = _conditional_ends(scores, shard)
    else:
        ends = path_sum(scores, shard.plan) if kind == "hrn" else scores
    ends[:, : shard.height] = -math.inf
    if may_end is not None:
        ends[:, shard.height :].masked_fill_(~may_end, -math.inf)
    total = shard.wire.stack(ends.logsumexp(1, keepdim=True).where(sound, math.nan)).logsumexp(0)
    if kind == "hrn":
        total = torch.logaddexp(total, total.new_zeros(()))
    ends -= total.masked_fill(total == -math.inf, 0)
    return Beliefs(ends, shard.merge_crown(subtree_sum(ends.exp(), shard.plan)).clamp_(max=1), ~total.isnan())


def _best(logs: Tensor, sound: Tensor, shard: Shard, k: int) -> TopK:
    """The k largest of all ranks' `logs` [B, local nodes], off the spine."""
    logs = F.pad(logs[:, shard.height :].clamp(max=0), (0, k), value=-math.inf)
    # Value and id in one integer, so that ties go to the lowest id on whichever rank it lives.
    keys = logs.abs().float().view(torch.int32).long() << 32 | F.pad(shard.nodes[shard.height :], (0, k))
    keys, at = keys.topk(k, largest=False)
    keys, logs = (shard.wire.stack(part).permute(1, 0, 2).flatten(1) for part in (keys, logs.gather(1, at)))
    keys, at = keys.topk(k, largest=False)
    logs = logs.gather(1, at)
    return TopK((keys & LAST_ID).where((logs > -math.inf) & sound, -1), logs.exp().where(sound, math.nan))


def topk(known: Beliefs, shard: Shard, layout: Layout, k: int, rank: int) -> TopK:
    logs = known.log_ends if rank == CLASSES else known.marginals.log()
    return _best(logs.where(layout.answers(rank)[shard.nodes] % 2 == 1, -math.inf), known.sound, shard, k)


def decode(known: Beliefs, shard: Shard, layout: Layout, threshold: float | None) -> Prediction:
    if threshold is None:
        node = topk(known, shard, layout, 1, CLASSES).node
    else:
        reached = known.marginals >= threshold
        reached[:, : shard.height] = False
        alone = shard.merge_crown(subtree_sum(reached.float(), shard.plan)) == 1
        node = _best(known.marginals.log().where(reached & alone, -math.inf), known.sound, shard, 1).node

    path = layout.paths(node[:, 0])
    local = shard.local(layout.enter[path]).where(path >= 0, -1)
    prob = shard.wire.stack(known.marginals.gather(1, local.clamp(min=0)).where(local >= 0, 0)).sum(0)
    confidence = prob.gather(1, layout.plan.depths[node]).where(known.sound, math.nan)
    return Prediction(node[:, 0], confidence[:, 0], path, prob)
