"""The settings of a training run."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

from hrnfast.images import File

CHOICES = {"recipe": ("default", "paper"), "precision": ("auto", "fp32", "bf16", "fp16")}
# These do not change what is learned, so a run may be resumed with others.
INCIDENTAL = ("device", "precision", "progress", "resume", "overwrite", "checkpoint_every")


@dataclass(frozen=True)
class Options:
    """Keyword arguments of `train`. None leaves a setting to the recipe or the model."""

    model: str = "hrn"
    model_options: dict[str, Any] = field(default_factory=dict)  # arguments of the model's constructor
    recipe: str = "default"
    backbone: str | None = None
    pretrained: bool | File = True  # or a file of the trunk's weights
    init: File | None = None  # a run whose model is trained further
    image_size: int | None = None
    freeze: bool = False  # compute the trunk's features once, and train only what follows them
    refine: bool = True  # guess a class for each coarse label (an HRN under the default recipe)
    relabel: float = 0.0  # the share of each class to relabel to its parent, as an experiment
    low_resolution: bool = False  # and to read at a quarter of its size
    epochs: int | None = None
    batch_size: int | None = None  # of all processes together
    lr: float | None = None
    weight_decay: float | None = None
    seed: int = 0
    calibrate: bool = True
    device: str | None = None
    precision: str = "auto"
    progress: bool = True
    resume: bool = False
    overwrite: bool = False
    checkpoint_every: float = 60.0  # seconds

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {', '.join(choices)}; got {getattr(self, name)!r}")
        for name in ("image_size", "epochs", "batch_size", "lr"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise ValueError(f"{name} must be positive, got {value}")
        if not 0 <= self.relabel <= 1:
            raise ValueError(f"relabel is a share between 0 and 1, such as 0.9; got {self.relabel}")
        for name in ("weight_decay", "seed"):
            if (value := getattr(self, name)) is not None and not 0 <= value < math.inf:
                raise ValueError(f"{name} must be 0 or more, got {value}")
        if self.low_resolution and not self.relabel:
            raise ValueError("low_resolution shrinks the relabelled images, so it needs relabel")
        if self.recipe == "paper" and self.model != "hrn":
            raise ValueError(f"recipe 'paper' is that of the HRN; model {self.model!r} brings its own")
        if self.resume and self.overwrite:
            raise ValueError("give resume or overwrite, not both")
        if self.init is not None:
            for name in ("model", "model_options", "backbone", "pretrained", "image_size"):
                if getattr(self, name) != getattr(Options(), name):
                    raise ValueError(f"init takes the model from its run, so {name} cannot be given with it")

    def lasting(self) -> dict[str, Any]:
        """The settings that decide the result."""
        return {name: value for name, value in asdict(self).items() if name not in INCIDENTAL}
