"""The plan: every index table that the tree passes read, built once when a taxonomy is made."""

import copy
import itertools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hrnfast import _extension


class Groups(NamedTuple):
    """Items sorted into groups, so that gathers and dense reductions can reduce each group."""

    # [groups, width] item numbers for groups of about one size, padded with the item count.
    buckets: tuple[Tensor, ...]
    # Each group's row in the joined buckets; empty groups share the row past the end.
    rows: Tensor


class Level(NamedTuple):
    """The nodes at one depth, as children of the level above (or of one virtual root)."""

    size: int
    parent: Tensor  # position in the level above
    families: Groups


class Plan:
    """Tables for a checked forest. ``parents`` is -1 at the top, ``rank_of`` -1 for no rank.

    u lies in the subtree of v when ``enter[v] <= enter[u] < leave[v]``. The plain-torch backend reads the
    tensors here. The kernels read tables of their own, which ``handle`` names.
    """

    def __init__(
        self,
        parents: np.ndarray,
        depths: np.ndarray,
        classes: np.ndarray,
        rank_of: np.ndarray,
        ranks: Sequence[str],
    ) -> None:
        self.size, self.width, self.ranks = len(parents), len(classes), tuple(ranks)
        self.classes_first = bool((classes == np.arange(len(classes))).all())
        self.device = torch.device("cpu")
        self._copies: dict[torch.device, Plan] = {self.device: self}

        order = np.argsort(depths, kind="stable")
        levels = np.split(order, np.cumsum(np.bincount(depths))[:-1])
        self.depth = len(levels)
        within = np.zeros(self.size + 1, np.int64)  # the last entry serves parent -1
        for nodes in levels:
            within[nodes] = np.arange(len(nodes))
        enter, leave = _depth_first(parents, levels)
        self._native = _NativeTree(parents, depths, enter, leave, rank_of, classes)
        self.handle = self._native.handle
        position = np.empty_like(order)
        position[order] = np.arange(self.size)
        class_nodes = np.flatnonzero(np.bincount(classes))
        repeated = np.flatnonzero(np.bincount(classes)[classes] > 1)
        self.repeats = len(repeated) > 0

        # Tables made under inference mode could never be saved for backward.
        with torch.inference_mode(False):
            self.parents, self.depths = _tensor(parents), _tensor(depths)
            self.classes, self.class_nodes = _tensor(classes), _tensor(class_nodes)
            self.rank_of = _tensor(rank_of)
            # The columns that share a class, and one number for each such class.
            self.repeated = _tensor(repeated)
            self.repeated_class = _tensor(np.unique(classes[repeated], return_inverse=True)[1])
            self.enter, self.leave = _tensor(enter), _tensor(leave)
            self.order, self.position = _tensor(order), _tensor(position)
            self.columns = _groups(classes, self.size)
            self.families = _groups(parents + 1, self.size + 1)  # group 0 is the top level
            self.levels = tuple(
                Level(len(nodes), _tensor(up := within[parents[nodes]]), _groups(up, len(above)))
                for above, nodes in itertools.pairwise([order[:1], *levels])
            )

    def to(self, device: torch.device | str) -> "Plan":
        """This plan on ``device``. Each device gets one copy, which later calls return."""
        if device == self.device:
            return self
        device = torch.empty(0, device=device).device  # "cuda" becomes "cuda:0"
        if device in self._copies:
            return self._copies[device]
        moved = copy.copy(self)
        with torch.inference_mode(False):
            vars(moved).update({name: _move(table, device) for name, table in vars(self).items()})
        moved.device = device
        if type(moved.parents) is Tensor and not torch.compiler.is_compiling():  # never keep a traced copy
            self._copies[device] = moved
        return moved

    def __copy__(self) -> "Plan":
        twin = object.__new__(Plan)
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> "Plan":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        host = self.to("cpu")
        tables = host.parents, host.depths, host.classes, host.rank_of
        return Plan, (*(table.numpy() for table in tables), self.ranks)


class _NativeTree:
    """Owns a tree in the extension, under a number that an op can take as an argument."""

    _handles = itertools.count(2)  # tracing treats 0 and 1 as constants

    def __init__(self, *tables: np.ndarray) -> None:
        self.handle = next(self._handles)
        if extension := _extension.optional():
            extension.add_tree(self.handle, *tables)
            weakref.finalize(self, extension.drop_tree, self.handle)


def _tensor(array: np.ndarray) -> Tensor:
    return torch.from_numpy(np.array(array, np.int64))


def _move(table: Any, device: torch.device) -> Any:
    if isinstance(table, Tensor):
        return table.to(device)
    if isinstance(table, Groups | Level):
        return type(table)(*(_move(part, device) for part in table))
    return tuple(_move(part, device) for part in table) if isinstance(table, tuple) else table


def _depth_first(parents: np.ndarray, levels: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Where each subtree starts and ends in depth-first order, siblings in id order."""
    sizes = np.ones(len(parents) + 1, np.int64)
    for nodes in reversed(levels):
        np.add.at(sizes, parents[nodes], sizes[nodes])
    enter = np.full(len(parents) + 1, -1)
    for nodes in levels:
        nodes = nodes[np.argsort(parents[nodes], kind="stable")]
        before = np.cumsum(sizes[nodes]) - sizes[nodes]
        eldest = np.diff(parents[nodes], prepend=-2) != 0
        enter[nodes] = enter[parents[nodes]] + 1 + before - np.maximum.accumulate(before * eldest)
    return enter[:-1], (enter + sizes)[:-1]


def _groups(group_of: np.ndarray, count: int) -> Groups:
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
            _tensor(items[np.where(place < sizes[groups, None], starts[groups, None] + place, -1)])
        )
        rows[groups] = done + np.arange(len(groups))
        done += len(groups)
    return Groups(tuple(buckets), _tensor(rows))
