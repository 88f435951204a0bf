"""Labelled samples: image files, images in memory, or precomputed features."""

from __future__ import annotations

import hashlib
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hrnfast.images import File, LowResolution
from hrnfast.saved_scores import mapped
from hrnfast.taxonomy.labels import Labels, read_labels
from hrnfast.taxonomy.spelling import folded
from hrnfast.taxonomy.tree import Taxonomy

log = logging.getLogger("hrnfast")
SPLITS = {
    "train": ("", "train", "training", "trainval"),
    "validation": ("val", "valid", "validation", "dev"),
    "test": ("test", "testing"),
}
ROLES = {name: role for role, names in SPLITS.items() for name in names}


@dataclass(frozen=True)
class Examples:
    """``target`` holds node ids: [n], or label sets [n, K] padded with -1. ``inputs`` is a list of n image
    files, float features [n, F] or uint8 images [n, channels, S, S]."""

    taxonomy: Taxonomy
    target: Tensor
    inputs: Any

    def __post_init__(self) -> None:
        target = torch.as_tensor(self.target).cpu()
        if target.is_floating_point() or target.dim() not in (1, 2) or len(target) != len(self.inputs):
            raise ValueError(
                f"target must hold node ids for the {len(self.inputs)} inputs, "
                f"got {target.dtype} of shape {list(target.shape)}"
            )
        target = target.long()
        first = target if target.dim() == 1 else target[:, 0]
        if len(target) and (first.min() < 0 or target.min() < -1 or target.max() >= len(self.taxonomy)):
            raise IndexError(f"target must hold node ids from 0 to {len(self.taxonomy) - 1}")
        single = target.dim() == 1 or bool((target[:, 1:] < 0).all())
        object.__setattr__(self, "target", first if single else target)
        object.__setattr__(self, "inputs", _checked(self.inputs))

    @classmethod
    def read(cls, labels: File, taxonomy: Taxonomy | None = None, features: Any = None) -> Examples:
        """Every sample of a label file or of class folders. ``features`` has a row for each of its rows."""
        return cls.of(_read(labels, taxonomy), features)

    @classmethod
    def of(cls, labels: Labels, features: Any = None) -> Examples:
        if features is not None:
            return cls(labels.taxonomy, labels.padded(), _feature_rows(features, labels))
        if len(labels.paths) != len(labels):
            raise ValueError("the labels have no `path` column, so they need precomputed features")
        if missing := [at for at, path in enumerate(labels.paths) if not path.is_file()]:
            raise FileNotFoundError(
                f"{len(missing)} of {len(labels)} images are missing, first {labels.paths[missing[0]]} "
                f"(line {labels.lines[missing[0]]}); paths are relative to the label file"
            )
        return cls(labels.taxonomy, labels.padded(), labels.paths)

    def __len__(self) -> int:
        return len(self.target)

    @property
    def multi_label(self) -> bool:
        return self.target.dim() == 2

    @property
    def has_files(self) -> bool:
        return isinstance(self.inputs, list)

    @property
    def has_features(self) -> bool:
        return not self.has_files and self.inputs.is_floating_point()

    @property
    def fine(self) -> Tensor:
        """Which samples are labelled down to a leaf, bool [n]."""
        return torch.isin(self.target, self.taxonomy.leaves.cpu())

    def subset(self, rows: Tensor) -> Examples:
        """The samples at ``rows``, which are positions or a mask."""
        rows = torch.arange(len(self))[rows]
        inputs = [self.inputs[row] for row in rows.tolist()] if self.has_files else self.inputs[rows]
        return Examples(self.taxonomy, self.target[rows], inputs)

    def relabel(self, share: float, low_resolution: bool = False) -> Examples:
        """The paper's protocol: the first ceil(n * (1 - share)) of a leaf's n samples keep their label, and
        the rest get its parent. ``low_resolution`` also shrinks those to a quarter of their size."""
        if self.multi_label:
            raise ValueError("only samples with one label each can be relabelled")
        if low_resolution and not self.has_files:
            raise ValueError("low_resolution needs image files")
        counts = self.target.bincount()
        order = self.target.argsort(stable=True)
        place = order.argsort() - (counts.cumsum(0) - counts)[self.target]
        kept = (counts.double() * (1 - share) - 1e-9).ceil()  # 30 * (1 - 0.7) is a hair above 9
        parent = self.taxonomy.parents.cpu()[self.target]
        moved = self.fine & (parent >= 0) & (place >= kept[self.target])
        inputs = self.inputs
        if low_resolution:
            inputs = [LowResolution(path) if low else path for path, low in zip(inputs, moved.tolist())]
        return replace(self, target=torch.where(moved, parent, self.target), inputs=inputs)

    def digest(self) -> str:
        """Changes with the tree, the labels, the arrays, and the names and sizes of the files."""
        digest = hashlib.sha256(self.taxonomy.fingerprint.encode())
        digest.update(self.target.numpy().tobytes())
        if self.has_files:
            for path in self.inputs:
                digest.update(os.fsencode(f"{Path(path).name} {os.path.getsize(path)} "))
        else:
            digest.update(self.inputs.cpu().contiguous().view(torch.uint8).numpy())
        return digest.hexdigest()


def read_splits(
    source: File, taxonomy: Taxonomy | None = None, features: Any = None, ranks: Sequence[str] | None = None
) -> tuple[Examples, Examples | None]:
    """The training and the validation samples of a label file, by its `split` column if it has one."""
    labels = _read(source, taxonomy, ranks)
    rows: dict[str, list[int]] = {role: [] for role in SPLITS}
    for row, split in enumerate(labels.splits):
        if split not in ROLES:
            raise ValueError(f"{source}, line {labels.lines[row]}: split {split!r} is not train, val or test")
        rows[ROLES[split]].append(row)
    if not rows["train"]:
        raise ValueError(f"{source} has no row whose split is train")
    validation = Examples.of(labels.select(rows["validation"]), features) if rows["validation"] else None
    return Examples.of(labels.select(rows["train"]), features), validation


def _read(source: File, taxonomy: Taxonomy | None, ranks: Sequence[str] | None = None) -> Labels:
    labels = read_labels(source, taxonomy, ranks=ranks)
    if labels.unlabelled:
        log.warning("left out %d rows of %s that have no label", labels.unlabelled, source)
    if taxonomy is None:
        _warn_of_spellings(labels.taxonomy, source)
    return labels


def _warn_of_spellings(tree: Taxonomy, source: File) -> None:
    """Where the labels make the tree, a typo makes a class. It is no error: "a" and "A" may be two."""
    seen: dict[tuple[int, str], str] = {}
    for parent, name in zip(tree.parents.tolist(), tree.names):
        if (first := seen.setdefault((parent, folded(name)), name)) != name:
            log.warning(
                "%r and %r count as two taxa; `hrnfast taxonomy check %s` lists such names",
                first,
                name,
                source,
            )
            return


def _feature_rows(features: Any, labels: Labels) -> Tensor:
    if isinstance(features, str | os.PathLike):
        features = mapped(Path(features))
    elif not isinstance(features, Tensor):
        features = np.asarray(features)  # a data frame would be indexed by column
    if features.ndim != 2 or len(features) != labels.row_count:
        raise ValueError(
            f"features must have shape [{labels.row_count}, width], a row for each row of the labels; "
            f"got {list(features.shape)}"
        )
    rows = features[labels.rows]
    return rows.float() if isinstance(rows, Tensor) else torch.from_numpy(np.asarray(rows, np.float32))


def _checked(inputs: Any) -> list[File] | Tensor:
    if not isinstance(inputs, Tensor):
        if getattr(inputs, "ndim", 1) == 1 and all(isinstance(path, str | os.PathLike) for path in inputs):
            return list(inputs)
        inputs = torch.as_tensor(np.require(np.asarray(inputs), requirements="W"))  # torch shares its memory
    inputs = inputs.detach()
    images = inputs.dim() == 4 and inputs.dtype == torch.uint8 and inputs.shape[1] in (1, 3)
    cached_maps = inputs.dim() == 4 and inputs.dtype == torch.bfloat16
    if images or cached_maps:
        return inputs
    if not inputs.is_floating_point() or inputs.dim() != 2:
        raise ValueError(
            "inputs must be image files, float features [n, width] or uint8 images [n, 1 or 3, S, S]; "
            f"got {inputs.dtype} of shape {list(inputs.shape)}"
        )
    return inputs.float()
