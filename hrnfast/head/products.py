"""Matrix products without autograd, by the fastest library at hand.

torch gives float32 products to MKL, which on AMD processors takes twice as long as oneDNN. Both repack the
weight first, which a few rows do not repay: those go to csrc/dots.h.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hrnfast import _extension
from hrnfast.head.schedule import MB

# oneDNN generates code for each new shape, which only a large product repays, and keeps it.
LARGE_SIDE, LARGE_WEIGHT = 128, 4 * MB
FEW_ROWS = 8


def is_traced() -> bool:
    """Whether tensors are watched, by a compiler, an exporter or ``torch.func``."""
    return (
        torch.compiler.is_compiling() or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active()
    )


def autocast_dtype(features: Tensor) -> torch.dtype | None:
    device = features.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def _is_float32(*operands: Tensor) -> bool:
    """Whether they are float32 on the CPU, not empty, and neither watched nor autocast."""
    plain = all(part.dtype == torch.float32 and part.is_cpu and part.numel() for part in operands)
    return plain and not is_traced() and not torch.is_autocast_enabled("cpu")


def _suits_onednn(a: Tensor, b: Tensor) -> bool:
    large = min(*a.shape, *b.shape) >= LARGE_SIDE or b.numel() >= LARGE_WEIGHT
    usable = large and torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)
    return usable and _is_float32(a, b)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """``F.linear`` of operands whose shapes fit."""
    if bias is not None and not (bias.is_contiguous() and _is_float32(bias)):
        return F.linear(x, weight, bias)
    few = len(x) <= FEW_ROWS and weight.is_contiguous() and _is_float32(x, weight)
    if few and (extension := _extension.optional()):
        x, out = x.contiguous(), x.new_empty(len(x), len(weight))
        addresses = (0 if part is None else part.data_ptr() for part in (x, weight, bias, out))
        extension.linear_float32(*addresses, *out.shape, x.shape[1])
        return out
    if _suits_onednn(x, weight):
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return F.linear(x, weight, bias)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    if _suits_onednn(a, b) and not a.is_contiguous():
        return linear(b.T, a).T  # oneDNN's first operand is copied, on one thread, and `b` is the smaller
    return linear(a, b.T)


def zero_rows(weight: Tensor, count: int, dtype: torch.dtype) -> Tensor:
    """Rows of zeros as wide as the weight's. NumPy asks for huge pages, ten times quicker to touch."""
    size = count * weight.shape[1] * dtype.itemsize
    if not weight.is_cpu or size < 32 * MB:  # the allocator reuses smaller blocks
        return weight.new_zeros(count, weight.shape[1], dtype=dtype)
    return torch.from_numpy(np.zeros(size, np.uint8)).view(dtype).view(count, -1)


def add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    """``total += a @ b``, where `total` may be float32 and the others half."""
    if total.dtype == a.dtype and not _suits_onednn(a, b):
        total.addmm_(a, b)
    elif total.is_cpu:  # the product cannot be added as it is formed, so it should stay in cache
        height = max(LARGE_SIDE, MB // 4 // b.shape[1])
        for rows, part in zip(total.split(height), a.split(height)):
            rows += linear(part, b.T)
    else:
        torch.addmm(total, a, b, out_dtype=total.dtype, out=total)


def put_product(out: Tensor, a: Tensor, b: Tensor) -> None:
    """``out[...] = a @ b``, with no temporary where the types allow."""
    if out.dtype == a.dtype:
        torch.mm(a, b, out=out)
    elif out.dtype == torch.float32:
        torch.mm(a, b, out_dtype=out.dtype, out=out)
    else:
        out.copy_(a @ b)
