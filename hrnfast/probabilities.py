"""The probability that the true path passes through each node."""

from torch import Tensor

from hrnfast.ops.backends import backend_for
from hrnfast.ops.checks import check_scores, checked_allow, plan_of
from hrnfast.taxonomy.tree import Taxonomy


def marginals(scores: Tensor, taxonomy: Taxonomy, kind: str = "hrn", allow: Tensor | None = None) -> Tensor:
    """[B, N]: for each node, the probabilities of ending at it or below it, summed.

    Args:
        scores: raw logits, [B, N], or [B, C] for ``kind="flat"``. -inf removes a node and its subtree.
        allow: a bool mask over the classes, [C] or [B, C], on which the whole distribution is conditioned.

    The result is float32 (float64 for float64 scores), and a parent is never below its child.
    """
    return _marginals(scores, taxonomy, kind, allow, log=False)


def log_marginals(
    scores: Tensor, taxonomy: Taxonomy, kind: str = "hrn", allow: Tensor | None = None
) -> Tensor:
    """``marginals(...).log()``, and right even where the marginals underflow."""
    return _marginals(scores, taxonomy, kind, allow, log=True)


def _marginals(scores: Tensor, taxonomy: Taxonomy, kind: str, allow: Tensor | None, log: bool) -> Tensor:
    plan = plan_of(taxonomy)
    check_scores(scores, plan, kind)
    return backend_for(scores).marginals(scores, plan, kind, checked_allow(allow, scores, plan), log)
