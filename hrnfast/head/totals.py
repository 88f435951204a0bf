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

from hrnfast.head.layout import Columns, Layout
from hrnfast.head.schedule import dense_panels, packed_panels
from hrnfast.head.sweep import Sweep, run_sweep, uses_triton
from hrnfast.ops import path_sum
from hrnfast.ops.checks import wide


def _operand_dtype(weight: Tensor) -> torch.dtype:
    """The kernels multiply half-precision numbers into float32 sums; torch can only widen them first."""
    if not uses_triton(weight.device, weight.dtype):
        return wide(weight.dtype)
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
    bounds, dtype, bias = layout.spans[nodes], _operand_dtype(weight), bias.to(wide(weight.dtype))
    if columns.plan is not None:
        bias = path_sum(bias[None], columns.plan)[0]
    if columns.borrowed:
        bias = bias.masked_fill(columns.row_keys < 0, -math.inf)
    if uses_triton(weight.device, dtype) and len(features):
        from hrnfast.head.resident import resident_totals  # imports Triton

        return resident_totals(features.to(dtype), weight, bias, spread, bounds, columns)[:, None]
    bounds = torch.searchsorted(columns.keys, bounds.long(), out_int32=True)
    spread = None if spread is None else spread[columns.order]
    panels = dense_panels(features, len(weight))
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
    paths, families = layout.paths(nodes), layout.families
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
    totals = run_sweep(features, weight, bias.to(wide(weight.dtype)), sweep)

    result = totals.new_full((*paths.shape, 3), -math.inf)
    result[..., 0].masked_fill_(paths < 0, 0)  # below the label there is no contest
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

    `nodes` holds the labels. A row with -1 gets totals that mean nothing.
    """
    if kind == "conditional":
        return _sibling_totals(features, weight, bias, nodes, layout, columns, sparse)
    bias = weight.new_zeros(len(weight)) if bias is None else bias
    return _subtree_totals(features, weight, bias, nodes, layout, columns, spread)
