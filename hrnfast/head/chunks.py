"""Whole rows of scores, a few at a time, through the ordinary loss."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hrnfast.head.checks import refuse_second_derivative
from hrnfast.head.products import add_product, linear, matmul, zero_rows
from hrnfast.ops.checks import wide


@dataclass(frozen=True)
class Chunks:
    runs: list[slice]
    loss: Callable[[Tensor, slice], Tensor]  # of a run's scores: one a row or, if `summed`, their sum
    summed: bool
    ignored: Tensor  # [B]

    def scores(
        self, features: Tensor, weight: Tensor, bias: Tensor | None, run: slice
    ) -> tuple[Tensor, Tensor]:
        """The run's features and scores."""
        x = blanked(features[run], self.ignored[run])
        return x, linear(x, weight, bias)

    def joined(self, losses: list[Tensor]) -> Tensor:
        return torch.stack(losses).sum() if self.summed else torch.cat(losses)


def blanked(features: Tensor, ignored: Tensor) -> Tensor:
    """An ignored row's NaN would reach the weight's gradient, as 0 * NaN."""
    return features.masked_fill(ignored[:, None], 0)


def _loss_and_gradients(
    chunks: Chunks,
    upstream: Tensor | None,
    needs: tuple[bool, ...],
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
) -> tuple[Tensor, list[Tensor | None]]:
    grad_features = features.new_empty(features.shape) if needs[0] else None
    grad_weight = zero_rows(weight, len(weight)) if needs[1] else None
    grad_bias = weight.new_zeros(len(weight)) if needs[2] else None
    losses = []
    for run in chunks.runs:
        x, scores = chunks.scores(features, weight, bias, run)
        with torch.enable_grad():
            loss = chunks.loss(scores.requires_grad_(), run)
            weighted = loss if upstream is None else loss @ upstream[run]  # grad_outputs would import SymPy
        (gradient,) = torch.autograd.grad(weighted, scores)
        losses.append(loss.detach())
        if grad_features is not None:
            grad_features[run] = matmul(gradient, weight)
        if grad_weight is not None:
            add_product(grad_weight, gradient.T, x)
        if grad_bias is not None:
            grad_bias += gradient.sum(0)
        del scores, loss, weighted, gradient  # before the next are allocated
    return chunks.joined(losses), [grad_features, grad_weight, grad_bias]


class _ChunkedLoss(torch.autograd.Function):
    """A sum's gradient is known but for its scale, so forward forms it and saves a fourth product."""

    @staticmethod
    def forward(
        ctx: Any, features: Tensor, weight: Tensor, bias: Tensor | None, chunks: Chunks, training: bool
    ) -> Tensor:
        ctx.save_for_backward(features, weight, bias)
        ctx.chunks, ctx.ready = chunks, None
        with torch.autocast(features.device.type, enabled=False):
            if training and chunks.summed and any(ctx.needs_input_grad):
                loss, ctx.ready = _loss_and_gradients(
                    chunks, None, ctx.needs_input_grad, features, weight, bias
                )
                return loss
            runs = chunks.runs
            return chunks.joined(
                [chunks.loss(chunks.scores(features, weight, bias, run)[1], run) for run in runs]
            )

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        layer, summed, needs = ctx.saved_tensors, ctx.chunks.summed, ctx.needs_input_grad
        gradients, ctx.ready = ctx.ready, None  # they are handed over; a second backward forms them again
        if gradients is None:
            with torch.autocast(upstream.device.type, enabled=False):
                _, gradients = _loss_and_gradients(ctx.chunks, None if summed else upstream, needs, *layer)
        if summed:
            gradients = [None if gradient is None else gradient.mul_(upstream) for gradient in gradients]
        return *gradients, None, None


def chunked_loss(features: Tensor, weight: Tensor, bias: Tensor | None, chunks: Chunks) -> Tensor:
    dtype = wide(weight.dtype)  # many runs add to one gradient
    layer = features.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    return _ChunkedLoss.apply(*layer, chunks, torch.is_grad_enabled())
