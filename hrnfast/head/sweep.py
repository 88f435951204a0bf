"""Per-row totals of scores that are never held together, panel by panel.

Forward forms each block of scores and keeps only its totals (`hrnfast.kernels.softmax` defines them).
Backward forms the block again, turns it into its gradient and multiplies that out.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hrnfast.head import blocks
from hrnfast.head.blocks import Block
from hrnfast.head.checks import refuse_second_derivative
from hrnfast.head.layout import Tiles, inverse
from hrnfast.head.products import add_product, matmul, zero_rows
from hrnfast.head.schedule import MB, Panel


@dataclass(frozen=True)
class Sweep:
    """Which scores to form: column j is `weight[order[j]]` or, given `tiles`, its sum down the path."""

    panels: list[Panel]
    bounds: Tensor  # [P, 4] int32
    order: Tensor
    dtype: torch.dtype  # of the products' operands
    tiles: Tiles | None = None
    rows: Tensor | None = None  # [P] rows of the features, where one serves several times
    spread: Tensor | None = None
    sparse: bool = False
    backend: Any = blocks  # or `hrnfast.kernels.softmax`


def _columns(
    sweep: Sweep, weight: Tensor, bias: Tensor, panel: Panel
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The panel's weights, bias and spread."""
    run = slice(panel.start, panel.stop)
    if sweep.tiles is None:
        w = weight.index_select(0, sweep.order[run]).to(sweep.dtype)
    else:
        w = blocks.fold(weight, sweep.tiles, panel.start, panel.stop, sweep.dtype)
    return w, bias[run], None if sweep.spread is None else sweep.spread[run]


def _rows(sweep: Sweep, features: Tensor, run: slice) -> Tensor:
    x = features[run] if sweep.rows is None else features.index_select(0, sweep.rows[run])
    return x.to(sweep.dtype)


class _WeightGradient:
    """Collects the panels' gradients into that of the weight."""

    def __init__(self, sweep: Sweep, weight: Tensor, exact: torch.dtype) -> None:
        self.tiles, self.sparse, self.shape = sweep.tiles, sweep.sparse, weight.shape
        self.to = sweep.order
        if sweep.sparse:
            self.touched, ranking = sweep.order.sort()
            self.to = inverse(ranking)
        self.values = zero_rows(weight, len(self.to) if sweep.sparse else len(weight), weight.dtype)
        if self.tiles is not None:
            self.crown = weight.new_zeros(len(self.tiles.crown), weight.shape[1], dtype=exact)

    def put(self, panel: Panel, gradient: Tensor) -> None:
        if self.tiles is None:
            self.values[self.to[panel.start : panel.stop]] = gradient.to(self.values.dtype)
        else:
            blocks.unfold(gradient, self.tiles, panel.start, self.values, self.crown)

    def result(self) -> Tensor:
        if self.sparse:
            with torch.sparse.check_sparse_tensor_invariants(False):  # torch 2.11 warns if nobody chose
                return torch.sparse_coo_tensor(self.touched[None], self.values, self.shape, is_coalesced=True)
        if self.tiles is not None:
            self.values.index_add_(0, self.tiles.crown, self.crown.to(self.values.dtype))
        return self.values


class _Totals(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, bias: Tensor, sweep: Sweep) -> Tensor:
        backend, rows = sweep.backend, len(sweep.bounds)
        sizes = ((panel.height, panel.stop - panel.start) for panel in sweep.panels)
        count = max((backend.planes_for(features, *size) for size in sizes), default=1)
        planes = blocks.new_planes(bias, min(count, 1 + MB // (rows + 1)), rows)
        with torch.autocast(features.device.type, enabled=False), torch.cuda.device_of(features):
            for panel in sweep.panels:
                columns = _columns(sweep, weight, bias, panel)
                for run in panel.runs():
                    x = _rows(sweep, features, run)
                    block = Block(x, *columns, sweep.bounds[run], panel.start, family=panel.family)
                    backend.add_totals(block, planes[:, run])
        totals = blocks.merged(planes)
        ctx.save_for_backward(features, weight, bias, totals)
        ctx.sweep = sweep
        return totals

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        features = ctx.saved_tensors[0]
        with torch.autocast(features.device.type, enabled=False), torch.cuda.device_of(features):
            return *_gradients(ctx.sweep, upstream, *ctx.saved_tensors, *ctx.needs_input_grad[:2]), None


def _gradients(
    sweep: Sweep,
    upstream: Tensor,
    features: Tensor,
    weight: Tensor,
    bias: Tensor,
    totals: Tensor,
    for_features: bool,
    for_weight: bool,
) -> tuple[Tensor | None, Tensor | None, Tensor]:
    backend, exact = sweep.backend, bias.dtype
    dtype = blocks.gradient_dtype(sweep.dtype)
    upstream = upstream.masked_fill(totals == -math.inf, 0).contiguous()
    # A row without gradient may hold anything, NaN included: blank it and give it no columns.
    idle = (upstream == 0).all(1, keepdim=True)
    bounds = sweep.bounds.masked_fill(idle, 0)

    grad_features = torch.zeros_like(features, dtype=exact) if for_features else None
    grad_weight = _WeightGradient(sweep, weight, exact) if for_weight else None
    grad_bias = torch.zeros_like(bias)

    def visit(panel: Panel) -> None:
        columns, runs = _columns(sweep, weight, bias, panel), panel.runs()
        w = columns[0].to(dtype)
        grad_w = torch.zeros_like(w, dtype=exact) if len(runs) > 1 and for_weight else None
        for run in runs:
            x = _rows(sweep, features, run).masked_fill(idle[run], 0)
            block = Block(x, *columns, bounds[run], panel.start, family=panel.family)
            sums = grad_bias[panel.start : panel.stop]
            gradient = backend.score_gradient(block, totals[run], upstream[run], sums, dtype)
            if grad_features is not None and sweep.rows is not None:
                grad_features.index_add_(0, sweep.rows[run], (gradient @ w).to(exact))
            elif grad_features is not None:
                add_product(grad_features[run], gradient, w)
            if grad_w is not None:
                add_product(grad_w, gradient.T, x.to(dtype))
            elif for_weight:
                grad_w = matmul(gradient.T, x.to(dtype))
        if grad_weight is not None and grad_w is not None:
            grad_weight.put(panel, grad_w)

    for panel in sweep.panels:
        visit(panel)
    return grad_features, None if grad_weight is None else grad_weight.result(), grad_bias


def run_sweep(features: Tensor, weight: Tensor, bias: Tensor, sweep: Sweep) -> Tensor:
    """Totals [P, 3] in the dtype of `bias`, which is in column order."""
    return _Totals.apply(features.contiguous(), weight.contiguous(), bias, sweep)
