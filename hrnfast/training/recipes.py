"""What a recipe decides: the network, its preprocessing and its schedule."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from hrnfast.head import is_large
from hrnfast.images import Preprocessing
from hrnfast.models import method_class
from hrnfast.models.method import Backbone, Method, Schedule
from hrnfast.models.trunks import Trunk
from hrnfast.training.examples import Examples
from hrnfast.training.options import Options

BACKBONE = "resnet50.tv_in1k"  # the paper's ImageNet weights
MARGIN = 8 / 7  # a fine-tuned trunk sees random crops of images that are this much larger
PAPER_SIZE, PAPER_MARGIN = 448, 550 / 448
PAPER_SGD = partial(torch.optim.SGD, momentum=0.9, weight_decay=5e-4)
PAPER = Schedule(200, 8, 2e-3, PAPER_SGD, shift=8)
# The authors' code changes to this when 90% of the samples are relabelled.
PAPER_AT_90 = Schedule(100, 8, 1e-4, PAPER_SGD, lambda done: 1 if done < 0.6 else 0.1, trunk_lr=1, shift=8)


def build(examples: Examples, options: Options) -> Method:
    """A new model for ``examples``, with its preprocessing."""
    cls = method_class(options.model)
    backbone: Backbone = options.backbone or BACKBONE
    if examples.has_features:
        if cls.reads == "pixels":
            raise ValueError(f"model {cls.name!r} reads images, not precomputed features")
        if options.backbone or options.image_size:
            raise ValueError("precomputed features take the place of a backbone and an image size")
        backbone = examples.inputs.shape[1]
    elif cls.reads == "pixels":
        if options.backbone:
            raise ValueError(f"model {cls.name!r} has no backbone")
        channels, size = (3, cls.image_size) if examples.has_files else examples.inputs.shape[1:3]
        backbone = (channels, options.image_size or size, options.image_size or size)

    chosen = _hrn_options(examples, options) if cls.name == "hrn" else {}
    model = cls(examples.taxonomy, backbone, options.pretrained, **chosen | options.model_options)
    if isinstance(backbone, tuple):
        channels, size, _ = backbone
        model.preprocessing = Preprocessing(size, size, (0.0,) * channels, (1.0,) * channels)
    elif model.trunk is not None and options.recipe == "paper" and not options.freeze:
        model.preprocessing = paper_preprocessing(options.image_size or PAPER_SIZE)
        model.trunk.set_size(model.preprocessing.size)
    elif model.trunk is not None:
        margin = 1 if options.freeze else MARGIN
        model.preprocessing = preprocessing_for(model.trunk, options.image_size, margin)
    return model


def _hrn_options(examples: Examples, options: Options) -> dict[str, Any]:
    cached = options.freeze or examples.has_features
    blocks = options.model_options.get("blocks") or ("lean" if cached else "conv")
    if options.recipe == "paper":
        return {"blocks": blocks, "sigmoid": True, "leaf_channel": True}
    # Features that were fine-tuned on these very samples would make overconfident prototypes.
    prototypes = cached and blocks == "lean" and not options.model_options.get("sigmoid")
    return {"blocks": blocks, "prototypes": prototypes and not is_large(examples.taxonomy)}


def preprocessing_for(trunk: Trunk, size: int | None, margin: float = 1) -> Preprocessing:
    size = size or trunk.native.size
    trunk.set_size(size)
    return replace(trunk.native, size=size, resize=round(size * margin))


def paper_preprocessing(size: int = PAPER_SIZE) -> Preprocessing:
    return Preprocessing(size, round(size * PAPER_MARGIN), (0.5,) * 3, (0.5,) * 3)


def refines(model: Method, options: Options) -> bool:
    # An untrained trunk's features say nothing about the class.
    informed = options.pretrained is not False or model.trunk is None
    return options.refine and model.name == "hrn" and options.recipe == "default" and informed


def schedule_for(model: Method, options: Options, count: int, frozen: bool, processes: int) -> Schedule:
    """The schedule for ``count`` samples, with the user's settings in it."""
    schedule = model.schedule(frozen)
    if options.recipe == "paper" and not frozen:  # the paper has no schedule for a frozen trunk
        schedule = PAPER_AT_90 if options.relabel >= 0.9 else PAPER
    if options.pretrained is False:
        schedule = replace(schedule, trunk_lr=1)
    if options.batch_size and options.batch_size % processes:
        raise ValueError(f"a batch of {options.batch_size} does not divide among {processes} processes")
    if count < 2 * processes:
        raise ValueError(f"training needs at least {2 * processes} samples, got {count}")
    wanted = options.batch_size or max(schedule.batch_size, 2 * processes)  # a batch norm needs two rows
    batch_size = min(wanted, count) // processes * processes
    epochs = options.epochs or max(schedule.epochs, math.ceil(schedule.min_steps / (count // batch_size)))
    lr, decay, optimizer = options.lr or schedule.lr, options.weight_decay, schedule.optimizer
    if decay is None and schedule.total_decay is not None:
        decay = schedule.total_decay / (lr * max(epochs * (count // batch_size), schedule.min_steps))
    if decay is not None:
        optimizer = partial(optimizer, weight_decay=decay)
    return replace(schedule, epochs=epochs, batch_size=batch_size, lr=lr, optimizer=optimizer)
