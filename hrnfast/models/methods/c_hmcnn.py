"""C-HMCNN (Giunchiglia and Lukasiewicz 2020), from the paper's formulas."""

import math
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hrnfast.metrics.membership import membership
from hrnfast.models.method import Backbone, Schedule
from hrnfast.models.methods.levels import lineages, rows_of
from hrnfast.models.methods.per_node import ADAM, LabelSets, check_sizes, is_memory_bound, softplus_sum
from hrnfast.ops import subtree_max
from hrnfast.taxonomy.tree import Taxonomy


def max_constraint_loss(logits: Tensor, target: Tensor, taxonomy: Taxonomy, complete: bool = False) -> Tensor:
    """With h = sigmoid(logits) [B, N] and D(A) the subtree of A, the mean over rows and nodes of

        -y_A log(max over B in D(A) of y_B h_B) - (1 - y_A) log(1 - max over B in D(A) of h_B)

    `target` holds node ids, [B] or [B, K] padded with -1, and y closes them under ancestors. Nodes below a
    coarse label add nothing, unless the labels are `complete`.
    """
    member, settled = membership(target, taxonomy, complete)
    # An absent node has no present descendant, so one pass over the raw logits serves all of those.
    highest = subtree_max(logits, taxonomy.plan)
    if is_memory_bound(logits):
        absent = softplus_sum(highest.where(settled & ~member, -math.inf))
        total = absent + F.softplus(-_highest_present(logits, lineages(target, taxonomy))).sum()
    else:
        present = subtree_max(logits.where(member, -math.inf), taxonomy.plan)
        total = F.softplus(torch.where(member, -present, highest)).where(settled, 0).sum()
    return total / max(1, logits.numel())


def _highest_present(logits: Tensor, paths: Tensor) -> Tensor:
    """For each node on `paths` [B, K, D], once, the logit of its highest present descendant; else +inf."""
    nodes = paths.flatten(1)
    along = logits.gather(1, nodes.clamp_min(0)).view_as(paths).cummax(2).values.flatten(1)
    slot = torch.searchsorted(nodes.sort(1).values, nodes)  # the same wherever paths meet
    empty = torch.full_like(along, math.inf)
    return empty.scatter_reduce(1, slot, along.where(nodes >= 0, math.inf), "amax", include_self=False)


class CHMCNN(LabelSets):
    """A perceptron with a sigmoid for each node, whose output is the maximum over the node's subtree.

    Depth, dropout, optimiser and the constant rate are the paper's. Its batches of 4 at a rate of 1e-4 are
    slow on anything but small tables, so the default is batches of 64 at a higher rate.
    """

    name = "c-hmcnn"

    def __init__(
        self,
        taxonomy: Taxonomy,
        backbone: Backbone = "resnet50",
        pretrained: bool = True,
        hidden: int = 1000,
        layers: int = 2,
        dropout: float = 0.7,
        complete: bool = False,
    ) -> None:
        options = {"hidden": hidden, "layers": layers, "dropout": dropout, "complete": complete}
        check_sizes(hidden=hidden)
        super().__init__(taxonomy, backbone, pretrained, **options)
        self.complete = complete
        widths = [self.width, *[hidden] * layers]
        self.body = nn.Sequential(
            *(
                nn.Sequential(nn.Linear(width, hidden), nn.ReLU(), nn.Dropout(dropout))
                for width in widths[:-1]
            )
        )
        self.output = nn.Linear(widths[-1], len(taxonomy))

    def unconstrained(self, features: Tensor) -> Tensor:
        return self.output(self.body(self.standardise(features))).float()

    def logits(self, features: Tensor) -> Tensor:
        return subtree_max(self.unconstrained(features), self.taxonomy.plan)

    def loss(self, features: Tensor, target: Tensor) -> Tensor:
        return max_constraint_loss(self.unconstrained(features), target, self.taxonomy, self.complete)

    def node_rows(self) -> dict[str, Tensor]:
        return rows_of("output", torch.arange(len(self.taxonomy)))

    def schedule(self, frozen: bool) -> Schedule:
        return replace(ADAM, lr=3e-4, optimizer=partial(ADAM.optimizer, weight_decay=1e-5), decay=lambda _: 1)
