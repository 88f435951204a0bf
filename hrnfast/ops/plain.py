"""The plain-torch backend: for devices without kernels, export, double backward and ``torch.func``."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch._C import _len_torch_dispatch_stack

from hrnfast.ops import plain_passes as passes
from hrnfast.ops.checks import wide
from hrnfast.ops.plain_passes import LOGSUMEXP, MAX, SUM, Reduction, masked
from hrnfast.taxonomy.families import groups_below
from hrnfast.taxonomy.plan import Plan


def tree_pass(values: Tensor, plan: Plan, name: str) -> Tensor:
    families, widened = plan.to(values.device).families, values.to(wide(values.dtype))
    if name == "path_sum":
        return passes.path_sum(widened, families).to(values.dtype)
    return passes.subtree_reduce(widened, families, SUM if name == "subtree_sum" else MAX).to(values.dtype)


def may_end(allow: Tensor, plan: Plan, run: Callable[[Tensor, Plan, str], Tensor] = tree_pass) -> Tensor:
    """[B, N]: an allowed class, or no class but above an allowed one. ``run`` is a backend's `tree_pass`."""
    own = passes.reduce_groups(allow.float(), plan.columns, SUM)
    no_class = torch.ones_like(plan.parents, dtype=own.dtype).index_fill(0, plan.classes, 0)
    return own + no_class * run(own, plan, "subtree_sum") > 0


def _log_ends(
    scores: Tensor, plan: Plan, kind: str, allow: Tensor | None, temperature: float = 1.0
) -> tuple[Tensor, Tensor]:
    """Log weights of ending at each node, [B, N], and at none, [B, 1], shifted to peak at 0.

    The second is NaN for a row that holds NaN or +inf.
    """
    scores = scores.to(wide(scores.dtype))
    scores = scores if temperature == 1 else scores / temperature
    sound = (scores < math.inf).to(scores.dtype).amin(1, keepdim=True) > 0
    if allow is not None:
        allow = allow.reshape(-1, plan.width)
    if kind == "flat":
        scores = scores if allow is None else masked(scores, allow)
        ends = passes.reduce_groups(scores, plan.columns, LOGSUMEXP)
    else:
        ends = (passes.path_sum if kind == "hrn" else passes.conditional_ends)(scores, plan.families)
        ends = ends if allow is None else masked(ends, may_end(allow, plan))
    shift = ends.detach().amax(1, keepdim=True).clamp(min=0 if kind == "hrn" else torch.finfo(ends.dtype).min)
    none = -shift if kind == "hrn" else torch.full_like(shift, -math.inf)
    return ends - shift, torch.where(sound, none, math.nan)


def _total(weights: Tensor, none: Tensor) -> Tensor:
    """[B, 1], and safe to divide by."""
    total = weights.sum(1, keepdim=True) + none.exp()
    return torch.where(total == 0, 1, total)


def _subtrees(weights: Tensor, plan: Plan, reduction: Reduction) -> tuple[Tensor, Tensor]:
    """Each node's mass and the forest's. One pass gives both, so a lone root's marginal is exactly 1."""
    below = passes.reduce_below_heads(weights, plan.families, reduction)
    return passes.with_heads(weights, below, plan.families), below[:, :1]


def _marginals(ends: Tensor, none: Tensor, plan: Plan) -> Tensor:
    mass, forest = _subtrees(ends.exp(), plan, SUM)
    return mass / _total(forest, none)


def marginals(scores: Tensor, plan: Plan, kind: str, allow: Tensor | None, log: bool) -> Tensor:
    plan = plan.to(scores.device)
    ends, none = _log_ends(scores, plan, kind, allow)
    if not log:
        return _marginals(ends, none, plan)
    mass, forest = _subtrees(ends, plan, LOGSUMEXP)
    total = passes.logsumexp(torch.cat([forest, none], 1), 1)[:, None]
    return torch.where((mass == -math.inf) & (none == none), -math.inf, mass - total)


def _check_targets(target: Tensor, size: int, ignore_index: int) -> None:
    """Raises as the CPU's kernels do. On a GPU or in a traced graph, such a row's loss is NaN instead."""
    traced = torch.compiler.is_compiling() or torch.jit.is_tracing() or _len_torch_dispatch_stack()
    if traced or not target.is_cpu:
        return
    target = torch.func.debug_unwrap(target)  # under vmap, the targets of all its calls
    wrong = (target != ignore_index) & ((target < 0) | (target >= size))
    if wrong.any():
        raise IndexError(f"target {int(target[wrong][0])} is out of range: the taxonomy has {size} nodes")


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
    _check_targets(target, plan.size, ignore_index)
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


def _stop(mass: Tensor, plan: Plan, threshold: float) -> tuple[Tensor, Tensor]:
    """The most probable node that reaches the threshold while no child does, and whether there is one."""

    def reaches(values: Tensor) -> Tensor:
        return (values >= threshold) & (values > 0)  # a tiny threshold rounds to 0

    families = plan.families
    if threshold > 0.5:  # those that reach it are one path
        keys = (mass >= threshold).to(mass.dtype) * (plan.depths + 1)
    else:
        passed_on = reaches(passes.reduce_groups(mass, families.members, MAX))
        heads = passes.padded(mass, 0).index_select(1, families.heads)
        keys = passes.with_heads(mass, masked(heads, ~passed_on), families)
    node = keys.argmax(1, keepdim=True)
    return node, reaches(keys.gather(1, node))


def decode(
    scores: Tensor, plan: Plan, kind: str, allow: Tensor | None, threshold: float, temperature: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """A threshold of 0 means none."""
    plan = plan.to(scores.device)
    ends, none = _log_ends(scores.detach(), plan, kind, allow, temperature)
    mass = _marginals(ends, none, plan)
    if threshold:
        node, found = _stop(mass, plan, threshold)
    else:
        keys = ends.index_select(1, plan.class_nodes)
        best = keys.argmax(1, keepdim=True)
        node, found = plan.class_nodes[best], keys.gather(1, best) > -math.inf
    steps = plan.depths[node] - torch.arange(plan.depth, device=node.device)
    path = passes.ancestors(node, plan.families).gather(1, steps.clamp(min=0))
    node, confidence = _answers(node, mass.gather(1, node), found, none)
    on_path = (steps >= 0) & (node >= 0)
    prob = torch.where(on_path, mass.gather(1, path), 0)
    return node[:, 0], confidence[:, 0], torch.where(on_path, path, -1), prob


def _rank_masses(ends: Tensor, plan: Plan, rank: int, exporting: bool) -> tuple[Tensor, Tensor]:
    """Some nodes, and the log weights of their subtrees; -inf for those of another rank."""
    if exporting:  # a table for this rank alone spares the graph a pass, but other tracers cannot build one
        nodes = (plan.rank_of == rank).nonzero()[:, 0]
        if len(nodes) and (groups := groups_below(nodes.numpy(), plan.enter.numpy(), plan.leave.numpy())):
            return nodes, passes.reduce_groups(ends, groups, LOGSUMEXP)[:, :-1]
    masses = masked(passes.subtree_reduce(ends, plan.families, LOGSUMEXP), plan.rank_of == rank)
    return torch.arange(plan.size, device=ends.device), masses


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
    ends, none = _log_ends(scores.detach(), plan, kind, allow, temperature)
    if rank < 0:
        nodes, keys = plan.class_nodes, ends.index_select(1, plan.class_nodes)
    else:
        nodes, keys = _rank_masses(ends, plan, rank, exporting)
    count = keys.shape[1]
    if k > count:
        columns = torch.arange(k, device=keys.device).clamp(max=count)
        keys = passes.padded(keys, -math.inf).index_select(1, columns)
    # ONNX's TopK gives ties to the lowest index; torch's does not.
    if exporting or torch.onnx.is_in_onnx_export():
        keys, best = keys.topk(k)
    else:
        keys, best = (part[:, :k] for part in keys.sort(dim=1, descending=True, stable=True))
    node = nodes[best.clamp(max=count - 1)]
    return _answers(node, (keys.exp() / _total(ends.exp(), none)).clamp(max=1), keys > -math.inf, none)
