"""The only callers of the tree kernels. C++ allocates nothing, so outputs and layout are settled here.

Arguments have passed checks.py. ``tree`` is a plan's handle; ``op``, ``kind`` and ``reduction`` are the
numbers of csrc/tree/call.h.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hrnfast._extension import optional
from hrnfast.ops.checks import wide

extension: Any = optional()

MARGINALS, LOG_MARGINALS, PATH_SUM, SUBTREE_SUM, SUBTREE_MAX = range(5)
MARGINALS_BACKWARD, LOG_MARGINALS_BACKWARD, SUBTREE_MAX_BACKWARD = range(5, 8)
KIND = {"hrn": 0, "flat": 1, "conditional": 2}
REDUCTION = {"none": 0, "sum": 1, "mean": 2}


def _rows(tensor: Tensor) -> Tensor:
    """The CPU reads any strides; the GPU needs each row in one piece. Lazy tensors get their values."""
    if tensor.is_neg() or tensor._is_zerotensor():
        tensor = tensor.clone()
    return tensor if tensor.is_cpu or tensor.stride(-1) == 1 else tensor.contiguous()


def _stream(tensor: Tensor) -> tuple[int, int]:
    device = tensor.get_device()
    return device, torch._C._cuda_getCurrentRawStream(device)


def _launch(kernel: Callable[..., int], scores: Tensor, *arguments: Any) -> None:
    """A GPU kernel that lacks workspace launches nothing, and answers with the bytes that it needs."""
    if scores.is_cpu:
        kernel(None, *arguments)
        return
    stream = _stream(scores)
    if needed := kernel((*stream, 0, 0), *arguments):
        workspace = scores.new_empty(needed, dtype=torch.uint8)
        kernel((*stream, workspace.data_ptr(), needed), *arguments)


def dense_output(scores: Tensor, op: int, width: int) -> Tensor:
    return scores.new_empty(scores.shape[0], width, dtype=wide(scores.dtype) if op < PATH_SUM else None)


def dense(
    scores: Tensor,
    tree: int,
    op: int,
    kind: int,
    width: int,
    allow: Tensor | None = None,
    upstream: Tensor | None = None,
    saved: Tensor | None = None,
) -> Tensor:
    """An op whose result is [B, width]."""
    out = dense_output(scores, op, width)
    allow = allow if allow is None else _rows(allow)
    upstream = upstream if upstream is None else _rows(upstream)
    saved = saved if saved is None else _rows(saved)
    _launch(extension.dense, scores, tree, op, kind, _rows(scores), allow, out, upstream, saved)
    return out


def loss_outputs(scores: Tensor, reduction: int, with_gradient: bool) -> tuple[Tensor, Tensor]:
    rows, width = scores.shape
    result = scores.new_empty(() if reduction else rows, dtype=wide(scores.dtype))
    return result, scores.new_empty(rows, width) if with_gradient else scores.new_empty(0)


def loss(
    scores: Tensor,
    target: Tensor,
    weight: Tensor | None,
    tree: int,
    kind: int,
    ignore_index: int,
    reduction: int,
    smoothing: float,
    with_gradient: bool,
    upstream: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The loss, and its gradient times ``upstream`` (or else an empty tensor)."""
    result, gradient = loss_outputs(scores, reduction, with_gradient)
    _launch(
        extension.loss,
        scores,
        tree,
        kind,
        _rows(scores),
        target.contiguous(),
        weight if weight is None else weight.contiguous(),
        ignore_index,
        reduction,
        smoothing,
        result,
        gradient if with_gradient else None,
        upstream if upstream is None else upstream.resolve_neg(),
    )
    return result, gradient


def rescale(gradient: Tensor, factor: Tensor) -> bool:
    """``gradient *= factor``, which is free for a lone 1. On the CPU there may be a factor for each row.

    False if it did nothing, because an infinite or NaN factor would spoil the zeros of ignored rows.
    """
    if not gradient.is_cpu:  # its kernel spares the zeros, since looking at the factor would cost a wait
        extension.rescale((*_stream(gradient), 0, 0), gradient, gradient.numel(), factor)
    elif factor.dim() or factor.item() != 1:
        if not factor.isfinite().all():
            return False
        gradient.mul_(factor[..., None])
    return True


def choice_outputs(scores: Tensor, *shape: int) -> tuple[Tensor, Tensor]:
    return scores.new_empty(*shape, dtype=torch.int64), scores.new_empty(*shape, dtype=wide(scores.dtype))


def decode_outputs(scores: Tensor, depth: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """``new_empty`` is quickest with no dtype, and these four are most of a small tree's time."""
    rows = scores.shape[0]
    node, confidence = (
        scores.new_empty(rows, dtype=torch.int64),
        scores.new_empty(rows, dtype=wide(scores.dtype)),
    )
    return node, confidence, node.new_empty(rows, depth), confidence.new_empty(rows, depth)


def decode(
    scores: Tensor,
    tree: int,
    kind: int,
    allow: Tensor | None,
    temperature: float,
    threshold: float,
    depth: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    outputs, allow = decode_outputs(scores, depth), allow if allow is None else _rows(allow)
    _launch(
        extension.choose, scores, tree, kind, _rows(scores), allow, temperature, threshold, 1, -1, *outputs
    )
    return outputs


def topk(
    scores: Tensor, tree: int, kind: int, allow: Tensor | None, temperature: float, k: int, rank: int
) -> tuple[Tensor, Tensor]:
    outputs, allow = choice_outputs(scores, scores.shape[0], k), allow if allow is None else _rows(allow)
    _launch(
        extension.choose,
        scores,
        tree,
        kind,
        _rows(scores),
        allow,
        temperature,
        0.0,
        k,
        rank,
        *outputs,
        None,
        None,
    )
    return outputs
