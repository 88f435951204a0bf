"""The base of every module that holds a taxonomy."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

from hrnfast.ops.checks import plan_of
from hrnfast.taxonomy.tree import Taxonomy


class TreeModule(nn.Module):
    """``.to()`` moves ``self.taxonomy`` along. Its tables are no buffers, so they keep their dtype and stay
    out of ``state_dict`` and of DDP's broadcasts."""

    def __init__(self, taxonomy: Taxonomy) -> None:
        super().__init__()
        plan_of(taxonomy)
        self.taxonomy = taxonomy

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        device = fn(torch.empty(0, device=self.taxonomy.plan.device)).device
        if device != self.taxonomy.plan.device and device.type != "meta":  # nothing comes back from meta
            self.taxonomy = self.taxonomy.to(device)
        return super()._apply(fn, recurse)
