"""Whole rows of scores, a few at a time, through the ordinary loss."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hrnfast.head.checks import refuse_second_derivative
from hrnfast.head.products import add_product, autocast_dtype, linear, matmul, zero_rows
from hrnfast.ops.checks import wide


@dataclass(frozen=True)
class Chunks:
    runs: list[slice]
    loss: Callable[[Tensor, slice], Tensor]  # of a run's scores: one a row or, if `summed`, their sum
    summed: bool
    ignored: Tensor  # [B]


def blanked(features: Tensor, ignored: Tensor) -> Tensor:
    """An ignored row's NaN would reach the weight's gradient, as 0 * NaN."""
    return features.masked_fill(ignored[:, None], 0)


def _loss_and_gradients(
    chunks: Chunks,
    dtype: torch.dtype,
    needs: tuple[bool, ...],
    upstream: Tensor | None,
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
) -> tuple[Tensor, list[Tensor | None]]:
    """The gradients that `needs` asks for, of the three tensors. Products are formed in `dtype`."""
    sums = dtype if len(chunks.runs) == 1 and weight.dtype == dtype else wide(dtype)
    grad_features = features.new_empty(features.shape, dtype=sums) if needs[0] else None
    grad_weight = zero_rows(weight, len(weight), sums) if needs[1] else None
    grad_bias = weight.new_zeros(len(weight), dtype=sums) if needs[2] else None
    weight, bias = weight.to(dtype), None if bias is None else bias.to(dtype)
    # One tensor: a small one kept from each run would lodge in the freed scores, and the heap would grow.
    losses = weight.new_zeros(len(chunks.runs) if chunks.summed else len(features), dtype=wide(dtype))
    for number, run in enumerate(chunks.runs):
        x = blanked(features[run], chunks.ignored[run]).to(dtype)
        scores = linear(x, weight, bias).requires_grad_(any(needs))
        with torch.enable_grad():
            loss = chunks.loss(scores, run)
            weighted = loss if upstream is None else loss @ upstream[run]  # grad_outputs would import SymPy
        losses[number if chunks.summed else run] = loss.detach()
        gradient = torch.autograd.grad(weighted, scores)[0] if any(needs) else scores
        if grad_features is not None:
            grad_features[run] = matmul(gradient, weight)
        if grad_weight is not None:
            add_product(grad_weight, gradient.T, x)
        if grad_bias is not None:
            grad_bias += gradient.sum(0)
        del scores, loss, weighted, gradient  # before the next are allocated
    return losses.sum() if chunks.summed else losses, [grad_features, grad_weight, grad_bias]


class _ChunkedLoss(torch.autograd.Function):
    """A sum's gradient is known but for its scale, so forward forms it and saves a fourth product."""

    @staticmethod
    def forward(
        ctx: Any, features: Tensor, weight: Tensor, bias: Tensor | None, chunks: Chunks, training: bool
    ) -> Tensor:
        dtype = autocast_dtype(features) or weight.dtype
        if not weight.is_cpu or dtype != torch.bfloat16 or weight.dtype == torch.float64:
            dtype = wide(weight.dtype)  # in float16, the unscaled gradient would underflow
        early = training and chunks.summed
        needs = ctx.needs_input_grad if early else (False,) * 3
        with torch.autocast(features.device.type, enabled=False):
            loss, gradients = _loss_and_gradients(chunks, dtype, needs, None, features, weight, bias)
        ctx.save_for_backward(features, weight, bias)
        ctx.chunks, ctx.dtype, ctx.ready = chunks, dtype, gradients if early else None
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        layer, summed = ctx.saved_tensors, ctx.chunks.summed
        gradients, ctx.ready = ctx.ready, None  # they are handed over; a second backward forms them again
        if gradients is None:
            with torch.autocast(upstream.device.type, enabled=False):
                _, gradients = _loss_and_gradients(
                    ctx.chunks, ctx.dtype, ctx.needs_input_grad, None if summed else upstream, *layer
                )
        if summed:
            gradients = [None if gradient is None else gradient.mul_(upstream) for gradient in gradients]
        return *gradients, None, None


def chunked_loss(features: Tensor, weight: Tensor, bias: Tensor | None, chunks: Chunks) -> Tensor:
    return _ChunkedLoss.apply(features, weight, bias, chunks, torch.is_grad_enabled())
