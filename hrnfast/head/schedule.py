"""How the [B, N] scores are cut into blocks that are formed, used and dropped one at a time."""

import math
from bisect import bisect_right
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

MB = 1 << 20
TILE = 128  # panels start on a multiple of this, as `Tiles` need
REUSED = 4 * MB  # elements: malloc reuses larger blocks badly, and those over 32 MB never
TALL = 64  # rows that repay reading the weight
# Readings of the weight that take as long as going block by block, which must fold or sort its rows.
READINGS = {"hrn": 12, "flat": 3, "conditional": 12}


class Panel(NamedTuple):
    """Columns [start, stop) against rows [first, last), which are taken `height` at a time."""

    start: int
    stop: int
    first: int
    last: int
    height: int
    family: int = 0  # as in `Block`

    def runs(self) -> list[slice]:
        return [
            slice(at, min(at + self.height, self.last)) for at in range(self.first, self.last, self.height)
        ]


def allowance(rows: int, columns: int, itemsize: int) -> int:
    """Bytes of scratch for a call: under a tenth of the scores and their gradient, once they are large."""
    return min(max(rows * columns * itemsize * 19 // 100, 128 * MB), 1024 * MB)


def is_one_block(x: Tensor, columns: int) -> bool:
    """Whether the scores, and on a CPU the weight too, are no more than the fused layer would hold anyway."""
    return max(len(x), x.shape[1] // 4) * columns <= MB if x.is_cpu else len(x) * columns <= 16 * MB


def _runs(rows: int, most: int) -> list[slice]:
    """The fewest runs, at least one, of about equal height."""
    step = -(-rows // -(-rows // most)) if rows else 1
    return [slice(first, first + step) for first in range(0, max(rows, 1), step)]


def row_chunks(rows: int, columns: int, copies: int) -> list[slice]:
    """Runs of rows such that `copies` of a run's float32 scores fit the allowance."""
    return _runs(rows, max(1, allowance(rows, columns, 4) // (4 * columns * copies)))


def tall_chunks(rows: int, weight: Tensor, kind: str) -> list[slice] | None:
    """On a CPU, runs of whole rows if they repay reading the weight once each: tall ones, or only a few."""
    room = 4 * REUSED // len(weight)
    if weight.is_cpu and (room >= TALL or 0 < rows <= READINGS[kind] * room):
        return _runs(rows, max(room // 4, min(room, TALL)))
    return None


def _even(total: int, most: int) -> int:
    """The step, a multiple of TILE, that cuts `total` into the fewest equal parts of about `most`."""
    parts = -(-total // max(most // TILE * TILE, TILE))
    return -(-total // (parts * TILE)) * TILE


def _panels(start: int, stop: int, first: int, last: int, width: int, height: int) -> list[Panel]:
    width, height = _even(stop - start, width), _even(last - first, height)
    return [Panel(at, min(at + width, stop), first, last, height) for at in range(start, stop, width)]


def _cached(rows: int, features: int) -> tuple[int, int]:
    """The width and height of a block that stays in a CPU's cache, and gives each thread enough to do."""
    area = min(MB // 2 * max(torch.get_num_threads(), 2), REUSED)
    height = min(rows, math.isqrt(area), area // features + 1)
    return min(area // height, min(2 * area, REUSED) // features), height


def dense_panels(x: Tensor, columns: int) -> list[Panel]:
    """Every row of `x` against every column."""
    return _panels(0, columns, 0, len(x), *_cached(*x.shape)) if len(x) else []


def family_panels(x: Tensor, sizes: list[int], counts: list[int], split: list[int]) -> list[Panel]:
    """Panels for `counts[i]` families of each of `sizes`, then for one family of each size in `split`.

    The whole families share the rows of `x`; each split one has a copy of its own, after those.
    """
    if not (rows := len(x)):
        return []
    width, height = _cached(*x.shape)
    panels, start = [], 0
    for size, count in zip(sizes, counts):
        step, stop = max(1, width // size) * size, start + size * count
        panels += [Panel(at, min(at + step, stop), 0, rows, height, size) for at in range(start, stop, step)]
        start = stop
    for copy, size in enumerate(split, 1):
        if size:
            panels += _panels(start, start + size, copy * rows, (copy + 1) * rows, width, height)
        start += size
    return panels


def long_runs(x: Tensor, columns: int) -> list[int]:
    """Where a GPU cuts the longer side of the scores, so that a run's gradient fills what is allowed."""
    (rows, features), size = x.shape, x.element_size()
    short, long = sorted((rows, columns))
    taken = rows * features * size + short * features * 4 + 24 * columns  # two gradients, and vectors
    room = max(allowance(rows, columns, size) - taken, 16 * MB)
    # An odd length would put a whole run on cuBLAS's slow kernels, so the remainder goes by itself.
    even = long if long % 8 == 0 or long < TILE else long // TILE * TILE
    return sorted({*range(0, even, _even(even, room // (max(short, TILE) * size))), even, long})


def packed_panels(x: Tensor, sizes: list[int], counts: list[int]) -> list[Panel]:
    """Blocks along a diagonal: group i has `sizes[i]` columns of its own and `counts[i]` rows.

    Small neighbours share a block, masked, since that costs less than a call each; large groups are cut.
    """
    features = x.shape[1]
    starts, firsts = [0, *accumulate(sizes)], [0, *accumulate(counts)]
    area, side = (1 << 15, 2 * MB // features) if x.is_cpu else (1 << 24, 16 * MB // features)

    def too_large(i: int, j: int) -> bool:
        columns, rows = starts[j] - starts[i], firsts[j] - firsts[i]
        return columns * rows > area or max(columns, rows) > side

    panels, i = [], 0
    while i < len(sizes):
        j = max(i + 1, bisect_right(range(len(starts)), False, lo=i, key=lambda j: too_large(i, j)) - 1)
        height = min(firsts[j] - firsts[i], side)
        width, height = _cached(height, features) if x.is_cpu else (min(area // height, side), height)
        panels += _panels(starts[i], starts[j], firsts[i], firsts[j], width + TILE, height + TILE)
        i = j
    return panels
