"""Dynamic routing (Sabour et al. 2017) for the class capsules of several levels at once.

Shapes: primary capsules u [B, K, I], transforms w [J, E, K, I], couplings c [J, B, I] and class capsules
v [J, B, E]. The inputs i lie along the last axis, so that elementwise steps run on whole vectors.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hrnfast import _extension
from hrnfast.head.products import is_traced

PRIMARY_WIDTH, CLASS_WIDTH = 8, 16  # the K and E for which csrc/routing.cpp is compiled
VECTOR_BYTES = 64  # at most


def squash(s: Tensor, dim: int = -1) -> Tensor:
    """|s|^2 / (1 + |s|^2) * s / |s|: the same direction, with a length below 1."""
    squared = s.square().sum(dim, keepdim=True)
    return s * (squared / ((1 + squared) * (squared + 1e-7).sqrt()))


def route(u: Tensor, w: Tensor, sizes: Sequence[int], rounds: int) -> Tensor:
    """Class capsules [B, J, E]. With votes t_ij = w_ij u_i and b = 0, each round computes

        c_i = softmax of b_ij over the classes j of one level
        v_j = squash(sum_i c_ij t_ij)
        b_ij += t_ij . v_j

    where `sizes` cuts the J classes into levels. The votes [B, I, J, E] are never built: both sums are
    reassociated into matrix products, w_j (c_j u) and (w_j^T v_j) . u. Gradients flow through every round.
    """
    if u.shape[1:] != w.shape[2:] or sum(sizes) != len(w):
        raise ValueError(f"capsules {list(u.shape)} and levels {sizes} do not fit transforms {list(w.shape)}")
    native = _is_native(u, w)
    contract = _NativeContract.apply if native else _contract
    if native and (spare := -w.shape[3] % 16):  # capsules of zeros cast no vote
        u, w = F.pad(u, (0, spare)), F.pad(w, (0, spare))
    with torch.autocast(u.device.type, enabled=False):
        u = u.to(w.dtype).contiguous()
        # The first round couples evenly, so one product serves all classes.
        total = (u.flatten(1) @ w.flatten(2).flatten(0, 1).T).unflatten(1, w.shape[:2]).transpose(0, 1)
        v = squash(torch.cat([level / size for level, size in zip(total.split(list(sizes)), sizes)]))
        so_far = torch.zeros_like(v)
        for _ in range(rounds - 1):
            so_far = so_far + v  # b is linear in v
            b = contract(so_far, u, w, True)
            c = torch.cat([level.softmax(0) for level in b.split(list(sizes))])
            v = squash(contract(c, u, w, False))
    return v.transpose(0, 1)


def _contract(x: Tensor, u: Tensor, w: Tensor, agree: bool) -> Tensor:
    """t_ij . v_j for x = v if `agree`, else sum_i c_ij t_ij for x = c."""
    if agree:
        return ((x @ w.flatten(2)).unflatten(2, w.shape[2:]) * u).sum(2)
    return (x.unsqueeze(2) * u).flatten(2) @ w.flatten(2).mT


def _is_native(u: Tensor, w: Tensor) -> bool:
    if is_traced():
        return False
    suits = w.dtype == torch.float32 and w.shape[1:3] == (CLASS_WIDTH, PRIMARY_WIDTH) and len(u) > 0
    return suits and u.is_cpu and w.is_cpu and _extension.optional() is not None


def _derivatives(u: Tensor, w: Tensor, **tensors: Tensor) -> None:
    """Fill those of dc, dv, du and dw that are given with derivatives of the sum of c_ij t_ij . v_j."""
    tensors |= {"u": u, "w": w}
    names = "c", "v", "u", "w", "dc", "dv", "du", "dw"
    addresses = (tensors[name].data_ptr() if name in tensors else 0 for name in names)
    _extension.require().routing_derivatives(*addresses, len(w), len(u), u.shape[2], VECTOR_BYTES)


class _NativeContract(torch.autograd.Function):
    """`_contract` with its products in registers, where plain torch writes [J, B, K, I] to memory."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, u: Tensor, w: Tensor, agree: bool) -> Tensor:
        x, u, w = x.contiguous(), u.contiguous(), w.contiguous()
        ctx.save_for_backward(x, u, w)
        ctx.agree = agree
        out = x.new_empty(len(w), len(u), u.shape[2] if agree else CLASS_WIDTH)
        _derivatives(u, w, **({"v": x, "dc": out} if agree else {"c": x, "dv": out}))
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, u, w = ctx.saved_tensors
        if torch.is_grad_enabled():  # this pass will be differentiated itself
            return *torch.func.vjp(partial(_contract, agree=ctx.agree), x, u, w)[1](grad), None
        dx, du, dw = torch.empty_like(x), torch.empty_like(u), torch.empty_like(w)
        # Either way, grad . output is that sum, with grad in the place of c or of v.
        grad = grad.contiguous()
        roles = {"c": grad, "v": x, "dv": dx} if ctx.agree else {"c": x, "v": grad, "dc": dx}
        _derivatives(u, w, du=du, dw=dw, **roles)
        return dx, du, dw, None
