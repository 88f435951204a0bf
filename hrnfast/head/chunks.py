"""Whole rows of scores, a few at a time, through the ordinary loss and decoders."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from hrnfast.head.products import linear, matmul
from hrnfast.head.schedule import allowance

RowLoss = Callable[[Tensor, slice], Tensor]


def row_chunks(rows: int, columns: int, copies: int) -> list[slice]:
    """Runs of rows, at least one, such that `copies` of a run's float32 scores fit the allowance."""
    step = max(1, allowance(rows, columns, 4) // (4 * columns * copies))
    return [slice(first, first + step) for first in range(0, max(rows, 1), step)]


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, bias: Tensor | None, loss: RowLoss) -> Tensor:
        ctx.save_for_backward(features, weight, bias)
        ctx.loss, ctx.chunks = loss, row_chunks(len(features), len(weight), copies=3)
        with torch.autocast(features.device.type, enabled=False):
            return torch.cat([loss(linear(features[rows], weight, bias), rows) for rows in ctx.chunks])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        features, weight, bias = ctx.saved_tensors
        grad_features = torch.empty_like(features)
        grad_weight, grad_bias = torch.zeros_like(weight), weight.new_zeros(len(weight))
        with torch.autocast(features.device.type, enabled=False):
            for rows in ctx.chunks:
                scores = linear(features[rows], weight, bias).requires_grad_()
                with torch.enable_grad():
                    (gradient,) = torch.autograd.grad(ctx.loss(scores, rows), scores, upstream[rows])
                grad_features[rows] = matmul(gradient, weight)
                grad_weight.addmm_(gradient.T, features[rows])
                grad_bias += gradient.sum(0)
        return grad_features, grad_weight, None if bias is None else grad_bias, None


def chunked_loss(features: Tensor, weight: Tensor, bias: Tensor | None, loss: RowLoss) -> Tensor:
    """`loss(scores[rows], rows)` over all rows, with the scores formed again for the gradient."""
    dtype = torch.promote_types(weight.dtype, torch.float32)  # many chunks add to one gradient
    return _ChunkedLoss.apply(
        features.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype), loss
    )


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
