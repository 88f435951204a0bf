"""The loss of a large layer, by the cheaper of two routes: runs of whole rows, or totals block by block."""

from torch import Tensor

from hrnfast.head.chunks import Chunks, chunked_loss
from hrnfast.head.labels import Labels
from hrnfast.head.layout import Layout, layout_of
from hrnfast.head.schedule import TALL, row_chunks, tall_chunks
from hrnfast.head.smoothing import Smoothing
from hrnfast.head.totals import row_totals
from hrnfast.ops.backends import backend_for
from hrnfast.ops.checks import wide
from hrnfast.taxonomy.plan import Plan

SETUP = 2_000_000  # scores of whole rows that take as long as sorting out the labels' paths


def fused_loss(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    node_weight: Tensor | None,
    plan: Plan,
    kind: str,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
    sparse: bool = False,
) -> Tensor:
    """`linear_tree_loss` of arguments that have passed its checks."""
    labels = Labels.read(target, plan.size, ignore_index, node_weight)
    layout = layout_of(plan, weight.device)
    if not sparse and (runs := _whole_rows(labels, weight, layout, kind, label_smoothing > 0)):
        summed = reduction != "none"
        options = node_weight, ignore_index, "sum" if summed else "none", label_smoothing

        def run_loss(scores: Tensor, run: slice) -> Tensor:
            return backend_for(scores).loss(scores, target[run], plan, kind, *options)

        loss = chunked_loss(features, weight, bias, Chunks(runs, run_loss, summed, ~labels.kept))
        return labels.mean(loss) if reduction == "mean" else loss

    columns, smoothing = layout.columns(kind), None
    if label_smoothing:
        smoothing = Smoothing.of(label_smoothing, node_weight, layout, columns, kind, wide(weight.dtype))
    totals = row_totals(features, weight, bias, labels.node, layout, columns, kind, smoothing, sparse)
    return labels.loss(totals, kind, reduction, smoothing)


def _whole_rows(
    labels: Labels, weight: Tensor, layout: Layout, kind: str, smoothed: bool
) -> list[slice] | None:
    """The runs of rows, if that is the route."""
    rows, conditional = len(labels.node), kind == "conditional"
    runs = tall_chunks(rows, weight, kind)
    if runs and conditional and not smoothed:
        by_paths = SETUP + layout.effort[labels.node].sum()
        return runs if (rows + TALL) * len(weight) < by_paths else None
    # An inner class's log-marginal is no single score; and family by family, a GPU waits for its launches.
    if smoothed and (not weight.is_cpu if conditional else not layout.classes_are_leaves):
        return runs or row_chunks(rows, len(weight), copies=3)
    return runs
