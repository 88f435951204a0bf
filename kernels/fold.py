"""Path sums of weight rows, and their transpose, as small matrix products.

In depth-first order the ancestors of a tile's nodes lie in the tile or on its *spine*, the path
above its first node. With A[i, j] = 1 where j is i or an ancestor of i,

    fold:    folded[tile] = A @ weight[tile, spine]
    unfold:  gradient[tile, spine] += A.T @ folded_gradient[tile]

The matrix units sum in float32, so a path is rounded once however deep it is.
"""

from typing import TYPE_CHECKING

import torch
import triton
import triton.language as tl
from hrnfast.kernels.launch import Tiling, launch, precision
from torch import Tensor

if TYPE_CHECKING:
    from hrnfast.head.layout import Tiles

_DTYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}


def tiling(size: int, dtype: torch.dtype) -> Tiling:
    """`size` nodes by some features; the spine is read `depth` nodes at a time."""
    return Tiling(rows=size, columns=256 // dtype.itemsize, depth=32, warps=4, stages=1)


@triton.jit
def _tile(order, leave, count, WIDTH, NODES, FEATURES):
    """This program's tile: its number, its positions, their nodes and subtrees' ends, and its features."""
    slabs: tl.constexpr = (WIDTH + FEATURES - 1) // FEATURES
    tile = tl.program_id(0) // slabs
    feature = tl.program_id(0) % slabs * FEATURES + tl.arange(0, FEATURES)
    at = tile * NODES + tl.arange(0, NODES)
    node, end = tl.load(order + at, at < count, 0).to(tl.int64), tl.load(leave + at, at < count, 0)
    return tile.to(tl.int64), at, node[:, None], end, feature[None, :]


@triton.jit(do_not_specialize=["count", "height"])
def fold_kernel(
    weight, folded, order, leave, spines, lengths, count, height,
    WIDTH: tl.constexpr, STRIDE: tl.constexpr, PRECISION: tl.constexpr,
    NODES: tl.constexpr, FEATURES: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    dtype = folded.dtype.element_ty
    tile, at, node, end, feature = _tile(order, leave, count, WIDTH, NODES, FEATURES)
    mask = (at < count)[:, None] & (feature < WIDTH)
    rows = tl.load(weight + node * WIDTH + feature, mask, 0.0)
    below = (at[None, :] <= at[:, None]) & (at[:, None] < end[None, :])
    total = tl.dot(below.to(dtype), rows.to(dtype), input_precision=PRECISION)

    done, length = 0, tl.load(lengths + tile)
    while done < length:
        step = done + tl.arange(0, STEP)
        live = step < length
        above = tl.load(spines + tile * height + step, live, 0)
        ancestor = tl.load(order + above).to(tl.int64)[:, None]
        spine = tl.load(weight + ancestor * WIDTH + feature, live[:, None] & (feature < WIDTH), 0.0)
        under = at[:, None] < tl.load(leave + above, live, 0)[None, :]
        total = tl.dot(under.to(dtype), spine.to(dtype), total, input_precision=PRECISION)
        done += STEP
    tl.store(folded + node * STRIDE + feature, total.to(dtype), mask)


@triton.jit(do_not_specialize=["count", "height"])
def unfold_kernel(
    gradient, crown, slots, order, leave, spines, lengths, count, height,
    WIDTH: tl.constexpr, DTYPE: tl.constexpr, PRECISION: tl.constexpr,
    NODES: tl.constexpr, FEATURES: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Leaves each tile's own subtree sums in its rows, and adds its spine's shares to `crown`."""
    tile, at, node, end, feature = _tile(order, leave, count, WIDTH, NODES, FEATURES)
    mask = (at < count)[:, None] & (feature < WIDTH)
    own = gradient + node * WIDTH + feature
    rows = tl.load(own, mask, 0.0).to(DTYPE)
    below = (at[:, None] <= at[None, :]) & (at[None, :] < end[:, None])
    total = tl.dot(below.to(DTYPE), rows, input_precision=PRECISION)
    tl.store(own, total.to(gradient.dtype.element_ty), mask)

    done, length = 0, tl.load(lengths + tile)
    while done < length:
        step = done + tl.arange(0, STEP)
        live = step < length
        above = tl.load(spines + tile * height + step, live, 0)
        under = at[None, :] < tl.load(leave + above, live, 0)[:, None]
        share = tl.dot(under.to(DTYPE), rows, input_precision=PRECISION)
        to = crown + tl.load(slots + above).to(tl.int64)[:, None] * WIDTH + feature
        tl.atomic_add(to, share, live[:, None] & (feature < WIDTH), sem="relaxed")
        done += STEP


def _launch(
    kernel: object, tensors: tuple[Tensor, ...], tiles: "Tiles", dtype: torch.dtype, option: object
) -> None:
    (count, width), tile = tensors[0].shape, tiling(tiles.size, dtype)
    grid = (-(-count // tile.rows) * -(-width // tile.columns),)
    tables = tiles.order, tiles.leave, tiles.spines, tiles.lengths
    launch(
        kernel, grid, tile, *tensors, *tables, count, tiles.spines.shape[1], width, option, precision(dtype)
    )


def fold(weight: Tensor, tiles: "Tiles", folded: Tensor) -> None:
    """Writes each node's sum of `weight` rows down its path to `folded`, whose rows may lie apart."""
    _launch(fold_kernel, (weight, folded), tiles, folded.dtype, folded.stride(0))


def unfold(gradient: Tensor, tiles: "Tiles", dtype: torch.dtype) -> None:
    """Replaces each row by the sum over its subtree, of terms rounded to `dtype`. Uses atomics."""
    crown = gradient.new_zeros(len(tiles.crown), gradient.shape[1], dtype=torch.float32)
    _launch(unfold_kernel, (gradient, crown, tiles.slots), tiles, dtype, _DTYPES[dtype])
    gradient.index_add_(0, tiles.crown, crown.to(gradient.dtype))
