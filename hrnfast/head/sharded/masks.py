"""`allow` masks, of which each rank is sent the part that concerns its run."""

from typing import NamedTuple

import torch
from torch import Tensor

from hrnfast.head.layout import Layout, inverse
from hrnfast.head.schedule import row_chunks
from hrnfast.head.sharded.shard import Shard
from hrnfast.ops import plain
from hrnfast.ops.backends import backend_for


class Masks(NamedTuple):
    may_end: Tensor  # bool [all ranks' masks, the run]
    mask_of: Tensor  # [all ranks' rows]

    @classmethod
    def exchange(
        cls, allow: Tensor | None, given: list[int], rows: list[int], shard: Shard, layout: Layout
    ) -> "Masks":
        """Rank q has `rows[q]` rows and `given[q]` masks: one, one a row, or -1 for none."""
        runs = [run.flatten() for run in _may_end(allow, layout).byte().split(shard.lengths, 1)]
        counts, length = [abs(count) for count in given], shard.lengths[shard.wire.rank]
        sizes = [len(run) for run in runs], [count * length for count in counts]
        may_end = shard.wire.exchange(torch.cat(runs), *sizes).view(-1, length).bool()
        numbers = torch.arange(len(may_end), device=may_end.device).split(counts)
        return cls(may_end, torch.cat([own.expand(count) for own, count in zip(numbers, rows)]))

    def of(self, rows: slice) -> Tensor:
        return self.may_end[self.mask_of[rows]]


def _may_end(allow: Tensor | None, layout: Layout) -> Tensor:
    """bool [masks, N]: `plain.may_end`, in depth-first order."""
    plan = layout.plan
    if allow is None:
        return torch.ones(1, plan.size, dtype=torch.bool, device=plan.device)
    allow, run = torch.atleast_2d(allow), backend_for(allow).tree_pass
    parts = [plain.may_end(allow[rows], plan, run) for rows in row_chunks(len(allow), plan.size, copies=3)]
    return torch.cat(parts)[:, inverse(layout.enter)]
