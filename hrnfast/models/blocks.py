"""The parts of an HRN between its trunk and its output layers."""

import torch
from torch import Tensor, nn


class ConvBlock(nn.Module):
    """One level's block in the paper: maps [B, width, h, w] -> z [B, out]."""

    def __init__(self, width: int, out: int) -> None:
        super().__init__()
        hidden = width // 2
        self.conv = nn.Sequential(
            nn.Conv2d(width, hidden, 1, bias=False),
            nn.BatchNorm2d(hidden, momentum=0.01),
            nn.ReLU(),
            nn.Conv2d(hidden, width, 3, padding=1, bias=False),
            nn.BatchNorm2d(width, momentum=0.01),
            nn.ReLU(),
        )
        self.fc = nn.Sequential(
            nn.BatchNorm1d(width),
            nn.Linear(width, hidden),
            nn.BatchNorm1d(hidden),
            nn.ELU(),
            nn.Linear(hidden, out),
        )

    def forward(self, maps: Tensor) -> Tensor:
        return self.fc(self.conv(maps).mean((2, 3)))


class Standardize(nn.Module):
    """Centres and scales each feature as `fit` found, and does nothing until then."""

    mean: Tensor
    scale: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("scale", torch.ones(width))

    def fit(self, features: Tensor) -> None:
        std, mean = torch.std_mean(features, 0, correction=0)
        # The floor keeps a feature that is nearly always 0 from swamping the rest when it fires.
        floor = 0.1 * std[std > 0].median().nan_to_num(10)
        self.mean.copy_(mean)
        self.scale.copy_(1 / std.clamp_min(floor))

    def forward(self, features: Tensor) -> Tensor:
        return (features - self.mean) * self.scale


def compress(features: Tensor) -> Tensor:
    """Signed square roots of features scaled to a mean size of 1, rounded off at 0 for a finite gradient.

    Pooled ReLU outputs have long tails; their roots are close to the Gaussians that prototypes assume.
    """
    unit = features / (features.abs().mean(1, keepdim=True) + 1e-12)
    return unit / (unit.abs() + 0.01).sqrt()
