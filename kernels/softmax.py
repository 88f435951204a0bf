"""Two log-sum-exps a row over the scores `x @ w.T + bias`, which never leave registers.

Row r has bounds a <= b <= c <= d. The columns in [b, c) are *inside*, the rest of [a, d) *outside*:

    totals[r] = (log sum_inside exp(s), log sum_outside exp(s), sum spread * s)

Each side keeps its own scale, so one exp a score serves both and neither underflows for the other.
"""

import torch
import triton
import triton.language as tl
from hrnfast.kernels.launch import Tiling, launch, precision
from torch import Tensor

# Counts that change from block to block; specialising on them would only recompile.
_SIZES = ["rows", "columns", "start", "plane"]


def tiling(x: Tensor) -> Tiling:
    """The tile shape for features like `x`."""
    if x.element_size() == 4:
        return Tiling(rows=64, columns=64, depth=32, warps=4, stages=3)
    return Tiling(rows=128, columns=128, depth=64, warps=8, stages=3)


@triton.jit
def _scores(x, w, bias, row, column, rows, columns, WIDTH, DEPTH, PRECISION):
    # Reads past an edge repeat the last row: the callers mask them, and the loop needs no mask.
    row = tl.minimum(row, rows - 1).to(tl.int64)
    column = tl.minimum(column, columns - 1).to(tl.int64)
    k = tl.arange(0, DEPTH)
    x += row[:, None] * WIDTH + k[None, :]
    w += column[None, :] * WIDTH + k[:, None]
    scores = tl.zeros((row.shape[0], column.shape[0]), tl.float32)
    for done in range(0, WIDTH, DEPTH):
        if WIDTH % DEPTH == 0:
            left, right = tl.load(x + done), tl.load(w + done)
        else:
            left = tl.load(x + done, k[None, :] < WIDTH - done, 0.0)
            right = tl.load(w + done, k[:, None] < WIDTH - done, 0.0)
        scores = tl.dot(left, right, scores, input_precision=PRECISION)
    return scores + tl.load(bias + column)[None, :]


@triton.jit
def _bounds(bounds, row, rows, columns, start):
    """Each row's four bounds as columns of this block. Rows past the edge get empty ranges."""
    at, live = bounds + row.to(tl.int64) * 4, row < rows
    a = tl.minimum(tl.load(at, live, 0) - start, columns)
    b = tl.minimum(tl.load(at + 1, live, 0) - start, columns)
    c = tl.minimum(tl.load(at + 2, live, 0) - start, columns)
    d = tl.minimum(tl.load(at + 3, live, 0) - start, columns)
    return a, b, c, d


@triton.jit
def _within(column, low, high):
    # One unsigned comparison tests both ends.
    return (column[None, :] - low[:, None]).to(tl.uint32) < (high - low).to(tl.uint32)[:, None]


@triton.jit
def _shift(peak):
    return tl.where(peak == float("-inf"), 0.0, peak)


@triton.jit(do_not_specialize=_SIZES, do_not_specialize_on_alignment=["totals"])
def totals_kernel(
    x, w, bias, spread, bounds, totals, rows, columns, start, plane,
    WIDTH: tl.constexpr, PRECISION: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Program (i, j) merges every j-th column tile of row tile i into its own plane of `totals`."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    live = row < rows
    a, b, c, d = _bounds(bounds, row, rows, columns, start)
    totals += tl.program_id(1).to(tl.int64) * plane + row.to(tl.int64) * 3
    peak_in, peak_out = tl.load(totals, live, 0.0), tl.load(totals + 1, live, 0.0)
    linear = tl.load(totals + 2, live, 0.0)
    sum_in = tl.full((ROWS,), 1.0, tl.float32)
    sum_out = tl.full((ROWS,), 1.0, tl.float32)

    first = tl.program_id(1) * COLUMNS
    while first < columns:
        column = first + tl.arange(0, COLUMNS)
        scores = _scores(x, w, bias, row, column, rows, columns, WIDTH, DEPTH, PRECISION)
        if spread is not None:
            share = tl.load(spread + column, column < columns, 0.0)[None, :]
            linear += tl.sum(tl.where(share != 0, share * scores, 0.0), 1)
        scores = tl.where(_within(column, a, d), scores, float("-inf"))
        inside = _within(column, b, c)
        top_in = tl.maximum(peak_in, tl.max(tl.where(inside, scores, float("-inf")), 1))
        top_out = tl.maximum(peak_out, tl.max(tl.where(inside, float("-inf"), scores), 1))
        shift_in, shift_out = _shift(top_in), _shift(top_out)
        terms = tl.exp(scores - tl.where(inside, shift_in[:, None], shift_out[:, None]))
        sum_in = sum_in * tl.exp(peak_in - shift_in) + tl.sum(tl.where(inside, terms, 0.0), 1)
        sum_out = sum_out * tl.exp(peak_out - shift_out) + tl.sum(tl.where(inside, 0.0, terms), 1)
        peak_in, peak_out = top_in, top_out
        first += tl.num_programs(1) * COLUMNS

    tl.debug_barrier()  # every thread has read the old totals
    tl.store(totals, peak_in + tl.log(sum_in), live)
    tl.store(totals + 1, peak_out + tl.log(sum_out), live)
    tl.store(totals + 2, linear, live)


@triton.jit(do_not_specialize=_SIZES[:3], do_not_specialize_on_alignment=["totals", "upstream"])
def gradient_kernel(
    x, w, bias, spread, bounds, totals, upstream, gradient, sums, rows, columns, start, stride,
    WIDTH: tl.constexpr, PRECISION: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Recomputes one tile of scores; writes its gradient and that gradient's column sums."""
    # Neighbouring programs share a tile of the larger operand, which is then read once.
    row_tiles, column_tiles = tl.cdiv(rows, ROWS), tl.cdiv(columns, COLUMNS)
    if rows <= columns:
        i, j = tl.program_id(0) % row_tiles, tl.program_id(0) // row_tiles
    else:
        i, j = tl.program_id(0) // column_tiles, tl.program_id(0) % column_tiles
    row = i * ROWS + tl.arange(0, ROWS)
    column = j * COLUMNS + tl.arange(0, COLUMNS)
    scores = _scores(x, w, bias, row, column, rows, columns, WIDTH, DEPTH, PRECISION)

    live, at = row < rows, row.to(tl.int64) * 3
    a, b, c, d = _bounds(bounds, row, rows, columns, start)
    inside = _within(column, b, c)
    shift_in = _shift(tl.load(totals + at, live, 0.0))[:, None]
    shift_out = _shift(tl.load(totals + at + 1, live, 0.0))[:, None]
    scale_in = tl.load(upstream + at, live, 0.0)[:, None]
    scale_out = tl.load(upstream + at + 1, live, 0.0)[:, None]
    terms = tl.exp(scores - tl.where(inside, shift_in, shift_out))
    tile = tl.where(_within(column, a, d), terms * tl.where(inside, scale_in, scale_out), 0.0)
    if spread is not None:
        share = tl.load(spread + column, column < columns, 0.0)
        tile += tl.load(upstream + at + 2, live, 0.0)[:, None] * share[None, :]

    at = row.to(tl.int64)[:, None] * stride + column[None, :]
    tl.store(gradient + at, tile.to(gradient.dtype.element_ty), live[:, None])
    tl.store(sums + i.to(tl.int64) * stride + column, tl.sum(tile, 0))


def add_totals(
    totals: Tensor,
    x: Tensor,
    w: Tensor,
    bias: Tensor,
    spread: Tensor | None,
    bounds: Tensor,
    start: int,
) -> None:
    """Merges the block `x` [R, F] by `w` [T, F] into `totals` [planes, R, 3], in place.

    `bounds` is [R, 4] int32 and counts columns from `start` before the block's first.
    """
    tile = tiling(x)
    rows, columns = x.shape[0], w.shape[0]
    grid = -(-rows // tile.rows), min(totals.shape[0], -(-columns // tile.columns))
    arguments = x, w, bias, spread, bounds, totals, rows, columns, start, totals.stride(0)
    launch(totals_kernel, grid, tile, *arguments, x.shape[1], precision(x.dtype))


def score_gradient(
    totals: Tensor,
    upstream: Tensor,
    x: Tensor,
    w: Tensor,
    bias: Tensor,
    spread: Tensor | None,
    bounds: Tensor,
    start: int,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """The gradient [R, T] of the block's scores, and partial sums [any, T] over its rows."""
    tile = tiling(x)
    rows, columns = x.shape[0], w.shape[0]
    row_tiles, column_tiles = -(-rows // tile.rows), -(-columns // tile.columns)
    stride = column_tiles * tile.columns
    gradient = x.new_empty(rows, stride, dtype=dtype)
    sums = bias.new_empty(row_tiles, stride)
    tensors = x, w, bias, spread, bounds, totals, upstream, gradient, sums
    sizes = rows, columns, start, stride, x.shape[1]
    launch(gradient_kernel, (row_tiles * column_tiles,), tile, *tensors, *sizes, precision(x.dtype))
    return gradient[:, :columns], sums[:, :columns]
