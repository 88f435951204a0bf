"""Several methods trained on the same features and judged on the same samples."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from hrnfast import metrics
from hrnfast.decoding import decode
from hrnfast.images import File
from hrnfast.models import method_class
from hrnfast.models.method import Method
from hrnfast.models.methods.levels import lineages
from hrnfast.taxonomy.labels import read_labels
from hrnfast.taxonomy.tree import Taxonomy
from hrnfast.training import holdout, recipes
from hrnfast.training.examples import SPLITS, Examples
from hrnfast.training.features import embed_examples
from hrnfast.training.options import Options
from hrnfast.training.runtime import Runtime
from hrnfast.training.sources import check_samples, read_samples
from hrnfast.training.trainer import train

ONE_LABEL = ("hrn", "hmc-lmlp", "hmcn", "chang", "c-hmcnn")
LABEL_SETS = ("hmc-lmlp", "hmcn", "c-hmcnn", "cnn-rnn")
HELD_OUT = 0.2
JUDGED_SCORES = 1 << 20  # rows times nodes of a batch


def compare(
    labels: File | Examples,
    models: Sequence[str] | None = None,
    *,
    test: File | Examples | None = None,
    taxonomy: File | Taxonomy | None = None,
    ranks: Sequence[str] | None = None,
    features: Any = None,
    backbone: str | None = None,
    pretrained: bool | File = True,
    image_size: int | None = None,
    **settings: Any,
) -> dict[str, dict[str, Any]]:
    """`judge`'s figures and the training `"seconds"` of a flat baseline and of each of `models`, by name.

    They are judged on `test`; or else on the rows whose split is test, or else val; or else on a fifth of the
    samples. The baseline is a softmax over the classes or, for label sets, an independent sigmoid for each
    node. `settings` are further options of `train`, and apply to every model.
    """
    trunk: dict[str, Any] = {"backbone": backbone, "pretrained": pretrained, "image_size": image_size}
    options = Options(freeze=True, **trunk, **settings)
    examples, held = _read(labels, test, taxonomy, ranks, features, options.seed)
    sets = examples.multi_label or held.multi_label
    baseline = "c-hmcnn" if sets else "flat"
    names = dict.fromkeys(["flat", *(models or (LABEL_SETS if sets else ONE_LABEL))])
    for name in names:
        if method_class(name).reads == "pixels":
            raise ValueError(f"{name} reads pixels, not cached features: use `hrnfast train --model {name}`")
        if sets and name not in ("flat", *LABEL_SETS):
            raise ValueError(f"{name} takes one label a sample; for sets choose from {', '.join(LABEL_SETS)}")

    runtime = Runtime(options.device, options.precision, options.progress)
    embedder = recipes.build(examples, replace(options, model=baseline))
    check_samples(embedder, examples, held)
    examples, held = (embed_examples(embedder, part, runtime) for part in (examples, held))
    results = {}
    for name in names:
        samples = without_hierarchy(examples) if sets and name == "flat" else examples
        start = time.perf_counter()
        trained = train(samples, model=baseline if name == "flat" else name, calibrate=False, **settings)
        seconds = time.perf_counter() - start
        results[name] = {**judge(trained, held, sets), "seconds": seconds}
    return results


def without_hierarchy(examples: Examples) -> Examples:
    """The same nodes as unrelated labels. On these, C-HMCNN is one independent sigmoid for each."""
    unrelated = Taxonomy.from_parents([-1] * len(examples.taxonomy))
    return Examples(unrelated, lineages(examples.target, examples.taxonomy).flatten(1), examples.inputs)


@torch.no_grad()
def judge(model: Method, examples: Examples, sets: bool = False, complete: bool = False) -> dict[str, Any]:
    """LabelSetMetrics' figures for `sets`, or else TreeMetrics' for the decoded paths.

    AU(PRC) ranks the method's own outputs, and `"per_level"` has the figures of each rank's highest output.
    """
    taxonomy, device = examples.taxonomy, model.taxonomy.device
    of_sets = metrics.LabelSetMetrics(taxonomy, complete)
    decoded, own = metrics.TreeMetrics(taxonomy), metrics.TreeMetrics(taxonomy)
    rows = max(1, min(1024, JUDGED_SCORES // len(taxonomy)))
    for inputs, target in zip(examples.inputs.split(rows), examples.target.split(rows)):
        inputs = inputs.to(device)
        if model.preprocessing is not None and not examples.has_features:
            inputs = model.embed(model.preprocessing.normalize(inputs))
        if sets:
            chosen, scores = model.label_set(inputs)  # type: ignore[operator]
            of_sets.update(chosen, target, scores)
        else:
            decoded.update(decode(model.score(inputs).cpu(), taxonomy, model.kind), target)
            scores = model.node_scores(inputs).cpu()
            own.update(metrics.best_per_rank(scores, taxonomy), target, scores)
    if sets:
        return of_sets.compute()
    figures = own.compute()
    per_rank = {key: figures[key] for key in ("accuracy", "exact_match", "consistency")}
    return {**decoded.compute(), "auprc": figures["auprc"], "per_level": per_rank}


def _read(
    labels: File | Examples,
    test: File | Examples | None,
    taxonomy: File | Taxonomy | None,
    ranks: Sequence[str] | None,
    features: Any,
    seed: int,
) -> tuple[Examples, Examples]:
    examples, marked = read_samples(labels, taxonomy, features, None, None, ranks)
    held = marked if isinstance(marked, Examples) else None
    if not isinstance(labels, Examples):
        held = _test_rows(labels, examples.taxonomy, ranks, features, SPLITS["test"]) or held
    if isinstance(test, Examples):
        held = test
    elif test is not None:
        if examples.has_features:
            raise ValueError("with precomputed features, mark the test rows `test` in a `split` column")
        marked = _test_rows(test, examples.taxonomy, ranks, None, (*SPLITS["test"], ""))
        held = marked or Examples.read(test, examples.taxonomy)
    if held is None:
        examples, held = holdout.split(examples, holdout.take(holdout.deal(examples, seed), HELD_OUT))
    if not len(held):
        raise ValueError("there are too few samples of each label to hold some out: give test labels")
    return examples, held


def _test_rows(
    file: File, taxonomy: Taxonomy, ranks: Sequence[str] | None, features: Any, splits: Sequence[str]
) -> Examples | None:
    labels = read_labels(file, taxonomy, ranks=ranks)
    rows = [row for row, split in enumerate(labels.splits) if split in splits]
    return Examples.of(labels.select(rows), features) if rows else None
