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

_SIZES = ["start", "stop", "height"]


def tiling(size: int, dtype: torch.dtype) -> Tiling:
    """`size` nodes by some features; the spine is read `depth` nodes at a time."""
    return Tiling(rows=size, columns=256 // dtype.itemsize, depth=32, warps=8, stages=1)


@triton.jit
def _tile(start, WIDTH, NODES, FEATURES):
    """This program's tile, its depth-first positions and its features."""
    slabs: tl.constexpr = (WIDTH + FEATURES - 1) // FEATURES
    tile = start // NODES + tl.program_id(0) // slabs
    feature = tl.program_id(0) % slabs * FEATURES + tl.arange(0, FEATURES)
    return tile.to(tl.int64), tile * NODES + tl.arange(0, NODES), feature[None, :]


@triton.jit(do_not_specialize=_SIZES)
def fold_kernel(
    weight, folded, order, leave, spines, lengths, start, stop, height,
    WIDTH: tl.constexpr, PRECISION: tl.constexpr,
    NODES: tl.constexpr, FEATURES: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    dtype = folded.dtype.element_ty
    tile, at, feature = _tile(start, WIDTH, NODES, FEATURES)
    mask = (at < stop)[:, None] & (feature < WIDTH)
    node = tl.load(order + at, at < stop, 0).to(tl.int64)
    rows = tl.load(weight + node[:, None] * WIDTH + feature, mask, 0.0)
    end = tl.load(leave + at, at < stop, 0)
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
    tl.store(folded + (at - start).to(tl.int64)[:, None] * WIDTH + feature, total.to(dtype), mask)


@triton.jit(do_not_specialize=_SIZES)
def unfold_kernel(
    folded, gradient, crown, order, leave, spines, lengths, slots, start, stop, height,
    WIDTH: tl.constexpr, PRECISION: tl.constexpr,
    NODES: tl.constexpr, FEATURES: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    dtype = folded.dtype.element_ty
    tile, at, feature = _tile(start, WIDTH, NODES, FEATURES)
    mask = (at < stop)[:, None] & (feature < WIDTH)
    rows = tl.load(folded + (at - start).to(tl.int64)[:, None] * WIDTH + feature, mask, 0.0)
    end = tl.load(leave + at, at < stop, 0)
    node = tl.load(order + at, at < stop, 0).to(tl.int64)
    below = (at[:, None] <= at[None, :]) & (at[None, :] < end[:, None])
    total = tl.dot(below.to(dtype), rows, input_precision=PRECISION)
    tl.store(gradient + node[:, None] * WIDTH + feature, total.to(gradient.dtype.element_ty), mask)

    done, length = 0, tl.load(lengths + tile)
    while done < length:
        step = done + tl.arange(0, STEP)
        live = step < length
        above = tl.load(spines + tile * height + step, live, 0)
        under = at[None, :] < tl.load(leave + above, live, 0)[:, None]
        share = tl.dot(under.to(dtype), rows, input_precision=PRECISION)
        to = crown + tl.load(slots + above).to(tl.int64)[:, None] * WIDTH + feature
        tl.atomic_add(to, share, live[:, None] & (feature < WIDTH), sem="relaxed")
        done += STEP


def _launch(kernel: object, folded: Tensor, tiles: "Tiles", start: int, *tensors: Tensor) -> None:
    count, width = folded.shape
    tile = tiling(tiles.size, folded.dtype)
    grid = (-(-count // tile.rows) * -(-width // tile.columns),)
    sizes = start, start + count, tiles.spines.shape[1], width
    launch(kernel, grid, tile, *tensors, *sizes, precision(folded.dtype))


def fold(weight: Tensor, tiles: "Tiles", start: int, stop: int, dtype: torch.dtype) -> Tensor:
    """The path sums [stop - start, F] of `weight` at the depth-first positions in that range."""
    folded = weight.new_empty(stop - start, weight.shape[1], dtype=dtype)
    tables = tiles.order, tiles.leave, tiles.spines, tiles.lengths
    _launch(fold_kernel, folded, tiles, start, weight, folded, *tables)
    return folded


def unfold(folded: Tensor, tiles: "Tiles", start: int, gradient: Tensor, crown: Tensor) -> None:
    """Writes each tile's own subtree sums to `gradient` and adds its spine's to `crown`."""
    tables = tiles.order, tiles.leave, tiles.spines, tiles.lengths, tiles.slots
    _launch(unfold_kernel, folded, tiles, start, folded, gradient, crown, *tables)
