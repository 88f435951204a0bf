"""The tree loss: cross-entropy for labels at any depth."""

import operator

import torch
from torch import Tensor

from hrnfast.ops.backends import backend_for
from hrnfast.ops.checks import check_kind, check_scores, plan_of, wide
from hrnfast.ops.module import TreeModule
from hrnfast.taxonomy.plan import Plan
from hrnfast.taxonomy.tree import Taxonomy

REDUCTIONS = ("none", "sum", "mean")
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def tree_loss(
    scores: Tensor,
    target: Tensor,
    taxonomy: Taxonomy,
    kind: str = "hrn",
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """``F.nll_loss(log_marginals(scores, taxonomy, kind), target)``, in one pass over the scores.

    Args:
        scores: raw logits, [B, N], or [B, C] for ``kind="flat"``.
        target: node ids, [B]. An inner node means "somewhere in this subtree".
        weight: [N], as in ``F.cross_entropy``; a total weight of zero gives 0.
        label_smoothing: the share of the target that is spread evenly over the classes.

    The loss is float32 (float64 for float64 scores). A target of probability 0 gives +inf and no gradient.
    """
    plan = plan_of(taxonomy)
    check_scores(scores, plan, kind)
    check_options(plan, kind, weight, reduction, label_smoothing)
    target = checked_target(target, scores)
    if not isinstance(ignore_index, int):
        ignore_index = operator.index(ignore_index)
    weight = weight_beside(weight, scores)
    return backend_for(scores).loss(
        scores, target, plan, kind, weight, ignore_index, reduction, label_smoothing
    )


def check_options(plan: Plan, kind: str, weight: Tensor | None, reduction: str, smoothing: float) -> None:
    check_kind(kind)
    if kind == "flat" and not plan.classes_first:
        raise ValueError(
            'a "flat" loss needs column j to be node j, or a class index would name the wrong node: '
            "renumber with taxonomy.with_classes(labels), giving each class once"
        )
    if reduction not in REDUCTIONS:
        raise ValueError(f"reduction must be one of {REDUCTIONS}, not {reduction!r}")
    if not 0 <= smoothing <= 1:
        raise ValueError(f"label_smoothing must lie in [0, 1], not {smoothing}")
    if weight is not None:
        if not isinstance(weight, Tensor):
            raise TypeError(f"weight must be a tensor, not {type(weight).__name__}")
        if weight.shape != (plan.size,):
            raise ValueError(f"weight needs one entry per node, [{plan.size}], not {list(weight.shape)}")


def weight_beside(weight: Tensor | None, values: Tensor) -> Tensor | None:
    """The nodes' weights as constants, on the device of ``values`` and in the type of their arithmetic."""
    return None if weight is None else weight.detach().to(values.device, wide(values.dtype))


def checked_target(target: Tensor, rows: Tensor) -> Tensor:
    """The target as int64. Its values are checked where they are read."""
    if not isinstance(target, Tensor) or target.dtype not in INTEGERS:
        found = target.dtype if isinstance(target, Tensor) else type(target).__name__
        raise TypeError(f"target must be an integer tensor of node ids, not {found}")
    if target.dim() != 1 or target.shape[0] != rows.shape[0]:
        raise ValueError(f"target must have shape [{rows.shape[0]}], not {list(target.shape)}")
    if target.device != rows.device:
        raise ValueError(f"target is on {target.device}, but the batch is on {rows.device}")
    return target if target.dtype == torch.int64 else target.long()


class TreeLoss(TreeModule):
    """`tree_loss` as a module, called like ``nn.CrossEntropyLoss``: ``criterion(scores, target)``."""

    weight: Tensor | None

    def __init__(
        self,
        taxonomy: Taxonomy,
        kind: str = "hrn",
        weight: Tensor | None = None,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(taxonomy)
        check_options(taxonomy.plan, kind, weight, reduction, label_smoothing)
        self.register_buffer("weight", weight)
        self.kind, self.ignore_index = kind, operator.index(ignore_index)
        self.reduction, self.label_smoothing = reduction, float(label_smoothing)

    def forward(self, scores: Tensor, target: Tensor) -> Tensor:
        options = self.kind, self.weight, self.ignore_index, self.reduction, self.label_smoothing
        return tree_loss(scores, target, self.taxonomy, *options)

    def extra_repr(self) -> str:
        return f"nodes={len(self.taxonomy)}, kind={self.kind!r}"
