"""Adam for the sparse gradients of a `"conditional"` head."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hrnfast.head.schedule import MB


class RowAdam(torch.optim.SparseAdam):
    """``torch.optim.SparseAdam``, with the same arguments, state and result, several times faster.

    It updates a few rows at a time in cache, where torch builds a dozen tensors of the gradient's size.
    """

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    _update(parameter, parameter.grad, self.state[parameter], group)
        return loss


def _update(parameter: Tensor, gradient: Tensor, state: dict[str, Any], group: dict[str, Any]) -> None:
    if not gradient.is_sparse or gradient.sparse_dim() != 1:
        raise ValueError(
            "RowAdam needs gradients that are sparse by rows, as from TreeHead(..., sparse=True)"
        )
    if not (gradient._indices().diff() > 0).all():  # autograd forgets that a gradient is coalesced
        gradient = gradient.coalesce()
    if not state:
        state.update(step=0, exp_avg=torch.zeros_like(parameter), exp_avg_sq=torch.zeros_like(parameter))
    state["step"] += 1
    beta1, beta2 = group["betas"]
    rate = float(group["lr"]) * math.sqrt(1 - beta2 ** state["step"]) / (1 - beta1 ** state["step"])

    height = max(1, (MB // 4 if parameter.is_cpu else 32 * MB) // parameter.shape[1:].numel())
    for rows, values in zip(gradient._indices()[0].split(height), gradient._values().split(height)):
        mean = state["exp_avg"].index_select(0, rows).lerp_(values, 1 - beta1)
        square = (
            state["exp_avg_sq"].index_select(0, rows).mul_(beta2).addcmul_(values, values, value=1 - beta2)
        )
        state["exp_avg"].index_put_((rows,), mean)
        state["exp_avg_sq"].index_put_((rows,), square)
        moved = parameter.index_select(0, rows)
        moved.addcdiv_(mean, square.sqrt_().add_(group["eps"]), value=rate if group["maximize"] else -rate)
        parameter.index_put_((rows,), moved)
