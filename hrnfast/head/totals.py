"""Each kind's loss as a contest between two sets of scores.

A label's marginal is a product of G terms inside / (inside + outside), each a sum of exp(score):

    "hrn"          G = 1: the label's subtree against all other nodes, on scores summed down the path
    "flat"         G = 1: the label's classes against all others
    "conditional"  G = D: each node on the label's path against its siblings

The sums of several processes' columns simply add, which is how a head is sharded.
"""

import math
from importlib import import_module

import torch
import torch.nn.functional as F
from torch import Tensor

from hrnfast.head import blocks
from hrnfast.head.layout import Columns, Layout
from hrnfast.head.products import autocast_dtype
from hrnfast.head.schedule import dense_panels, family_panels, packed_panels
from hrnfast.head.smoothing import Smoothing
from hrnfast.head.sweep import Sweep, run_sweep
from hrnfast.ops import path_sum
from hrnfast.ops.checks import wide


def uses_triton(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cuda" and dtype != torch.float64


def _operand_dtype(weight: Tensor) -> torch.dtype:
    """The kernels multiply half-precision numbers into float32 sums; torch can only widen them first."""
    if not uses_triton(weight.device, weight.dtype):
        return wide(weight.dtype)
    return autocast_dtype(weight) or weight.dtype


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
    bounds, dtype = (runs - gaps[group, None]).int(), _operand_dtype(weight)
    backend = import_module("hrnfast.kernels.softmax") if uses_triton(weight.device, dtype) else blocks
    sweep = Sweep(panels, bounds, order, dtype, rows=rows, sparse=sparse, backend=backend)
    bias = weight.new_zeros(len(order)) if bias is None else bias.gather(0, order, sparse_grad=sparse)
    totals = run_sweep(features, weight, bias.to(wide(weight.dtype)), sweep)

    result = blocks.new_planes(totals, *paths.shape)
    result[..., 0].masked_fill_(paths < 0, 0)  # below the label there is no contest
    return result.index_put((rows, steps), totals)


def _family_totals(
    features: Tensor, weight: Tensor, bias: Tensor, layout: Layout, columns: Columns, smoothing: Smoothing
) -> Tensor:
    """[B, 1 + K, 3]: the whole families' part of the smoothing, then each split family's totals."""
    split, size, dtype = smoothing.split, layout.plan.size, wide(weight.dtype)
    assert split is not None
    # Sorted by these, whole families of one size are neighbours, and the split ones come last.
    codes = layout.families.offsets.diff().long().index_put_((split,), size + 1 + split)
    codes, ranking = codes[layout.family_of[columns.nodes][columns.order]].sort(stable=True)
    order, edges = (
        columns.order[ranking],
        torch.searchsorted(codes, size + 1 + F.pad(split, (0, 1), value=size + 1)),
    )
    sizes, counts = codes[: edges[0]].unique_consecutive(return_counts=True)
    panels = family_panels(features, sizes.tolist(), (counts // sizes).tolist(), edges.diff().tolist())

    rows = torch.arange(len(features), device=order.device).repeat(len(edges))
    bounds = order.new_tensor([0, 0, len(order), len(order)]).int().expand(len(rows), 4)  # all is inside
    sweep = Sweep(panels, bounds, order, dtype, rows=rows, spread=smoothing.shares[order])
    totals = run_sweep(features, weight, bias.gather(0, order).to(dtype), sweep)
    return totals.unflatten(0, (len(edges), len(features))).transpose(0, 1)


def row_totals(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    nodes: Tensor,
    layout: Layout,
    columns: Columns,
    kind: str,
    smoothing: Smoothing | None = None,
    sparse: bool = False,
) -> Tensor:
    """[B, G, 3] over `columns`: log inside, log outside, and the scores' sum weighted by the smoothing.

    `nodes` holds the labels. A row with -1 gets totals that mean nothing.
    """
    if kind == "conditional" and smoothing is None:
        return _sibling_totals(features, weight, bias, nodes, layout, columns, sparse)
    bias = weight.new_zeros(len(weight)) if bias is None else bias
    if kind == "conditional" and smoothing is not None:
        # The paths' sparse gradient is added to the families' dense one, in place.
        paths = _sibling_totals(features, weight, bias, nodes, layout, columns, sparse=True)
        return torch.cat([paths, _family_totals(features, weight, bias, layout, columns, smoothing)], 1)
    spread = None if smoothing is None else smoothing.shares
    return _subtree_totals(features, weight, bias, nodes, layout, columns, spread)
