"""B-CNN (Zhu and Bain 2017): the paper's model B."""

from bisect import bisect
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from hrnfast.metrics.membership import membership
from hrnfast.models.method import Schedule
from hrnfast.models.methods.convolutions import Blocks
from hrnfast.models.methods.levels import Levels
from hrnfast.models.methods.per_node import ADAM, PerNode
from hrnfast.taxonomy.tree import Taxonomy

THREE_LEVELS = [(0.98, 0.01, 0.01), (0.1, 0.8, 0.1), (0.1, 0.2, 0.7), (0.0, 0.0, 1.0)]


def level_weights(progress: float, depth: int) -> Sequence[float]:
    """The loss weights, which move from coarse to fine in the first half of training.

    Three levels change after 9, 19 and 29 of 60 epochs, as published. For another depth we give each level in
    turn 0.8 and the others equal shares of the rest.
    """
    stage = bisect([(30 * (k + 1) / depth - 1) / 60 for k in range(depth)], progress)
    if depth == 3:
        return THREE_LEVELS[stage]
    if stage == depth or depth == 1:
        return [0.0] * (depth - 1) + [1.0]
    return [0.8 if level == stage else 0.2 / (depth - 1) for level in range(depth)]


def _decay(progress: float) -> float:
    return 1 if progress < 41 / 60 else 1 / 6 if progress < 51 / 60 else 1 / 30


class BCNN(PerNode):
    """A softmax branch for each level: the finest after the last block, each coarser one a block earlier.

    Levels beyond the number of blocks share the first. Levels below a coarse label are left out of the loss.
    """

    name = "b-cnn"
    reads = "pixels"

    def __init__(
        self,
        taxonomy: Taxonomy,
        backbone: Sequence[int] = (3, 32, 32),
        pretrained: bool = False,
        channels: Sequence[int] = (64, 128, 256, 512),
    ) -> None:
        super().__init__(taxonomy, backbone, pretrained, channels=channels)
        self.levels = Levels(taxonomy)
        self.blocks = Blocks(backbone, channels)
        self.taps = [max(0, len(channels) - taxonomy.depth + depth) for depth in range(taxonomy.depth)]
        self.branches = nn.ModuleList()
        for tap, size in zip(self.taps, self.levels.sizes):
            hidden = 2 * channels[tap]
            layers: list[nn.Module] = []
            for width in (self.blocks.sizes[tap], hidden):
                layers += [nn.Linear(width, hidden), nn.ReLU(), nn.BatchNorm1d(hidden), nn.Dropout(0.5)]
            self.branches.append(nn.Sequential(*layers, nn.Linear(hidden, size)))

    def logits(self, features: Tensor) -> Tensor:
        outputs = self.blocks(features)
        return self.levels.join([branch(outputs[tap]) for branch, tap in zip(self.branches, self.taps)])

    def node_scores(self, features: Tensor) -> Tensor:
        return self.levels.softmax(self.logits(features))

    def loss(self, features: Tensor, target: Tensor) -> Tensor:
        losses = self.levels.cross_entropies(self.logits(features), *membership(target, self.taxonomy))
        weights = level_weights(self.progress, len(losses))
        return torch.stack([weight * loss for weight, loss in zip(weights, losses)]).sum()

    def cam_layers(self) -> list[nn.Module]:
        return [self.blocks[tap] for tap in self.taps]

    def node_rows(self) -> dict[str, Tensor]:
        return self.levels.rows("branches.{}.8")

    def schedule(self, frozen: bool) -> Schedule:
        sgd = partial(torch.optim.SGD, momentum=0.9, nesterov=True, fused=True)
        return replace(ADAM, epochs=60, batch_size=128, lr=3e-3, optimizer=sgd, decay=_decay, flip=False)
