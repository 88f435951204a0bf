"""What labels say of every node. Losses learn from it and metrics judge by it."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from hrnfast.ops import path_sum, subtree_sum

if TYPE_CHECKING:
    from hrnfast.taxonomy.tree import Taxonomy


def mask_of(nodes: Tensor, count: int) -> Tensor:
    """bool [B, count]: true at each row's `nodes` [B, ...]. -1 is padding."""
    mask = torch.zeros(len(nodes), count + 1, dtype=torch.bool, device=nodes.device)
    return mask.scatter_(1, nodes.flatten(1) + 1, True)[:, 1:]


def nodes_of(mask: Tensor) -> Tensor:
    """The inverse of `mask_of`: [B, K], with K at least 1."""
    rows, nodes = mask.nonzero(as_tuple=True)
    counts = rows.bincount(minlength=len(mask))
    filled = torch.arange(max([1, *counts.tolist()]), device=mask.device) < counts[:, None]
    return torch.full_like(filled, -1, dtype=torch.int64).masked_scatter_(filled, nodes)


def membership(target: Tensor, taxonomy: Taxonomy, complete: bool = False) -> tuple[Tensor, Tensor]:
    """Two bool [B, N]: whether a row belongs to each node, and whether its labels settle that.

    What lies below a coarse label is unsettled, and so is all of a row with no label, unless the labels are
    `complete`: then whatever is not labelled is absent.
    """
    labels = target[..., None].flatten(1)
    labelled = (any_label := labels.amax(1, keepdim=True)) >= 0
    labels = labels.where(labels >= 0, any_label.clamp_min(0))
    marks = torch.zeros(len(labels), len(taxonomy), device=labels.device)
    below = subtree_sum(marks.scatter_(1, labels, labelled.float().expand_as(labels)), taxonomy.plan)
    member = below.bool()
    if complete:
        return member, torch.ones_like(member)
    finest = marks.scatter_(1, labels, (below.gather(1, labels) == 1).float())
    return member, (member | ~path_sum(finest, taxonomy.plan).bool()) & labelled
