"""An output layer and its tree loss in one step."""

import operator

import torch
import torch.nn.functional as F
from torch import Tensor

from hrnfast.head import library
from hrnfast.head.checks import check_layer, check_sparse
from hrnfast.head.chunks import blanked
from hrnfast.head.fused import fused_loss
from hrnfast.head.products import autocast_dtype, is_traced
from hrnfast.head.schedule import is_one_block
from hrnfast.losses import check_options, checked_target, tree_loss, weight_beside
from hrnfast.ops.checks import plan_of
from hrnfast.taxonomy.tree import Taxonomy


def linear_tree_loss(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    taxonomy: Taxonomy,
    kind: str = "hrn",
    *,
    node_weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    sparse: bool = False,
) -> Tensor:
    """``tree_loss(F.linear(features, weight, bias), target, taxonomy, kind)`` without the [B, N] scores.

    Args:
        features: [B, F].
        weight: [N, F], or [C, F] for ``kind="flat"``.
        bias: one entry per row of ``weight``, or None. -inf removes that node and its subtree.
        node_weight: [N], the ``weight`` of `tree_loss`. The other options are its too.
        sparse: give ``weight`` and ``bias`` sparse gradients. ``"conditional"`` only, which reads just the
            sibling groups on the labels' paths, unless it smooths labels.
    """
    plan = plan_of(taxonomy)
    check_layer(features, weight, bias, plan, kind)
    check_options(plan, kind, node_weight, reduction, label_smoothing)
    check_sparse(sparse, kind)
    if sparse and label_smoothing:
        raise ValueError("label_smoothing gives every weight a gradient, so it cannot be sparse")
    target = checked_target(target, features)
    if not isinstance(ignore_index, int):
        ignore_index = operator.index(ignore_index)
    node_weight = weight_beside(node_weight, weight)
    options = ignore_index, reduction, label_smoothing
    tensors, compiled = (features, weight, bias, target, node_weight), library.is_compiled()
    if sparse:  # which no compiler takes
        run = torch.compiler.disable(fused_loss) if compiled else fused_loss
        return run(*tensors, plan, kind, *options, sparse)
    if (is_traced() and not compiled) or is_one_block(features, len(weight)):
        scores = F.linear(blanked(features, target == ignore_index), weight, bias)
        return tree_loss(scores, target, taxonomy, kind, node_weight, *options)
    if compiled:
        return library.loss(*tensors, plan.handle, kind, *options, autocast_dtype(features))
    return fused_loss(*tensors, plan, kind, *options)
