"""Tree passes over [B, N] tensors. Each is differentiable, and returns the dtype that it was given."""

from torch import Tensor

from hrnfast.ops.backends import backend_for, use_backend
from hrnfast.ops.checks import check_scores
from hrnfast.taxonomy.plan import Plan

__all__ = ["path_sum", "subtree_max", "subtree_sum", "use_backend"]


def _run(name: str, values: Tensor, plan: Plan) -> Tensor:
    check_scores(values, plan, "hrn")
    return backend_for(values).tree_pass(values, plan, name)


def path_sum(values: Tensor, plan: Plan) -> Tensor:
    """out[v] = the sum over v and its ancestors."""
    return _run("path_sum", values, plan)


def subtree_sum(values: Tensor, plan: Plan) -> Tensor:
    """out[v] = the sum over v and its descendants."""
    return _run("subtree_sum", values, plan)


def subtree_max(values: Tensor, plan: Plan) -> Tensor:
    """out[v] = the maximum over v and its descendants. Backends differ in who gets a tie's gradient."""
    return _run("subtree_max", values, plan)
