"""A temperature for honest confidences, and thresholds that reach a requested accuracy.

The guarantee is split conformal. A row's *doubt* is the largest marginal that it gives to a wrong node;
under any threshold above that, its answer is right. A new row's doubt exceeds the k-th smallest of n
held-out ones with probability at most 1 - k / (n + 1).
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from hrnfast.ops.checks import wide
from hrnfast.probabilities import log_marginals, marginals
from hrnfast.taxonomy.relations import Relations

if TYPE_CHECKING:
    from hrnfast.taxonomy.tree import Taxonomy

VERSION = 1
CHUNK_SCORES = 1 << 21  # rows are taken this many marginals at a time
LOG_TEMPERATURES = (-6.0, 6.0)
PRIOR_WIDTH = 2.0  # of log temperature; without a prior, a few rows that are all right would drive it to 0
COARSE_WEIGHT = 20  # all coarse rows together count as this many leaf rows, so they cannot outvote them
FEW_ROWS = 100  # the threshold keeps at least this many rows for itself
KEPT_DOUBTS = 500
ROUNDING = 1e-5  # backends may differ by this much in a marginal


@dataclass(frozen=True)
class Doubts:
    """The doubts of ``count`` rows: the largest, and every ``stride``-th after it."""

    count: int
    stride: int
    values: list[float]

    @classmethod
    def of(cls, doubts: Tensor) -> Doubts:
        stride = max(1, math.ceil(len(doubts) / KEPT_DOUBTS))
        kept = doubts.sort(descending=True).values[::stride]
        return cls(len(doubts), stride, [round(value, 7) for value in kept.tolist()])

    def threshold(self, accuracy: float) -> float:
        # The 1e-9 keeps a product such as 20 * 0.95 from being rounded past its integer.
        above = self.count - max(1, math.ceil((self.count + 1) * accuracy - 1e-9))
        if above < 0:
            needed = math.ceil(accuracy / (1 - accuracy) - 1e-9)
            raise ValueError(
                f"an accuracy of {accuracy} needs {needed} or more held-out samples labelled down to a leaf, "
                f"and the calibration has {self.count}: ask for less, or hold out more"
            )
        return self.values[above // self.stride] + ROUNDING


@dataclass(frozen=True)
class Calibration:
    """What held-out data say about a model's confidences. The default is a model never calibrated."""

    temperature: float = 1.0
    # Fitted on rows apart from the doubts, as the guarantee demands.
    threshold_temperature: float = 1.0
    # Of the leaf-labelled rows and, if there are others, of all rows. A threshold has to satisfy both.
    doubts: list[Doubts] = field(default_factory=list)

    def settings(self, accuracy: float | None = None) -> tuple[float, float | None]:
        """A decoder's (temperature, threshold) under which a share ``accuracy`` of answers is right.

        An answer is right if it lies on the true path; giving none is never wrong. The share holds on
        average over held-out sets, for new samples that are drawn as the held-out ones were.
        """
        if accuracy is None:
            return self.temperature, None
        if not 0 < accuracy < 1:
            raise ValueError(f"accuracy must lie strictly between 0 and 1, such as 0.95; got {accuracy}")
        if not self.doubts:
            raise ValueError("an accuracy needs a model that was calibrated on held-out data; this was not")
        threshold = max(doubts.threshold(accuracy) for doubts in self.doubts)
        if threshold > 1:
            raise ValueError(
                f"no threshold reaches an accuracy of {accuracy}: too many held-out samples are wrong "
                "with full confidence (check their labels, or ask for less)"
            )
        return self.threshold_temperature, threshold

    def to_dict(self) -> dict[str, Any]:
        return {"version": VERSION, **asdict(self)}

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> Calibration:
        if not saved:
            return cls()
        if saved.get("version") != VERSION:
            raise ValueError(
                f"the calibration has format version {saved.get('version')}, and this hrnfast reads "
                f"version {VERSION}: upgrade hrnfast"
            )
        doubts = [Doubts(**entry) for entry in saved["doubts"]]
        return cls(saved["temperature"], saved["threshold_temperature"], doubts)


@torch.no_grad()
def calibrate(
    scores: Tensor, target: Tensor, taxonomy: Taxonomy, kind: str = "hrn", unseen: Tensor | None = None
) -> Calibration:
    """Calibrate on raw ``scores`` [M, N] (or [M, C]) and ``target`` [M] that training never saw.

    Targets may be coarse; -100 or -1 leaves a row out. A coarse label cannot show a wrong leaf below it,
    so the leaf-labelled rows lead the temperature and have to meet the accuracy on their own.

    ``unseen`` [M] marks the rows whose leaf the model had no label for. Only a huge temperature would make
    such a leaf probable, so these rows tell the temperature no more than whether the answer was right.
    """
    held_out = _HeldOut(scores, target, taxonomy, kind, unseen)
    rows = (held_out.target >= 0).nonzero()[:, 0]
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    spare = max(0, min(len(rows) // 4, len(rows) - FEW_ROWS))
    threshold_temperature = held_out.fit_temperature(rows[:spare])
    doubts = held_out.doubts(rows[spare:], threshold_temperature)
    fine = held_out.fine[rows[spare:]]
    samples = [doubts] if fine.all() else [doubts[fine], doubts]
    return Calibration(held_out.fit_temperature(rows), threshold_temperature, [*map(Doubts.of, samples)])


class _HeldOut:
    """Scores with their labels, read a chunk of rows at a time."""

    def __init__(
        self, scores: Tensor, target: Tensor, taxonomy: Taxonomy, kind: str, unseen: Tensor | None
    ) -> None:
        marginals(scores[:0], taxonomy, kind)  # refuses a wrong shape or kind even if no row is labelled
        self.scores, self.taxonomy, self.kind = scores, taxonomy.to(scores.device), kind
        self.tree = Relations(self.taxonomy)
        self.target = self.tree.checked(target, "target")
        unseen = torch.zeros(len(scores)) if unseen is None else torch.as_tensor(unseen)
        for name, values in ("target", self.target), ("unseen", unseen):
            if values.shape != scores.shape[:1]:
                raise ValueError(f"{name} must have shape [{len(scores)}], got {list(values.shape)}")
        self.fine = self.tree.is_leaf[self.target]
        self.unseen = self.fine & unseen.to(self.fine)
        if len(broken := (~(scores.amax(1) < math.inf) & (self.target >= 0)).nonzero()):
            raise ValueError(f"cannot calibrate: row {int(broken[0])} of the scores holds NaN or +inf")

    def chunks(self, rows: Tensor, temperature: float) -> Iterator[tuple[Tensor, Tensor]]:
        """Some of ``rows`` at a time, with their tempered scores."""
        dtype = wide(self.scores.dtype)
        for part in rows.split(max(1, CHUNK_SCORES // len(self.taxonomy))):
            yield part, self.scores.index_select(0, part).to(dtype).div_(temperature)

    def log_likelihoods(self, rows: Tensor, scores: Tensor) -> Tensor:
        logs = log_marginals(scores, self.taxonomy, self.kind)
        own = logs.gather(1, self.target[rows, None])[:, 0]
        if (unseen := self.unseen[rows]).any():
            best = logs[unseen].masked_fill_(~self.tree.is_leaf[:-1], -math.inf).amax(1)
            own[unseen] = best.where(own[unseen] == best, (-best.expm1()).clamp_min(ROUNDING).log())
        return own.nan_to_num(neginf=0)  # a removed node has probability 0 at every temperature

    def fit_temperature(self, rows: Tensor) -> float:
        """The temperature under which the labels of ``rows`` are most probable."""
        if not len(rows):
            return 1.0
        fine = self.fine[rows]
        weight = torch.where(fine, 1.0, min(1.0, COARSE_WEIGHT / max(1, int((~fine).sum()))))

        def loss(log_temperature: float) -> float:
            logs = [self.log_likelihoods(*part) for part in self.chunks(rows, math.exp(log_temperature))]
            return (log_temperature / PRIOR_WIDTH) ** 2 / 2 - float((torch.cat(logs) * weight).double().sum())

        return math.exp(_golden_section(loss, *LOG_TEMPERATURES))

    def doubts(self, rows: Tensor, temperature: float) -> Tensor:
        nodes = torch.arange(len(self.taxonomy), device=rows.device)
        parts = [
            marginals(scores, self.taxonomy, self.kind)
            .mul_(self.tree.contradicts(nodes, self.target[part, None]))
            .amax(1)
            for part, scores in self.chunks(rows, temperature)
        ]
        return torch.cat(parts)


def _golden_section(function: Callable[[float], float], low: float, high: float) -> float:
    """Where ``function`` is least, to 0.005. It needs no gradient, which scores of -inf would spoil."""
    ratio = (math.sqrt(5) - 1) / 2
    best = low + ratio * (high - low)
    least = function(best)
    while high - low > 0.01:
        probe = low + high - best
        if (value := function(probe)) < least:
            best, least, probe = probe, value, best
        low, high = (probe, high) if probe < best else (low, probe)
    return best
