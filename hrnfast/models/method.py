"""What the trainer, the run folder and the predictor ask of a network."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from hrnfast.calibration import Calibration
from hrnfast.decoding import Decoder
from hrnfast.images import File, Preprocessing
from hrnfast.losses import tree_loss
from hrnfast.models.trunks import Trunk, make_trunk
from hrnfast.ops.module import TreeModule
from hrnfast.probabilities import marginals
from hrnfast.taxonomy.tree import Taxonomy

Backbone = str | nn.Module | int | Sequence[int]
WARM_UP = 0.05


def cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2


def warm_cosine(progress: float) -> float:
    return min(1.0, 0.1 + progress / WARM_UP) * cosine(progress)


@dataclass(frozen=True)
class Schedule:
    """How a method trains unless the user says otherwise."""

    epochs: int
    batch_size: int
    lr: float
    optimizer: Callable[..., torch.optim.Optimizer] = partial(torch.optim.AdamW, fused=True)  # noqa: RUF009
    decay: Callable[[float], float] = cosine  # the share of training done -> a factor of lr
    trunk_lr: float = 0.1  # a factor of lr
    shift: int = 0  # pixels of padding around a training image, before its random crop
    flip: bool = True
    min_steps: int = 0  # small data sets get more epochs, to make up this many steps
    # If set, the weight decay is whatever makes lr x weight decay x steps come to this. A fixed decay that
    # suits thousands of samples would forget most of a million.
    total_decay: float | None = None


class Method(TreeModule):
    """A network whose scores [B, N] (or [B, C]) are read as ``kind`` says. Subclasses write `score`.

    ``backbone`` is a timm name, ``"torchvision/NAME"`` or such a model itself; or, for no trunk, the width of
    precomputed features or the shape (channels, size, size) of images. ``pretrained`` may be a file of the
    trunk's weights. ``options`` must be plain JSON: a run is rebuilt from them.
    """

    name: ClassVar[str]
    kind: str = "hrn"
    label_sets: ClassVar[bool] = False  # whether targets are [B, K] node ids, padded with -1, instead of [B]
    reads: str = "features"  # what `embed` gives: pooled "features", "maps", or the "pixels" themselves
    traceable: ClassVar[bool] = True  # whether `score` can be exported, and replayed as a CUDA graph
    image_size: ClassVar[int] = 32  # the default of a method that reads pixels

    def __init__(
        self,
        taxonomy: Taxonomy,
        backbone: Backbone = "resnet50",
        pretrained: bool | File = True,
        **options: Any,
    ) -> None:
        super().__init__(taxonomy)
        self.options = options
        self.trunk: Trunk | None = None
        self.backbone: str | int | tuple[int, ...] | None  # None: a module, which no name can rebuild
        if isinstance(backbone, str | nn.Module):
            self.trunk = make_trunk(backbone, pretrained)
            self.backbone, self.width = backbone if isinstance(backbone, str) else None, self.trunk.width
        elif isinstance(backbone, int):
            self.backbone, self.width = backbone, backbone
        else:
            self.backbone, self.width = tuple(backbone), backbone[0]
        # The trainer sets these.
        self.preprocessing: Preprocessing | None = self.trunk.native if self.trunk else None
        self.calibration: dict[str, Any] = {}
        self.multi_label = False  # whether it was trained on samples with several labels
        self.progress = 0.0  # the share of training done

    def forward(self, inputs: Tensor) -> Tensor:
        """Scores for normalised images [B, 3, H, W], or for pooled features [B, width]."""
        return self.score(self.embed(inputs))

    def embed(self, inputs: Tensor) -> Tensor:
        """The trunk's part of the work, which is done only once if the trunk is frozen."""
        if self.trunk is None or inputs.dim() == 2:
            return inputs
        maps = self.trunk(inputs)
        return maps if self.reads == "maps" else self.pool(maps)

    def pool(self, maps: Tensor) -> Tensor:
        return maps.mean((2, 3))

    def score(self, features: Tensor) -> Tensor:
        raise NotImplementedError

    def loss(self, features: Tensor, target: Tensor) -> Tensor:
        """The mean over the batch. It has to use every parameter, or other processes would wait for it."""
        return tree_loss(self.score(features), target, self.taxonomy, self.kind)

    def node_scores(self, features: Tensor) -> Tensor:
        """The method's outputs as its authors read them: [B, N], between 0 and 1."""
        return marginals(self.score(features), self.taxonomy, self.kind)

    @property
    def has_own_outputs(self) -> bool:
        """Whether `node_scores` are something other than the marginals."""
        return type(self).node_scores is not Method.node_scores

    def cam_layers(self) -> list[nn.Module]:
        """The layers whose maps explain a node: one for each level, or one for all."""
        return [] if self.trunk is None else [self.trunk]

    def prepare(self, features: Tensor | None, target: Tensor) -> None:
        """See the whole training set before the first step. ``features`` is None unless they are cached."""

    def schedule(self, frozen: bool) -> Schedule:
        return Schedule(epochs=20, batch_size=64 if frozen else 32, lr=1e-3, decay=warm_cosine)

    def node_rows(self) -> dict[str, Tensor]:
        """For each entry of the state dict that has a row per node, the nodes of its rows."""
        return {}

    def decoder(self, threshold: float | None = None, accuracy: float | None = None) -> Decoder:
        """A calibrated decoder that stops at a ``threshold``, or where answers keep an ``accuracy``."""
        if threshold is not None and accuracy is not None:
            raise ValueError("give a threshold or an accuracy, not both")
        temperature, reached = Calibration.from_dict(self.calibration).settings(accuracy)
        threshold = threshold if accuracy is None else reached
        return Decoder(self.taxonomy, kind=self.kind, threshold=threshold, temperature=temperature)


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """The mean of ``values`` where ``mask`` holds, or 0; over all processes, once DDP has averaged them."""
    count, processes = mask.sum(), 1
    if dist.is_available() and dist.is_initialized():
        dist.all_reduce(count)
        processes = dist.get_world_size()
    return torch.where(mask, values, 0).sum() * processes / count.clamp_min(1)
