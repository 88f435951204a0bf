"""Label smoothing without the marginals.

The classes' weighted log-marginals add up to ``shares . scores - masses . log normalisers``:

    "hrn", "flat"  a leaf's log-marginal is its score less log Z, the one normaliser
    "conditional"  each node answers for the classes below it, and each family has a normaliser

A family that fits a block is settled there. Only one that is *split*, because it is wide or lies on several
processes, has totals of its own.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hrnfast.head.layout import Columns, Layout
from hrnfast.ops import subtree_sum

WIDE = 2048  # children


class Smoothing(NamedTuple):
    amount: float
    shares: Tensor  # one for each row of the weight
    masses: Tensor  # [K], of the normalisers, whose totals are the last K of a row's
    split: Tensor | None = None  # [K] the split families, as in `Layout.family_of`

    @classmethod
    def of(
        cls,
        amount: float,
        node_weight: Tensor | None,
        layout: Layout,
        columns: Columns,
        kind: str,
        dtype: torch.dtype,
    ) -> "Smoothing":
        """Unless `kind` is "conditional", the classes must be leaves."""
        plan = layout.plan
        shares = torch.zeros(plan.size, dtype=dtype, device=plan.device)
        weights = shares.new_ones(plan.width) if node_weight is None else node_weight[plan.classes]
        shares.index_add_(0, plan.classes, weights * (amount / plan.width))
        if kind != "conditional":
            return cls(amount, F.pad(shares[columns.nodes], (columns.borrowed, 0)), shares.sum()[None])
        below = subtree_sum(shares[None], plan)[0]
        split = layout.families.offsets.diff() > WIDE
        if columns.crown is not None:
            split[columns.crown] = True
        split = split.nonzero()[:, 0]
        masses = below.new_zeros(plan.size + 1).index_add_(0, layout.family_of, below)
        return cls(amount, below[columns.nodes], masses[split], split)

    def loss(self, totals: Tensor, kind: str) -> Tensor:
        """[B]: what the smoothing adds to each row's loss, from totals [B, G, 3]."""
        sides = totals[:, totals.shape[1] - len(self.masses) :, :2]
        logs = F.pad(sides, (0, int(kind == "hrn"))).logsumexp(2)  # "none of these"
        return (logs.masked_fill(logs == -math.inf, 0) * self.masses).sum(1) - totals[..., 2].sum(1)
