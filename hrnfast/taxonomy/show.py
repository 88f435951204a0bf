"""A subtree as indented text or as a drawing."""

import os
from collections.abc import Iterator

from hrnfast._extras import require
from hrnfast.taxonomy.lookup import Label
from hrnfast.taxonomy.output import replacing
from hrnfast.taxonomy.tree import Taxonomy

MOST_DRAWN = 1_500  # leaves; a taller picture is past what viewers open


class _View:
    """The nodes from `root` down, `depth` levels of them, in depth-first order."""

    def __init__(self, taxonomy: Taxonomy, root: Label | None, depth: int | None) -> None:
        if depth is not None and depth < 1:
            raise ValueError(f"depth must be at least 1, not {depth}")
        self.taxonomy, self.rank_of = taxonomy, taxonomy.rank_of.tolist()
        self.sizes = (taxonomy.plan.leave - taxonomy.plan.enter).tolist()
        self._by_parent = taxonomy.parents.argsort(stable=True).tolist()
        self._starts = (taxonomy.parents + 2).bincount(minlength=len(taxonomy) + 2).cumsum(0).tolist()
        self.tops = self._children(-1) if root is None else [taxonomy.index(root)]
        self.last_level = (depth or taxonomy.depth) - 1

    def __iter__(self) -> Iterator[tuple[int, int, bool]]:
        """(node, level, whether it is the last of its siblings)."""
        stack = [(node, 0, node == self.tops[-1]) for node in reversed(self.tops)]
        while stack:
            node, level, _ = entry = stack.pop()
            yield entry
            below = self.shown_children(node, level)
            stack += [(child, level + 1, child == below[-1]) for child in reversed(below)]

    def shown_children(self, node: int, level: int) -> list[int]:
        return self._children(node) if level < self.last_level else []

    def _children(self, node: int) -> list[int]:
        return self._by_parent[self._starts[node + 1] : self._starts[node + 2]]

    def text(self, node: int, level: int) -> str:
        taxonomy = self.taxonomy
        name, shown = taxonomy.full_name(node), taxonomy.display_names[node]
        text = name if shown in (name, taxonomy.names[node]) else f"{name} ({shown})"
        if self.rank_of[node] >= 0 and taxonomy.ranks[0] != "level0":
            text += f" [{taxonomy.ranks[self.rank_of[node]]}]"
        if level == self.last_level and self.sizes[node] > 1:
            text += f" +{self.sizes[node] - 1:,}"
        return text if text.isprintable() else repr(text)


def outline(taxonomy: Taxonomy, root: Label | None = None, depth: int | None = None) -> Iterator[str]:
    """One line a node. "+12" counts the nodes that `depth` hides."""
    view, rails = _View(taxonomy, root, depth), [""]
    for node, level, last in view:
        del rails[max(level, 1) :]
        yield "".join(rails) + ("" if level == 0 else "└─ " if last else "├─ ") + view.text(node, level)
        rails.append("   " if last else "│  ")


def draw(
    taxonomy: Taxonomy, path: str | os.PathLike[str], root: Label | None = None, depth: int | None = None
) -> None:
    """Save a left-to-right tree in any format of matplotlib's, such as .png, .svg or .pdf."""
    view = _View(taxonomy, root, depth)
    levels = {node: level for node, level, _ in view}
    texts = {node: view.text(node, level) for node, level in levels.items()}
    ends = [node for node, level in levels.items() if not view.shown_children(node, level)]
    widths = [0.0] * (max(levels.values()) + 1)  # inches
    for node, level in levels.items():
        widths[level] = max(widths[level], 0.4 + 0.07 * len(texts[node]))
    if len(ends) > MOST_DRAWN or sum(widths) > 100:
        raise ValueError(
            f"too large to draw (leaves: {len(ends):,}, levels: {len(widths):,}): set a root or a depth"
        )

    y = {node: float(row) for row, node in enumerate(ends)}
    figure = require("matplotlib.figure", "cli").Figure(figsize=(sum(widths), 0.17 * (len(ends) + 1)))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(-0.1, sum(widths)), ylim=(len(ends), -1))
    axes.set_axis_off()
    strokes = []
    for node, level in reversed(levels.items()):
        left, right = sum(widths[:level]), sum(widths[: level + 1])
        if below := view.shown_children(node, level):
            y[node] = (y[below[0]] + y[below[-1]]) / 2
            strokes += [
                [(left, y[node]), (right - 0.15, y[node]), (right - 0.15, y[child]), (right, y[child])]
                for child in below
            ]
        backing = {"facecolor": "white", "edgecolor": "none", "pad": 1}
        axes.text(left, y[node], texts[node], size=8, va="center", bbox=backing, parse_math=False)
    axes.add_collection(
        require("matplotlib.collections", "cli").LineCollection(strokes, colors="0.6", linewidths=0.7)
    )
    with replacing(path) as temporary:
        figure.savefig(temporary, dpi=110)
