"""One block of scores in plain torch, sized for a CPU's cache.

`add_totals` and `score_gradient` mirror `hrnfast.kernels.softmax`, which defines the totals, and the
folds `hrnfast.kernels.fold`, for a run of depth-first positions.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from hrnfast.head.layout import Tiles
from hrnfast.head.products import linear


class Block(NamedTuple):
    """The scores `x @ w.T + bias`. Column j has the key `start + j` or, for the kernels only, `keys[j]`."""

    x: Tensor  # [R, F]
    w: Tensor  # [T, F]
    bias: Tensor  # [T], in the dtype of the sums
    spread: Tensor | None  # [T]
    bounds: Tensor  # [R, 4] int32
    start: int = 0
    keys: Tensor | None = None  # [T] int32
    family: int = 0  # plain torch only: the columns are whole families of this size, and `bounds` unused

    def rows(self, run: slice) -> "Block":
        return self._replace(x=self.x[run], bounds=self.bounds[run])

    def columns(self, run: slice) -> "Block":
        spread, keys = (None if part is None else part[run] for part in (self.spread, self.keys))
        return Block(self.x, self.w[run], self.bias[run], spread, self.bounds, self.start + run.start, keys)


def gradient_dtype(dtype: torch.dtype) -> torch.dtype:
    """A million small probabilities underflow in float16; their sum, an ancestor's gradient, must not."""
    return torch.bfloat16 if dtype == torch.float16 else dtype


def new_planes(like: Tensor, count: int, rows: int) -> Tensor:
    """[count, rows, 3]: the totals of nothing, once for each program that may work on a row."""
    planes = like.new_full((count, rows, 3), -math.inf)
    planes[..., 2] = 0
    return planes


def merged(planes: Tensor) -> Tensor:
    if len(planes) == 1:
        return planes[0]
    return torch.cat([planes[..., :2].logsumexp(0), planes[..., 2:].sum(0)], -1)


def _shift(peak: Tensor) -> Tensor:
    return peak.masked_fill(peak == -math.inf, 0)


def _log_sum_exp_(scores: Tensor) -> Tensor:
    shift = _shift(scores.amax(1))
    return scores.sub_(shift[:, None]).exp_().sum(1).log_().add_(shift)


def _sides(bounds: Tensor, start: int, width: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Most rows see a whole block on one side, and need no mask.

    Returns that side [R, 1] (0 inside, 1 outside), the other rows [M], and their two masks [M, T].
    """
    local = (bounds - start).clamp_(0, width)
    a, b, c, d = local.unbind(1)
    mixed = ((d - a < width) | ((c - b) % width != 0)).nonzero()[:, 0]
    side = (b == c).long()[:, None]
    a, b, c, d = local[mixed, :, None].unbind(1)
    column = torch.arange(width, dtype=local.dtype, device=local.device)
    inside = (column >= b) & (column < c)
    return side, mixed, inside, (column >= a) & (column < d) & ~inside


def planes_for(x: Tensor, rows: int, columns: int) -> int:
    return 1


def _by_family(block: Block) -> tuple[Tensor, Tensor]:
    """The scores [families, size, R], all finite for a finite row, and the spread [families, size, 1]."""
    assert block.spread is not None
    scores = linear(block.w, block.x).add_(block.bias.clamp(min=torch.finfo(block.bias.dtype).min)[:, None])
    return scores.unflatten(0, (-1, block.family)), block.spread.view(-1, block.family, 1)


def add_totals(block: Block, totals: Tensor) -> None:
    """Whole families add to the third total alone, with log-probabilities in place of their scores."""
    x, w, bias, spread, bounds, start = block[:6]
    if block.family:
        scores, shares = _by_family(block)
        impossible = bias.where((bias == -math.inf) & (shares.flatten() > 0), 0).sum()
        totals[0, :, 2] += shares.flatten() @ scores.log_softmax(1).flatten(0, 1) + impossible
        return
    scores = linear(x, w, bias)
    if spread is not None:
        finite = scores if bias.isfinite().all() else scores.masked_fill(spread == 0, 0)
        totals[0, :, 2] += finite @ spread
    side, mixed, inside, outside = _sides(bounds, start, len(w))
    kept = scores[mixed]
    sums = scores.new_full((len(x), 2), -math.inf).scatter_(1, side, _log_sum_exp_(scores)[:, None])
    if len(mixed):
        sums[mixed] = torch.stack([_log_sum_exp_(kept.where(m, -math.inf)) for m in (inside, outside)], 1)
    totals[0, :, :2] = torch.logaddexp(totals[0, :, :2], sums)


def score_gradient(
    block: Block, totals: Tensor, upstream: Tensor, grad_bias: Tensor, dtype: torch.dtype
) -> Tensor:
    x, w, bias, spread, bounds, start = block[:6]
    if block.family:
        scores, shares = _by_family(block)
        gradient = scores.softmax(1).mul_(-shares.sum(1, keepdim=True)).add_(shares).flatten(0, 1)
        grad_bias += gradient.mul_(upstream[:, 2].contiguous()).sum(1)
        return gradient.T.to(dtype)
    scores = linear(x, w, bias)
    side, mixed, inside, outside = _sides(bounds, start, len(w))
    kept, shift = scores[mixed], _shift(totals)
    gradient = scores.sub_(shift.gather(1, side)).exp_().mul_(upstream.gather(1, side))
    if len(mixed):
        shift, scale = shift[mixed], upstream[mixed]
        terms = kept.sub_(shift[:, :1].where(inside, shift[:, 1:2])).exp_()
        gradient[mixed] = terms.mul_(scale[:, :1].where(inside, scale[:, 1:2])).where(inside | outside, 0)
    if spread is not None:
        gradient.addr_(upstream[:, 2], spread)
    grad_bias += gradient.sum(0)
    return gradient.to(dtype)


def _ancestry(tiles: Tiles, start: int, stop: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Each tile's own positions then its spine's [tiles, M], and the matrices A [tiles, size, M]."""
    first, last = start // tiles.size, -(-stop // tiles.size)
    at = torch.arange(start, last * tiles.size, dtype=torch.int32, device=tiles.order.device)
    at = at.view(-1, tiles.size)
    spines = tiles.spines[first:last, : int(tiles.lengths[first:last].max())]
    sources = torch.cat([at.masked_fill(at >= stop, -1), spines], 1)
    ends = tiles.leave[sources].masked_fill_(sources < 0, 0)
    return sources, ((sources[:, None] <= at[..., None]) & (at[..., None] < ends[:, None])).to(dtype)


def fold(weight: Tensor, tiles: Tiles, start: int, stop: int, dtype: torch.dtype) -> Tensor:
    sources, below = _ancestry(tiles, start, stop, dtype)
    rows = weight.index_select(0, tiles.order[sources.flatten()]).to(dtype)
    return (below @ rows.unflatten(0, sources.shape)).flatten(0, 1)[: stop - start]


def unfold(folded: Tensor, tiles: Tiles, start: int, gradient: Tensor, crown: Tensor) -> None:
    count, size = len(folded), tiles.size
    sources, below = _ancestry(tiles, start, start + count, folded.dtype)
    if count % size:
        folded = torch.nn.functional.pad(folded, (0, 0, 0, -count % size))
    folded = folded.unflatten(0, (-1, size))
    own = (below[..., :size].mT @ folded).flatten(0, 1)[:count]
    gradient[tiles.order[start : start + count]] = own.to(gradient.dtype)
    spines = sources[:, size:].flatten()
    shares = (below[..., size:].mT @ folded).flatten(0, 1)
    crown.index_add_(0, tiles.slots[spines], shares.to(crown.dtype))  # padding adds zeros
