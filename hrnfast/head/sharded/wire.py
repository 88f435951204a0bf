"""All that ranks say to each other, as one differentiable all-to-all."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, wire: "Wire", sent: list[int], received: list[int], scale: float
    ) -> Tensor:
        ctx.back = wire, received, sent, scale
        result = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(result, rows.contiguous(), received, sent, group=wire.group)
        wire.bytes_sent += (sum(sent) - sent[wire.rank]) * rows.shape[1:].numel() * rows.element_size()
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        wire, sent, received, scale = ctx.back
        return wire.exchange(upstream * scale, sent, received), None, None, None, None


class Wire:
    """One rank's end of a process group. It counts the bytes that it sends to others."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group, self.rank, self.world = group, group.rank(), group.size()
        self.bytes_sent = 0

    def exchange(self, rows: Tensor, sent: list[int], received: list[int], scale: float = 1.0) -> Tensor:
        """Sends `sent[q]` rows to each rank q and joins what comes. `scale` multiplies the gradient."""
        return _Exchange.apply(rows, self, sent, received, scale)

    def gather(self, rows: Tensor, counts: list[int], scale: float = 1.0) -> Tensor:
        """Every rank's rows, joined; rank q has `counts[q]`."""
        return self.exchange(torch.cat([rows] * self.world), [len(rows)] * self.world, counts, scale)

    def stack(self, values: Tensor) -> Tensor:
        """[world, ...]: every rank's tensor of this same shape."""
        return self.gather(values[None], [1] * self.world)
