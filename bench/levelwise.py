"""The baseline: the same arithmetic in careful torch, a level at a time.

It is given every advantage. Scores arrive already in breadth-first order and leave in it, so levels are
slices. It ignores NaN and removed nodes, and its loss works in probabilities, so it can underflow.
"""

from itertools import accumulate

import torch

from bench.trees import renumber
from hrnfast import Taxonomy


class Levelwise:
    def __init__(self, tax, device):
        order = (tax.depths * len(tax) + tax.plan.enter).argsort().numpy()
        self.tax = tax = Taxonomy.from_parents(renumber(tax.parents.numpy(), order))
        self.sizes = tax.depths.bincount().tolist()
        starts = [-1, *accumulate(self.sizes, initial=0)]
        self.ups = [(up - start).to(device) for up, start in zip(tax.parents.split(self.sizes), starts)]
        self.parents, self.leaves = tax.parents.to(device), tax.leaves.to(device)
        self.on_top = torch.where(self.parents < 0, torch.arange(len(tax), device=device), self.parents)

    def down(self, levels):
        for d in range(1, len(levels)):
            levels[d] = levels[d] + levels[d - 1].index_select(1, self.ups[d])
        return torch.cat(levels, 1)

    def up(self, ends):
        levels = list(ends.split(self.sizes, 1))
        for d in range(len(levels) - 1, 0, -1):
            levels[d - 1] = levels[d - 1].index_add(1, self.ups[d], levels[d])
        return torch.cat(levels, 1)

    def marginals(self, scores, kind):
        blank = scores.new_zeros(len(scores), len(self.parents) + (kind == "conditional"))
        if kind == "flat":
            return self.up(blank.index_copy(1, self.leaves, scores.softmax(1)))
        if kind == "conditional":
            family = self.parents + 1
            scores = scores - scores.detach().amax(1, keepdim=True)
            totals = blank.index_add(1, family, scores.exp()).index_select(1, family)
            return self.down(list((scores - totals.log()).split(self.sizes, 1))).exp()
        sums = self.down(list(scores.split(self.sizes, 1)))
        shift = sums.detach().amax(1, keepdim=True).clamp(min=0)
        weights = (sums - shift).exp()
        return self.up(weights) / (weights.sum(1, keepdim=True) + (-shift).exp())

    def loss(self, scores, target, kind):
        return -self.marginals(scores, kind).gather(1, target[:, None]).log().mean()

    def decode(self, scores, kind, threshold=None):
        """The node, and its path from the bottom up with the marginals along it."""
        p = self.marginals(scores, kind)
        if threshold is None:
            node = self.leaves[p.index_select(1, self.leaves).argmax(1)]
        else:  # above one half the nodes that qualify form one path, whose last is the deepest
            node = torch.where(p >= threshold, torch.arange(p.shape[1], device=p.device), 0).amax(1)
        path = [node]
        for _ in self.sizes[1:]:
            path.append(self.on_top[path[-1]])
        path = torch.stack(path, 1)
        return node, path, p.gather(1, path)
