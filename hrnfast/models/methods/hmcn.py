"""HMCN-F (Wehrmann, Cerri and Barros 2018)."""

import math
from dataclasses import replace

import torch
from torch import Tensor, nn

from hrnfast.metrics.membership import membership
from hrnfast.models.method import Backbone, Schedule
from hrnfast.models.methods.levels import Levels, rows_of
from hrnfast.models.methods.per_node import ADAM, LabelSets, check_sizes, logit, softplus_sum
from hrnfast.taxonomy.tree import Taxonomy


def _answer(local: Tensor, overall: Tensor) -> Tensor:
    return (local.sigmoid() + overall.sigmoid()).div_(2)


class HMCN(LabelSets):
    """A global flow A_l = ReLU(W_l [A_{l-1}; x]) with a local output at each level, then a global one.

    The answer is the mean of the local and the global sigmoids. The loss is the binary cross-entropy of both,
    plus `violation` times the sum over edges of max(0, p_child - p_parent)^2.

    Width 384, dropout 0.6 and Adam could not be checked against the paper. The violation weight, the schedule
    (chosen on held-out CUB features) and leaving nodes below a coarse label out of the loss are our choices.
    """

    name = "hmcn"

    def __init__(
        self,
        taxonomy: Taxonomy,
        backbone: Backbone = "resnet50",
        pretrained: bool = True,
        hidden: int = 384,
        dropout: float = 0.6,
        violation: float = 0.1,
        complete: bool = False,
    ) -> None:
        options = {"hidden": hidden, "dropout": dropout, "violation": violation, "complete": complete}
        check_sizes(hidden=hidden)
        super().__init__(taxonomy, backbone, pretrained, **options)
        self.violation, self.complete = violation, complete
        self.levels = Levels(taxonomy)

        def layer(width: int) -> nn.Module:
            return nn.Sequential(
                nn.Linear(width, hidden), nn.ReLU(), nn.BatchNorm1d(hidden), nn.Dropout(dropout)
            )

        self.flow = nn.ModuleList(layer(self.width + hidden * (depth > 0)) for depth in range(taxonomy.depth))
        self.local = nn.ModuleList(
            nn.Sequential(nn.Linear(hidden, hidden), nn.ReLU(), nn.Linear(hidden, size))
            for size in self.levels.sizes
        )
        self.output = nn.Linear(hidden, len(taxonomy))

    def both_logits(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """[B, N] twice: the local outputs, and the global one."""
        x = joined = self.standardise(features)
        levels = []
        for layer, local in zip(self.flow, self.local):
            activation = layer(joined)
            levels.append(local(activation))
            joined = torch.cat([activation, x], 1)
        return self.levels.join(levels).float(), self.output(activation).float()

    def logits(self, features: Tensor) -> Tensor:
        return logit(self.node_scores(features))

    def node_scores(self, features: Tensor) -> Tensor:
        return _answer(*self.both_logits(features))

    def loss(self, features: Tensor, target: Tensor) -> Tensor:
        member, settled = membership(target, self.taxonomy, self.complete)
        (local, overall), parents = self.both_logits(features), self.taxonomy.parents
        # Signs and offsets, because on a CPU arithmetic is several times faster than `where`.
        sign, offset = 1 - 2.0 * member, torch.where(settled, 0, -math.inf)
        entropy = softplus_sum(offset.addcmul(local, sign)) + softplus_sum(offset.addcmul(overall, sign))
        p = _answer(local, overall)
        above = parents.where(parents >= 0, torch.arange(len(parents), device=parents.device))
        excess = (p - p.gather(1, above.expand_as(p))).relu_().square().sum()
        return (entropy + self.violation * excess) / max(1, member.numel())

    def node_rows(self) -> dict[str, Tensor]:
        return self.levels.rows("local.{}.2") | rows_of("output", torch.arange(len(self.taxonomy)))

    def schedule(self, frozen: bool) -> Schedule:
        return replace(ADAM, lr=5e-3, trunk_lr=0.02)
