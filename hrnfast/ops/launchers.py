"""The only callers of the tree kernels. C++ sees addresses alone, so allocation and layout are settled here.

Arguments have passed checks.py. ``tree`` is a plan's handle; ``op``, ``kind`` and ``reduction`` are the
numbers of csrc/tree/call.h.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from hrnfast._extension import optional
from hrnfast.ops.checks import wide

extension: Any = optional()
Rows = TypeVar("Rows", Tensor, Tensor | None)

MARGINALS, LOG_MARGINALS, PATH_SUM, SUBTREE_SUM, SUBTREE_MAX = range(5)
MARGINALS_BACKWARD, LOG_MARGINALS_BACKWARD, SUBTREE_MAX_BACKWARD = range(5, 8)
KIND = {"hrn": 0, "flat": 1, "conditional": 2}
REDUCTION = {"none": 0, "sum": 1, "mean": 2}
DTYPE = {torch.float32: 0, torch.float64: 1, torch.float16: 2, torch.bfloat16: 3, torch.bool: 4}


def _rows(tensor: Rows) -> Rows:
    """The CPU reads any strides; the GPU needs each row in one piece. Lazy tensors get their values."""
    if tensor is None:
        return tensor
    if tensor.is_neg() or tensor._is_zerotensor():
        tensor = tensor.clone()
    return tensor if tensor.is_cpu or tensor.stride(-1) == 1 else tensor.contiguous()


def _matrix(tensor: Tensor | None) -> tuple[int, ...] | None:
    """A vector stands for the same row again and again."""
    if tensor is None:
        return None
    strides = tensor.stride()
    return tensor.data_ptr(), strides[0] if len(strides) == 2 else 0, strides[-1], DTYPE[tensor.dtype]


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
    out, scores, allow = dense_output(scores, op, width), _rows(scores), _rows(allow)
    upstream, saved = _rows(upstream), _rows(saved)
    matrices = _matrix(scores), _matrix(allow), _matrix(out), _matrix(upstream), _matrix(saved)
    _launch(extension.dense, scores, tree, op, kind, scores.shape[0], *matrices)
    return out


def loss_outputs(scores: Tensor, reduction: int, with_gradient: bool) -> tuple[Tensor, Tensor]:
    shape = scores.shape
    result = scores.new_empty(() if reduction else shape[:1], dtype=wide(scores.dtype))
    return result, scores.new_empty(shape if with_gradient else 0)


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
    scores, target = _rows(scores), target.contiguous()
    weight = None if weight is None else weight.contiguous()
    _launch(
        extension.loss,
        scores,
        *(tree, kind, scores.shape[0], _matrix(scores), target.data_ptr()),
        *(0 if weight is None else weight.data_ptr(), ignore_index, reduction, smoothing, result.data_ptr()),
        _matrix(gradient if with_gradient else None),
        None if upstream is None else _matrix(upstream.expand(scores.shape[0])[:, None]),
    )
    return result, gradient


def rescale(gradient: Tensor, factor: Tensor) -> bool:
    """``gradient *= factor``, which is free for a lone 1. On the CPU there may be a factor for each row.

    False if it did nothing, because an infinite or NaN factor would spoil the zeros of ignored rows.
    """
    if not gradient.is_cpu:  # its kernel spares the zeros, since looking at the factor would cost a wait
        extension.rescale((*_stream(gradient), 0, 0), _matrix(gradient), gradient.numel(), factor.data_ptr())
    elif factor.dim() or factor.item() != 1:
        if not factor.isfinite().all():
            return False
        gradient.mul_(factor[..., None])
    return True


def choice_outputs(scores: Tensor, *shape: int) -> tuple[Tensor, Tensor]:
    return scores.new_empty(*shape, dtype=torch.int64), scores.new_empty(*shape, dtype=wide(scores.dtype))


def decode(
    scores: Tensor,
    tree: int,
    kind: int,
    allow: Tensor | None,
    temperature: float,
    threshold: float,
    depth: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    rows, scores, allow = scores.shape[0], _rows(scores), _rows(allow)
    (node, confidence), (path, prob) = choice_outputs(scores, rows), choice_outputs(scores, rows, depth)
    _launch(
        extension.choose,
        scores,
        *(tree, kind, rows, _matrix(scores), _matrix(allow), temperature, threshold, 1, -1),
        *(node.data_ptr(), confidence.data_ptr(), path.data_ptr(), prob.data_ptr()),
    )
    return node, confidence, path, prob


def topk(
    scores: Tensor, tree: int, kind: int, allow: Tensor | None, temperature: float, k: int, rank: int
) -> tuple[Tensor, Tensor]:
    rows, scores, allow = scores.shape[0], _rows(scores), _rows(allow)
    node, prob = choice_outputs(scores, rows, k)
    _launch(
        extension.choose,
        scores,
        *(tree, kind, rows, _matrix(scores), _matrix(allow), temperature, 0.0, k, rank),
        *(node.data_ptr(), prob.data_ptr(), 0, 0),
    )
    return node, prob
