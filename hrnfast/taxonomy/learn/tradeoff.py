"""Accuracy against cost: measuring it and plotting it."""

from collections.abc import Mapping, Sequence
from copy import copy
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hrnfast._extras import require
from hrnfast.taxonomy.learn.base import TopDownClassifier, sample_classes
from hrnfast.taxonomy.learn.estimators import TreeClassifier
from hrnfast.taxonomy.output import replacing

SLACKS = (0.0, 0.5, 0.75, 1.0, 1.25, 1.5, 2.0, 3.0)
FLAT = "one against the rest"
MOST_HELD_OUT = 5_000  # enough to measure an accuracy to about 1%
# Okabe and Ito's colours, which stay apart for colour-blind readers.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#777777")


class Point(NamedTuple):
    cost: float
    accuracy: float


Curves = Mapping[str, Sequence[Point]]  # one of them is FLAT


def measure(model: TopDownClassifier, features: np.ndarray, labels: np.ndarray, **settings: Any) -> Point:
    """Mean evaluations and accuracy of a fitted model under another ``depth`` or ``slack``."""
    return Point(*copy(model).set_params(**settings).cost_and_accuracy(features, labels))


def held_out_curves(features: np.ndarray, codes: np.ndarray, method: str) -> dict[str, list[Point]]:
    """The trade-off of a tree learned without up to a quarter of each class; empty if none can be spared."""
    sizes = np.bincount(codes)
    spare = np.setdiff1d(np.arange(len(codes)), sample_classes(codes, np.maximum(3 * sizes // 4, 1), 0))
    if len(sizes) < 2 or not len(spare):
        return {}
    test = np.random.default_rng(0).permutation(spare)[:MOST_HELD_OUT]
    model = TreeClassifier(method).fit(np.delete(features, test, 0), np.delete(codes, test))
    point = partial(measure, model, features[test], codes[test])
    depths = (*range(1, 2 * len(sizes).bit_length()), None)
    return {
        FLAT: [point(depth=0)],
        f"{method} tree, by depth": [point(depth=depth, slack=0) for depth in depths],
        f"{method} tree, by slack": [point(slack=slack) for slack in SLACKS],
    }


def summary(curves: Curves) -> list[str]:
    """The flat classifier's figures, and those of the cheapest points that lose at most 3% and 10%."""
    flat = curves[FLAT][0]
    rows = {FLAT: flat}
    for loss in 0.03, 0.1:
        near = (p for points in curves.values() for p in points if p.accuracy >= (1 - loss) * flat.accuracy)
        rows[f"the tree, within {loss:.0%}"] = min(near)
    return [f"  {name:21}{p.accuracy:7.1%} right at {p.cost:,.1f} evaluations" for name, p in rows.items()]


def save_plot(curves: Curves, path: Path) -> None:
    figure = require("matplotlib.figure", "cli").Figure(figsize=(6.4, 4.4), layout="constrained")
    axes = figure.subplots()
    draw(axes, curves, "classifier evaluations a held-out sample")
    axes.legend(frameon=False)
    with replacing(path) as temporary:
        figure.savefig(temporary, dpi=120)


def draw(axes: Any, curves: Curves, unit: str) -> None:
    """Draw each curve on matplotlib ``axes``, with the flat classifier and 90% of its accuracy as marks."""
    flat = curves[FLAT][0]
    for name, colour in zip((name for name in curves if name != FLAT), COLOURS):
        costs, accuracies = np.array(curves[name]).T
        style = "--" if "slack" in name else "-"
        axes.plot(costs, 100 * accuracies, style, marker="o", markersize=3, color=colour, label=name)
    axes.plot(flat.cost, 100 * flat.accuracy, "k*", markersize=10, label=FLAT)
    axes.axhline(90 * flat.accuracy, color="black", linewidth=0.6, linestyle=":", label="90% of its accuracy")
    axes.set(xscale="log", xlabel=unit, ylabel="accuracy (%)")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter(lambda x, _: f"{x:g}" if f"{x:e}"[0] in "25" else "")
    axes.spines[["top", "right"]].set_visible(False)
