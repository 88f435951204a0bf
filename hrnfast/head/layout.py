"""Index tables that put an output layer's rows in the order in which its kind reads them."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from hrnfast.ops import path_sum
from hrnfast.ops.checks import layer_size
from hrnfast.taxonomy.plan import Plan

CLASSES, LEAVES = -1, -2
STEP, SIBLING = 300, 3  # what a step of a label's path, and a node beside it, cost in scores of whole rows


class Tiles(NamedTuple):
    """A tree in depth-first order, cut into runs of `size` positions. All int32.

    A tile's spine is the path above its first node; the crown is the union of the spines.
    """

    size: int
    order: Tensor  # [N] the weight row at each position
    leave: Tensor  # [N] the position after each subtree
    spines: Tensor  # [tiles, height] positions, padded with -1
    lengths: Tensor  # [tiles]
    slots: Tensor  # [N] a crown position's index in `crown`
    crown: Tensor  # [K] weight rows


class Families(NamedTuple):
    """The children of v are `children[offsets[v]:offsets[v + 1]]`; v = N gives the top level."""

    offsets: Tensor  # [N + 2] int32
    children: Tensor  # [N] int32
    places: Tensor  # [N] each node's index in `children`


@dataclass(frozen=True)
class Columns:
    """The weight rows that one process holds, sorted so that every set the loss sums over is a run.

    A key is a depth-first position or, for `"conditional"`, a place in `Families.children`.
    """

    order: Tensor  # [n] rows of the weight
    keys: Tensor  # [n] ascending; -1 for a row that is only there as an ancestor
    nodes: Tensor | slice  # those of the weight's rows, less the borrowed ones
    tiles: Tiles | None = None  # "hrn" only, with the plan of the same rows
    plan: Plan | None = None
    borrowed: int = 0  # the number of such ancestors, which are the first rows
    crown: Tensor | None = None  # the families of which other processes may hold a part

    @cached_property
    def row_keys(self) -> Tensor:
        """[n] int32: the keys in the order of the weight's rows."""
        return torch.empty_like(self.keys).scatter_(0, self.order, self.keys).int()


def _ancestors(nodes: Tensor, parents: Tensor, height: int) -> Tensor:
    """[len(nodes), height]: each node, its parent and so on upward, then -1."""
    steps = [nodes]
    for _ in range(height - 1):
        steps.append(parents[steps[-1]].masked_fill(steps[-1] < 0, -1))
    return torch.stack(steps, 1)


def cut(order: Tensor, parents: Tensor, leave: Tensor, depth: int) -> Tiles:
    """Tiles for a tree whose `parents` and `leave` are given by, and as, depth-first positions."""
    # Ancestor matrices cost `size` products a weight: free on matrix units, not on a CPU.
    size = 128 if order.is_cuda else 64
    spines = _ancestors(parents[::size], parents, depth)
    crown = spines[spines >= 0].unique()
    slots = torch.zeros_like(order).index_put_((crown,), torch.arange(len(crown), device=order.device))
    tables = order, leave, spines, (spines >= 0).sum(1), slots, order[crown]
    return Tiles(size, *(table.int() for table in tables))


def inverse(order: Tensor) -> Tensor:
    """The inverse of a permutation."""
    return torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))


class Layout:
    """One taxonomy's tables on one device. Those of a kind are built when it is first used."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.parents, self.enter, self.leave = plan, plan.parents, plan.enter, plan.leave
        self.leaf = self.leave - self.enter == 1
        self.classes_are_leaves = bool(self.leaf[plan.classes].all())
        self._columns: dict[str, Columns] = {}
        self._answers: dict[int, Tensor] = {}

    @property
    def family_of(self) -> Tensor:
        """[N]: each node's parent, or N at the top level."""
        return self.parents % (self.plan.size + 1)

    @cached_property
    def families(self) -> Families:
        groups = self.family_of
        children = groups.argsort(stable=True)
        ends = groups.bincount(minlength=len(groups) + 1).cumsum(0)
        return Families(torch.cat([ends.new_zeros(1), ends]).int(), children.int(), inverse(children))

    @cached_property
    def effort(self) -> Tensor:
        """[N]: what the families on each node's path cost a `"conditional"` loss, in scores."""
        sizes = self.families.offsets.diff()[self.family_of]
        return path_sum((STEP + SIBLING * sizes).float()[None], self.plan)[0]

    @cached_property
    def spans(self) -> Tensor:
        """[N, 4] int32: each node's subtree as a run of positions, between the two ends of the tree."""
        ends = (
            torch.zeros_like(self.enter),
            self.enter,
            self.leave,
            torch.full_like(self.enter, self.plan.size),
        )
        return torch.stack(ends, 1).int()

    @cached_property
    def _levels(self) -> tuple[Tensor, Tensor]:
        return torch.sort(self.plan.depths * self.plan.size + self.enter)

    def paths(self, nodes: Tensor) -> Tensor:
        """[len(nodes), D]: the path to each node from the top, padded with -1; all padding for -1."""
        # The ancestor at a depth is the last node of that depth to be entered before this one.
        (keys, by_key), depths = self._levels, torch.arange(self.plan.depth, device=nodes.device)
        found = torch.searchsorted(keys, depths * self.plan.size + self.enter[nodes, None], right=True)
        return by_key[found - 1].where((depths <= self.plan.depths[nodes, None]) & (nodes[:, None] >= 0), -1)

    def answers(self, rank: int) -> Tensor:
        """[N] int8 flags for a search: 1 for a node that may be returned, plus 2 if one lies below it.

        `rank` is a position among the ranks, CLASSES or LEAVES.
        """
        if rank not in self._answers:
            if rank == CLASSES:
                wanted = torch.zeros_like(self.leaf).index_fill_(0, self.plan.classes, True)
            else:
                wanted = self.leaf if rank == LEAVES else self.plan.rank_of == rank
            before = self.enter.new_zeros(len(wanted) + 1).index_fill_(0, self.enter[wanted] + 1, 1).cumsum(0)
            leads = before[self.leave] > before[self.enter + 1]
            self._answers[rank] = wanted.char() + 2 * leads.char()
        return self._answers[rank]

    def columns(self, kind: str) -> Columns:
        """The whole layer's rows."""
        if kind not in self._columns:
            with torch.inference_mode(False):  # autograd will save these as indices
                self._columns[kind] = self._whole(kind)
        return self._columns[kind]

    def keys(self, kind: str, nodes: Tensor | slice) -> Tensor:
        return (self.families.places if kind == "conditional" else self.enter)[nodes]

    def _whole(self, kind: str) -> Columns:
        nodes = slice(layer_size(self.plan, kind))  # a "flat" loss has column j at node j
        keys, order = self.keys(kind, nodes).sort()
        if kind != "hrn":
            return Columns(order, keys, nodes)
        parents = self.enter[self.parents].masked_fill(self.parents < 0, -1)
        tiles = cut(order, parents[order], self.leave[order], self.plan.depth)
        return Columns(order, keys, nodes, tiles, self.plan)


def layout_of(plan: Plan, device: torch.device) -> Layout:
    """The plan's layout on `device`, kept for as long as the plan lives."""
    if (Layout, device) not in plan.derived:
        with torch.inference_mode(False):
            plan.derived[Layout, device] = Layout(plan.to(device))
    return plan.derived[Layout, device]
