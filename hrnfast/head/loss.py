"""An output layer and its tree loss in one step."""

import torch
import torch.nn.functional as F
from torch import Tensor

from hrnfast.head.checks import check_layer, check_sparse
from hrnfast.head.chunks import Chunks, blanked, chunked_loss
from hrnfast.head.labels import Labels
from hrnfast.head.layout import layout_of
from hrnfast.head.schedule import is_one_block, row_chunks, tall_chunks
from hrnfast.head.totals import row_totals
from hrnfast.losses import check_options, checked_target, tree_loss
from hrnfast.ops.checks import plan_of, wide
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
    # The schedule of blocks is Python's work, and depends on the labels.
    run = torch.compiler.disable(_linear_tree_loss) if torch.compiler.is_compiling() else _linear_tree_loss
    options = node_weight, ignore_index, reduction, label_smoothing, sparse
    return run(features, weight, bias, target, taxonomy, kind, *options)


def _linear_tree_loss(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    taxonomy: Taxonomy,
    kind: str,
    node_weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    smoothing: float,
    sparse: bool,
) -> Tensor:
    plan = plan_of(taxonomy)
    check_layer(features, weight, bias, plan, kind)
    check_options(plan, kind, node_weight, reduction, smoothing)
    check_sparse(sparse, kind)
    if sparse and smoothing:
        raise ValueError("label_smoothing gives every weight a gradient, so it cannot be sparse")
    target = checked_target(target, features)
    if is_one_block(features, len(weight)) and not sparse:
        scores = F.linear(blanked(features, target == ignore_index), weight, bias)
        return tree_loss(scores, target, taxonomy, kind, node_weight, ignore_index, reduction, smoothing)
    if node_weight is not None:
        node_weight = node_weight.detach().to(weight.device, wide(weight.dtype))
    labels = Labels.read(target, plan.size, ignore_index, node_weight)
    layout = layout_of(taxonomy, weight.device)

    runs = tall_chunks(features, len(weight)) if kind != "conditional" and reduction != "none" else None
    if smoothing and (kind == "conditional" or not layout.classes_are_leaves):
        # Here a class's log-marginal is no single score, and all of them are needed.
        runs = runs or row_chunks(len(features), len(weight), copies=3)
    if runs:
        options = node_weight, ignore_index, "none" if reduction == "none" else "sum", smoothing

        def run_loss(scores: Tensor, run: slice) -> Tensor:
            return tree_loss(scores, target[run], taxonomy, kind, *options)

        loss = chunked_loss(features, weight, bias, Chunks(runs, run_loss, reduction != "none", ~labels.kept))
        return labels.mean(loss) if reduction == "mean" else loss

    spread = None
    if smoothing:
        classes = layout.plan.classes
        spread = weight.new_zeros(len(weight), dtype=wide(weight.dtype))
        shares = spread.new_ones(plan.width) if node_weight is None else node_weight[classes]
        spread.index_add_(0, classes, shares * (smoothing / plan.width))
    totals = row_totals(
        features, weight, bias, labels.node, layout, layout.columns(kind), kind, spread, sparse
    )
    if spread is None:
        return labels.loss(totals, kind, reduction)
    # A leaf's log-marginal is its score less log Z, so their weighted sum needs only the scores' sum.
    totals = totals.where(labels.kept[:, None, None], 0)
    sides = F.pad(totals[:, 0, :2], (0, int(kind == "hrn")))  # "none of these"
    smoothed = spread.sum() * sides.logsumexp(1) - totals[:, 0, 2]
    return labels.reduce(labels.weigh(labels.surprise(totals, kind), 1 - smoothing) + smoothed, reduction)
