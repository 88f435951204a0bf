"""The stack of convolutions that B-CNN and ML-CapsNet share."""

from collections.abc import Sequence

from torch import Tensor, nn

from hrnfast.models.methods.per_node import check_sizes


class Blocks(nn.ModuleList):
    """For each of `channels`: twice a 3 x 3 convolution, ReLU and batch norm; then a 2 x 2 maximum."""

    def __init__(self, shape: Sequence[int], channels: Sequence[int]) -> None:
        super().__init__()
        if not isinstance(channels, Sequence) or not channels:
            raise ValueError(f"channels must list each block's width, such as [32, 64]; got {channels!r}")
        width, side, _ = shape
        self.sizes: list[int] = []  # of each block's flattened output
        for out in channels:
            check_sizes(channels=out)
            layers: list[nn.Module] = []
            for _ in range(2):
                layers += [nn.Conv2d(width, out, 3, padding=1), nn.ReLU(), nn.BatchNorm2d(out)]
                width = out
            self.append(nn.Sequential(*layers, nn.MaxPool2d(2, ceil_mode=True)))
            side = -(-side // 2)
            self.sizes.append(width * side * side)

    def forward(self, pixels: Tensor) -> list[Tensor]:
        """Every block's output, channels last and flattened, for pixels in [0, 1]."""
        maps, outputs = (pixels - 0.5) * 4, []  # one fixed mean and deviation, about those of photographs
        for block in self:
            maps = block(maps)
            outputs.append(maps.permute(0, 2, 3, 1).flatten(1))
        return outputs
