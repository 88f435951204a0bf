"""The plan: every index table that the tree passes read, built once when a taxonomy is made."""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from hrnfast import _extension
from hrnfast.taxonomy.families import as_table, families_of, groups_of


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
        self._copies: dict[torch.device, Plan] = {}
        self.derived: dict[Any, Any] = {}  # tables that later layers build from this plan, on any device

        order = np.argsort(depths, kind="stable")
        levels = np.split(order, np.cumsum(np.bincount(depths))[:-1])
        self.depth = len(levels)
        enter, leave = _depth_first(parents, levels)
        self._native = _NativeTree(parents, depths, enter, leave, rank_of, classes)
        self.handle = self._native.handle
        self._native.plans.add(self)
        class_nodes = np.flatnonzero(np.bincount(classes))
        repeated = np.flatnonzero(np.bincount(classes)[classes] > 1)
        self.repeats = len(repeated) > 0

        # Tables made under inference mode could never be saved for backward.
        with torch.inference_mode(False):
            self.parents, self.depths = as_table(parents), as_table(depths)
            self.classes, self.class_nodes = as_table(classes), as_table(class_nodes)
            self.rank_of = as_table(rank_of)
            # The columns that share a class, and one number for each such class.
            self.repeated = as_table(repeated)
            self.repeated_class = as_table(np.unique(classes[repeated], return_inverse=True)[1])
            self.enter, self.leave = as_table(enter), as_table(leave)
            self.columns = groups_of(classes, self.size)
            self.families = families_of(parents, enter, leave)
        self._attributes = (*vars(self), "_attributes")  # torch 2.11 cannot compile `vars` or `copy.copy`

    @staticmethod
    def of(handle: int) -> "Plan":
        """The plan that an op's ``handle`` names, on any of its devices."""
        if handle not in _NativeTree.alive:
            raise RuntimeError("the Taxonomy that this graph was traced with is gone")
        return next(iter(_NativeTree.alive[handle].plans))

    def to(self, device: torch.device | str) -> "Plan":
        """This plan on ``device``. Each device gets one copy, which later calls return."""
        if device == self.device:
            return self
        device = torch.empty(0, device=device).device  # "cuda" becomes "cuda:0"
        if device == self.device or device in self._copies:
            return self._copies.get(device, self)
        moved = object.__new__(Plan)
        with torch.inference_mode(False):
            for name in self._attributes:
                setattr(moved, name, _move(getattr(self, name), device))
        moved.device, moved._copies = device, {}  # no cycle, so the tables go with their last user
        if type(moved.parents) is Tensor and not torch.compiler.is_compiling():  # never keep a traced copy
            self._copies[device] = moved
            self._native.plans.add(moved)
        return moved

    def __deepcopy__(self, memo: dict[int, Any]) -> "Plan":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        host = self.to("cpu")
        tables = host.parents, host.depths, host.classes, host.rank_of
        return Plan, (*(table.numpy() for table in tables), self.ranks)


class _NativeTree:
    """Owns a tree in the extension, under a number that an op can take as an argument."""

    _handles = itertools.count(2)  # tracing treats 0 and 1 as constants
    alive: ClassVar["weakref.WeakValueDictionary[int, _NativeTree]"] = weakref.WeakValueDictionary()

    def __init__(self, *tables: np.ndarray) -> None:
        self.handle = next(self._handles)
        self.plans: weakref.WeakSet[Plan] = weakref.WeakSet()
        self.alive[self.handle] = self
        if extension := _extension.optional():
            extension.add_tree(self.handle, *tables)
            weakref.finalize(self, extension.drop_tree, self.handle)


def _move(table: Any, device: torch.device) -> Any:
    if isinstance(table, Tensor):
        return table.to(device)
    if not isinstance(table, tuple):
        return table
    parts = [_move(part, device) for part in table]
    return tuple(parts) if type(table) is tuple else type(table)(*parts)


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
