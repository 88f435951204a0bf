"""HMCN-F (Wehrmann, Cerri and Barros 2018)."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hrnfast.metrics.membership import membership
from hrnfast.models.method import Backbone, Schedule
from hrnfast.models.methods.levels import Levels, rows_of
from hrnfast.models.methods.per_node import FEWEST_STEPS, LabelSets, check_sizes, logit
from hrnfast.taxonomy.tree import Taxonomy


class HMCN(LabelSets):
    """A global flow A_l = ReLU(W_l [A_{l-1}; x]) with a local output at each level and a global one at its
    end.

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

    def both_logits(self, features: Tensor) -> Tensor:
        """[2, B, N]: the local outputs, and the global one."""
        x = joined = self.standardise(features)
        levels = []
        for layer, local in zip(self.flow, self.local):
            activation = layer(joined)
            levels.append(local(activation))
            joined = torch.cat([activation, x], 1)
        return torch.stack([self.levels.join(levels), self.output(activation)]).float()

    def logits(self, features: Tensor) -> Tensor:
        return logit(self.both_logits(features).sigmoid().mean(0))

    def loss(self, features: Tensor, target: Tensor) -> Tensor:
        member, settled = membership(target, self.taxonomy, self.complete)
        logits, parents = self.both_logits(features), self.taxonomy.parents
        entropy = F.softplus(logits.where(~member, -logits)).sum(0).where(settled, 0)
        p = logits.sigmoid().mean(0)
        excess = (p - p.index_select(1, parents.clamp_min(0))).relu().where(parents >= 0, 0)
        return (entropy + self.violation * excess.square()).mean()

    def node_rows(self) -> dict[str, Tensor]:
        return self.levels.rows("local.{}.2") | rows_of("output", torch.arange(len(self.taxonomy)))

    def schedule(self, frozen: bool) -> Schedule:
        return Schedule(
            epochs=40,
            batch_size=64,
            lr=5e-3,
            optimizer=partial(torch.optim.Adam, fused=True),
            trunk_lr=0.02,
            min_steps=FEWEST_STEPS * frozen,
        )
