"""CapsNet (Sabour, Frosst and Hinton 2017)."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor, nn

from hrnfast.metrics.membership import membership
from hrnfast.models.method import Method, Schedule
from hrnfast.models.methods.capsules import (
    RECONSTRUCTION,
    ClassCapsules,
    PixelDecoder,
    lengths,
    margins,
    squared_error,
)
from hrnfast.models.methods.per_node import ADAM, check_sizes, logit
from hrnfast.taxonomy.tree import Taxonomy


class CapsNet(Method):
    """Two 9 x 9 convolutions, one capsule for each class, and a decoder that redraws the image.

    It knows no hierarchy: a class scores the logit of its capsule's length, and a coarse label only says
    which classes are absent. The initial weights and the schedule are our choices.
    """

    name = "capsnet"
    kind = "flat"
    reads = "pixels"
    image_size = 28

    def __init__(
        self,
        taxonomy: Taxonomy,
        backbone: Sequence[int] = (3, 28, 28),
        pretrained: bool = False,
        channels: int = 256,
        rounds: int = 3,
    ) -> None:
        check_sizes(channels=channels)
        super().__init__(taxonomy, backbone, pretrained, channels=channels, rounds=rounds)
        colours, side, _ = backbone
        if side < 17:
            raise ValueError(f"capsnet needs images of at least 17 pixels a side, not {side}")
        self.first = nn.Sequential(nn.Conv2d(colours, channels, 9), nn.ReLU())
        self.primary = nn.Conv2d(channels, channels, 9, stride=2)
        classes = len(taxonomy.classes)
        self.routing = ClassCapsules(
            channels * ((side - 17) // 2 + 1) ** 2, [classes], rounds, deviation=0.05
        )
        self.painter = PixelDecoder(classes, backbone)

    def capsules(self, pixels: Tensor) -> Tensor:
        return self.routing(self.primary(self.first(pixels)).permute(0, 2, 3, 1).flatten(1))

    def score(self, features: Tensor) -> Tensor:
        return logit(lengths(self.capsules(features)))

    def reconstruct(self, pixels: Tensor) -> Tensor:
        """The images as redrawn from their longest capsules."""
        return self.painter(self.capsules(pixels))

    def loss(self, features: Tensor, target: Tensor) -> Tensor:
        member, settled = (mask[:, self.taxonomy.classes] for mask in membership(target, self.taxonomy))
        capsules = self.capsules(features)
        error = squared_error(self.painter(capsules, member | ~settled), features)
        return margins(lengths(capsules), member, settled).sum(1).mean() + RECONSTRUCTION * error

    def cam_layers(self) -> list[nn.Module]:
        return [self.first]

    def schedule(self, frozen: bool) -> Schedule:
        return replace(ADAM, epochs=30, batch_size=128, shift=2, flip=False)
