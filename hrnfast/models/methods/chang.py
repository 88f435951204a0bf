"""The network of Chang et al. 2021, "Your 'Flamingo' is My 'Bird'"."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from hrnfast.metrics.membership import membership
from hrnfast.models.method import Backbone, Schedule
from hrnfast.models.methods.levels import Levels
from hrnfast.models.methods.per_node import ADAM, PerNode, check_sizes
from hrnfast.taxonomy.tree import Taxonomy


class Chang(PerNode):
    """Features cut into one part for each level. A level's softmax reads its own part and the finer ones, but
    trains only its own. The loss sums the levels' cross-entropies, down to a coarse label.

    The recipe is the authors'. On a frozen trunk we shorten it from 100 epochs to 40.
    """

    name = "chang"

    def __init__(
        self, taxonomy: Taxonomy, backbone: Backbone = "resnet50", pretrained: bool = True, hidden: int = 600
    ) -> None:
        check_sizes(hidden=hidden)
        super().__init__(taxonomy, backbone, pretrained, hidden=hidden)
        self.levels = Levels(taxonomy)
        self.part = -(-hidden // taxonomy.depth)
        hidden = self.part * taxonomy.depth
        self.body = nn.Sequential(
            nn.BatchNorm1d(self.width), nn.Linear(self.width, hidden), nn.BatchNorm1d(hidden), nn.ELU()
        )
        self.outputs = nn.ModuleList(
            nn.Linear(hidden - depth * self.part, size) for depth, size in enumerate(self.levels.sizes)
        )

    def pool(self, maps: Tensor) -> Tensor:
        return maps.amax((2, 3))

    def logits(self, features: Tensor) -> Tensor:
        hidden = self.body(features)
        borrowed = hidden.detach() if self.training else hidden  # Grad-CAM must see all that a level reads
        levels = enumerate(zip(self.outputs, hidden.split(self.part, 1)), 1)
        return self.levels.join(
            [output(torch.cat([own, borrowed[:, k * self.part :]], 1)) for k, (output, own) in levels]
        )

    def node_scores(self, features: Tensor) -> Tensor:
        return self.levels.softmax(self.logits(features))

    def loss(self, features: Tensor, target: Tensor) -> Tensor:
        return self.levels.cross_entropies(self.logits(features), *membership(target, self.taxonomy)).sum()

    def node_rows(self) -> dict[str, Tensor]:
        return self.levels.rows("outputs.{}")

    def schedule(self, frozen: bool) -> Schedule:
        sgd = partial(torch.optim.SGD, momentum=0.9, weight_decay=5e-4, fused=True)
        return replace(ADAM, epochs=40 if frozen else 100, lr=0.1, optimizer=sgd, shift=4)
