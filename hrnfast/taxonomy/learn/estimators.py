"""The scikit-learn estimators."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from hrnfast.taxonomy.learn.base import TopDownClassifier, encode
from hrnfast.taxonomy.learn.clustering import as_taxonomy, cluster
from hrnfast.taxonomy.learn.discriminant import Discriminant
from hrnfast.taxonomy.learn.hierarchy import Hierarchy
from hrnfast.taxonomy.learn.relaxed import relaxed_hierarchy
from hrnfast.taxonomy.tree import Taxonomy


def leave_one_out_confusion(X: ArrayLike, y: ArrayLike) -> np.ndarray:
    """The [C, C] confusion of a linear classifier on samples that it has not seen, in sorted class order.

    Row i is the mean softened prediction for the samples of class i, so near misses count too.
    """
    features, _, codes = encode(BaseEstimator(), X, y)
    return Discriminant(features, codes).confusion()


class TreeClassifier(TopDownClassifier):
    """Griffin and Perona's classifier: a binary tree learned from the confusions between classes.

    ``depth`` and ``slack`` are read when predicting, so ``set_params`` changes them without a new fit.

    Args:
        method: "spectral" splits top down, "greedy" merges bottom up.
        depth: descend this many nodes, then decide one against the rest. 0 is the flat classifier.
        slack: also follow the other branch while the node scores overruled on the way sum to less than
            this. The default nodes score in standard deviations of a class. 0 follows one path, as
            in the paper.
        estimator: a scikit-learn classifier for the nodes and classes; linear discriminants by default.
        train_fraction: the share of each class on which inner nodes are trained.
        random_state: picks that share.
    """

    def __init__(
        self,
        method: str = "spectral",
        *,
        depth: int | None = None,
        slack: float = 1.0,
        estimator: Any = None,
        train_fraction: float = 1.0,
        random_state: Any = 0,
    ) -> None:
        self.method = method
        self.depth = depth
        self.slack = slack
        self.estimator = estimator
        self.train_fraction = train_fraction
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: ArrayLike, confusion: ArrayLike | None = None) -> Self:
        """Learn the tree and its nodes. A ``confusion`` [C, C], in sorted class order, replaces our own."""

        def build(model: Discriminant) -> Hierarchy:
            count = len(model.means)
            if confusion is not None and np.shape(confusion) != (count, count):
                raise ValueError(f"confusion has shape {np.shape(confusion)}, but y has {count} classes")
            return cluster(model.confusion() if confusion is None else confusion, self.method)

        return self._fit(X, y, build)

    def taxonomy(self, levels: int | Sequence[int] | None = None, rank: str = "class") -> Taxonomy:
        """The learned tree, as ``learn_taxonomy`` returns it: node i is ``classes_[i]``."""
        check_is_fitted(self, "hierarchy_")
        return as_taxonomy(self.hierarchy_, self.classes_.tolist(), levels, rank)


class RelaxedClassifier(TopDownClassifier):
    """Marszalek and Schmid's classifier: a DAG in which classes that straddle a cut go to both sides.

    Args:
        alpha: a class is shared when more than ``alpha / 2`` of its samples lie across the cut.
            0 gives the most overlap, accuracy and cost; 1 gives a disjoint tree.
        max_growth: the cap on growth: a class is held by at most this many leaves, on average. Sets that
            the cap leaves unsplit are decided one against the rest.
        depth, slack, estimator, train_fraction, random_state: see ``TreeClassifier``.
    """

    def __init__(
        self,
        alpha: float = 0.4,
        *,
        max_growth: float = 16.0,
        depth: int | None = None,
        slack: float = 0.0,
        estimator: Any = None,
        train_fraction: float = 1.0,
        random_state: Any = 0,
    ) -> None:
        self.alpha = alpha
        self.max_growth = max_growth
        self.depth = depth
        self.slack = slack
        self.estimator = estimator
        self.train_fraction = train_fraction
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Learn the hierarchy and its nodes, each without the classes that its children share."""
        if not 0 <= self.alpha <= 1:
            raise ValueError(f"alpha must lie in [0, 1], not {self.alpha!r}")
        if not self.max_growth >= 1:
            raise ValueError(f"max_growth must be at least 1, not {self.max_growth!r}")
        return self._fit(X, y, lambda model: relaxed_hierarchy(model, self.alpha, self.max_growth))
