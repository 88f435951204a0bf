"""A model's figures on labelled data, gathered in one streaming pass."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hrnfast._extras import require
from hrnfast.deploy import Predictor
from hrnfast.images import File, OnError
from hrnfast.report import page
from hrnfast.report.findings import Findings
from hrnfast.report.judges import PathJudge, SetJudge
from hrnfast.taxonomy.labels import Labels, read_labels
from hrnfast.taxonomy.output import replacing
from hrnfast.training.examples import ROLES, SPLITS, Examples


def evaluate(
    model: Predictor | File,
    labels: File,
    *,
    split: str | None = None,
    features: File | None = None,
    report: File | None = None,
    on_error: OnError | None = None,
    progress: bool = False,
) -> dict[str, Any]:
    """The figures of TreeMetrics, or of LabelSetMetrics if the model or the labels have sets.

    Args:
        model: a run folder, a bundle, or a Predictor, whose threshold then applies.
        labels: a label file or class folders.
        split: the rows to take if the file has a `split` column, or "all". The default is the test
            rows or, with none, the validation rows.
        features: a .npy file with a row for each row of ``labels``, for a model that was trained on such.
        report: where to write the HTML page.
        on_error: called with (path, error) for an unreadable image, which is left out. None raises.
    """
    predictor = model if isinstance(model, Predictor) else Predictor(model)
    samples, split = _choose_split(read_labels(labels, predictor.taxonomy), split)
    if report is not None and Path(report).exists() and Path(report).suffix.lower() not in (".html", ".htm"):
        raise FileExistsError(
            f"{report} exists and is no HTML page: give the report a name that ends in .html"
        )
    findings = None if report is None else Findings(predictor.taxonomy)
    label_sets = samples.multi_label or (predictor.model is not None and predictor.model.multi_label)
    judge = (SetJudge if label_sets else PathJudge)(predictor, findings)
    target = samples.padded()

    with nullcontext() if report is None else replacing(report) as temporary, torch.inference_mode():
        if temporary:
            temporary.touch()  # a place that cannot be written fails now, and not after the long part
        with _progress_bar(progress) as bar:
            task = bar.add_task("Evaluating", total=len(samples))
            for rows, names, inputs in _batches(predictor, samples, features, on_error):
                judge.update(inputs, target[rows].to(predictor.device), names)
                bar.update(task, completed=rows[-1] + 1)
        figures = judge.compute()
        if not figures["count"]:
            raise ValueError(f"none of the {len(samples):,} images of {labels} could be read")
        figures |= {"split": split, "unreadable": len(samples) - figures["count"]}
        figures["unlabelled"] = samples.unlabelled
        if temporary and findings:
            title = f"Evaluation on {Path(labels).resolve().name}"
            temporary.write_text(page.render(title, figures, findings, predictor.taxonomy), encoding="utf-8")
    return figures


def _choose_split(samples: Labels, split: str | None) -> tuple[Labels, str | None]:
    """A file that also lists training rows must not be scored whole by accident."""
    if split == "all" or (split is None and not any(samples.splits)):
        return samples, None
    roles = [ROLES.get(name, name) for name in samples.splits]
    choices = f"choose --split among {[*sorted(set(filter(None, samples.splits))), 'all']}"
    if split is None:
        for name, line in zip(roles, samples.lines):
            if name not in SPLITS:  # it may be a misspelt "test"
                raise ValueError(
                    f"line {line}: split {name!r} is not train, val or test: fix it, or {choices}"
                )
        split = "validation" if "validation" in roles and "test" not in roles else "test"
    if (split := ROLES.get(split.lower(), split.lower())) not in roles:
        raise ValueError(f"no row is in the split {split!r}: {choices}")
    return samples.select(row for row, name in enumerate(roles) if name == split), split


def _batches(
    predictor: Predictor, samples: Labels, features: File | None, on_error: OnError | None
) -> Iterator[tuple[list[int], Sequence[Path | str], Tensor]]:
    """Positions in ``samples``, what to call each sample, and the model's inputs."""
    if predictor.preprocessing is None:
        if features is None:
            raise ValueError("this model was trained on precomputed features: give --features FILE.npy")
        table = Examples.of(samples, features).inputs
        for rows in torch.arange(len(samples)).split(predictor.batch_size):
            positions = rows.tolist()
            yield positions, [f"line {samples.lines[row]}" for row in positions], table[rows]
    elif features is not None or not samples.paths:
        raise ValueError("this model reads images: give labels with a `path` column, and no --features")
    else:
        row_of = {path: row for row, path in enumerate(samples.paths)}
        for paths, pixels in predictor.batches(samples.paths, on_error):
            yield [row_of[path] for path in paths], paths, pixels


def _progress_bar(shown: bool) -> Any:
    console = require("rich.console", "cli").Console(stderr=True)
    hidden = not (shown and console.is_terminal)
    return require("rich.progress", "cli").Progress(console=console, transient=True, disable=hidden)
