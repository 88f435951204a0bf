"""HMC-LMLP (Cerri, Barros, de Carvalho and Jin 2016)."""

import math

import torch
from torch import Tensor, nn

from hrnfast.metrics.membership import membership
from hrnfast.models.method import Backbone, Schedule
from hrnfast.models.methods.levels import Levels
from hrnfast.models.methods.per_node import ADAM, LabelSets, check_sizes
from hrnfast.taxonomy.tree import Taxonomy


class HMCLMLP(LabelSets):
    """One perceptron of logistic units for each level, fed the features and the level above's predictions.

    Each learns from its own squared error, and no gradient passes between them. The paper, which we could not
    check, trains them one after another; here they train side by side towards the same objectives, so that
    one pass over the data serves all levels and a trunk. The width, Adam, output biases that start at chance,
    and leaving nodes below a coarse label out of the loss are our choices.
    """

    name = "hmc-lmlp"

    def __init__(
        self,
        taxonomy: Taxonomy,
        backbone: Backbone = "resnet50",
        pretrained: bool = True,
        hidden: int = 384,
        complete: bool = False,
    ) -> None:
        check_sizes(hidden=hidden)
        super().__init__(taxonomy, backbone, pretrained, hidden=hidden, complete=complete)
        self.complete = complete
        self.levels = Levels(taxonomy)
        self.perceptrons = nn.ModuleList()
        for above, size in zip([0, *self.levels.sizes], self.levels.sizes):
            output = nn.Linear(hidden, size)
            # From one half, the rush to silence the absent nodes saturates the squared error for good.
            nn.init.constant_(output.bias, -math.log(size))
            self.perceptrons.append(
                nn.Sequential(nn.Linear(self.width + above, hidden), nn.Sigmoid(), output)
            )

    def logits(self, features: Tensor) -> Tensor:
        x = joined = self.standardise(features)
        levels = []
        for perceptron in self.perceptrons:
            levels.append(perceptron(joined))
            joined = torch.cat([x, levels[-1].detach().sigmoid()], 1)
        return self.levels.join(levels)

    def loss(self, features: Tensor, target: Tensor) -> Tensor:
        member, settled = membership(target, self.taxonomy, self.complete)
        return (self.node_scores(features) - member.float()).square().where(settled, 0).sum(1).mean()

    def schedule(self, frozen: bool) -> Schedule:
        return ADAM
