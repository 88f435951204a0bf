"""Dynamic routing (Sabour et al. 2017) for the class capsules of several levels at once.

Shapes: primary capsules u [B, K, I], transforms w [J, E, K, I], couplings c [J, B, I] and class capsules
v [J, B, E]. The inputs i lie along the last axis, so that elementwise steps run on whole vectors.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

CACHED_FLOATS = 1 << 18  # of a block's [classes, B, K, I] products: 1 MB, a core's second-level cache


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
    in_blocks = u.is_cpu and not torch.compiler.is_compiling()
    contract = _InBlocks.apply if in_blocks else _contract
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


def _spread(v: Tensor, w: Tensor) -> Tensor:
    return (v @ w.flatten(2)).unflatten(2, w.shape[2:])


def _couple(c: Tensor, u: Tensor) -> Tensor:
    return (c.unsqueeze(2) * u).flatten(2)


def _contract(x: Tensor, u: Tensor, w: Tensor, agree: bool) -> Tensor:
    """t_ij . v_j for x = v if `agree`, else sum_i c_ij t_ij for x = c."""
    return (_spread(x, w) * u).sum(2) if agree else _couple(x, u) @ w.flatten(2).mT


def _blocks(u: Tensor, w: Tensor) -> list[slice]:
    step = max(1, CACHED_FLOATS // max(1, u.numel()))
    return [slice(start, start + step) for start in range(0, len(w), step)]


class _InBlocks(torch.autograd.Function):
    """`_contract` a few classes at a time, recomputing its products instead of keeping them in memory."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, u: Tensor, w: Tensor, agree: bool) -> Tensor:
        ctx.save_for_backward(x, u, w)
        ctx.agree = agree
        return torch.cat([_contract(x[j], u, w[j], agree) for j in _blocks(u, w)])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        x, u, w = ctx.saved_tensors
        # Either way, grad . output is the sum of c_ij t_ij . v_j, with grad in the place of c or of v.
        c, v = (grad.contiguous(), x) if ctx.agree else (x, grad.contiguous())
        dx, du, dw = x.new_empty(x.shape), torch.zeros_like(u), w.new_empty(w.shape)
        for j in _blocks(u, w):
            coupled, spread = _couple(c[j], u), _spread(v[j], w[j])
            dw[j] = (v[j].mT @ coupled).view_as(w[j])
            for one, coupling in zip(spread, c[j]):
                du.addcmul_(one, coupling.unsqueeze(1))
            dx[j] = coupled @ w[j].flatten(2).mT if ctx.agree else spread.mul_(u).sum(2)
        return dx, du, dw, None
