"""Totals over all columns on a GPU, where a launch costs too much to go panel by panel.

Weights that must first be summed down the paths, or narrowed, are staged whole in the memory that will
hold their gradient. Forward is then one launch. Backward cuts the longer side of the scores into runs,
and writes each run's gradient over the operand that it no longer needs.
"""

import itertools
from typing import Any

import torch
from torch import Tensor

from hrnfast.head.blocks import Block, gradient_dtype, merged, new_planes
from hrnfast.head.checks import refuse_second_derivative
from hrnfast.head.layout import Columns
from hrnfast.head.products import add_product, put_product
from hrnfast.head.schedule import long_runs
from hrnfast.kernels import fold, softmax
from hrnfast.ops import subtree_sum

SLAB = 32  # features that the deterministic route sums at a time


def _stage(weight: Tensor, columns: Columns, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """The weights that multiply the features, and the tensor like `weight` that they live in, if new."""
    if columns.tiles is None and weight.dtype == dtype:
        return weight, None
    room = torch.empty_like(weight)
    staged = room.view(dtype)[:, : weight.shape[1]]
    if columns.tiles is None:
        staged.copy_(weight)
    else:
        fold.fold(weight, columns.tiles, staged)
    return staged, room


def _unfold(gradient: Tensor, columns: Columns, dtype: torch.dtype) -> None:
    if columns.tiles is None or columns.plan is None:
        return
    if not torch.are_deterministic_algorithms_enabled():
        return fold.unfold(gradient, columns.tiles, dtype)
    for slab in gradient.split(SLAB, 1):
        slab.copy_(subtree_sum(slab.T, columns.plan).T)


def _multiply_out(
    whole: Block, totals: Tensor, upstream: Tensor, grad_x: Tensor | None, grad_w: Tensor | None
) -> Tensor:
    """Fills the two gradients, which may be the operands' own memory, and returns that of the bias."""
    tall, dtype = len(whole.x) > len(whole.w), gradient_dtype(whole.x.dtype)
    long, short = (whole.x, whole.w) if tall else (whole.w, whole.x)
    grad_long, grad_short = (grad_x, grad_w) if tall else (grad_w, grad_x)
    short = short.to(dtype)
    total = None if grad_short is None else torch.zeros_like(short, dtype=torch.float32)
    grad_bias = torch.zeros_like(whole.bias)
    for run in itertools.starmap(slice, itertools.pairwise(long_runs(whole.x, len(whole.w)))):
        if tall:
            gradient = softmax.score_gradient(whole.rows(run), totals[run], upstream[run], grad_bias, dtype)
        else:
            gradient = softmax.score_gradient(whole.columns(run), totals, upstream, grad_bias[run], dtype).T
        if total is not None:
            add_product(total, gradient.T, long[run].to(dtype))
        if grad_long is not None:
            put_product(grad_long[run], gradient, short)
        del gradient  # before the next is allocated
    if grad_short is not None and total is not None:
        grad_short.copy_(total)
    return grad_bias


class _Totals(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        spread: Tensor | None,
        bounds: Tensor,
        columns: Columns,
    ) -> Tensor:
        with torch.cuda.device_of(x):
            w, room = _stage(weight, columns, x.dtype)
            planes = new_planes(bias, softmax.planes_for(x, len(x), len(w)), len(x))
            softmax.add_totals(Block(x, w, bias, spread, bounds, keys=columns.row_keys), planes)
        totals = merged(planes)
        ctx.save_for_backward(x, weight, bias, spread, bounds, totals)
        ctx.columns, ctx.staged = columns, (w, room)
        return totals

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        (x, weight, bias, spread, bounds, totals), columns = ctx.saved_tensors, ctx.columns
        with torch.autocast(x.device.type, enabled=False), torch.cuda.device_of(x):
            w, room = ctx.staged or _stage(weight, columns, x.dtype)
            ctx.staged = None  # the gradient takes its place; a second backward stages again
            x = x.where(upstream.any(1, keepdim=True), 0)  # a row without gradient may hold NaN
            grad_x, grad_w = x if ctx.needs_input_grad[0] else None, None
            if ctx.needs_input_grad[1]:
                grad_w = torch.empty_like(weight) if room is None else room
            whole = Block(x, w, bias, spread, bounds, keys=columns.row_keys)
            grad_bias = _multiply_out(whole, totals, upstream.contiguous(), grad_x, grad_w)
            if grad_w is not None:
                _unfold(grad_w, columns, gradient_dtype(x.dtype))
        return grad_x, grad_w, grad_bias, None, None, None


def resident_totals(
    x: Tensor, weight: Tensor, bias: Tensor, spread: Tensor | None, bounds: Tensor, columns: Columns
) -> Tensor:
    """Totals [B, 3]. `bias` and `spread` follow the weight's rows, and `bounds` are keys."""
    return _Totals.apply(x.contiguous(), weight.contiguous(), bias.contiguous(), spread, bounds, columns)
