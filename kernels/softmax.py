"""Two log-sum-exps a row over the scores `x @ w.T + bias`, which never leave registers.

Row r has bounds a <= b <= c <= d. Columns with a key in [b, c) are *inside*, the rest of [a, d) *outside*:

    totals[r] = (log sum_inside exp(s), log sum_outside exp(s), sum spread * s)

The inside keeps its own scale, so it never underflows, and one exp a score serves both sides.
"""

from typing import TYPE_CHECKING

import torch
import triton
import triton.language as tl
from hrnfast.kernels.launch import Tiling, launch, precision, shared_memory
from torch import Tensor

if TYPE_CHECKING:
    from hrnfast.head.blocks import Block

# Counts that change from block to block; specialising on them would only recompile.
_SIZES = ["rows", "columns", "start", "plane"]
PROGRAMS = 512  # enough to fill a GPU
BAND = tl.constexpr(16)  # row tiles
TILES = 8  # a program sums about this many: neighbours that run longer drift apart, and miss the cache


def tilings(x: Tensor) -> tuple[Tiling, Tiling]:
    """For the totals and for the gradient: the fastest of a sweep on an H100, as shared memory allows."""
    if x.element_size() == 4:
        return (Tiling(64, 64, 32, warps=4, stages=3),) * 2
    if x.shape[1] > 512 and shared_memory(x.device) >= 200 << 10:
        return (Tiling(128, 256, 64, warps=8, stages=4),) * 2
    return Tiling(64, 128, 64, warps=4, stages=3, registers=168), Tiling(128, 128, 64, 8, 3, registers=128)


@triton.jit
def _place(height, width):
    """This program's place in a grid, walked in bands of rows so that neighbours share their operands."""
    band = tl.program_id(0) // (BAND * width) * BAND
    tall, within = tl.minimum(height - band, BAND), tl.program_id(0) % (BAND * width)
    return band + within % tall, within // tall


@triton.jit
def _scores(x, w, bias, row, column, rows, columns, WIDTH, STRIDE, DEPTH, PRECISION):
    # Reads past an edge repeat the last row, so that the loop needs no mask.
    k = tl.arange(0, DEPTH)
    x += tl.minimum(row, rows - 1).to(tl.int64)[:, None] * WIDTH + k[None, :]
    w += tl.minimum(column, columns - 1).to(tl.int64)[None, :] * STRIDE + k[:, None]
    offsets = tl.load(bias + column, column < columns, float("-inf"))
    scores = tl.broadcast_to(offsets[None, :], (row.shape[0], column.shape[0]))
    for done in range(0, WIDTH, DEPTH):
        if WIDTH % DEPTH == 0:
            left, right = tl.load(x + done), tl.load(w + done)
        else:
            left = tl.load(x + done, k[None, :] < WIDTH - done, 0.0)
            right = tl.load(w + done, k[:, None] < WIDTH - done, 0.0)
        scores = tl.dot(left, right, scores, input_precision=PRECISION)
    return scores


@triton.jit
def _run(bounds, row, rows, low, high):
    """Two of each row's bounds, as a first key and a length."""
    at = bounds + row.to(tl.int64) * 4
    first = tl.load(at + low, row < rows, 0)
    return first[:, None], (tl.load(at + high, row < rows, 0) - first).to(tl.uint32)[:, None]


@triton.jit
def _sides(scores, keys, bounds, row, column, rows, columns, start):
    """The scores, -inf beyond [a, d), and the mask of the inside. Given keys, [a, d) is everything."""
    if keys is None:
        key = (start + column)[None, :]
        first, length = _run(bounds, row, rows, 0, 3)
        scores = tl.where((key - first).to(tl.uint32) < length, scores, float("-inf"))
    else:
        key = tl.load(keys + column, column < columns, -1)[None, :]
    first, length = _run(bounds, row, rows, 1, 2)
    return scores, (key - first).to(tl.uint32) < length  # one unsigned comparison tests both ends


@triton.jit
def _exp(values):
    return tl.exp2(values * 1.4426950408889634)  # unlike tl.exp, spends nothing on subnormal results


@triton.jit
def _shift(peak):
    return tl.where(peak == float("-inf"), 0.0, peak)


@triton.jit(do_not_specialize=[*_SIZES, "planes"], do_not_specialize_on_alignment=["totals"])
def totals_kernel(
    x, w, bias, spread, keys, bounds, totals, rows, columns, start, planes, plane,
    WIDTH: tl.constexpr, STRIDE: tl.constexpr, PRECISION: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Program (i, j) merges every `planes`-th column tile of row tile i into plane j of `totals`."""
    i, j = _place(tl.cdiv(rows, ROWS), planes)
    row = i * ROWS + tl.arange(0, ROWS)
    live = row < rows
    totals += j.to(tl.int64) * plane + row.to(tl.int64) * 3
    peak_in, peak = tl.load(totals, live, 0.0), tl.load(totals + 1, live, 0.0)
    linear = tl.load(totals + 2, live, 0.0)
    sum_in = tl.full((ROWS,), 1.0, tl.float32)
    sum_out = tl.full((ROWS,), 1.0, tl.float32)

    first = j * COLUMNS
    while first < columns:
        column = first + tl.arange(0, COLUMNS)
        scores = _scores(x, w, bias, row, column, rows, columns, WIDTH, STRIDE, DEPTH, PRECISION)
        if spread is not None:
            share = tl.load(spread + column, column < columns, 0.0)[None, :]
            linear += tl.sum(tl.where(share != 0, share * scores, 0.0), 1)
        scores, inside = _sides(scores, keys, bounds, row, column, rows, columns, start)
        # The outside may share the row's peak: where that makes it underflow, the loss is 0.
        top = tl.maximum(peak, tl.max(scores, 1))
        top_in = tl.maximum(peak_in, tl.max(tl.where(inside, scores, float("-inf")), 1))
        shift_in, shift = _shift(top_in), _shift(top)
        terms = _exp(scores - tl.where(inside, shift_in[:, None], shift[:, None]))
        sum_in = sum_in * _exp(peak_in - shift_in) + tl.sum(tl.where(inside, terms, 0.0), 1)
        sum_out = sum_out * _exp(peak - shift) + tl.sum(tl.where(inside, 0.0, terms), 1)
        peak_in, peak = top_in, top
        first += planes * COLUMNS

    tl.debug_barrier()  # every thread has read the old totals
    tl.store(totals, peak_in + tl.log(sum_in), live)
    tl.store(totals + 1, peak + tl.log(sum_out), live)
    tl.store(totals + 2, linear, live)


@triton.jit
def _side(totals, upstream, at, live):
    """A side's total and its gradient, such that one which is empty or has no gradient gives 0, never NaN."""
    total, scale = tl.load(totals + at, live, 0.0), tl.load(upstream + at, live, 0.0)
    idle = (scale == 0) | (total == float("-inf"))
    return tl.where(idle, float("inf"), total)[:, None], tl.where(idle, 0.0, scale)[:, None]


@triton.jit
def _add_column_sums(sums, tile, live):
    if tile.dtype == tl.float32:
        tl.atomic_add(sums, tl.sum(tile, 0)[None, :], live, sem="relaxed")
    else:
        # Summing across lanes takes three shuffles a pair of scores; the matrix unit takes none.
        copy = tl.arange(0, 16)[:, None]
        copies = tl.dot(tl.full((16, tile.shape[0]), 1.0, tile.dtype), tile)
        tl.atomic_add(sums + 0 * copy, copies, live & (copy == 0), sem="relaxed")


@triton.jit(do_not_specialize=_SIZES, do_not_specialize_on_alignment=["totals", "upstream", "sums"])
def gradient_kernel(
    x, w, bias, spread, keys, bounds, totals, upstream, gradient, sums, rows, columns, start, plane, stride,
    WIDTH: tl.constexpr, STRIDE: tl.constexpr, PRECISION: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Recomputes one tile of scores; writes its gradient, and adds that gradient's column sums to `sums`."""
    i, j = _place(tl.cdiv(rows, ROWS), tl.cdiv(columns, COLUMNS))
    row = i * ROWS + tl.arange(0, ROWS)
    column = j * COLUMNS + tl.arange(0, COLUMNS)
    live, at = row < rows, row.to(tl.int64) * 3
    total_in, scale_in = _side(totals, upstream, at, live)
    total_out, scale_out = _side(totals, upstream, at + 1, live)

    scores = _scores(x, w, bias, row, column, rows, columns, WIDTH, STRIDE, DEPTH, PRECISION)
    scores, inside = _sides(scores, keys, bounds, row, column, rows, columns, start)
    tile = _exp(scores - tl.where(inside, total_in, total_out)) * tl.where(inside, scale_in, scale_out)
    if spread is not None:
        share = tl.load(spread + column, column < columns, 0.0)
        tile += tl.load(upstream + at + 2, live, 0.0)[:, None] * share[None, :]

    at = row.to(tl.int64)[:, None] * stride + column[None, :]
    tile = tile.to(gradient.dtype.element_ty)
    tl.store(gradient + at, tile, live[:, None])
    _add_column_sums(sums + i.to(tl.int64) * plane + column[None, :], tile, column[None, :] < columns)


def _operands(block: "Block") -> tuple[Tensor | None, ...]:
    return block.x, block.w, block.bias, block.spread, block.keys, block.bounds


def _constants(block: "Block") -> tuple[int, int, str]:
    return block.x.shape[1], block.w.stride(0), precision(block.x.dtype)


def planes_for(x: Tensor, rows: int, columns: int) -> int:
    """How many programs should share a tile of rows, in blocks of that size."""
    tile = tilings(x)[0]
    row_tiles, column_tiles = -(-rows // tile.rows), -(-columns // tile.columns)
    return max(column_tiles // TILES, min(column_tiles, PROGRAMS // max(row_tiles, 1)), 1)


def add_totals(block: "Block", totals: Tensor) -> None:
    """Merges the block into `totals` [planes, R, 3], in place."""
    tile, rows, columns = tilings(block.x)[0], block.x.shape[0], block.w.shape[0]
    planes = min(totals.shape[0], -(-columns // tile.columns))
    grid, sizes = (-(-rows // tile.rows) * planes,), (rows, columns, block.start, planes, totals.stride(0))
    launch(totals_kernel, grid, tile, *_operands(block), totals, *sizes, *_constants(block))


def score_gradient(
    block: "Block", totals: Tensor, upstream: Tensor, grad_bias: Tensor, dtype: torch.dtype
) -> Tensor:
    """The gradient [R, T] of the block's scores. Its sum over the rows is added to `grad_bias`."""
    tile, rows, columns = tilings(block.x)[1], block.x.shape[0], block.w.shape[0]
    row_tiles, column_tiles = -(-rows // tile.rows), -(-columns // tile.columns)
    stride = column_tiles * tile.columns
    gradient = block.x.new_empty(rows, stride, dtype=dtype)
    # Given a plane each, no two programs add to the same number.
    apart = torch.are_deterministic_algorithms_enabled()
    sums = grad_bias.new_zeros(row_tiles, columns) if apart else grad_bias
    tensors = *_operands(block), totals, upstream, gradient, sums
    sizes = rows, columns, block.start, columns if apart else 0, stride
    launch(gradient_kernel, (row_tiles * column_tiles,), tile, *tensors, *sizes, *_constants(block))
    if apart:
        grad_bias += sums.sum(0)
    return gradient[:, :columns]
