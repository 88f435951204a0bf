"""The parts that CapsNet and ML-CapsNet share."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from hrnfast.models.methods.per_node import check_sizes
from hrnfast.models.methods.routing import CLASS_WIDTH, PRIMARY_WIDTH, route, squash

RECONSTRUCTION = 0.0005  # the weight of an image's summed squared error


class ClassCapsules(nn.Module):
    """Activations [B, size], read as primary capsules of 8, routed to [B, sum(levels), 16]."""

    def __init__(self, size: int, levels: Sequence[int], rounds: int, deviation: float) -> None:
        super().__init__()
        check_sizes(rounds=rounds)
        if size % PRIMARY_WIDTH:
            raise ValueError(f"capsules need channels in multiples of {PRIMARY_WIDTH}")
        self.levels, self.rounds = levels, rounds
        shape = sum(levels), CLASS_WIDTH, PRIMARY_WIDTH, size // PRIMARY_WIDTH
        self.weight = nn.Parameter(deviation * torch.randn(shape))

    def forward(self, activations: Tensor) -> Tensor:
        primary = squash(activations.to(self.weight.dtype).unflatten(1, (-1, PRIMARY_WIDTH)).mT, 1)
        return route(primary, self.weight, self.levels, self.rounds)


def lengths(capsules: Tensor) -> Tensor:
    return (capsules.square().sum(-1) + 1e-12).sqrt()


def margins(length: Tensor, member: Tensor, settled: Tensor) -> Tensor:
    """Each capsule's margin loss; 0 where the label does not settle it."""
    return torch.where(member, (0.9 - length).relu().square(), 0.5 * (length - 0.1).relu().square()) * settled


class PixelDecoder(nn.Module):
    """An image from the longest capsule among those `allowed`: the true one, where the label names it."""

    def __init__(self, classes: int, shape: Sequence[int]) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(classes * CLASS_WIDTH, 512),
            nn.ReLU(),
            nn.Linear(512, 1024),
            nn.ReLU(),
            nn.Linear(1024, math.prod(shape)),
            nn.Sigmoid(),
            nn.Unflatten(1, tuple(shape)),
        )

    def forward(self, capsules: Tensor, allowed: Tensor | None = None) -> Tensor:
        length = lengths(capsules) if allowed is None else lengths(capsules) * allowed
        kept = (length == length.amax(1, keepdim=True)) & (length > 0)
        return self.layers((capsules * kept[..., None]).flatten(1))


def squared_error(reconstruction: Tensor, pixels: Tensor) -> Tensor:
    return (reconstruction.float() - pixels).square().flatten(1).sum(1).mean()
