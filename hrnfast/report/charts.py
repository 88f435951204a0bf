"""The report's charts, as SVG."""

from __future__ import annotations

import io
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np

from hrnfast._extras import require

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from hrnfast.taxonomy.tree import Taxonomy

STYLE = {
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.size": 9,
    "legend.frameon": False,
    "svg.fonttype": "none",  # the browser sets the names, in whatever script they are
    "svg.hashsalt": "hrnfast",
    "text.parse_math": False,
}
MOST_CELLS = 400  # a side; beyond that, neighbours in the tree share a cell
MOST_NAMES = 50
LONGEST_NAME = 28
COLOURS = 10  # in matplotlib's cycle
FEWEST_IN_BIN = 5  # a point from fewer samples is noise


@contextmanager
def _chart(svg: io.BytesIO, width: float, height: float) -> Iterator[Axes]:
    with require("matplotlib", "cli").rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # matplotlib's font only measures the text
        figure = require("matplotlib.figure", "cli").Figure((width, height))
        yield figure.add_subplot()
        figure.savefig(svg, format="svg", bbox_inches="tight", metadata={"Date": None, "Creator": None})


def reliability(curves: Mapping[str, Mapping[str, list[float]]]) -> bytes:
    """Accuracy against confidence, a line for each rank."""
    with _chart(svg := io.BytesIO(), 5, 4) as axes:
        axes.plot([0, 1], [0, 1], color="0.7", linestyle="--", linewidth=1)
        lines = []
        for number, curve in enumerate(curves.values()):
            confidence, accuracy, count = (
                np.array(curve[key]) for key in ("confidence", "accuracy", "count")
            )
            solid = count >= min(FEWEST_IN_BIN, count.max())
            lines += axes.plot(
                confidence[solid], accuracy[solid], "-" if number < COLOURS else ":", linewidth=1
            )
            sizes = 200 * np.sqrt(count / count.sum()) * solid
            axes.scatter(confidence, accuracy, sizes, color=lines[-1].get_color(), alpha=0.6, linewidths=0)
        axes.legend(lines, list(curves), loc="upper left", ncols=1 + (len(lines) > COLOURS))
        axes.set(xlabel="confidence", ylabel="share that is right", xlim=(0, 1.04), ylim=(-0.02, 1.04))
    return svg.getvalue()


def specificity(figures: Mapping[str, Any]) -> bytes:
    """Correctness against specificity as the threshold moves, with the evaluated setting marked."""
    curve = figures["specificity_curve"]
    with _chart(svg := io.BytesIO(), 5, 4) as axes:
        axes.plot(curve["specificity"], curve["correct"], marker=".", label="at a threshold")
        for threshold, *point in zip(curve["threshold"], curve["specificity"], curve["correct"]):
            if threshold in (0.51, 0.7, 0.9, 0.99):
                axes.annotate(str(threshold), (point[0], point[1]), xytext=(4, 4), textcoords="offset points")
        axes.plot(figures["specificity"], figures["correct"], "D", label="as evaluated")
        axes.legend(loc="lower left")
        axes.margins(0.08)
        axes.set(xlabel="specificity (0: no answer, 1: a leaf)", ylabel="share that is right")
    return svg.getvalue()


def confusion(pairs: Counter[tuple[int, int]], taxonomy: Taxonomy) -> bytes:
    """Labels (rows) against answers (columns) for the nodes that occur, in the order of the tree."""
    labels, answers = np.array(list(pairs)).T
    counts = np.array(list(pairs.values()))
    nodes = np.union1d(labels, answers[answers >= 0])
    nodes = nodes[taxonomy.plan.enter.numpy()[nodes].argsort()]
    size, cells = len(nodes), min(len(nodes), MOST_CELLS)
    cell = np.full(len(taxonomy) + 1, cells)  # "no answer" is a last column, which is not drawn
    cell[nodes] = np.arange(size) * cells // size
    matrix = np.zeros((cells, cells + 1))
    np.add.at(matrix, (cell[labels], cell[answers]), counts)
    shares = (matrix / matrix.sum(1, keepdims=True).clip(1))[:, :-1]

    side = float(np.clip(2 + 0.16 * size, 3.5, 9))
    with _chart(svg := io.BytesIO(), side, side) as axes:
        # The square root lets a rare confusion show beside a full diagonal.
        norm = require("matplotlib.colors", "cli").PowerNorm(0.5, 0, 1)
        image = axes.imshow(shares, "Blues", norm, interpolation="none", extent=(0, size, size, 0))
        axes.figure.colorbar(image, axes.inset_axes((1.03, 0.25, 0.025, 0.5)), label="share of the row")
        _name_groups(axes, [taxonomy.lineage(node) for node in nodes.tolist()], taxonomy)
        axes.spines[:].set(visible=True, color="0.7")
        axes.set(xlabel="answer", ylabel="label")
    return svg.getvalue()


def _name_groups(axes: Axes, lineages: list[Any], taxonomy: Taxonomy) -> None:
    """Name the rows or, where they are too many, their ancestors; and frame the relatives."""

    def groups(depth: int) -> list[tuple[int, int, int]]:
        """(ancestor, first row, rows) for each run of rows that share an ancestor at that depth."""
        runs = groupby(enumerate(lineages), lambda row: row[1][min(depth, len(row[1]) - 1)])
        return [(node, rows[0][0], len(rows)) for node, run in runs if (rows := list(run))]

    size, depth = len(lineages), max(map(len, lineages)) - 1
    named = groups(depth)
    while depth > 0 and len(named) > MOST_NAMES:
        named = groups(depth := depth - 1)
    framed = named if len(named) < size else groups(max(0, depth - 1))
    outline = [(a, b) for _, top, n in framed for a, b in _square(top, top + n) if n > 1]
    axes.plot(*zip(*outline), color="#c2571a", linewidth=0.6)

    ticks: dict[float, str] = {}
    for node, top, rows in sorted(named, key=lambda group: -group[2]):
        if all(abs(top + rows / 2 - tick) >= size / (MOST_NAMES + 5) for tick in ticks):
            name = taxonomy.full_name(node)
            ticks[top + rows / 2] = name if len(name) <= LONGEST_NAME else name[: LONGEST_NAME - 1] + "…"
    axes.set_xticks(list(ticks), list(ticks.values()), rotation=90, fontsize=8)
    axes.set_yticks(list(ticks), list(ticks.values()), fontsize=8)


def _square(low: float, high: float) -> list[tuple[float, float]]:
    """A closed outline on the diagonal, then a lift of the pen."""
    return [(low, low), (high, low), (high, high), (low, high), (low, low), (np.nan, np.nan)]
