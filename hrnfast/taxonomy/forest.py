"""Checks and arithmetic on a bare parent array, and the limits on what is read."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int64]

MAX_NODES = 20_000_000
MAX_DEPTH = 10_000
MAX_FILE_BYTES = 2**31


def check_size(nodes: int) -> None:
    if nodes == 0:
        raise ValueError("a taxonomy needs at least one node, and none was given")
    if nodes > MAX_NODES:
        raise ValueError(f"the taxonomy is past the limit of {MAX_NODES:,} nodes")


def check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise ValueError(f"the taxonomy is past the limit of {MAX_DEPTH:,} levels of depth")


def checked_depths(parents: Ids, describe: Callable[[int], str]) -> Ids:
    """Each node's depth, 0 at the top, by pointer doubling. Refuses what is no forest.

    `describe` words a node for the error message.
    """
    count = len(parents)
    check_size(count)
    for node in np.flatnonzero((parents < -1) | (parents >= count))[:1]:
        raise ValueError(
            f"{describe(node)} has the unknown parent {parents[node]}: "
            f"a parent is an id below {count}, or -1 at the top level"
        )
    depths = (parents >= 0).astype(np.int64)
    jump = parents.copy()
    climbing = np.flatnonzero(jump >= 0)
    for _ in range(count.bit_length()):
        above = jump[climbing]
        depths[climbing] += depths[above]
        jump[climbing] = jump[above]
        climbing = climbing[jump[climbing] >= 0]
    if len(climbing):
        # After more steps than there are nodes, a climber stands on the cycle itself.
        cycle = [int(jump[climbing[0]])]
        while (parent := int(parents[cycle[-1]])) != cycle[0]:
            cycle.append(parent)
        raise cycle_error(cycle, describe)
    check_depth(int(depths.max()) + 1)
    return depths


def cycle_error(cycle: list[int], describe: Callable[[int], str]) -> ValueError:
    """The error for nodes of which each stands under the next, and the last under the first."""
    if len(cycle) == 1:
        return ValueError(f"{describe(cycle[0])} is its own parent: a self-loop, the shortest cycle")
    shown = " under ".join(describe(node) for node in cycle[:8])
    rest = f" and {len(cycle) - 8:,} more" if len(cycle) > 8 else ""
    return ValueError(f"the parents form a cycle: {shown}{rest}, which is under the first again")


def find_leaves(parents: Ids) -> Ids:
    return np.flatnonzero(np.bincount(parents + 1, minlength=len(parents) + 1)[1:] == 0)


def move_to_front(first: Ids, count: int) -> tuple[Ids, Ids]:
    """A numbering that starts with the nodes `first`: (old id of each new one, new id of each old one).

    The second array ends with an extra -1, so that it also maps the parent -1 to itself.
    """
    front = first[np.sort(np.unique(first, return_index=True)[1])]
    rest = np.ones(count, dtype=bool)
    rest[front] = False
    old = np.concatenate([front, np.flatnonzero(rest)])
    new = np.full(count + 1, -1, dtype=np.int64)
    new[old] = np.arange(count)
    return old, new
