"""Output layers for taxonomies too large to score whole."""

from hrnfast.head.loss import linear_tree_loss
from hrnfast.head.module import TreeHead, is_large
from hrnfast.head.optimizer import RowAdam

__all__ = ["RowAdam", "TreeHead", "is_large", "linear_tree_loss"]
