"""Answers that are a real path in the tree and stop where the evidence does."""

import math
from numbers import Integral
from typing import NamedTuple, Self

from torch import Tensor

from hrnfast.calibration import calibrate
from hrnfast.ops.backends import backend_for
from hrnfast.ops.checks import check_kind, check_scores, checked_allow, plan_of
from hrnfast.ops.module import TreeModule
from hrnfast.taxonomy.plan import Plan
from hrnfast.taxonomy.tree import Taxonomy


class Prediction(NamedTuple):
    node: Tensor  # [B]; -1 where nothing qualifies
    confidence: Tensor  # [B]: the node's marginal
    path: Tensor  # [B, D]: from the top down, padded with -1
    prob: Tensor  # [B, D]: the marginals along the path, padded with 0


class TopK(NamedTuple):
    node: Tensor  # [B, k], padded with -1
    prob: Tensor  # [B, k], padded with 0


def decode(
    scores: Tensor,
    taxonomy: Taxonomy,
    kind: str = "hrn",
    threshold: float | None = None,
    allow: Tensor | None = None,
    temperature: float = 1.0,
) -> Prediction:
    """The class at which the path most probably ends or, given a threshold, the node to stop at.

    That node is the most probable of those whose marginal reaches the threshold while no child's does.
    Ties go to the lowest id. Scores are divided by ``temperature``; other arguments are as in `marginals`.
    """
    plan = plan_of(taxonomy)
    check_scores(scores, plan, kind)
    check_decoding(threshold, temperature)
    allow = checked_allow(allow, scores, plan)
    return Prediction(*backend_for(scores).decode(scores, plan, kind, allow, threshold or 0.0, temperature))


def topk(
    scores: Tensor,
    taxonomy: Taxonomy,
    k: int,
    kind: str = "hrn",
    rank: str | int | None = None,
    allow: Tensor | None = None,
    temperature: float = 1.0,
) -> TopK:
    """The k classes at which the path most probably ends or, given a rank, its k most probable nodes.

    ``rank`` is a name or a position in ``taxonomy.ranks``. Other arguments are as in `decode`.
    """
    plan = plan_of(taxonomy)
    check_scores(scores, plan, kind)
    check_decoding(None, temperature)
    k, position = checked_topk(plan, k, rank)
    allow = checked_allow(allow, scores, plan)
    return TopK(*backend_for(scores).topk(scores, plan, kind, allow, k, position, temperature))


def check_decoding(threshold: float | None, temperature: float) -> None:
    if threshold is not None and not 0 < threshold <= 1:
        raise ValueError(f"threshold must lie in (0, 1], not {threshold}")
    if not 0 < temperature < math.inf:
        raise ValueError(f"temperature must be positive, not {temperature}")


def checked_topk(plan: Plan, k: int, rank: str | int | None) -> tuple[int, int]:
    """k, and the rank's position or -1 for the classes."""
    if not isinstance(k, (int, Integral)):
        raise TypeError(f"k must be an integer, not {type(k).__name__}")
    if not 1 <= k < 2**31:
        raise ValueError(f"k must be at least 1 and below 2**31, not {k}")
    return int(k), _rank_position(plan, rank)


def _rank_position(plan: Plan, rank: str | int | None) -> int:
    if rank is None:
        return -1
    if isinstance(rank, str) and rank in plan.ranks:
        return plan.ranks.index(rank)
    if isinstance(rank, (int, Integral)) and -len(plan.ranks) <= int(rank) < len(plan.ranks):
        return int(rank) % len(plan.ranks)
    raise ValueError(f"rank must be one of {plan.ranks} or a position among them, not {rank!r}")


class Decoder(TreeModule):
    """`decode` as a module: ``decoder(scores) -> Prediction``."""

    def __init__(
        self, taxonomy: Taxonomy, kind: str = "hrn", threshold: float | None = None, temperature: float = 1.0
    ) -> None:
        super().__init__(taxonomy)
        check_kind(kind)
        check_decoding(threshold, temperature)
        self.kind, self.temperature = kind, float(temperature)  # a compiler takes NumPy's floats for tensors
        self.threshold = None if threshold is None else float(threshold)

    def forward(self, scores: Tensor, allow: Tensor | None = None) -> Prediction:
        return decode(scores, self.taxonomy, self.kind, self.threshold, allow, self.temperature)

    def topk(
        self, scores: Tensor, k: int, rank: str | int | None = None, allow: Tensor | None = None
    ) -> TopK:
        return topk(scores, self.taxonomy, k, self.kind, rank, allow, self.temperature)

    def calibrate(self, scores: Tensor, target: Tensor, accuracy: float | None = None) -> Self:
        """Fit the temperature and, given an ``accuracy``, the threshold that reaches it on average.

        The scores and their labels must come from data that training never saw.
        """
        self.temperature, threshold = calibrate(scores, target, self.taxonomy, self.kind).settings(accuracy)
        if accuracy is not None:
            self.threshold = threshold
        return self

    def extra_repr(self) -> str:
        return f"kind={self.kind!r}, threshold={self.threshold}, temperature={self.temperature}"
