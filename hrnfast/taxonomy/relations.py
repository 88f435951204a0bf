"""How batches of nodes stand to one another: the questions that judging an answer asks of a tree."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from hrnfast.taxonomy.tree import Taxonomy

IGNORE_INDEX = -100


class Relations:
    """A taxonomy's tables with one more entry, so that node -1 is the unnamed root above every node.

    "No answer" and padding are then ordinary nodes, which claim nothing and contradict nothing.
    """

    def __init__(self, taxonomy: Taxonomy) -> None:
        def rooted(table: Tensor, root: int) -> Tensor:
            return torch.cat([table.long(), table.new_full([1], root, dtype=torch.int64)])

        self.size, self.depth, self.ranks = len(taxonomy), taxonomy.depth, len(taxonomy.ranks)
        self.parents = rooted(taxonomy.parents, -1)
        self.depths = rooted(taxonomy.depths, -1)
        self.rank_of = rooted(taxonomy.rank_of, -1)
        self.enter = rooted(taxonomy.plan.enter, -1)
        self.leave = rooted(taxonomy.plan.leave, self.size)
        self.is_leaf = self.leave - self.enter == 1

    def checked(self, nodes: Tensor, name: str) -> Tensor:
        """``nodes`` as int64 on this device, with the losses' ignore index turned into -1."""
        nodes = torch.as_tensor(nodes, device=self.parents.device)
        if nodes.is_floating_point() or nodes.dtype == torch.bool:
            raise TypeError(f"{name} must hold node ids, not {nodes.dtype}")
        nodes = nodes.long()
        nodes = nodes.masked_fill(nodes == IGNORE_INDEX, -1)
        if len(stray := nodes[(nodes < -1) | (nodes >= self.size)]):
            raise IndexError(f"{name} holds {int(stray[0])}, but node ids run from 0 to {self.size - 1}")
        return nodes

    def contains(self, ancestor: Tensor, node: Tensor) -> Tensor:
        """Whether ``node`` is ``ancestor`` or lies below it. The two broadcast."""
        position = self.enter[node]
        return (self.enter[ancestor] <= position) & (position < self.leave[ancestor])

    def contradicts(self, node: Tensor, label: Tensor) -> Tensor:
        """Whether ``node`` is known to be wrong: neither on the path to ``label`` nor below it."""
        return (self.leave[node] <= self.enter[label]) | (self.leave[label] <= self.enter[node])

    def lineages(self, nodes: Tensor) -> Tensor:
        """[..., D]: each node, its parent, and so on upward, then -1."""
        if self.depth > 16 and self.size < 256 * self.depth:
            # On a slender tree, squaring the parent table costs less than a call for each level.
            upward, jump = nodes[..., None], self.parents
            while (missing := self.depth - upward.shape[-1]) > 0:
                upward, jump = torch.cat([upward, jump[upward[..., :missing]]], -1), jump[jump]
            return upward
        steps = [nodes]
        for _ in range(self.depth - 1):
            steps.append(self.parents[steps[-1]])
        return torch.stack(steps, -1)

    def by_rank(self, paths: Tensor, values: Tensor | None = None) -> Tensor:
        """[B, R]: the node of each rank on ``paths`` [B, D], or its entry in ``values``; -1 for none."""
        values = paths if values is None else values
        table = values.new_full([len(paths), self.ranks + 1], -1)
        return table.scatter_(1, self.rank_of[paths] + 1, values)[:, 1:]
