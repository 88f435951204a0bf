"""Average precision in bounded memory, from histograms of the scores."""

import torch
from torch import Tensor

# Bins divide the odds p / (1 - p) from 2^24 down to 2^-40, so both ends of [0, 1] are resolved finely.
# The bits of a positive float order as its value does, which makes a bin a subtraction and a shift.
MANTISSA_BITS = 23
OCTAVES = 64
TOP_ODDS = (127 + 24) << MANTISSA_BITS
MOST_OCTAVE_BITS = 11
MOST_BINS = 1 << 22
MOST_LEADERS, FEWEST_LEADERS = 1 << 21, 16  # in all; for each column
UNKNOWN = -1.0


class AveragePrecision:
    """scikit-learn's ``average_precision_score`` of all entries pooled: the micro average, or AU(PRC).

    Scores whose odds are within 0.05% of each other may count as tied.
    """

    def __init__(self, device: torch.device | str = "cpu") -> None:
        self._histogram = _Histogram(1, device)

    def update(
        self, scores: Tensor, truth: Tensor | tuple[Tensor, ...], unknown: Tensor | None = None
    ) -> None:
        """Add ``scores`` in [0, 1]. ``truth`` is a mask of their shape, or the true (rows, columns)."""
        if isinstance(truth, Tensor) and (truth.shape != scores.shape or truth.dtype != torch.bool):
            raise ValueError(f"truth must be a bool mask of shape {list(scores.shape)}")
        if not scores.numel():
            return
        low, high = map(float, scores.detach().aminmax())
        if not (low >= 0 and high <= 1.001):
            raise ValueError(f"scores must be probabilities, but they range from {low:g} to {high:g}")
        self._histogram.add(scores.detach(), truth, unknown)

    def compute(self) -> float | None:
        """None if no entry was true."""
        precisions, positives = self._histogram.precisions(0, 0)
        return float(precisions / positives) if positives else None


class MeanAveragePrecision:
    """The mean of the columns' average precisions (mAP), over those with a true entry.

    A column has few true entries, so the order among its leading scores matters and bins would blur it.
    Those are kept as they are, and only what falls behind them is binned.
    """

    def __init__(self, columns: int, device: torch.device | str = "cpu") -> None:
        self._leaders = max(FEWEST_LEADERS, MOST_LEADERS // columns)
        self._scores = [torch.zeros(0, columns, device=device)]
        self._truth = [self._scores[0].bool()]
        self._rows = 0
        self._floor = torch.full([columns], UNKNOWN, device=device)  # scores at or below it are binned
        self._behind: _Histogram | None = None

    def update(self, scores: Tensor, truth: Tensor) -> None:
        """Both are [B, columns], and are kept. A score of UNKNOWN leaves its entry out."""
        self._scores.append(scores.float())
        self._truth.append(truth)
        self._rows += len(scores)
        if self._rows > 2 * self._leaders:
            self._keep_leaders()

    def _keep_leaders(self) -> None:
        scores, truth = torch.cat(self._scores), torch.cat(self._truth)
        leaders, rows = scores.topk(self._leaders, 0, sorted=False)
        self._floor = self._floor.maximum(leaders.amin(0))
        self._behind = self._behind or _Histogram(len(self._floor), scores.device)
        self._behind.add(scores, truth, (scores > self._floor) | (scores == UNKNOWN))
        ahead = leaders > self._floor
        self._scores, self._truth = [leaders.where(ahead, UNKNOWN)], [truth.gather(0, rows) & ahead]
        self._rows = self._leaders

    def compute(self) -> float | None:
        if self._behind:
            self._keep_leaders()
        scores, truth = torch.cat(self._scores).T.contiguous(), torch.cat(self._truth).T
        positives = truth.sum(1)
        # The true entries' scores, highest first, and how many scores of either sort reach each.
        best = scores.where(truth, UNKNOWN).topk(int(positives.max())).values
        found, ranked = _reaching(best, best), _reaching(best, scores)
        precisions = (found / ranked * (best != UNKNOWN)).sum(1)
        if self._behind:
            more = self._behind.precisions(positives[:, None], (scores != UNKNOWN).sum(1, keepdim=True))
            precisions, positives = precisions + more[0], positives + more[1]
        return float((precisions / positives)[positives > 0].mean()) if positives.any() else None


def _reaching(levels: Tensor, values: Tensor) -> Tensor:
    """For ``levels`` [C, K] in falling order, how many of the same row's ``values`` are at least each."""
    first_reached = torch.searchsorted(-levels, -values)
    counts = levels.new_zeros(len(levels), levels.shape[1] + 1, dtype=torch.float64)
    return counts.scatter_add_(1, first_reached, counts.new_ones(1).expand_as(values)).cumsum(1)[:, :-1]


class _Histogram:
    """For each column, how many entries and how many true ones fall in each bin, from the highest down."""

    def __init__(self, columns: int, device: torch.device | str) -> None:
        bits = min(MOST_OCTAVE_BITS, max(0, (MOST_BINS // (OCTAVES * columns)).bit_length() - 1))
        self._shift = MANTISSA_BITS - bits
        self._counts = torch.zeros(2, columns, OCTAVES << bits, dtype=torch.int64, device=device)

    def add(self, scores: Tensor, truth: Tensor | tuple[Tensor, ...], skipped: Tensor | None) -> None:
        _, columns, width = self._counts.shape
        scores = scores.to(self._counts.device, torch.float32)
        odds = (1 - scores).clamp_min_(0)
        bits = torch.div(scores, odds, out=odds).abs_().view(torch.int32)
        bins = bits.neg_().add_(TOP_ODDS).bitwise_right_shift_(self._shift).clamp_(0, width - 1)
        if columns > 1:
            bins += torch.arange(0, columns * width, width, dtype=torch.int32, device=bins.device)
        if skipped is not None:
            bins.masked_fill_(skipped.to(bins.device), columns * width)
        for counts, chosen in zip(self._counts.flatten(1), (bins.flatten(), bins[truth])):
            counts += chosen.bincount(minlength=len(counts))[: len(counts)]

    def precisions(self, found: Tensor | int, ranked: Tensor | int) -> tuple[Tensor, Tensor]:
        """Each column's sum of the precisions at its true entries, and their number.

        ``ranked`` entries, ``found`` of them true, come before the first bin.
        """
        every, true = self._counts
        steps = true.nonzero(as_tuple=True)
        precision = true.cumsum(1).add_(found)[steps].double() / every.cumsum(1).add_(ranked)[steps]
        return precision.new_zeros(len(true)).index_add_(0, steps[0], precision * true[steps]), true.sum(1)
