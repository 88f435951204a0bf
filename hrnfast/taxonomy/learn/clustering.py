"""Griffin and Perona's binary trees, which keep confusable classes together."""

import heapq
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
from scipy import linalg
from scipy.cluster.hierarchy import linkage
from scipy.sparse.linalg import LinearOperator, eigsh
from sklearn.utils import check_array, gen_batches

from hrnfast.taxonomy.learn.discriminant import BLOCK, NEIGHBOURS, check_class_count
from hrnfast.taxonomy.learn.hierarchy import Hierarchy
from hrnfast.taxonomy.tree import Taxonomy

FLOOR = 1e-6  # affinity between any two classes, so that the graph is connected
BALANCE = 0.02  # among cuts of about equal cost, prefer equal sides


def self_tuning_affinity(confusion: ArrayLike) -> np.ndarray:
    """exp(-d_ij^2 / (s_i s_j)), where d^2 is minus the log of the mutual confusion.

    s_i is the distance from i to its seventh neighbour, or to its last if it has fewer.
    """
    matrix = check_array(confusion, dtype=np.float32, input_name="confusion", ensure_non_negative=True)
    count = len(matrix)
    if matrix.shape != (count, count):
        raise ValueError(f"a confusion matrix is square, not {count} x {matrix.shape[1]}")
    check_class_count(count)
    totals = 2 * np.maximum(matrix.sum(1), np.finfo(np.float32).tiny)
    distances, scales = np.empty((count, count), np.float32), np.empty(count, np.float32)
    batches = list(gen_batches(count, max(BLOCK // count, 1)))
    for rows in batches:
        mutual = matrix[rows] / totals[rows, None] + matrix[:, rows].T / totals
        np.fill_diagonal(mutual[:, rows], 0)
        with np.errstate(divide="ignore"):
            distances[rows] = -np.log(mutual)
        nearest = np.partition(distances[rows], min(NEIGHBOURS, count) - 1)[:, :NEIGHBOURS]
        scales[rows] = np.sqrt(nearest.max(1, where=np.isfinite(nearest), initial=1.0))
    for rows in batches:
        distances[rows] = np.exp(-distances[rows] / (scales[rows, None] * scales))
    return distances


def bisect(affinity: np.ndarray, classes: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
    """The normalised cut of ``classes`` along their second eigenvector: its cost and its two sides."""
    count = len(classes)
    graph = affinity[np.ix_(classes, classes)]
    graph += FLOOR
    degrees = graph.sum(1, dtype=np.float64)
    scale = degrees**-0.5
    if count <= 256:
        vector = linalg.eigh(scale[:, None] * graph * scale, driver="evd")[1][:, -2]
    else:
        first = np.sqrt(degrees / degrees.sum())  # known, and taken out

        def deflated(v: np.ndarray) -> np.ndarray:
            # Adding v shifts the spectrum away from zero, where a relative tolerance is out of reach.
            return v + scale * (graph @ (scale * v).astype(np.float32)) - 2 * first * (first @ v)

        operator = LinearOperator(graph.shape, deflated, dtype=np.float64)
        start = np.random.default_rng(0).standard_normal(count)
        vector = eigsh(operator, k=1, which="LA", v0=start, tol=1e-4)[1][:, 0]
    order = np.argsort(vector * scale, kind="stable")

    # Moving a class to the left side cuts its links to the right and mends those to the left.
    change = np.empty(count)
    for rows in gen_batches(count, max(BLOCK // count, 1)):
        links = graph[order[rows]][:, order]
        change[rows] = (links * np.sign(np.arange(count) - np.arange(count)[rows, None])).sum(1)
    volume = degrees[order].cumsum()
    costs = change.cumsum()[:-1] * (1 / volume[:-1] + 1 / (volume[-1] - volume[:-1]))
    sizes = np.arange(1, count)
    best = np.argmin(costs / (sizes * sizes[::-1]) ** BALANCE)
    return costs[best], classes[order[: best + 1]], classes[order[best + 1 :]]


def spectral_merges(affinity: np.ndarray) -> np.ndarray:
    """Split top down, the cheapest cut first; read backwards, the splits are merges."""
    count = len(affinity)
    merges = np.empty((count - 1, 2), np.int64)
    # Each cut that is known, with the cell of `merges` that will name it.
    waiting: list[tuple] = [(*bisect(affinity, np.arange(count)), None)]
    heap = [(0.0, 0)]
    for row in reversed(range(count - 1)):
        _, left, right, slot = waiting[heapq.heappop(heap)[1]]
        if slot:
            merges[slot] = count + row
        for side, classes in enumerate((left, right)):
            if len(classes) == 1:
                merges[row, side] = classes[0]
            else:
                waiting.append((*bisect(affinity, classes), (row, side)))
                heapq.heappush(heap, (waiting[-1][0], len(waiting) - 1))
    return merges


def greedy_merges(affinity: np.ndarray) -> np.ndarray:
    """Merge bottom up the two groups of highest mean affinity."""
    count = len(affinity)
    distances = np.empty(count * (count - 1) // 2)
    stop = 0
    for i in range(count - 1):
        start, stop = stop, stop + count - 1 - i
        # Ties would build a chain. The highest bit in which two ids differ breaks them into a balanced tree.
        ties = 1e-12 * np.frexp(np.arange(i + 1, count) ^ i)[1]
        distances[start:stop] = 1 + ties - affinity[i, i + 1 :]
    return linkage(distances, "average")[:, :2].astype(np.int64)


METHODS = {"spectral": spectral_merges, "greedy": greedy_merges}


def check_method(method: str) -> None:
    if method not in METHODS:
        raise ValueError(f"method must be 'spectral' or 'greedy', not {method!r}")


def cluster(confusion: ArrayLike, method: str) -> Hierarchy:
    """The binary tree over a confusion matrix's classes; its inner nodes are in order of splitting."""
    check_method(method)
    affinity = self_tuning_affinity(confusion)
    merges = METHODS[method](affinity) if len(affinity) > 1 else np.empty((0, 2), np.int64)
    return Hierarchy.from_merges(merges)


def group_counts(levels: int | Sequence[int], classes: int) -> list[int]:
    """How many groups each level above the classes has."""
    if isinstance(levels, int | np.integer):
        if levels < 1:
            raise ValueError(f"levels must be at least 1, not {levels}")
        levels = min(levels, classes)
        return sorted({round(classes ** (level / levels)) for level in range(1, levels)} - {1, classes})
    counts = list(levels)
    if any(a >= b for a, b in zip([0, *counts], [*counts, classes])):
        raise ValueError(f"the numbers of groups must rise from 1 to below {classes} classes, not {counts}")
    return counts


def as_taxonomy(
    tree: Hierarchy,
    names: Sequence[str],
    levels: int | Sequence[int] | None,
    rank: str,
    ids: Sequence[str] = (),
) -> Taxonomy:
    """The tree without its root. Class i is node i, and the groups follow from the top down."""
    count = len(tree.members)
    if len(names) != count:
        raise ValueError(f"there are {len(names)} names for {count} classes")
    if levels is None:
        groups = list(range(1, count - 1))
    else:
        # The first k - 1 splits leave k groups: those of their children that are split later, or never.
        cuts = (tree.children[: k - 1].ravel() if k > 1 else [0] for k in group_counts(levels, count))
        groups = [node for cut in cuts for node in cut if node > len(cut) // 2 - 1]
    parents, depths = np.full(count + len(groups), -1), np.zeros(count + len(groups), np.int64)
    for group, node in enumerate(groups, count):
        classes = tree.classes(node)
        parents[group], depths[group] = parents[classes[0]], depths[classes[0]]
        parents[classes] = group
        depths[classes] += 1
    depths[:count] = depths.max()  # the classes are one rank, however deep each hangs
    return Taxonomy.from_parents(
        parents,
        [*map(str, names), *(f"group {i + 1}" for i in range(len(groups)))],
        ranks=[*(f"level{depth}" for depth in range(depths.max())), rank],
        rank_of=depths,
        source_ids=[*ids, *[""] * (len(parents) - len(ids))],
    )


def learn_taxonomy(
    confusion: ArrayLike,
    names: Sequence[str] | None = None,
    method: str = "spectral",
    levels: int | Sequence[int] | None = None,
    rank: str = "class",
) -> Taxonomy:
    """A taxonomy in which classes that are mistaken for each other share a group.

    Args:
        confusion: [C, C] counts or rates, one row for each true class.
        names: the C class names; their numbers by default. Class i becomes node i.
        method: "spectral" splits top down, "greedy" merges bottom up.
        levels: None for the whole binary tree; a number of levels, the classes included; or the
            number of groups on each level above the classes, such as ``[13, 38]``.
        rank: what the rank of the classes is called.
    """
    tree = cluster(confusion, method)
    return as_taxonomy(
        tree, list(map(str, range(len(tree.members)))) if names is None else names, levels, rank
    )
