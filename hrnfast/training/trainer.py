"""From labels to a calibrated model in a run folder."""

from __future__ import annotations

import copy
import os
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hrnfast import metrics, runs
from hrnfast.calibration import calibrate
from hrnfast.images import File
from hrnfast.models.hrn import HRN
from hrnfast.models.method import Method
from hrnfast.taxonomy.tree import Taxonomy
from hrnfast.training import holdout, recipes
from hrnfast.training.examples import Examples, read_splits
from hrnfast.training.features import decode_examples, embed_examples, infer
from hrnfast.training.folder import Folder
from hrnfast.training.loop import Guesses, Loop
from hrnfast.training.options import Options
from hrnfast.training.prototypes import Prototypes
from hrnfast.training.runtime import Runtime

VALIDATION = 0.1  # the share held out where training twice would be too dear
REFINEMENTS = 3  # times that a fine-tuned trunk's features are used to guess again


def train(
    labels: File | Examples,
    output: File | None = None,
    *,
    taxonomy: File | Taxonomy | None = None,
    features: Any = None,
    validation: float | File | Examples | None = None,
    **settings: Any,
) -> Method:
    """Train a model, calibrate it, write it to the run folder ``output`` if there is one, and return it.

    Args:
        labels: a label file, a folder of class folders, or `Examples`.
        taxonomy: the tree, if it is not just the one that the labels spell out.
        features: precomputed features for the rows of the label file: an array [n, F] or a .npy file.
        validation: samples that are never trained on, or the share of ``labels`` to set aside as such.
            By default a model on fixed features is cross-fitted and then trained on every sample, and any
            other leaves out a tenth.
        settings: the fields of `Options`.
    """
    options = Options(**settings)
    runtime = Runtime(options.device, options.precision, options.progress)
    folder = Folder(output, options, runtime)
    with torch.random.fork_rng(devices=[runtime.device] * (runtime.device.type == "cuda")):
        runtime.seed(options.seed)
        model = None if options.init is None else runs.load(options.init)
        examples, held = _read(labels, taxonomy, features, validation, model)
        if options.relabel:
            examples = examples.relabel(options.relabel, options.low_resolution)
        model = model or recipes.build(examples, options)
        _check(model, examples, held)
        if output is not None:
            digests = [x.digest() if isinstance(x, Examples) else x for x in (examples, held)]
            if not folder.begin({**options.lasting(), "data": digests}):
                return runs.load(output)
        try:
            record = Trainer(options, runtime, folder).run(model.to(runtime.device), examples, held)
        except Exception:
            folder.give_up()
            raise
    folder.finish(model.to("cpu").eval(), record)
    return model


@dataclass
class Trainer:
    options: Options
    runtime: Runtime
    folder: Folder
    guesses: dict[str, dict[str, Tensor]] = field(default_factory=dict)

    def run(self, model: Method, examples: Examples, held: Examples | float | None) -> dict[str, Any]:
        """Train and calibrate ``model`` in place, and return the run's record."""
        options, trunk = self.options, model.trunk
        frozen = examples.has_features or (options.freeze and trunk is not None)
        model.multi_label, model.calibration = examples.multi_label, {}
        if trunk is not None:
            model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        examples = self.load(model, examples, frozen)
        if isinstance(held, Examples):
            held = self.load(model, held, frozen)
        self.refine = recipes.refines(model, options) and not examples.fine.all()
        if frozen:
            model.trunk = None  # out of the way of copies, checkpoints and the other processes

        # A model that is trained further may have seen any of these samples.
        automatic = held is None and options.calibrate and not model.multi_label and options.init is None
        judged = []
        if automatic and frozen:
            judged = self.cross_fit(model, examples)
        elif automatic or isinstance(held, float):
            rows = holdout.take(holdout.deal(examples, options.seed), held or VALIDATION * automatic)
            examples, held = holdout.split(examples, holdout.limit(examples, rows) if automatic else rows)
        validation = held if isinstance(held, Examples) and len(held) else None
        record = self.fit(model, examples, "Training", validation, logged=True)
        if validation is not None and not model.multi_label:
            judged = [self.judge(model, validation)]
        if judged:
            scores, target = (torch.cat([part[key] for part in judged]) for key in ("scores", "target"))
            if options.calibrate:
                model.calibration = calibrate(scores, target, examples.taxonomy, model.kind).to_dict()
            record["held_out"] = {"cross_fitted": validation is None, **_figures(model, scores, target)}
        model.trunk = trunk
        model.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
        return record

    def load(self, model: Method, examples: Examples, frozen: bool) -> Examples:
        if frozen:
            return embed_examples(model, examples, self.runtime, self.folder)
        assert model.preprocessing is not None
        return decode_examples(examples, model.preprocessing, self.runtime)

    def cross_fit(self, model: Method, examples: Examples) -> list[dict[str, Tensor]]:
        """Scores of samples, each by a copy of ``model`` that was trained without it."""

        def attempt(name: str, rows: Tensor) -> dict[str, Tensor]:
            twin, (rest, held) = copy.deepcopy(model), holdout.split(examples, rows)
            self.fit(twin, rest, name)
            return self.judge(twin, held)

        folds = holdout.folds(examples, self.options.seed)
        names = [f"Fold {number + 1} of {len(folds)}" for number in range(len(folds))]
        return [
            self.folder.cached(f"{name} scores", partial(attempt, name, rows))
            for name, rows in zip(names, folds)
        ]

    def fit(
        self,
        model: Method,
        examples: Examples,
        name: str,
        validation: Examples | None = None,
        logged: bool = False,
    ) -> dict[str, Any]:
        options, runtime, cached = self.options, self.runtime, examples.has_features
        schedule = recipes.schedule_for(model, options, len(examples), cached, runtime.processes)
        loop = Loop(model, examples, schedule, runtime, self.folder, name, logged=logged)
        if options.init is None:
            sets = examples.target.view(len(examples), -1)
            model.prepare(examples.inputs if cached else None, sets if model.label_sets else examples.target)
        if validation is not None and self.folder.path is not None:
            loop.validate = partial(self.validate, model, validation)

        blended = isinstance(model, HRN) and model.prototypes is not None
        prototypes = None
        if cached and (self.refine or blended):
            prototypes = self.prototypes(model, examples)
        if self.refine:
            loop.guess = partial(self.guess, model, examples, prototypes, schedule.epochs)
        try:
            loop.run()
        finally:
            self.folder.close_log()
        if isinstance(model, HRN) and blended:
            prototypes = prototypes or self.prototypes(model, examples)
            if prototypes.usable:
                model.blend(prototypes.classes, *prototypes.linear())
        return {
            "samples": len(examples),
            "epochs": schedule.epochs,
            "batch_size": schedule.batch_size,
            "lr": schedule.lr,
        }

    def prototypes(self, model: Method, examples: Examples) -> Prototypes:
        def pooled(inputs: Tensor) -> Tensor:
            features = inputs if examples.has_features else model.embed(inputs)
            return features if features.dim() == 2 else model.pool(features)

        features = infer(model, pooled, examples, self.runtime)
        return Prototypes(features.to(self.runtime.device), examples.target, examples.taxonomy, self.refine)

    def guess(
        self, model: Method, examples: Examples, fixed: Prototypes | None, epochs: int, epoch: int
    ) -> Guesses:
        if fixed is not None:
            return fixed.nodes, fixed.shares

        def compute() -> dict[str, Tensor]:
            prototypes = self.prototypes(model, examples)
            return {"nodes": prototypes.nodes.cpu(), "shares": prototypes.shares.cpu()}

        name = f"guesses-{epoch * REFINEMENTS // epochs}"
        if name not in self.guesses:
            self.guesses = {name: self.folder.cached(name, compute)}
        return self.guesses[name]["nodes"], self.guesses[name]["shares"]

    def judge(self, model: Method, examples: Examples) -> dict[str, Tensor]:
        examples = examples.subset(holdout.limit(examples, torch.arange(len(examples))))
        scores = infer(model, model.score if examples.has_features else model, examples, self.runtime)
        return {"scores": scores, "target": examples.target}

    def validate(self, model: Method, examples: Examples) -> dict[str, float | None]:
        if model.multi_label:
            return {}
        accuracy = _figures(model, **self.judge(model, examples))["accuracy"]
        return {f"validation/{rank}": value for rank, value in accuracy.items()}


def _figures(model: Method, scores: Tensor, target: Tensor) -> dict[str, Any]:
    taxonomy, temperature = model.taxonomy.to("cpu"), model.calibration.get("temperature", 1.0)
    figures = metrics.score(scores, target, taxonomy, model.kind, temperature)
    return {name: figures[name] for name in ("count", "accuracy", "support", "ece")}


def _read(
    labels: File | Examples,
    taxonomy: File | Taxonomy | None,
    features: Any,
    validation: float | File | Examples | None,
    model: Method | None,
) -> tuple[Examples, Examples | float | None]:
    if taxonomy is not None and not isinstance(taxonomy, Taxonomy):
        taxonomy = Taxonomy.load(taxonomy)
    if isinstance(labels, Examples):
        if taxonomy is not None or features is not None:
            raise ValueError("Examples bring their own taxonomy and features")
        examples, marked = labels, None
    else:
        examples, marked = read_splits(labels, taxonomy or (model and model.taxonomy), features)
    if validation is None:
        return examples, marked
    if isinstance(validation, int | float):
        if not 0 <= validation <= 0.5:
            raise ValueError(f"validation is a share between 0 and 0.5, or a label file; got {validation}")
        return examples, float(validation)
    if isinstance(validation, Examples):
        return examples, validation
    if examples.has_features:
        raise ValueError("with precomputed features, mark the validation rows `val` in a `split` column")
    return examples, Examples.read(validation, examples.taxonomy)


def _check(model: Method, examples: Examples, held: Examples | float | None) -> None:
    for part in (examples, held) if isinstance(held, Examples) else (examples,):
        if part.taxonomy.fingerprint != model.taxonomy.fingerprint:
            raise ValueError("the model and its samples have different taxonomies")
        if part.multi_label and not model.label_sets:
            raise ValueError(
                f"some samples have several labels, and model {model.name!r} takes one a sample: "
                "use c-hmcnn, hmcn, hmc-lmlp or cnn-rnn"
            )
        if part.has_features != examples.has_features:
            raise ValueError("training and validation samples must both be images, or both features")
        if part.inputs.shape[1] != model.width if part.has_features else model.preprocessing is None:
            raise ValueError(f"the model takes features of width {model.width}")
        if part.has_features:
            # The methods for label sets, which come from tabular data, fill in missing values.
            broken = (part.inputs.isinf() if model.label_sets else ~part.inputs.isfinite()).any(1).nonzero()
            if len(broken):
                raise ValueError(f"the features of sample {int(broken[0])} hold NaN or infinity")
    if isinstance(held, Examples) and examples.has_files and held.has_files:
        trained = {os.path.realpath(path) for path in examples.inputs}
        if both := [path for path in held.inputs if os.path.realpath(path) in trained]:
            raise ValueError(f"{len(both)} validation images are also training images, first {both[0]}")
