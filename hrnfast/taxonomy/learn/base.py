"""What the two estimators share: training the nodes, descending them, saving and loading."""

import warnings
import zipfile
from collections.abc import Callable, Sequence
from copy import copy
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from hrnfast import _extension, _extras
from hrnfast.taxonomy.learn import plugins
from hrnfast.taxonomy.learn.discriminant import Discriminant, class_means, separate
from hrnfast.taxonomy.learn.hierarchy import Hierarchy
from hrnfast.taxonomy.output import replacing

VERSION = 1
UNLIMITED = 2**31 - 1
FITTED = ("classes_", "n_features_in_", "feature_names_in_", "weight_", "bias_", "models_")
native = _extension.require()


def as_array(values: Any) -> Any:
    """A trunk's output as numpy reads it; anything else is left to scikit-learn."""
    if not isinstance(values, torch.Tensor):
        return values
    return (values.float() if values.is_floating_point() else values).numpy(force=True)


def encode(estimator: BaseEstimator, X: ArrayLike, y: ArrayLike) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Checked float32 features, the sorted classes, and each row's position among them."""
    features, labels = validate_data(estimator, as_array(X), as_array(y), dtype=np.float32, order="C")
    with warnings.catch_warnings():  # a few samples a class are usual here, and no sign of a regression
        warnings.filterwarnings("ignore", "The number of unique classes")
        check_classification_targets(labels)
    return features, *np.unique(labels, return_inverse=True)


def sample_classes(codes: np.ndarray, counts: np.ndarray, random_state: Any) -> np.ndarray:
    """Random rows: ``counts[c]`` of class c, rounded up."""
    sizes = np.bincount(codes)
    order = np.lexsort((check_random_state(random_state).permutation(len(codes)), codes))
    place = np.arange(len(codes)) - np.repeat(sizes.cumsum() - sizes, sizes)
    return np.sort(order[place < np.repeat(counts * (1 - 1e-12), sizes)])


class TopDownClassifier(ClassifierMixin, BaseEstimator):
    """A classifier that descends a hierarchy of binary nodes, then decides one against the rest."""

    estimator: Any
    depth: int | None
    slack: float
    train_fraction: float
    random_state: Any
    weight_: Any  # [inner nodes + classes, d], or None where `models_` are not linear
    bias_: Any

    def _fit(self, X: ArrayLike, y: ArrayLike, build: Callable[[Discriminant], Hierarchy]) -> Self:
        self._limits()
        if not 0 < self.train_fraction <= 1:
            raise ValueError(f"train_fraction must lie in (0, 1], not {self.train_fraction!r}")
        features, classes, codes = encode(self, X, y)
        model = Discriminant(features, codes)
        hierarchy = build(model)
        chosen = sample_classes(codes, self.train_fraction * np.bincount(codes), self.random_state)
        models, planes = None, None
        if self.estimator is None or len(classes) == 1:
            planes = self._default_planes(model, hierarchy, chosen)
        else:
            models = plugins.fit_models(self.estimator, hierarchy, features, codes, chosen)
            planes = plugins.hyperplanes(models)
        self.classes_, self.hierarchy_ = classes, hierarchy
        self.weight_, self.bias_ = planes or (None, None)
        self.models_ = None if planes else models
        return self

    @staticmethod
    def _default_planes(
        model: Discriminant, hierarchy: Hierarchy, chosen: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        means = model.means + class_means(model.residuals[chosen], model.codes[chosen])
        inner = len(hierarchy.children)
        weight = np.empty((inner + len(means), means.shape[1]), np.float32)
        bias = np.empty(len(weight), np.float32)
        for node in range(inner):
            weight[node], bias[node] = separate(*(means[side] for side in hierarchy.sides(node)))
        weight[inner:], bias[inner:] = model.means, model.bias
        return model.in_feature_space(weight, bias)

    def _limits(self) -> tuple[int, float]:
        depth = UNLIMITED if self.depth is None else self.depth
        if not (isinstance(depth, int | Integral) and depth >= 0):
            raise ValueError(f"depth must be None or a whole number from 0 up, not {depth!r}")
        if not self.slack >= 0:
            raise ValueError(f"slack must be at least 0, not {self.slack!r}")
        return min(depth, UNLIMITED), self.slack

    def _descend(self, X: Any) -> tuple[np.ndarray, np.ndarray]:
        if not hasattr(self, "hierarchy_"):
            check_is_fitted(self, "hierarchy_")
        X = as_array(X)
        # scikit-learn's checks take ten times as long as a descent, which finds NaN by itself.
        plain = type(X) is np.ndarray and X.dtype.kind == "f" and X.shape[1:] == (self.n_features_in_,)
        if not plain or self.models_ or hasattr(self, "feature_names_in_"):
            X = validate_data(self, X, dtype=np.float32, reset=False)
        if self.models_:
            return plugins.traverse(X, self.hierarchy_, self.models_, *self._limits())
        X = np.ascontiguousarray(X, np.float32)
        return native.traverse(X, *self.hierarchy_, self.weight_, self.bias_, *self._limits())

    def predict(self, X: ArrayLike) -> np.ndarray:
        """The class of each row of ``X`` [n, d]."""
        found = self._descend(X)[0]
        return self.classes_[found]

    def evaluations(self, X: ArrayLike) -> np.ndarray:
        """How many binary classifiers ``predict`` evaluates for each row; one against the rest needs C."""
        return self._descend(X)[1]

    def cost_and_accuracy(self, X: ArrayLike, y: ArrayLike) -> tuple[float, float]:
        """The mean of ``evaluations``, and ``score``, from one descent."""
        found, costs = self._descend(X)
        return float(costs.mean()), float(accuracy_score(as_array(y), self.classes_[found]))

    def tune(self, X: ArrayLike, y: ArrayLike, max_loss: float = 0.03) -> Self:
        """Set the least ``slack`` that loses at most this share of the flat accuracy on held-out samples.

        Where that saves nothing, as when the classes form no groups, set ``depth=0`` instead.
        """
        if not 0 <= max_loss <= 1:
            raise ValueError(f"max_loss must lie in [0, 1], not {max_loss!r}")
        trial, y = copy(self), as_array(y)
        needed = (1 - max_loss) * trial.set_params(depth=0).score(X, y)
        for slack in (0.0, *(2 ** (step / 4) for step in range(-12, 21))):
            cost, accuracy = trial.set_params(depth=None, slack=slack).cost_and_accuracy(X, y)
            if cost >= len(self.classes_):
                break
            if accuracy >= needed:
                return self.set_params(depth=None, slack=slack)
        return self.set_params(depth=0)

    def save(self, path: str | PathLike) -> None:
        """Write the fitted classifier as a skops archive, which holds no pickle."""
        check_is_fitted(self, "hierarchy_")
        contents = {
            "version": VERSION,
            "class": type(self).__name__,
            "parameters": self.get_params(deep=False),
            "hierarchy": list(self.hierarchy_),
            "fitted": {name: getattr(self, name) for name in FITTED if hasattr(self, name)},
        }
        with replacing(Path(path)) as temporary:
            _extras.require("skops.io", "cli").dump(contents, temporary)

    @classmethod
    def load(cls, path: str | PathLike, trusted: Sequence[str] = ()) -> Self:
        """Read what ``save`` wrote. ``trusted`` names any types that skops does not know to be safe."""
        try:
            contents = _extras.require("skops.io", "cli").load(path, trusted=list(trusted))
        except (zipfile.BadZipFile, KeyError):
            contents = None
        if not isinstance(contents, dict) or not {"version", "class"} <= contents.keys():
            raise ValueError(f"{path} is not a saved {cls.__name__}")
        version, name = contents["version"], contents["class"]
        if version > VERSION:
            raise ValueError(f"{path} has format version {version}; upgrade hrnfast, which reads {VERSION}")
        if name != cls.__name__:
            raise ValueError(f"{path} holds a {name}: use {name}.load")
        self = cls(**contents["parameters"])
        for attribute in contents["fitted"].keys() & FITTED:
            setattr(self, attribute, contents["fitted"][attribute])
        self.hierarchy_ = Hierarchy(*contents["hierarchy"])
        self.hierarchy_.check(len(self.classes_))
        rows = len(self.hierarchy_.children) + len(self.classes_)
        if not self.models_ and (self.weight_.shape, self.bias_.shape) != (
            (rows, self.n_features_in_),
            (rows,),
        ):
            raise ValueError(f"{path} is damaged: its weights do not fit its hierarchy")
        return self
