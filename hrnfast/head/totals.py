"""Each kind's loss as a contest between two sets of scores.

A label's marginal is a product of G terms inside / (inside + outside), each a sum of exp(score):

    "hrn"          G = 1: the label's subtree against all other nodes, on scores summed down the path
    "flat"         G = 1: the label's classes against all others
    "conditional"  G = D: each node on the label's path against its siblings

The sums of several processes' columns simply add, which is how a head is sharded.
"""

import math

import torch
from torch import Tensor

from hrnfast.head.layout import Columns, Layout, ancestors
from hrnfast.head.schedule import dense_panels, packed_panels
from hrnfast.head.sweep import Sweep, run_sweep, uses_triton
from hrnfast.ops import path_sum


def exact_dtype(weight: Tensor) -> torch.dtype:
    return torch.promote_types(weight.dtype, torch.float32)


def _operand_dtype(weight: Tensor) -> torch.dtype:
    """The kernels multiply half-precision numbers into float32 sums; torch can only widen them first."""
    if not uses_triton(weight.device, weight.dtype):
        return exact_dtype(weight)
    return torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else weight.dtype


def _subtree_totals(
    features: Tensor,
    weight: Tensor,
    bias: Tensor,
    nodes: Tensor,
    layout: Layout,
    columns: Columns,
    spread: Tensor | None,
) -> Tensor:
    keys = torch.zeros_like(nodes), layout.enter[nodes], layout.leave[nodes], torch.full_like(nodes, 1 << 62)
    bounds = torch.searchsorted(columns.keys, torch.stack(keys, 1), out_int32=True)
    bias, reserved = bias.to(exact_dtype(weight)), 16 * len(weight)
    if columns.tiles is not None and columns.plan is not None:
        bias = path_sum(bias[None], columns.plan)[0]
        reserved += 4 * len(columns.tiles.crown) * weight.shape[1]
    dtype = _operand_dtype(weight)
    panels = dense_panels(features, len(weight), dtype, reserved)
    spread = None if spread is None else spread[columns.order]
    sweep = Sweep(panels, bounds, columns.order, dtype, tiles=columns.tiles, spread=spread)
    return run_sweep(features, weight, bias.gather(0, columns.order), sweep)[:, None]


def _sibling_totals(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    nodes: Tensor,
    layout: Layout,
    columns: Columns,
    sparse: bool,
) -> Tensor:
    # Each step of each path, with its group as a run of this process's columns.
    paths, families = ancestors(nodes, layout.parents, layout.plan.depth), layout.families
    rows, steps = (paths >= 0).nonzero(as_tuple=True)
    node = paths[rows, steps]
    parent, place = layout.parents[node] % (layout.plan.size + 1), families.places[node]
    keys = families.offsets[parent], place, place + 1, families.offsets[parent + 1]
    runs = torch.searchsorted(columns.keys, torch.stack(keys, 1))

    # Sorted by size, the small groups that may share a block are neighbours.
    scale = len(weight) + 1
    codes, ranking = ((runs[:, 3] - runs[:, 0]) * scale + runs[:, 0]).sort(stable=True)
    codes, ranking = codes[held := codes >= scale], ranking[held]
    rows, steps, runs = rows[ranking], steps[ranking], runs[ranking]
    codes, group, counts = codes.unique_consecutive(return_inverse=True, return_counts=True)

    # Only these groups' columns are formed, packed end to end.
    sizes = codes // scale
    gaps = codes % scale - (sizes.cumsum(0) - sizes)
    skipped = gaps.repeat_interleave(sizes)
    order = columns.order[skipped + torch.arange(len(skipped), device=skipped.device)]
    panels = packed_panels(features, sizes.tolist(), counts.tolist())
    sweep = Sweep(
        panels, (runs - gaps[group, None]).int(), order, _operand_dtype(weight), rows=rows, sparse=sparse
    )
    bias = weight.new_zeros(len(order)) if bias is None else bias.gather(0, order, sparse_grad=sparse)
    totals = run_sweep(features, weight, bias.to(exact_dtype(weight)), sweep)

    result = totals.new_full((*paths.shape, 3), -math.inf)
    result[..., 0].masked_fill_(paths < 0, 0)  # above the top there is no contest
    return result.index_put((rows, steps), totals)


def row_totals(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    nodes: Tensor,
    layout: Layout,
    columns: Columns,
    kind: str,
    spread: Tensor | None = None,
    sparse: bool = False,
) -> Tensor:
    """[B, G, 3] over `columns`: log inside, log outside, and the scores' sum weighted by `spread`.

    `nodes` holds the labels, with -1 for a row that is ignored.
    """
    if kind == "conditional":
        return _sibling_totals(features, weight, bias, nodes, layout, columns, sparse)
    bias = weight.new_zeros(len(weight)) if bias is None else bias
    return _subtree_totals(features, weight, bias, nodes, layout, columns, spread)


def surprise(totals: Tensor, kind: str) -> tuple[Tensor, Tensor]:
    """-log marginal [B] and log(inside + outside) [B, G]. The first is +inf, with no gradient, for 0."""
    inside, outside = totals[..., 0], totals[..., 1]
    zero = totals.new_zeros(())
    if kind == "hrn":
        outside = torch.logaddexp(outside, zero)  # "none of these"
    impossible = (inside == -math.inf) & ~outside.isnan()
    finite = inside.masked_fill(impossible, 0)
    terms = torch.logaddexp(outside - finite, zero).masked_fill(impossible, math.inf)
    return terms.sum(1), torch.logaddexp(inside, outside.clamp(min=torch.finfo(totals.dtype).min))
