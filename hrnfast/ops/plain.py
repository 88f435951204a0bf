"""The plain-torch backend: for devices without kernels, export, double backward and ``torch.func``."""

import math

import torch
from torch import Tensor

from hrnfast.ops import plain_passes as passes
from hrnfast.ops.plain_passes import LOGSUMEXP, MAX, SUM
from hrnfast.taxonomy.plan import Plan


def widen(scores: Tensor) -> Tensor:
    return scores if scores.dtype == torch.float64 else scores.float()


def tree_pass(values: Tensor, plan: Plan, name: str) -> Tensor:
    plan, wide = plan.to(values.device), widen(values)
    if name == "path_sum":
        return passes.path_sum(wide, plan).to(values.dtype)
    return passes.subtree_reduce(wide, plan, SUM if name == "subtree_sum" else MAX).to(values.dtype)


def _may_end(allow: Tensor, plan: Plan, dtype: torch.dtype) -> Tensor:
    """[B, N]: an allowed class, or no class but above an allowed one."""
    own = passes.reduce_groups(allow.to(dtype), plan.columns, MAX)  # -inf where no class
    return torch.where(own < 0, passes.subtree_reduce(own, plan, MAX), own) > 0


def _log_ends(scores: Tensor, plan: Plan, kind: str, allow: Tensor | None) -> tuple[Tensor, Tensor]:
    """Log weights of ending at each node, [B, N], and at none, [B, 1], shifted to peak at 0.

    The second is NaN for a row that holds NaN or +inf.
    """
    scores = widen(scores)
    sound = (scores < math.inf).to(scores.dtype).amin(1, keepdim=True) > 0
    if allow is not None:
        allow = allow.reshape(-1, plan.width)
    if kind == "flat":
        scores = scores if allow is None else torch.where(allow, scores, -math.inf)
        ends = passes.reduce_groups(scores, plan.columns, LOGSUMEXP)
    else:
        if kind == "conditional":
            scores, childless = passes.sibling_log_softmax(scores, plan)
            ends = torch.where(childless, passes.path_sum(scores, plan), -math.inf)
        else:
            ends = passes.path_sum(scores, plan)
        if allow is not None:
            ends = torch.where(_may_end(allow, plan, ends.dtype), ends, -math.inf)
    shift = ends.detach().amax(1, keepdim=True).clamp(min=0 if kind == "hrn" else torch.finfo(ends.dtype).min)
    none = -shift if kind == "hrn" else torch.full_like(shift, -math.inf)
    return ends - shift, torch.where(sound, none, math.nan)


def _total(weights: Tensor, none: Tensor) -> Tensor:
    """[B, 1], and safe to divide by."""
    total = weights.sum(1, keepdim=True) + none.exp()
    return torch.where(total == 0, 1, total)


def _top_level(mass: Tensor, plan: Plan) -> Tensor:
    """Totals are taken from these, so that no marginal passes 1 and a lone root has exactly 1."""
    return mass.index_select(1, plan.order[: plan.levels[0].size])


def _marginals(ends: Tensor, none: Tensor, plan: Plan) -> Tensor:
    mass = passes.subtree_reduce(ends.exp(), plan, SUM)
    return mass / _total(_top_level(mass, plan), none)


def marginals(scores: Tensor, plan: Plan, kind: str, allow: Tensor | None, log: bool) -> Tensor:
    plan = plan.to(scores.device)
    ends, none = _log_ends(scores, plan, kind, allow)
    if not log:
        return _marginals(ends, none, plan)
    mass = passes.subtree_reduce(ends, plan, LOGSUMEXP)
    total = passes.logsumexp(torch.cat([_top_level(mass, plan), none], 1))[:, None]
    return torch.where((mass == -math.inf) & (none == none), -math.inf, mass - total)


def loss(
    scores: Tensor,
    target: Tensor,
    plan: Plan,
    kind: str,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    smoothing: float,
) -> Tensor:
    plan = plan.to(scores.device)
    kept = target != ignore_index
    known = (target >= 0) & (target < plan.size)
    node = torch.where(known, target, 0)
    surprise = -marginals(torch.where(kept[:, None], scores, 0), plan, kind, None, log=True)
    weight = surprise.new_ones(plan.size) if weight is None else weight
    row_weight = torch.where(kept, weight[node], 0)

    def weighted(values: Tensor, by: Tensor) -> Tensor:
        return torch.where((by == 0) & values.isinf(), 0, values) * by

    rows = weighted(surprise.gather(1, node[:, None])[:, 0], (1 - smoothing) * row_weight)
    if smoothing:
        rows = rows + smoothing * weighted(surprise[:, plan.classes], weight[plan.classes]).mean(1)
    rows = torch.where(rows.isinf(), math.inf, rows)  # no gradient from an impossible target
    rows = torch.where(kept, rows * torch.where(known | ~kept, 1.0, math.nan), 0)
    if reduction != "mean":
        return rows if reduction == "none" else rows.sum()
    total = row_weight.sum()
    return torch.where(total == 0, 0, rows.sum() / torch.where(total == 0, 1, total))


def _answers(node: Tensor, prob: Tensor, found: Tensor, none: Tensor) -> tuple[Tensor, Tensor]:
    sound = none == none
    return torch.where(found & sound, node, -1), torch.where(sound, torch.where(found, prob, 0), math.nan)


def decode(
    scores: Tensor, plan: Plan, kind: str, allow: Tensor | None, threshold: float, temperature: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """A threshold of 0 means none."""
    plan = plan.to(scores.device)
    scores = widen(scores.detach())
    ends, none = _log_ends(scores if temperature == 1 else scores / temperature, plan, kind, allow)
    mass = _marginals(ends, none, plan)
    if threshold:
        reached = (mass >= threshold) & (mass > 0)
        alone = passes.reduce_groups(reached.to(mass.dtype), plan.families, SUM)[:, 1:] == 0
        keys = torch.where(reached & alone, mass, -math.inf)
        node = best = keys.argmax(1, keepdim=True)
    else:
        keys = ends.index_select(1, plan.class_nodes)
        best = keys.argmax(1, keepdim=True)
        node = plan.class_nodes[best]
    node, confidence = _answers(node, mass.gather(1, node), keys.gather(1, best) > -math.inf, none)

    upwards = [node.clamp(min=0)]
    for _ in range(plan.depth - 1):
        upwards.append(plan.parents[upwards[-1]].clamp(min=0))
    steps = plan.depths[upwards[0]] - torch.arange(plan.depth, device=node.device)
    path = torch.cat(upwards, 1).gather(1, steps.clamp(min=0))
    on_path = (steps >= 0) & (node >= 0)
    prob = torch.where(on_path, mass.gather(1, path), 0)
    return node[:, 0], confidence[:, 0], torch.where(on_path, path, -1), prob


def topk(
    scores: Tensor,
    plan: Plan,
    kind: str,
    allow: Tensor | None,
    k: int,
    rank: int,
    temperature: float,
    exporting: bool = False,
) -> tuple[Tensor, Tensor]:
    """A rank of -1 means the classes."""
    plan = plan.to(scores.device)
    scores = widen(scores.detach())
    ends, none = _log_ends(scores if temperature == 1 else scores / temperature, plan, kind, allow)
    if rank < 0:
        keys = ends.index_select(1, plan.class_nodes)
    else:
        keys = torch.where(plan.rank_of == rank, passes.subtree_reduce(ends, plan, LOGSUMEXP), -math.inf)
    count = keys.shape[1]
    if k > count:
        blank = torch.full_like(keys[:, :1], -math.inf)
        keys = torch.cat([keys, blank.index_select(1, plan.order.new_zeros(k - count))], 1)
    # ONNX's TopK gives ties to the lowest index; torch's does not.
    if exporting or torch.onnx.is_in_onnx_export():
        keys, best = keys.topk(k)
    else:
        keys, best = (part[:, :k] for part in keys.sort(dim=1, descending=True, stable=True))
    node = plan.class_nodes[best.clamp(max=count - 1)] if rank < 0 else best
    return _answers(node, (keys.exp() / _total(ends.exp(), none)).clamp(max=1), keys > -math.inf, none)
