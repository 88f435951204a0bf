"""The native backend, CPU and CUDA: the functions of plain.py, with their gradients, on our kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import _len_torch_dispatch_stack
from torch._C._functorch import is_batchedtensor, is_legacy_batchedtensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function_unary

from hrnfast.ops import launchers, library, plain
from hrnfast.ops.launchers import KIND, REDUCTION
from hrnfast.taxonomy.plan import Plan

PASSES = {
    "path_sum": launchers.PATH_SUM,
    "subtree_sum": launchers.SUBTREE_SUM,
    "subtree_max": launchers.SUBTREE_MAX,
}


def _kernels(tensor: Tensor) -> Any:
    """The dispatcher costs more than a small tree does, so it is skipped when nothing is watching."""
    if is_dynamo_compiling() or _len_torch_dispatch_stack() or has_torch_function_unary(tensor):
        return library
    return launchers if type(tensor) in (Tensor, torch.nn.Parameter) else library


def _beyond_kernels(upstream: Tensor) -> bool:
    """Whether this backward pass will be differentiated itself, or its input has no memory of its own."""
    if is_dynamo_compiling():
        return False
    batched = is_batchedtensor(upstream) or is_legacy_batchedtensor(upstream)
    return torch.is_grad_enabled() or batched or upstream._is_zerotensor()


def _plain_gradient(forward: Callable[[Tensor], Tensor], scores: Tensor, upstream: Tensor) -> Tensor:
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        scores = scores.view_as(scores)  # or the hooks on the scores would run here, and again after us
        return torch.autograd.grad(forward(scores), scores, upstream, create_graph=create_graph)[0]


def _lacks_gradient(kind: str, allow: Tensor | None) -> bool:
    """The one case for which the GPU's kernels have no backward pass."""
    return allow is not None and kind != "flat" and not allow.is_cpu


def _mask(allow: Tensor | None, plan: Plan, kind: str) -> Tensor | None:
    """Where a score belongs to a node, its class is allowed if any of its repeats is."""
    if allow is None or kind == "flat" or not plan.repeats:
        return allow
    plan = plan.to(allow.device)
    repeated = allow[..., plan.repeated]
    either = torch.zeros_like(repeated).index_add(-1, plan.repeated_class, repeated)
    return allow.index_copy(-1, plan.repeated, either[..., plan.repeated_class])


class _Extremum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, plan: Plan) -> Tensor:
        ctx.plan = plan
        ctx.save_for_backward(values)
        return _kernels(values).dense(values, plan.handle, launchers.SUBTREE_MAX, 0, plan.size)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        (values,), plan = ctx.saved_tensors, ctx.plan
        if _beyond_kernels(upstream):
            return _plain_gradient(lambda x: plain.tree_pass(x, plan, "subtree_max"), values, upstream), None
        op = launchers.SUBTREE_MAX_BACKWARD
        return _kernels(upstream).dense(values, plan.handle, op, 0, plan.size, None, upstream), None


class _Sum(torch.autograd.Function):
    """Path sums and subtree sums are each other's transpose."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, plan: Plan, name: str) -> Tensor:
        ctx.plan, ctx.transpose = plan, "path_sum" if name == "subtree_sum" else "subtree_sum"
        return _kernels(values).dense(values, plan.handle, PASSES[name], 0, plan.size)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        run = plain.tree_pass if _beyond_kernels(upstream) else tree_pass
        return run(upstream, ctx.plan, ctx.transpose), None, None


def tree_pass(values: Tensor, plan: Plan, name: str) -> Tensor:
    if values.requires_grad and torch.is_grad_enabled():
        return _Extremum.apply(values, plan) if name == "subtree_max" else _Sum.apply(values, plan, name)
    return _kernels(values).dense(values, plan.handle, PASSES[name], 0, plan.size)


def _marginals(scores: Tensor, plan: Plan, kind: str, allow: Tensor | None, log: bool) -> Tensor:
    op = launchers.LOG_MARGINALS if log else launchers.MARGINALS
    return _kernels(scores).dense(scores, plan.handle, op, KIND[kind], plan.size, _mask(allow, plan, kind))


class _Marginals(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, scores: Tensor, plan: Plan, kind: str, allow: Tensor | None, log: bool) -> Tensor:
        result = _marginals(scores, plan, kind, allow, log)
        ctx.options = plan, kind, log
        ctx.save_for_backward(scores, allow, result)
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (scores, allow, result), (plan, kind, log) = ctx.saved_tensors, ctx.options
        if _beyond_kernels(upstream) or _lacks_gradient(kind, allow):
            gradient = _plain_gradient(lambda x: plain.marginals(x, plan, kind, allow, log), scores, upstream)
        else:
            op = launchers.LOG_MARGINALS_BACKWARD if log else launchers.MARGINALS_BACKWARD
            dense, allow = _kernels(upstream).dense, _mask(allow, plan, kind)
            gradient = dense(scores, plan.handle, op, KIND[kind], scores.shape[1], allow, upstream, result)
        return gradient, None, None, None, None


def marginals(scores: Tensor, plan: Plan, kind: str, allow: Tensor | None, log: bool) -> Tensor:
    if not (scores.requires_grad and torch.is_grad_enabled()):
        return _marginals(scores, plan, kind, allow, log)
    if _lacks_gradient(kind, allow) and _kernels(scores) is library:  # a tracer cannot nest autograd
        return plain.marginals(scores, plan, kind, allow, log)
    return _Marginals.apply(scores, plan, kind, allow, log)


def _numbered(plan: Plan, kind: str, ignore_index: int, reduction: str, smoothing: float) -> tuple[Any, ...]:
    return plan.handle, KIND[kind], ignore_index, REDUCTION[reduction], smoothing


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, scores: Tensor, target: Tensor, weight: Tensor | None, options: Any) -> Tensor:
        # Making the gradient now saves a second pass over the tree. But in float16 it would underflow before
        # a GradScaler's factor arrives, and a GPU gains only where one factor can scale it in place.
        kernels = _kernels(scores)
        early = scores.is_cpu or (kernels is launchers and options[3] != "none")
        early = early and scores.dtype is not torch.float16
        result, gradient = kernels.loss(scores, target, weight, *_numbered(*options), early)
        ctx.options, ctx.gradient = options, gradient if early else None
        ctx.save_for_backward(scores, target, weight)
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None, None]:
        scores, target, weight = ctx.saved_tensors
        kernels = _kernels(upstream)
        if _beyond_kernels(upstream):
            plan, kind, *rest = ctx.options
            gradient = _plain_gradient(
                lambda x: plain.loss(x, target, plan, kind, weight, *rest), scores, upstream
            )
        elif ctx.gradient is not None and kernels is library:  # an ignored row stays 0, come what may
            gradient = torch.where(ctx.gradient == 0, 0, ctx.gradient * upstream[..., None]).to(scores.dtype)
        elif ctx.gradient is not None and launchers.rescale(ctx.gradient, upstream):
            gradient, ctx.gradient = ctx.gradient, None
        else:
            gradient = kernels.loss(scores, target, weight, *_numbered(*ctx.options), True, upstream)[1]
        return gradient, None, None, None


def loss(
    scores: Tensor,
    target: Tensor,
    plan: Plan,
    kind: str,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    smoothing: float,
) -> Tensor:
    options = plan, kind, ignore_index, reduction, smoothing
    if scores.requires_grad and torch.is_grad_enabled():
        return _Loss.apply(scores, target, weight, options)
    return _kernels(scores).loss(scores, target, weight, *_numbered(*options), False)[0]


def decode(
    scores: Tensor, plan: Plan, kind: str, allow: Tensor | None, threshold: float, temperature: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    scores, allow = scores.detach() if scores.requires_grad else scores, _mask(allow, plan, kind)
    return _kernels(scores).decode(scores, plan.handle, KIND[kind], allow, temperature, threshold, plan.depth)


def topk(
    scores: Tensor, plan: Plan, kind: str, allow: Tensor | None, k: int, rank: int, temperature: float
) -> tuple[Tensor, Tensor]:
    scores, allow = scores.detach() if scores.requires_grad else scores, _mask(allow, plan, kind)
    return _kernels(scores).topk(scores, plan.handle, KIND[kind], allow, temperature, k, rank)
