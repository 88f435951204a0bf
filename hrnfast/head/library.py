"""The fused loss and decoders as ``torch.ops.hrnfast.*``, which is how ``torch.compile`` sees them.

Their schedules depend on the labels and the scores, so each is one opaque op around the eager code.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hrnfast.head import answers
from hrnfast.head.fused import fused_loss
from hrnfast.ops.checks import wide
from hrnfast.ops.launchers import choice_outputs, decode_outputs
from hrnfast.taxonomy.plan import Plan

_LAYER = "Tensor features, Tensor weight, Tensor? bias"
_LOSS = (
    f"{_LAYER}, Tensor target, Tensor? node_weight, SymInt tree, str kind, SymInt ignore_index, "
    "str reduction, float smoothing, ScalarType? autocast"
)
_ANSWER = f"{_LAYER}, Tensor? allow, SymInt tree, str kind, float temperature"


def is_compiled() -> bool:
    """Unlike a compiled graph, an exported one must run without us."""
    return torch.compiler.is_dynamo_compiling() and not torch.compiler._is_exporting_flag


def _eagerly(function: Callable[..., Any], tensors: int) -> Callable[..., Any]:
    """`function` for an op's arguments: that many tensors, the plan's handle, options and `autocast_dtype`.

    A compiled graph runs with autocast off, so the op has to be told.
    """

    def run(*arguments: Any) -> Any:
        (features, *layer), (tree, *options, autocast) = arguments[:tensors], arguments[tensors:]
        with torch.autocast(features.device.type, autocast, autocast is not None, cache_enabled=False):
            return function(features, *layer, Plan.of(tree), *options)

    return run


def _define(name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    tags = torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe  # some routes wait for the device
    op = torch.library.custom_op(f"hrnfast::{name}", run, mutates_args=(), schema=schema, tags=tags)
    op.register_fake(fake)
    return op


_loss = _eagerly(fused_loss, 5)


def _gradients(upstream: Tensor, needs: list[bool], *arguments: Any) -> list[Tensor]:
    """Runs the loss again, since no op can keep a graph for another."""
    with torch.inference_mode(False), torch.enable_grad():  # the first gives autograd back to an op
        layer = [part.detach().requires_grad_() if need else part for part, need in zip(arguments, needs)]
        wanted = [part for part, need in zip(layer, needs) if need]
        gradients = torch.autograd.grad(_loss(*layer, *arguments[3:]), wanted, upstream)
    return [gradient.contiguous() for gradient in gradients]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.options = inputs[5:]


def _backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    gradients = iter(_loss_backward(upstream, ctx.needs_input_grad[:3], *ctx.saved_tensors, *ctx.options))
    return tuple(next(gradients) if need else None for need in ctx.needs_input_grad)


loss = _define(
    "linear_loss",
    f"({_LOSS}) -> Tensor",
    torch.no_grad()(_loss),
    lambda x, weight, bias, target, node_weight, tree, kind, ignore_index, reduction, *rest: x.new_empty(
        x.shape[:1] if reduction == "none" else (), dtype=wide(weight.dtype)
    ),
)
loss.register_autograd(_backward, setup_context=_save)
_loss_backward = _define(
    "linear_loss_backward",
    f"(Tensor upstream, bool[] needs, {_LOSS}) -> Tensor[]",
    _gradients,
    lambda upstream, needs, *layer: [part.new_empty(part.shape) for part, need in zip(layer, needs) if need],
)
decode = _define(
    "linear_decode",
    f"({_ANSWER}, float? threshold, SymInt depth, ScalarType? autocast) -> (Tensor, Tensor, Tensor, Tensor)",
    _eagerly(lambda *arguments: answers.decode(*arguments[:-1]), 4),
    lambda x, weight, bias, allow, tree, kind, temperature, threshold, depth, autocast: decode_outputs(
        x.new_empty(x.shape[0], dtype=weight.dtype), depth
    ),
)
topk = _define(
    "linear_topk",
    f"({_ANSWER}, SymInt k, SymInt rank, SymInt? beam, ScalarType? autocast) -> (Tensor, Tensor)",
    _eagerly(answers.topk, 4),
    lambda x, weight, bias, allow, tree, kind, temperature, k, *rest: choice_outputs(weight, x.shape[0], k),
)
