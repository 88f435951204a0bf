"""Matrix products without autograd, by the fastest library that torch carries.

torch gives float32 products to MKL, which on AMD processors takes twice as long as oneDNN.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

# oneDNN generates code for each new shape, which only a large product repays.
LARGE_SIDE, LARGE_WEIGHT = 128, 1 << 22


def is_traced() -> bool:
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def _suits_onednn(a: Tensor, b: Tensor) -> bool:
    if is_traced() or not a.is_cpu or not a.dtype == b.dtype == torch.float32 or not a.numel():
        return False
    usable = torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)
    large = min(*a.shape, *b.shape) >= LARGE_SIDE or b.numel() >= LARGE_WEIGHT
    return usable and large and not torch.is_autocast_enabled("cpu")


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """``F.linear``."""
    if _suits_onednn(x, weight) and (bias is None or (bias.is_contiguous() and bias.dtype == x.dtype)):
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return F.linear(x, weight, bias)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    if _suits_onednn(a, b) and not a.is_contiguous():
        return linear(b.T, a).T  # oneDNN's first operand is copied, on one thread, and `b` is the smaller
    return linear(a, b.T)


def add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    """``total += a @ b``, where `total` may be float32 and the others half."""
    if total.is_cpu:
        total += matmul(a, b)
    elif total.dtype == a.dtype:
        total.addmm_(a, b)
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
