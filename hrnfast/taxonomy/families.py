"""The plain-torch backend's tables. With them a tree pass takes O(log N) steps, however deep the tree is.

A family is the children of one node, its head. Family 0 is the top level, and the others follow their heads'
depth-first order, so the families of a subtree are a range. There are F of them.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Groups(NamedTuple):
    """Items sorted into groups, so that gathers and dense reductions can reduce each group."""

    # [groups, width] item numbers for groups of about one size, padded with the item count.
    buckets: tuple[Tensor, ...]
    # Each group's row in the joined buckets; empty groups share the row past the end.
    rows: Tensor


class Ranges(NamedTuple):
    """Ranges of items, reduced along one binary tree.

    Stage 0 is the items and a blank. Stage k holds the ranges' pieces within aligned blocks of 2^k items,
    each joined from two pieces of the stage before. Every sum is thus the same pairwise sum with other items
    blanked, and rounding cannot put a range of positive items below a range inside it.
    """

    joins: tuple[Tensor, ...]  # [pieces, 2] for each later stage: the halves' places in the stage before
    rows: Tensor  # each range's place in the joined stages


class Families(NamedTuple):
    family: Tensor  # [N]: the family that each node belongs to
    heads: Tensor  # [F]; N for family 0
    place: Tensor  # [N]: a leaf's own id, and N + f for the head of family f
    jumps: tuple[Tensor, ...]  # [F] each: the family 1, 2, 4, ... levels up, or family 0
    members: Groups
    head_and_leaves: Groups  # of each family, so that every node is in one group
    subtrees: Ranges  # the families at and below each


def as_table(array: np.ndarray) -> Tensor:
    return torch.from_numpy(np.array(array, np.int64, order="C"))


def families_of(parents: np.ndarray, enter: np.ndarray, leave: np.ndarray) -> Families:
    size = len(parents)
    inner = np.flatnonzero(leave - enter > 1)
    inner = inner[enter[inner].argsort()]
    count = len(inner) + 1
    headed = np.zeros(size + 1, np.int64)  # the last entry serves parent -1
    headed[inner] = np.arange(1, count)
    family, headed = headed[parents], headed[:-1]
    jump, jumps = np.append(0, family[inner]), []
    while jump.any():
        jumps.append(as_table(jump))
        jump = jump[jump]
    return Families(
        as_table(family),
        as_table(np.append(size, inner)),
        as_table(np.where(headed, size + headed, np.arange(size))),
        tuple(jumps),
        groups_of(family, count),
        groups_of(np.where(headed, headed, family), count),
        _ranges(np.append(count, 1 + np.searchsorted(enter[inner], leave[inner]))),
    )


def groups_of(group_of: np.ndarray, count: int) -> Groups:
    """Buckets hold sizes within a factor of two, so padding at most doubles the tables."""
    sizes = np.bincount(group_of, minlength=count)
    starts = np.cumsum(sizes) - sizes
    items = np.append(np.argsort(group_of, kind="stable"), len(group_of))
    filled = np.flatnonzero(sizes)
    bucket_of = np.frexp(sizes[filled] - 1)[1]
    rows, buckets, done = np.full(count, len(filled)), [], 0
    for bucket in np.flatnonzero(np.bincount(bucket_of)):
        groups = filled[bucket_of == bucket]
        place = np.arange(sizes[groups].max())
        buckets.append(
            as_table(items[np.where(place < sizes[groups, None], starts[groups, None] + place, -1)])
        )
        rows[groups] = done + np.arange(len(groups))
        done += len(groups)
    return Groups(tuple(buckets), as_table(rows))


def groups_below(tops: np.ndarray, enter: np.ndarray, leave: np.ndarray) -> Groups | None:
    """The subtree of each of ``tops``, then all other nodes. None if one subtree lies in another."""
    order = enter[tops].argsort()
    starts, stops = enter[tops][order], leave[tops][order]
    if (starts[1:] < stops[:-1]).any():
        return None
    before = np.searchsorted(starts, enter, "right") - 1
    inside = enter < np.append(stops, 0)[before]
    return groups_of(np.append(order, len(tops))[np.where(inside, before, -1)], len(tops) + 1)


def _ranges(stops: np.ndarray) -> Ranges:
    """For the ranges [i, stops[i]), found from the last stage back."""
    count, starts = len(stops), np.arange(len(stops))
    base = count + 1

    def piece(start: np.ndarray, stop: np.ndarray) -> np.ndarray:
        """A number for [start, stop). The blank counts as the item past the end."""
        return np.where(start < stop, start * base + stop, count * base)

    stage_of = np.frexp(starts ^ (stops - 1))[1]  # the first stage whose block holds the whole range
    rows, halves = starts.copy(), np.empty(0, np.int64)
    tables = []
    for stage in range(stage_of.max(), 0, -1):
        whole = np.flatnonzero(stage_of == stage)
        pieces, places = np.unique(np.append(halves, piece(whole, stops[whole])), return_inverse=True)
        tables.append(places[: len(halves)])
        rows[whole] = places[len(halves) :]
        start, stop = np.divmod(pieces, base)
        middle = (start >> stage << stage) + (1 << stage - 1)
        halves = np.append(piece(start, np.minimum(stop, middle)), piece(np.maximum(start, middle), stop))
    tables.append(halves // base)
    joins = [table.reshape(2, -1).T for table in tables[:0:-1]]
    offsets = np.cumsum([0, base, *map(len, joins)])
    return Ranges(tuple(map(as_table, joins)), as_table(rows + offsets[stage_of]))
