"""Metrics that respect coarse labels and accumulate batch by batch in bounded memory."""

from hrnfast.metrics.paths import TreeMetrics, best_per_rank, score
from hrnfast.metrics.ranking import AveragePrecision
from hrnfast.metrics.sets import LabelSetMetrics

__all__ = ["AveragePrecision", "LabelSetMetrics", "TreeMetrics", "best_per_rank", "score"]
