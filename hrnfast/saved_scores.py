"""Model outputs in a .npy file, read and answered a batch at a time."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from hrnfast.decoding import Prediction, TopK, check_decoding, decode, topk
from hrnfast.ops.checks import check_kind
from hrnfast.probabilities import marginals
from hrnfast.taxonomy.relations import Relations
from hrnfast.taxonomy.tree import Taxonomy

_BATCH_SCORES = 2**22
_BATCH_ROWS = 8192
_SLACK = 0.05  # saved probabilities are often rounded, or in float16
_TOTALS = (1, 100, 255)  # of fractions, percentages and a softmax in bytes


class SavedScores:
    """Logits or probabilities, [rows, columns]. With `probabilities=None`, the first batch tells which."""

    def __init__(self, path: Path, probabilities: bool | None = None) -> None:
        self.path = path
        self.rows, self.width = mapped(path).shape
        self._step = min(max(_BATCH_SCORES // self.width, 1), _BATCH_ROWS)
        first = self._read(0, self._step)
        first = first[~first.isnan().any(1)]
        positive = bool(len(first) and first.min() >= 0 and first.max() > 0)
        fractions = positive and bool(first.max() <= 1 + _SLACK)
        fitting = (total for total in _TOTALS if _near(first.sum(1), total).float().mean() >= 0.5)
        total = next(fitting, None) if positive else None
        self.probabilities, self._total = total == 1 if probabilities is None else probabilities, total or 1
        self.remark = ""
        if total == 1 and probabilities is None:
            self.remark = "the rows sum to 1, so they are read as probabilities (--logits overrules this)"
        elif total == 1 and not probabilities:
            self.remark = "the rows sum to 1 and look like probabilities, but --logits reads them as logits"
        elif total and probabilities is None:
            raise ValueError(
                f"the rows of {path} sum to about {total}, like scaled probabilities: "
                "pass --probabilities or --logits"
            )
        elif fractions and probabilities is None and first.numel() > 32:  # a few logits may do so by chance
            raise ValueError(
                f"the numbers in {path} lie in 0..1 like probabilities, but the rows do not sum to 1. "
                "Save the model's logits or its whole softmax, or pass --logits if these are logits"
            )

    def check_fit(self, taxonomy: Taxonomy, kind: str) -> None:
        check_kind(kind)
        if kind == "flat" and self.width != (classes := len(taxonomy.classes)):
            cure = "name each column's label with --classes"
            raise ValueError(
                f"{self.path} has {self.width:,} columns, but the taxonomy has {classes:,} classes: "
                + (f"{cure}, or pass --kind for one score a node" if self.width == len(taxonomy) else cure)
            )
        if kind != "flat" and self.width != len(taxonomy):
            raise ValueError(
                f"{self.path} has {self.width:,} columns, but --kind {kind} needs one for each of the "
                f"{len(taxonomy):,} nodes; for one score a class, pass --kind flat"
            )
        if kind != "flat" and self.probabilities:
            raise ValueError(f"{self.path} holds probabilities, but --kind {kind} needs logits")

    def batches(self, depth: int) -> Iterator[Tensor]:
        """Logits. An empty file gives one empty batch, so that the options are checked all the same."""
        step = min(self._step, _BATCH_SCORES // depth)  # each answer holds a path of that depth
        for start in range(0, max(self.rows, 1), step):
            batch = self._read(start, step)
            if self.probabilities and len(batch):
                total = batch.sum(1)
                wrong = (batch.amin(1) < 0) | (~_near(total, self._total) & (total > 0))
                for row in wrong.nonzero()[:1, 0]:
                    raise ValueError(
                        f"row {start + row} of {self.path} looks like logits, not probabilities: it runs "
                        f"from {batch[row].min():.3g} to {batch[row].max():.3g} and sums to {total[row]:.3g}"
                    )
                batch.log_()
            yield batch

    def _read(self, start: int, count: int) -> Tensor:
        # Mapped afresh for each batch, because the pages of one long-lived map add up in resident memory.
        rows = mapped(self.path)[start : start + count]
        return torch.from_numpy(np.array(rows, np.float64 if rows.itemsize > 4 else np.float32, order="C"))


def mapped(path: Path) -> np.ndarray:
    """A .npy file of numbers as [rows, columns], still on the disk."""
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except ValueError as error:
        raise ValueError(f"{path} is not one array of numbers as numpy.save writes it: {error}") from None
    if array.dtype.kind not in "fiu" or array.ndim not in (1, 2) or not array.shape[-1]:
        raise ValueError(f"{path} must hold numbers in [rows, columns], not {array.dtype} {array.shape}")
    return np.atleast_2d(array)


def _near(sums: Tensor, total: int) -> Tensor:
    return (sums / total - 1).abs() <= _SLACK


def answer(
    scores: Tensor,
    taxonomy: Taxonomy,
    kind: str,
    threshold: float | None,
    rank: str | None,
    top: int,
    allow: Tensor | None,
) -> tuple[Prediction, TopK | None]:
    """`decode` and, if `top` is set, `topk`.

    With a rank, the answer is that rank's most probable node or, if it misses the threshold, the nearest
    ancestor that reaches it.
    """
    if rank is None:
        best = topk(scores, taxonomy, top, kind, None, allow) if top else None
        return decode(scores, taxonomy, kind, threshold, allow), best
    check_decoding(threshold, 1.0)
    rank = next((known for known in taxonomy.ranks if known.casefold() == rank.casefold()), rank)
    best = topk(scores, taxonomy, max(top, 1), kind, rank, allow)
    path = paths_to(best.node[:, 0], taxonomy)
    prob = marginals(scores, taxonomy, kind, allow).gather(1, path.clamp(min=0))
    reached = (path >= 0) & (prob >= (threshold or 0))
    path, last = path.where(reached, -1), (reached.sum(1, keepdim=True) - 1).clamp(min=0)
    prob = prob.where(reached | prob.isnan(), 0)
    return Prediction(path.gather(1, last)[:, 0], prob.gather(1, last)[:, 0], path, prob), best


def paths_to(nodes: Tensor, taxonomy: Taxonomy) -> Tensor:
    """[B, D]: the path from the top down to each node, padded with -1."""
    upward = Relations(taxonomy).lineages(nodes)
    steps = (upward >= 0).sum(1, keepdim=True) - 1 - torch.arange(taxonomy.depth)
    return upward.gather(1, steps % taxonomy.depth)  # negative steps wrap round to the padding
