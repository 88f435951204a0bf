"""Accuracy against cost: measuring it and plotting it."""

from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any, NamedTuple

import numpy as np

from hrnfast.taxonomy.learn.base import TopDownClassifier

SLACKS = (0.0, 0.5, 0.75, 1.0, 1.25, 1.5, 2.0, 3.0)
# Okabe and Ito's colours, which stay apart for colour-blind readers.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#777777")


class Point(NamedTuple):
    cost: float
    accuracy: float


def measure(model: TopDownClassifier, features: np.ndarray, labels: np.ndarray, **settings: Any) -> Point:
    """Mean evaluations and accuracy of a fitted model under another ``depth`` or ``slack``."""
    model = copy(model).set_params(**settings)
    return Point(float(model.evaluations(features).mean()), float(model.score(features, labels)))


def draw(axes: Any, curves: Mapping[str, Sequence[Point]], flat: Point, unit: str) -> None:
    """Draw each curve on matplotlib ``axes``, with the flat classifier and 90% of its accuracy as marks."""
    for (name, points), colour in zip(curves.items(), COLOURS):
        costs, accuracies = np.array(points).T
        style = "--" if "slack" in name else "-"
        axes.plot(costs, 100 * accuracies, style, marker="o", markersize=3, color=colour, label=name)
    axes.plot(flat.cost, 100 * flat.accuracy, "k*", markersize=10, label="one against the rest")
    axes.axhline(90 * flat.accuracy, color="black", linewidth=0.6, linestyle=":", label="90% of its accuracy")
    axes.set(xscale="log", xlabel=unit, ylabel="accuracy (%)")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter(lambda x, _: f"{x:g}" if f"{x:e}"[0] in "25" else "")
    axes.spines[["top", "right"]].set_visible(False)
