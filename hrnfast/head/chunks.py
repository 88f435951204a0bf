"""Whole rows of scores, a few at a time, through the ordinary loss and decoders."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from hrnfast.head.products import linear, matmul
from hrnfast.head.schedule import row_chunks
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
    chunks: Chunks, upstream: Tensor | None, features: Tensor, weight: Tensor, bias: Tensor | None
) -> tuple[Tensor, list[Tensor]]:
    losses, gradients = (
        [],
        [torch.empty_like(features), torch.zeros_like(weight), weight.new_zeros(len(weight))],
    )
    for run in chunks.runs:
        x, scores = chunks.scores(features, weight, bias, run)
        with torch.enable_grad():
            loss = chunks.loss(scores.requires_grad_(), run)
        (gradient,) = torch.autograd.grad(loss, scores, None if upstream is None else upstream[run])
        losses.append(loss.detach())
        gradients[0][run] = matmul(gradient, weight)
        gradients[1].addmm_(gradient.T, x)
        gradients[2] += gradient.sum(0)
        del scores, loss, gradient  # before the next are allocated
    return chunks.joined(losses), gradients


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
                loss, ctx.ready = _loss_and_gradients(chunks, None, features, weight, bias)
                return loss
            runs = chunks.runs
            return chunks.joined(
                [chunks.loss(chunks.scores(features, weight, bias, run)[1], run) for run in runs]
            )

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (features, weight, bias), summed = ctx.saved_tensors, ctx.chunks.summed
        gradients, ctx.ready = ctx.ready, None  # they are handed over; a second backward forms them again
        if gradients is None:
            with torch.autocast(features.device.type, enabled=False):
                _, gradients = _loss_and_gradients(
                    ctx.chunks, None if summed else upstream, features, weight, bias
                )
        if summed:
            gradients = [gradient.mul_(upstream) for gradient in gradients]
        return *gradients[:2], None if bias is None else gradients[2], None, None


def chunked_loss(features: Tensor, weight: Tensor, bias: Tensor | None, chunks: Chunks) -> Tensor:
    dtype = wide(weight.dtype)  # many runs add to one gradient
    layer = features.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    return _ChunkedLoss.apply(*layer, chunks, torch.is_grad_enabled())


@torch.no_grad()
def chunked_answers(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    allow: Tensor | None,
    answer: Callable[[Tensor, Tensor | None], tuple[Tensor, ...]],
) -> list[Tensor]:
    """`answer(scores, allow)` over all rows, joined."""
    parts = [
        answer(
            linear(features[rows], weight, bias),
            allow if allow is None or allow.dim() == 1 else allow[rows],
        )
        for rows in row_chunks(len(features), len(weight), copies=1)
    ]
    return [torch.cat(field) for field in zip(*parts)]
