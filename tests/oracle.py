"""The definitions, by listing every path in float64. No tree pass and no plan is used here."""

import math
from functools import lru_cache

import torch

FAR = -1e300  # stands for log 0 where autograd must not see an infinity


@lru_cache(maxsize=8)
def paths_of(parents):
    """Each node's path from the top, and the same as (end, through) pairs."""
    paths = []
    for node in range(len(parents)):
        path = [node]
        while parents[path[-1]] >= 0:
            path.append(parents[path[-1]])
        paths.append(path[::-1])
    end = torch.tensor([node for node, path in enumerate(paths) for _ in path])
    return paths, end, torch.tensor([node for path in paths for node in path])


def log_total(values, group, groups):
    """log(sum(exp(values))) over the columns of each group."""
    blank = values.new_full((len(values), groups), FAR)
    peak = blank.scatter_reduce(1, group.expand_as(values), values.detach(), "amax")
    total = torch.zeros_like(blank).index_add(1, group, (values - peak[:, group]).exp())
    return torch.where(peak > FAR, peak + total.clamp(min=0.5).log(), FAR)


class Oracle:
    def __init__(self, scores, tax, kind="hrn", allow=None):
        self.tax, parents, classes, n = tax, tax.parents.cpu(), tax.classes.cpu(), len(tax)
        self.paths, end, through = paths_of(tuple(parents.tolist()))
        x = scores.cpu().double().clamp(min=FAR)
        allow = None if allow is None else allow.cpu().expand(len(x), -1)
        if kind == "flat":
            weights = log_total(x if allow is None else x.masked_fill(~allow, FAR), classes, n)
        else:
            may_end = torch.ones_like(x, dtype=torch.bool)
            if kind == "conditional":
                families = log_total(x, parents + 1, n + 1)
                may_end = families[:, 1:] == FAR
                x = torch.where(x > FAR, x - families[:, parents + 1], FAR)
            if allow is not None:
                allowed = torch.zeros_like(x).index_add(1, classes, allow.double())
                below = torch.zeros_like(x).index_add(1, through, allowed[:, end])
                may_end = may_end & (torch.where(torch.isin(torch.arange(n), classes), allowed, below) > 0)
            weights = torch.zeros_like(x).index_add(1, end, x[:, through]).masked_fill(~may_end, FAR)
        none = x.new_full((len(x), 1), 0 if kind == "hrn" else FAR)
        total = torch.cat([weights, none], 1).logsumexp(1, keepdim=True)

        def normalised(values):
            return torch.where(values > FAR, values - total, -math.inf)

        self.log_ends = normalised(weights)
        self.log_marginals = normalised(log_total(weights[:, end].clamp(min=FAR), through, n))
        self.marginals = self.log_marginals.exp()

    def loss(self, target, weight=None, ignore_index=-100, reduction="mean", label_smoothing=0.0):
        classes = self.tax.classes.cpu()
        weight = torch.ones(len(self.tax)).double() if weight is None else weight.cpu().double()
        rows, total = [], 0
        for logs, label in zip(self.log_marginals, target.tolist()):
            row = logs[:0].sum()
            if label != ignore_index:
                total += weight[label]
                if label_smoothing < 1 and weight[label]:
                    row = row - (1 - label_smoothing) * weight[label] * logs[label]
                if label_smoothing:
                    row = row - label_smoothing * (weight[classes] * logs[classes]).mean()
            rows.append(logs[:0].sum() + math.inf if row.isinf() else row)
        rows = torch.stack(rows)
        if reduction == "mean":
            return rows.sum() / total if total else rows[:0].sum()
        return rows if reduction == "none" else rows.sum()

    def best(self, row, logs, candidates, k):
        logs = logs[row].tolist()
        ranked = sorted((-logs[node], node) for node in candidates if logs[node] > -math.inf)[:k]
        return [(node, math.exp(-key)) for key, node in ranked] + [(-1, 0.0)] * (k - len(ranked))

    def topk(self, k, rank=None):
        if rank is None:
            logs, candidates = self.log_ends, set(self.tax.classes.tolist())
        else:
            logs, candidates = self.log_marginals, (self.tax.rank_of == rank).nonzero()[:, 0].tolist()
        best = torch.tensor(
            [self.best(row, logs, candidates, k) for row in range(len(logs))], dtype=torch.double
        )
        return best[..., 0].long(), best[..., 1]

    def decode(self, threshold=None):
        if threshold is None:
            nodes = self.topk(1)[0][:, 0].tolist()
        else:
            parents, nodes = self.tax.parents.tolist(), []
            for row, marginals in enumerate(self.marginals):
                reached = set((marginals >= threshold).nonzero()[:, 0].tolist())
                frontier = reached - {parents[node] for node in reached}
                nodes.append(self.best(row, self.log_marginals, frontier, 1)[0][0])
        depth = max(map(len, self.paths))
        paths = [self.paths[node] if node >= 0 else [] for node in nodes]
        path = torch.tensor([path + [-1] * (depth - len(path)) for path in paths])
        node, padded = torch.tensor(nodes), torch.nn.functional.pad(self.marginals, (0, 1))
        return node, padded[torch.arange(len(node)), node], path, padded.gather(1, path % padded.shape[1])
