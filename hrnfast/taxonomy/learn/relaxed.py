"""Marszalek and Schmid's relaxed hierarchy: a class that straddles a cut goes to both sides."""

import heapq

import numpy as np
from scipy import linalg

from hrnfast.taxonomy.learn.discriminant import Discriminant
from hrnfast.taxonomy.learn.hierarchy import Hierarchy


def cut_direction(means: np.ndarray) -> np.ndarray:
    """The direction of the normalised cut under the affinity 1 + cosine, seen from the centre of ``means``.

    That affinity is F F^T for F = [1, unit vectors], so the second eigenvector of D^-1/2 F F^T D^-1/2 comes
    from the smaller Gram matrix of D^-1/2 F. It is a hyperplane, which a linear node can reproduce.
    """
    centred = (means - means.mean(0)).astype(np.float64)
    lengths = np.linalg.norm(centred, axis=1, keepdims=True)
    factor = np.hstack([np.ones_like(lengths), centred / np.where(lengths, lengths, 1)])
    factor /= np.sqrt(factor @ factor.sum(0))[:, None]
    wide = len(factor) < factor.shape[1]
    gram = factor @ factor.T if wide else factor.T @ factor
    # The first eigenvector is known. Taking it out leaves the second on top even where the two tie.
    first = 1 / factor[:, 0] if wide else factor.T @ (1 / factor[:, 0])
    gram -= np.outer(first, first / (first @ first))
    vector = linalg.eigh(gram, driver="evd", check_finite=False)[1][:, -1]
    return (vector @ factor if wide else vector)[1:].astype(np.float32)


def relaxed_hierarchy(model: Discriminant, alpha: float, max_growth: float) -> Hierarchy:
    """Split sets of classes, the largest first, while the leaves hold at most ``max_growth`` C in all."""
    sizes = np.bincount(model.codes)
    samples = np.split(np.argsort(model.codes, kind="stable"), sizes.cumsum()[:-1])

    def split(classes: np.ndarray) -> list[np.ndarray]:
        means = model.means[classes]
        direction = cut_direction(means)
        positions = model.held_out_positions(np.concatenate([samples[c] for c in classes]), direction)
        centres = means @ direction
        cut = np.median(centres)  # of classes, not of samples: one huge class must not capture it
        counts, right = sizes[classes], centres > cut
        across = np.add.reduceat((positions > cut) != np.repeat(right, counts), counts.cumsum() - counts)
        shared = np.minimum(across / counts, 0.5) > alpha / 2
        if shared[right].all() or shared[~right].all():
            return []
        return [classes[shared | ~right], classes[shared | right]]

    # A node is the bytes of its sorted classes, so equal sets are one node. Children are smaller than
    # their parents, so splitting by size also numbers parents first.
    root = np.arange(len(sizes), dtype=np.int32).tobytes()
    waiting, seen = [(0, root)], {root: None}
    splits: dict[bytes, list[bytes]] = {}
    room = (max_growth - 1) * len(sizes)  # for copies of shared classes, which bound nodes, time and memory
    while waiting:
        node = heapq.heappop(waiting)[1]
        classes = np.frombuffer(node, np.int32)
        sides = split(classes) if len(classes) > 1 else []
        if not sides or (copies := sum(map(len, sides)) - len(classes)) > room:
            continue
        room -= copies
        splits[node] = [side.tobytes() for side in sides]
        for child in splits[node]:
            if child not in seen:
                seen[child] = None
                heapq.heappush(waiting, (-len(child), child))

    ids = {node: i for i, node in enumerate(splits | seen)}
    children = np.array([ids[child] for pair in splits.values() for child in pair], np.int32).reshape(-1, 2)
    members = [np.frombuffer(node, np.int32) for node in ids]
    edges = np.cumsum([0, *map(len, members)], dtype=np.int32)
    return Hierarchy(children, np.stack([edges[:-1], edges[1:]], axis=1), np.concatenate(members))
