"""The fused layer's one differentiable step: per-row totals of scores that are never held together.

Forward forms each block of scores and keeps only its totals (`hrnfast.kernels.softmax` defines them).
Backward forms the block again, turns it into its gradient and multiplies that out.
"""

import math
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from hrnfast.head import blocks
from hrnfast.head.layout import Tiles, inverse
from hrnfast.head.products import add_product, matmul
from hrnfast.head.schedule import MB, TILE, Panel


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


def uses_triton(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cuda" and dtype != torch.float64


def _backend(device: torch.device, dtype: torch.dtype) -> Any:
    if not uses_triton(device, dtype):
        return blocks
    from hrnfast.kernels import fold, softmax

    # The kernel adds to the crown with atomics, in no fixed order.
    unfold = blocks.unfold if torch.are_deterministic_algorithms_enabled() else fold.unfold
    return SimpleNamespace(
        add_totals=softmax.add_totals, score_gradient=softmax.score_gradient, fold=fold.fold, unfold=unfold
    )


def _columns(backend: Any, sweep: Sweep, weight: Tensor, panel: Panel) -> Tensor:
    if sweep.tiles is None:
        return weight.index_select(0, sweep.order[panel.start : panel.stop]).to(sweep.dtype)
    return backend.fold(weight, sweep.tiles, panel.start, panel.stop, sweep.dtype)


def _rows(sweep: Sweep, features: Tensor, block: slice) -> Tensor:
    x = features[block] if sweep.rows is None else features.index_select(0, sweep.rows[block])
    return x.to(sweep.dtype)


def _planes(sweep: Sweep, device: torch.device) -> int:
    """How many programs share a tile of rows, so that a small batch still fills the GPU."""
    if device.type != "cuda" or not sweep.panels:
        return 1
    programs = 2 * torch.cuda.get_device_properties(device).multi_processor_count
    row_tiles = -(-min(panel.height for panel in sweep.panels) // TILE)
    return max(1, min(programs // row_tiles, (1 << 19) // len(sweep.bounds)))


def _new_rows(weight: Tensor, count: int) -> Tensor:
    """Uninitialised rows like the weight's. NumPy asks for huge pages, ten times quicker to touch."""
    size = count * weight.shape[1] * weight.element_size()
    if not weight.is_cpu or size < 32 * MB:  # the allocator reuses smaller blocks
        return weight.new_empty(count, weight.shape[1])
    return torch.from_numpy(np.empty(size, np.uint8)).view(weight.dtype).view(count, -1)


class _WeightGradient:
    """Collects the panels' gradients into that of the weight."""

    def __init__(self, backend: Any, sweep: Sweep, weight: Tensor, exact: torch.dtype) -> None:
        self.backend, self.tiles, self.sparse, self.shape = backend, sweep.tiles, sweep.sparse, weight.shape
        self.to = sweep.order
        if sweep.sparse:
            self.touched, ranking = sweep.order.sort()
            self.to = inverse(ranking)
        size = len(self.to) if sweep.sparse else len(weight)
        self.values = _new_rows(weight, size)
        if not sweep.panels or size != len(self.to):
            self.values.zero_()
        if self.tiles is not None:
            self.crown = weight.new_zeros(len(self.tiles.crown), weight.shape[1], dtype=exact)

    def put(self, panel: Panel, gradient: Tensor) -> None:
        if self.tiles is None:
            self.values[self.to[panel.start : panel.stop]] = gradient.to(self.values.dtype)
        else:
            self.backend.unfold(gradient, self.tiles, panel.start, self.values, self.crown)

    def result(self) -> Tensor:
        if self.sparse:
            return torch.sparse_coo_tensor(
                self.touched[None], self.values, self.shape, is_coalesced=True, check_invariants=False
            )
        if self.tiles is not None:
            self.values.index_add_(0, self.tiles.crown, self.crown.to(self.values.dtype))
        return self.values


class _Totals(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, bias: Tensor, sweep: Sweep) -> Tensor:
        backend = _backend(features.device, sweep.dtype)
        planes = bias.new_full((_planes(sweep, features.device), len(sweep.bounds), 3), -math.inf)
        planes[..., 2] = 0
        with torch.autocast(features.device.type, enabled=False), torch.cuda.device_of(features):
            for panel in sweep.panels:
                w, columns = _columns(backend, sweep, weight, panel), slice(panel.start, panel.stop)
                spread = None if sweep.spread is None else sweep.spread[columns]
                for block in panel.blocks():
                    x, bounds = _rows(sweep, features, block), sweep.bounds[block]
                    backend.add_totals(planes[:, block], x, w, bias[columns], spread, bounds, panel.start)
        totals = torch.cat([planes[..., :2].logsumexp(0), planes[..., 2:].sum(0)], 1)
        ctx.save_for_backward(features, weight, bias, totals)
        ctx.sweep = sweep
        return totals

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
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
    backend, exact = _backend(features.device, sweep.dtype), bias.dtype
    # A million small probabilities underflow in float16 although their sum, an ancestor's gradient, does not.
    dtype = torch.bfloat16 if sweep.dtype == torch.float16 else sweep.dtype
    upstream = upstream.masked_fill(totals == -math.inf, 0).contiguous()
    # A row without gradient may hold anything, NaN included: blank it and give it no columns.
    idle = (upstream == 0).all(1, keepdim=True)
    bounds = sweep.bounds.masked_fill(idle, 0)

    added_once = len(sweep.panels) == 1 and sweep.rows is None and features.dtype == dtype
    grad_features = torch.zeros_like(features, dtype=dtype if added_once else exact) if for_features else None
    grad_weight = _WeightGradient(backend, sweep, weight, exact) if for_weight else None
    grad_bias = torch.zeros_like(bias)

    def visit(panel: Panel) -> None:
        w, columns = _columns(backend, sweep, weight, panel), slice(panel.start, panel.stop)
        spread = None if sweep.spread is None else sweep.spread[columns]
        several = panel.last - panel.first > panel.height
        grad_w = torch.zeros_like(w, dtype=exact) if several and for_weight else None
        for block in panel.blocks():
            x = _rows(sweep, features, block).masked_fill(idle[block], 0)
            operands = x, w, bias[columns], spread, bounds[block], panel.start, dtype
            gradient, sums = backend.score_gradient(totals[block], upstream[block], *operands)
            grad_bias[columns].add_(sums.sum(0))
            if grad_features is not None and sweep.rows is not None:
                grad_features.index_add_(0, sweep.rows[block], (gradient @ w.to(dtype)).to(exact))
            elif grad_features is not None:
                add_product(grad_features[block], gradient, w.to(dtype))
            if grad_w is not None:
                add_product(grad_w, gradient.T, x.to(dtype))
            elif for_weight:
                grad_w = matmul(gradient.T, x.to(dtype))
            del gradient, sums  # before the next block is allocated
        del w
        if grad_weight is not None and grad_w is not None:
            grad_weight.put(panel, grad_w.to(dtype))

    for panel in sweep.panels:
        visit(panel)
    return grad_features, None if grad_weight is None else grad_weight.result(), grad_bias


def run_sweep(features: Tensor, weight: Tensor, bias: Tensor, sweep: Sweep) -> Tensor:
    """Totals [P, 3] in the dtype of `bias`, which is in column order."""
    return _Totals.apply(features.contiguous(), weight.contiguous(), bias, sweep)
