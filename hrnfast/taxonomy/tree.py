"""`Taxonomy`: an immutable forest of named nodes, with its plan."""

from __future__ import annotations

import copy
import hashlib
import itertools
import json
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from os import PathLike
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from hrnfast.taxonomy.draft import Draft, as_row
from hrnfast.taxonomy.forest import Ids, check_size, checked_depths, find_leaves, move_to_front
from hrnfast.taxonomy.links import read_edges
from hrnfast.taxonomy.lookup import Label, Lookup
from hrnfast.taxonomy.plan import Plan
from hrnfast.taxonomy.stored import pack, unpack

_TENSORS = ("parents", "leaves", "classes", "rank_of", "depths")


class Taxonomy:
    """A forest of N named nodes, of which C are a model's classes. A name need not be unique.

    Every constructor but `from_parents` numbers the leaves first, in order of first appearance.
    """

    names: tuple[str, ...]  # [N]
    source_ids: tuple[str, ...]  # [N], the file's own ids; "" for none
    display_names: tuple[str, ...]  # [N], common names; the name itself for none
    ranks: tuple[str, ...]  # coarse to fine; "level0", "level1", ... by depth where none are named
    parents: Tensor  # [N], -1 at the top level
    leaves: Tensor
    classes: Tensor  # [C], the node of each column of a flat model
    rank_of: Tensor  # [N], a position in `ranks`, -1 for none
    depths: Tensor  # [N], 0 at the top level
    depth: int  # nodes on the longest path
    plan: Plan

    def __init__(
        self,
        parents: ArrayLike | Tensor,
        names: Iterable[str] | None = None,
        *,
        ranks: Iterable[str] | None = None,
        rank_of: ArrayLike | Tensor | None = None,
        classes: ArrayLike | Tensor | None = None,
        source_ids: Iterable[str] | None = None,
        display_names: Iterable[str] | None = None,
    ) -> None:
        """Nodes with the ids given. `ranks` without `rank_of` names the depths."""
        above = _ids(parents, "parents")
        count = len(above)
        check_size(count)
        called = _texts(range(count) if names is None else names, "names", count)
        depths = checked_depths(above, lambda node: f"{called[node]!r} (node {node})")
        depth = int(depths.max()) + 1
        leaves = find_leaves(above)
        columns = leaves if classes is None else _ids(classes, "classes", range(count))
        if not len(columns):
            raise ValueError("a taxonomy needs at least one class")

        ranks = _texts((f"level{level}" for level in range(depth)) if ranks is None else ranks, "ranks")
        if len(set(ranks)) < len(ranks):
            raise ValueError(f"each rank needs a name of its own, got {', '.join(ranks)}")
        if rank_of is None and len(ranks) < depth:
            raise ValueError(f"{len(ranks)} ranks are named, but the taxonomy has {depth} levels")
        positions = depths if rank_of is None else _ids(rank_of, "rank_of", range(-1, len(ranks)))
        if len(positions) != count:
            raise ValueError(f"rank_of has {len(positions)} entries for {count} nodes")

        shown = called if display_names is None else _texts(display_names, "display_names", count)
        shown = called if shown == called else tuple(text or name for text, name in zip(shown, called))
        # Tensors made in inference mode could not be used in training afterwards.
        with torch.inference_mode(False):
            vars(self).update(
                zip(_TENSORS, map(torch.from_numpy, (above, leaves, columns, positions, depths))),
                names=called,
                source_ids=("",) * count if source_ids is None else _texts(source_ids, "source_ids", count),
                display_names=shown,
                ranks=ranks,
                depth=depth,
                plan=Plan(above, depths, columns, positions, ranks),
            )

    @classmethod
    def from_parents(
        cls, parents: ArrayLike | Tensor, names: Iterable[str] | None = None, **more: Any
    ) -> Taxonomy:
        """Ids as given, in any order; -1 is the top level. `more` is as for the constructor."""
        return cls(parents, names, **more)

    @classmethod
    def from_paths(
        cls, paths: Iterable[Sequence[str | None]], ranks: Iterable[str] | None = None
    ) -> Taxonomy:
        """Names from the top down. A blank ("", None or NaN) is a missing rank and adds no node."""
        draft = Draft(ranks=() if ranks is None else _texts(ranks, "ranks"), unit="path")
        draft.add_paths(map(as_row, paths), itertools.count(1))
        return cls.from_draft(draft)[0]

    @classmethod
    def from_edges(cls, edges: Iterable[Sequence[str]], multiple_parents: str | None = None) -> Taxonomy:
        """(parent, child) pairs of names.

        A node with several parents is refused unless `multiple_parents` says which to keep: the
        "first", the "deepest" or the "shallowest".
        """
        pairs = (as_row(edge, width=2) for edge in edges)
        return cls.from_draft(read_edges(pairs, itertools.count(1), multiple_parents, "edge"))[0]

    @classmethod
    def from_frame(cls, frame: Any, ranks: Sequence[str] | None = None, **options: Any) -> Taxonomy:
        """A pandas DataFrame, read as `load` reads a CSV file with that header."""
        from hrnfast.taxonomy.readers import Options, read_frame

        return cls.from_draft(read_frame(frame, Options(ranks=ranks, **options)))[0]

    @classmethod
    def load(
        cls,
        path: str | PathLike[str],
        format: str | None = None,
        *,
        ranks: Sequence[str] | None = None,
        parent: str | None = None,
        multiple_parents: str | None = None,
    ) -> Taxonomy:
        """Read a file or folder in any known layout. An ambiguous one raises, naming the option to set.

        Args:
            format: "ranks", "edges", "ids", "paths" or "children", for a text file.
            ranks: the rank columns, coarse to fine; in a file without them, names for the levels.
            parent: the column that holds the parent: its name or, without a header, its number from 1.
            multiple_parents: see `from_edges`.
        """
        from hrnfast.taxonomy.readers import Options, read_taxonomy

        return read_taxonomy(path, Options(format, ranks, parent, multiple_parents)).taxonomy

    @classmethod
    def from_draft(cls, draft: Draft) -> tuple[Taxonomy, Ids]:
        """A reader's nodes with the classes numbered first, and the new id of each (then a last -1)."""
        parents = np.array(draft.parents, dtype=np.int64)
        checked_depths(parents, draft.describe)  # here, an error can still name its lines
        classes = find_leaves(parents) if draft.classes is None else np.array(draft.classes, dtype=np.int64)
        old, new = move_to_front(classes, len(parents))
        names, source_ids, display_names = (
            np.array(texts, dtype=object)[old] if texts else None
            for texts in (draft.names, draft.source_ids, draft.display_names)
        )
        taxonomy = cls(
            new[parents[old]],
            names,
            ranks=draft.ranks or None,
            rank_of=np.array(draft.rank_of)[old] if draft.rank_of else None,
            classes=new[classes],
            source_ids=source_ids,
            display_names=display_names,
        )
        return taxonomy, new

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Taxonomy:
        """The inverse of `to_dict`."""
        return cls(**unpack(stored))

    def to_dict(self) -> dict[str, Any]:
        """Everything about the taxonomy as plain lists, with a format version."""
        return pack(self)

    def save(self, path: str | PathLike[str], format: str | None = None) -> None:
        """Write a file for `load`. JSON keeps everything, the numbering included.

        `format` is "json", "ids", "ranks", "edges" or "paths"; without it the extension decides.
        """
        from hrnfast.taxonomy.writers import write_taxonomy

        write_taxonomy(self, path, format)

    def with_classes(self, labels: Iterable[Label]) -> Taxonomy:
        """The same tree for a flat model whose columns are `labels` (see `match`), classes numbered first."""
        if isinstance(labels, str | Mapping | set | frozenset):
            raise TypeError(f"with_classes takes labels in column order, not a {type(labels).__name__}")
        labels = labels.tolist() if isinstance(labels, Tensor | np.ndarray) else labels
        draft = Draft(
            names=list(self.names),
            parents=self.parents.tolist(),
            ranks=self.ranks,
            rank_of=self.rank_of.tolist(),
            source_ids=list(self.source_ids),
            display_names=list(self.display_names),
            classes=[self.match(label) for label in labels],
        )
        return self.from_draft(draft)[0].to(self.device)

    def with_display_names(self, shown: Mapping[int, str]) -> Taxonomy:
        """The same taxonomy with these display names for the nodes that have none."""
        named = copy.copy(self)
        vars(named)["display_names"] = tuple(
            (shown.get(node) or name) if text == name else text
            for node, (name, text) in enumerate(zip(self.names, self.display_names))
        )
        return named

    def find_all(self, label: str | Sequence[str], rank: str | None = None) -> list[int]:
        """The nodes that `match` would have to choose between; none for an unknown label."""
        return self._lookup.candidates(label, lenient=True, rank=rank)

    def index(self, label: Label) -> int:
        """The node with this path or unique name. A binomial, source id or display name will do too."""
        return self._lookup.find(label, lenient=False)

    def match(self, label: Label, rank: str | None = None) -> int:
        """`index` for labels from other files: a path may skip ranks, and `rank` tells namesakes apart."""
        return self._lookup.find(label, lenient=True, rank=rank)

    def lineage(self, node: int) -> list[int]:
        """The ids from the top down to `node`."""
        return self._lookup.lineage(self._lookup.checked(node))

    def path(self, node: int) -> tuple[str, ...]:
        """The names from the top down to `node`."""
        return self._lookup.path(self._lookup.checked(node))

    def full_name(self, node: int) -> str:
        """The node's name, with its genus in front if it is a bare epithet."""
        return self._lookup.full_name(self._lookup.checked(node))

    @property
    def full_names(self) -> Sequence[str]:
        """`full_name` of every node."""
        return self._lookup.full_names

    def mask(self, names: Iterable[Label] | None = None, *, drop: Iterable[Label] = ()) -> Tensor:
        """An `allow` mask, bool [C]: the classes in the clades `names` (default: all) but not in `drop`."""
        allowed = ~self._within(drop)
        return allowed if names is None else allowed & self._within(names)

    def _within(self, clades: Iterable[Label]) -> Tensor:
        one = isinstance(clades, str | int) or (isinstance(clades, tuple) and self._lookup.at(clades))
        nodes = [self.index(clade) for clade in ([clades] if one else clades)]  # type: ignore[arg-type]
        enter, leave = self.plan.enter.long(), self.plan.leave.long()
        opened, closed = (torch.bincount(at[nodes], minlength=len(self) + 1) for at in (enter, leave))
        return (opened - closed).cumsum(0)[enter[self.classes]] > 0

    @property
    def device(self) -> torch.device:
        return self.parents.device

    def to(self, device: torch.device | str | int) -> Taxonomy:
        """The same taxonomy with its tensors and its plan on `device`."""
        if torch.device(device) == self.device:
            return self
        moved = copy.copy(self)
        with torch.inference_mode(False):
            vars(moved).update({name: getattr(self, name).to(device) for name in (*_TENSORS, "plan")})
        return moved

    @cached_property
    def fingerprint(self) -> str:
        """A hash of what a model's outputs mean: each node's name and parent, and the class order."""
        digest = hashlib.sha256(json.dumps(self.names).encode())
        for ids in (self.parents, self.classes):
            digest.update(ids.cpu().numpy().astype("<i8").tobytes())
        return digest.hexdigest()

    @cached_property
    def _lookup(self) -> Lookup:
        return Lookup(self)

    def __len__(self) -> int:
        return len(self.names)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Taxonomy) and self.to_dict() == other.to_dict())

    def __hash__(self) -> int:
        return hash((len(self), self.depth))

    def __repr__(self) -> str:
        counts = f"nodes={len(self)}, leaves={len(self.leaves)}, classes={len(self.classes)}"
        return f"Taxonomy({counts}, depth={self.depth})"

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"a Taxonomy is immutable, so {name} cannot be set")

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_lookup"}

    def __deepcopy__(self, memo: dict[int, Any]) -> Taxonomy:
        return self


def _ids(values: ArrayLike | Tensor, what: str, within: range | None = None) -> Ids:
    ids = np.asarray(values.cpu() if isinstance(values, Tensor) else values)
    if ids.ndim != 1:
        raise ValueError(f"{what} must be one-dimensional, got shape {ids.shape}")
    if len(ids) and ids.dtype.kind not in "iu":
        raise TypeError(f"{what} must be integers, got {ids.dtype}")
    if within is not None and len(ids) and (ids.min() < within.start or ids.max() >= within.stop):
        raise ValueError(
            f"{what} must lie from {within.start} to {within.stop - 1}, got {ids.min()} to {ids.max()}"
        )
    return ids.astype(np.int64)


def _texts(values: Iterable[object], what: str, count: int | None = None) -> tuple[str, ...]:
    if isinstance(values, str):
        raise TypeError(f"{what} must be a list of strings, not the one string {values!r}")
    texts = tuple(map(str, values))
    if count is not None and len(texts) != count:
        raise ValueError(f"{what} has {len(texts)} entries for {count} nodes")
    return texts
