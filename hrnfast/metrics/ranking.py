"""Average precision from a histogram of the scores, with no sort and no memory of the samples."""

import torch
from torch import Tensor

# Bins divide the odds p / (1 - p) from 2^24 down to 2^-40, so both ends of [0, 1] are resolved finely.
# The bits of a positive float order as its value does, which makes a bin a subtraction and a shift.
MANTISSA_BITS = 23
OCTAVES = 64
TOP_ODDS = (127 + 24) << MANTISSA_BITS
MOST_BINS = 1 << 22
FINEST_OCTAVE_BITS = 11


class AveragePrecision:
    """scikit-learn's ``average_precision_score``, except that scores in one bin count as tied.

    With ``columns=1`` all scores are pooled (the micro average, or AU(PRC)), and a bin is at most 0.05% of
    the odds wide. Otherwise each column has a histogram, and beyond 32 columns the bins widen in proportion.
    """

    def __init__(self, columns: int = 1, device: torch.device | str = "cpu") -> None:
        bits = min(FINEST_OCTAVE_BITS, max(0, (MOST_BINS // (OCTAVES * columns)).bit_length() - 1))
        self._shift = MANTISSA_BITS - bits
        self._columns, self._bins = columns, OCTAVES << bits
        # One more bin at the end takes the entries whose truth is unknown.
        self._all = torch.zeros(columns * self._bins + 1, dtype=torch.int64, device=device)
        self._true = torch.zeros_like(self._all)

    def update(
        self, scores: Tensor, truth: Tensor | tuple[Tensor, Tensor], unknown: Tensor | None = None
    ) -> None:
        """Add ``scores`` in [0, 1]. ``truth`` is a mask of their shape, or the true (rows, columns)."""
        if isinstance(truth, Tensor) and (truth.shape != scores.shape or truth.dtype != torch.bool):
            raise ValueError(f"truth must be a bool mask of shape {list(scores.shape)}")
        if self._columns not in (1, scores.shape[-1]):
            raise ValueError(f"scores must have {self._columns} columns, got {scores.shape[-1]}")
        if not scores.numel():
            return
        bins = self._bin(scores.detach().to(self._all.device, torch.float32))
        if unknown is not None:
            bins.masked_fill_(unknown.to(bins.device), len(self._all) - 1)
        for counts, chosen in (self._all, bins.flatten()), (self._true, bins[truth]):
            counts.scatter_add_(0, chosen, counts.new_ones(1).expand(len(chosen)))

    def _bin(self, scores: Tensor) -> Tensor:
        """Each score's place in the flat histograms, whose bins run from the highest score down."""
        low, high = map(float, scores.aminmax())
        if not (low >= 0 and high <= 1.001):
            raise ValueError(f"scores must be probabilities, but they range from {low:g} to {high:g}")
        odds = (1 - scores).clamp_min_(0)
        bits = torch.div(scores, odds, out=odds).abs_().view(torch.int32)
        bins = bits.neg_().add_(TOP_ODDS).bitwise_right_shift_(self._shift).clamp_(0, self._bins - 1).long()
        if self._columns > 1:
            bins += torch.arange(self._columns, device=bins.device) * self._bins
        return bins

    def compute(self) -> float | None:
        """The average precision, as a mean over the columns that had a true entry; None if none had."""
        true = self._true[:-1].view(self._columns, -1)
        found, ranked = true.cumsum(1), self._all[:-1].view(self._columns, -1).cumsum(1)
        steps = true.nonzero(as_tuple=True)
        totals = found[:, -1]
        if not totals.any():
            return None
        areas = true[steps].double() / totals[steps[0]] * found[steps] / ranked[steps]
        return float(areas.sum() / totals.count_nonzero())
