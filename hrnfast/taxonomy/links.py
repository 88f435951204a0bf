"""Trees given as links: edges between names, or records with an id and a parent's id."""

import graphlib
import heapq
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Sequence

import numpy as np

from hrnfast.taxonomy.draft import Draft
from hrnfast.taxonomy.forest import MAX_NODES, check_size, checked_depths, cycle_error

POLICIES = ("first", "deepest", "shallowest")
_UNRANKED = ("", "no rank", "unranked", "clade")

Rivals = dict[int, dict[int, int]]  # node -> each of its several parents -> the line that says so


def read_edges(edges: Iterable[Sequence[str]], lines: Iterable[int], policy: str | None, unit: str) -> Draft:
    """(parent, child) pairs in which a name is an identity. A blank parent stands for the top level."""
    draft = Draft(unit=unit)
    nodes: dict[str, int] = {"": -1}
    rivals: Rivals = {}

    def find(name: str, line: int) -> int:
        node = nodes.setdefault(name, len(draft.names))
        if node == len(draft.names):
            if node == MAX_NODES:
                check_size(node + 1)
            draft.names.append(name)
            draft.parents.append(-1)
            draft.lines.append(line)
        return node

    for (above, below), line in zip(edges, lines):
        parent, child = find(above, line), find(below, line)
        if parent < 0 or child < 0:
            continue
        if parent == child:
            raise cycle_error([child], lambda _: f"{below!r} ({unit} {line})")  # noqa: B023
        if draft.parents[child] < 0:
            draft.parents[child], draft.lines[child] = parent, line
        elif draft.parents[child] != parent:
            rivals.setdefault(child, {draft.parents[child]: draft.lines[child]}).setdefault(parent, line)
    _choose_parents(draft, rivals, policy)
    return draft


def read_records(
    ids: Sequence[str],
    parent_ids: Sequence[str],
    lines: Sequence[int],
    policy: str | None,
    unit: str,
    names: Sequence[str] = (),
) -> tuple[Draft, list[int]]:
    """Rows of an id and its parent's id. Returns the draft and each row's node."""
    check_size(len(ids))
    nodes: dict[str, int] = {}
    rows = [nodes.setdefault(key, len(nodes)) for key in ids]
    if "" in nodes:
        raise ValueError(f"{unit} {lines[ids.index('')]} has no id")
    draft = Draft(source_ids=list(nodes), unit=unit)
    for top in ("", "-1", "0", "null", "NULL", "\\N", "NA", "None", "none"):
        nodes.setdefault(top, -1)
    rivals: Rivals = {}
    for node, key, parent_id, line, name in zip(rows, ids, parent_ids, lines, names or ids):
        parent, name = nodes.get(parent_id), name or key
        if parent is None:
            raise ValueError(f"{name!r} ({unit} {line}) has the unknown parent id {parent_id!r}")
        if node == len(draft.names):
            draft.names.append(name)
            draft.parents.append(parent)
            draft.lines.append(line)
        elif name != draft.names[node]:
            raise ValueError(f"{draft.describe(node)} and {name!r} ({unit} {line}) share the id {key!r}")
        elif parent != draft.parents[node]:
            rivals.setdefault(node, {draft.parents[node]: draft.lines[node]}).setdefault(parent, line)
    _choose_parents(draft, rivals, policy)
    return draft, rows


def _choose_parents(draft: Draft, rivals: Rivals, policy: str | None) -> None:
    if policy not in (None, *POLICIES):
        raise ValueError(f"multiple_parents is one of {', '.join(POLICIES)}, not {policy!r}")
    if not rivals:
        return
    above = {node: list(rivals.get(node, (parent,))) for node, parent in enumerate(draft.parents)}
    try:
        order = list(graphlib.TopologicalSorter(above).static_order())
    except graphlib.CycleError as error:
        raise cycle_error(error.args[1][:0:-1], draft.describe) from None
    for node, parents in rivals.items():
        listed = " and ".join(
            f"{repr(draft.names[parent]) if parent >= 0 else 'the top level'} ({draft.unit} {line})"
            for parent, line in list(parents.items())[:8]
        )
        draft.several_parents.append(f"{draft.names[node]!r} has several parents, {listed}")
    if policy is None:
        others = f", as have {len(rivals) - 1:,} other nodes" if len(rivals) > 1 else ""
        raise SeveralParents(
            f"{draft.several_parents[0]}{others}. To keep one parent each, "
            f"set multiple_parents= (--multiple-parents) to one of {', '.join(POLICIES)}"
        )
    if policy != "first":
        depths, choose = {-1: -1}, max if policy == "deepest" else min
        for node in order[1:]:  # the order starts with -1, the top level
            draft.parents[node] = choose(above[node], key=depths.__getitem__)
            depths[node] = depths[draft.parents[node]] + 1


class SeveralParents(ValueError):
    """The links form a graph in which some node has more than one parent."""


def set_ranks(draft: Draft, rank_names: Sequence[str], unranked: Container[str] = _UNRANKED) -> None:
    """Give each node its rank, and order the ranks from coarse to fine as the tree nests them."""
    ranks = [name for name in dict.fromkeys(rank_names) if name not in unranked]
    if not ranks:
        return
    codes = {name: code for code, name in enumerate(ranks)}
    rank_of = np.array([codes.get(name, -1) for name in rank_names])
    parents = np.array(draft.parents)
    depths = checked_depths(parents, draft.describe)

    above = parents  # becomes the nearest ancestor that has a rank
    while len(pending := np.flatnonzero((above >= 0) & (rank_of[above] < 0))):
        above[pending] = above[above[pending]]
    nested = np.flatnonzero((above >= 0) & (rank_of >= 0) & (rank_of[above] != rank_of))
    pairs = Counter(zip(rank_of[above[nested]].tolist(), rank_of[nested].tolist()))
    mean_depth = np.bincount(rank_of + 1, depths)[1:] / np.bincount(rank_of + 1)[1:]

    # Real files hold a few inversions, so take the rank that is least often below one still waiting.
    inside: dict[int, dict[int, int]] = defaultdict(dict)
    below = dict.fromkeys(range(len(ranks)), 0)
    for (outer, inner), count in pairs.items():
        inside[outer][inner] = count
        below[inner] += count
    waiting, order = sorted((count, mean_depth[rank], rank) for rank, count in below.items()), []
    while below:
        rank = heapq.heappop(waiting)[2]
        if below.pop(rank, None) is not None:  # else an entry from before its count fell
            order.append(rank)
            for inner in inside[rank].keys() & below.keys():
                below[inner] -= inside[rank][inner]
                heapq.heappush(waiting, (below[inner], mean_depth[inner], inner))
    draft.ranks = [ranks[code] for code in order]
    draft.rank_of = np.append(np.argsort(order), -1)[rank_of].tolist()
