"""From counts to precision, recall and F1. A figure with nothing to measure is None, never 0."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

if TYPE_CHECKING:
    from hrnfast.taxonomy.tree import Taxonomy

NAMED = 20  # of the nodes that a macro average left out


def ratio(part: float | Tensor, whole: float | Tensor) -> float | None:
    return float(part) / float(whole) if whole else None


def harmonic_mean(precision: float | None, recall: float | None) -> float | None:
    if precision is None or recall is None:
        return recall
    return ratio(2 * precision * recall, precision + recall) or 0.0


def pooled(hits: float | Tensor, answers: float | Tensor, labels: float | Tensor) -> dict[str, float | None]:
    precision, recall = ratio(hits, answers), ratio(hits, labels)
    return {"precision": precision, "recall": recall, "f1": harmonic_mean(precision, recall)}


def macro(counts: Tensor) -> dict[str, float | None]:
    """Means over the labelled columns of ``counts``, whose rows are hits, answers and labels.

    As in scikit-learn, a node that is never the answer has precision 0.
    """
    hits, answers, labels = counts[:, counts[2] > 0].double()
    each = {"precision": hits / answers.clamp_min(1), "recall": hits / labels}
    each["f1"] = 2 * hits / (answers + labels)
    return {name: ratio(values.sum(), len(values)) for name, values in each.items()}


def macro_by_rank(counts: Tensor, taxonomy: Taxonomy) -> dict[str, dict[str, Any]]:
    """{figure: {rank: value}} from ``counts`` [3, N], with the nodes left out for want of a label."""
    figures: dict[str, dict[str, Any]] = {"precision": {}, "recall": {}, "f1": {}, "left_out": {}}
    for position, rank in enumerate(taxonomy.ranks):
        nodes = torch.where(taxonomy.rank_of == position)[0]
        for name, value in macro(counts[:, nodes]).items():
            figures[name][rank] = value
        absent = nodes[counts[2, nodes] == 0]
        names = [taxonomy.full_name(node) for node in absent[:NAMED].tolist()]
        figures["left_out"][rank] = {"count": len(absent), "names": names}
    return figures
