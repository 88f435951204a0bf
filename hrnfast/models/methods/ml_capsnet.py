"""ML-CapsNet (Noor, Robles-Kelly and Kusy 2022)."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from hrnfast.metrics.membership import membership
from hrnfast.models.method import Schedule
from hrnfast.models.methods.capsules import (
    RECONSTRUCTION,
    ClassCapsules,
    PixelDecoder,
    lengths,
    margins,
    squared_error,
)
from hrnfast.models.methods.convolutions import Blocks
from hrnfast.models.methods.levels import Levels
from hrnfast.models.methods.per_node import ADAM, PerNode, logit
from hrnfast.taxonomy.tree import Taxonomy


def _decay(progress: float) -> float:
    return 0.95 ** max(0, int(100 * progress) - 9)


class MLCapsNet(PerNode):
    """Shared primary capsules, routed to class capsules at every level, which redraw the image together.

        loss = tau |x - x_hat|^2 + (1 - tau) sum over levels of w_n margin_n

    We could not check the paper's sizes and weights, and follow its authors' later models: their blocks, two
    rounds of routing, tau = 0.0005, w_n proportional to 1 - K_n / sum(K) for K_n classes, and their schedule.
    The weights w_n stay fixed, and the squared error is summed over pixels, as in the formula and in CapsNet.
    Capsules below a coarse label are left out of the loss.
    """

    name = "ml-capsnet"
    reads = "pixels"
    weights: Tensor

    def __init__(
        self,
        taxonomy: Taxonomy,
        backbone: Sequence[int] = (3, 32, 32),
        pretrained: bool = False,
        channels: Sequence[int] = (64, 128, 256, 512),
        rounds: int = 2,
    ) -> None:
        super().__init__(taxonomy, backbone, pretrained, channels=channels, rounds=rounds)
        self.levels = Levels(taxonomy)
        sizes, colours = self.levels.sizes, backbone[0]
        self.blocks = Blocks(backbone, channels)
        self.routing = ClassCapsules(self.blocks.sizes[-1], sizes, rounds, deviation=0.1)
        self.painters = nn.ModuleList(PixelDecoder(size, backbone) for size in sizes)
        mixing = nn.Conv2d(len(sizes) * colours, 4, 1)
        # Its inputs are positive, so a unit that starts negative would never learn.
        nn.init.uniform_(mixing.weight, 0, 2 / mixing.in_channels)
        nn.init.zeros_(mixing.bias)  # type: ignore[arg-type]
        self.mix = nn.Sequential(mixing, nn.ReLU(), nn.Conv2d(4, colours, 1))
        weights = 1 - torch.tensor(sizes) / sum(sizes) if len(sizes) > 1 else torch.ones(1)
        self.register_buffer("weights", (weights / weights.sum())[taxonomy.depths.cpu()], persistent=False)

    def capsules(self, pixels: Tensor) -> Tensor:
        """[B, N, 16], in node order."""
        return self.routing(self.blocks(pixels)[-1]).index_select(1, self.levels.position)

    def logits(self, features: Tensor) -> Tensor:
        return logit(lengths(self.capsules(features)))

    def _paint(self, capsules: Tensor, allowed: Tensor) -> Tensor:
        levels = zip(self.painters, self.levels.split(capsules), self.levels.split(allowed))
        return self.mix(torch.cat([painter(level, among) for painter, level, among in levels], 1))

    def reconstruct(self, pixels: Tensor) -> Tensor:
        """The images as redrawn from each level's longest capsule."""
        capsules = self.capsules(pixels)
        return self._paint(capsules, torch.ones_like(capsules[..., 0], dtype=torch.bool))

    def loss(self, features: Tensor, target: Tensor) -> Tensor:
        member, settled = membership(target, self.taxonomy)
        capsules = self.capsules(features)
        margin = (margins(lengths(capsules), member, settled) * self.weights).sum(1).mean()
        error = squared_error(self._paint(capsules, member | ~settled), features)
        return RECONSTRUCTION * error + (1 - RECONSTRUCTION) * margin

    def cam_layers(self) -> list[nn.Module]:
        return [self.blocks[max(0, len(self.blocks) - 2)]]  # the last block's 2 x 2 map shows nothing

    def schedule(self, frozen: bool) -> Schedule:
        return replace(ADAM, epochs=100, batch_size=32, decay=_decay, shift=2, flip=False)
