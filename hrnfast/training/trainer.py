"""From labels to a calibrated model in a run folder."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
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
from hrnfast.training.examples import Examples
from hrnfast.training.features import decode_examples, embed_examples, infer
from hrnfast.training.folder import Folder
from hrnfast.training.loop import Guesses, Loop
from hrnfast.training.options import Options
from hrnfast.training.prototypes import Prototypes
from hrnfast.training.runtime import Runtime
from hrnfast.training.sources import check_samples, read_samples

VALIDATION = 0.1  # the share held out where training twice would be too dear
PLENTY = 20  # with this many samples for each that is held out, none is worth a second training
# A model trained on every sample has scores a few per cent larger than those of the folds that calibrate it,
# which would carry it past a threshold too often.
REFIT_MARGIN = 1.05
REFINEMENTS = 3  # times that a fine-tuned trunk's features are used to guess again


def train(
    labels: File | Examples,
    output: File | None = None,
    *,
    taxonomy: File | Taxonomy | None = None,
    ranks: Sequence[str] | None = None,
    features: Any = None,
    validation: float | File | Examples | None = None,
    **settings: Any,
) -> Method:
    """Train a model, calibrate it, write it to the run folder ``output`` if there is one, and return it.

    Args:
        labels: a label file, a folder of class folders, or `Examples`.
        taxonomy: the tree, if it is not just the one that the labels spell out.
        ranks: the label file's rank columns, coarse to fine, where its header leaves a doubt.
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
        examples, held = read_samples(labels, taxonomy, features, validation, model, ranks)
        if options.relabel:
            examples = examples.relabel(options.relabel, options.low_resolution)
        model = model or recipes.build(examples, options)
        check_samples(model, examples, held)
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
    refine: bool = False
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
        if automatic and frozen and len(examples) < PLENTY * holdout.most_rows(examples):
            judged = self.cross_fit(model, examples)
        elif automatic:
            rows = holdout.take(holdout.deal(examples, options.seed), VALIDATION)
            examples, held = holdout.split(examples, holdout.limit(examples, rows))
        elif isinstance(held, float):
            examples, held = holdout.split(examples, holdout.take(holdout.deal(examples, options.seed), held))
        validation = None
        if isinstance(held, Examples) and len(held) and not (model.multi_label or held.multi_label):
            validation = held
        record = self.fit(model, examples, "Training", validation, logged=True)
        if validation is not None:
            judged = [self.judge(model, validation)]
        if judged:
            scores, target = (torch.cat([part[key] for part in judged]) for key in ("scores", "target"))
            if options.calibrate:
                _calibrate(model, examples, scores, target, cross_fitted=validation is None)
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

        blending = model if isinstance(model, HRN) and model.prototypes is not None else None
        if blending:
            blending.unblend()
        prototypes = self.prototypes(model, examples) if cached and (self.refine or blending) else None
        if self.refine:
            loop.guess = partial(self.guess, model, examples, prototypes, schedule.epochs)
        try:
            loop.run()
        finally:
            self.folder.close_log()
        if blending and prototypes and prototypes.usable:
            blending.blend(prototypes.classes, *prototypes.linear())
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
        accuracy = _figures(model, **self.judge(model, examples))["accuracy"]
        return {f"validation/{rank}": value for rank, value in accuracy.items()}


def _calibrate(model: Method, trained: Examples, scores: Tensor, target: Tensor, cross_fitted: bool) -> None:
    labels = trained.target.bincount(minlength=len(trained.taxonomy))[target]
    unseen = labels == (1 if cross_fitted else 0)  # a fold's samples are among the `trained` themselves
    found = calibrate(scores, target, trained.taxonomy, model.kind, unseen)
    softer = found.threshold_temperature * (REFIT_MARGIN if cross_fitted else 1)
    model.calibration = replace(found, threshold_temperature=softer).to_dict()


def _figures(model: Method, scores: Tensor, target: Tensor) -> dict[str, Any]:
    taxonomy, temperature = model.taxonomy.to("cpu"), model.calibration.get("temperature", 1.0)
    figures = metrics.score(scores, target, taxonomy, model.kind, temperature)
    return {name: figures[name] for name in ("count", "accuracy", "support", "ece")}
