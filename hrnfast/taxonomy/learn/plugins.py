"""Any scikit-learn classifier at the nodes."""

from collections import defaultdict
from typing import Any

import numpy as np
from scipy import special
from sklearn.base import clone

from hrnfast.taxonomy.learn.hierarchy import Hierarchy


def fit_models(
    estimator: Any, hierarchy: Hierarchy, features: np.ndarray, codes: np.ndarray, chosen: np.ndarray
) -> list[Any]:
    """One binary model for each inner node, on the ``chosen`` rows, then one for each class on all rows."""
    if not (hasattr(estimator, "decision_function") or hasattr(estimator, "predict_proba")):
        raise TypeError(f"{estimator!r} has neither decision_function nor predict_proba to rank classes by")
    if estimator.__sklearn_tags__().input_tags.pairwise:
        raise ValueError("nodes need features, not a precomputed kernel: pass the kernel as a function")
    models = []
    for node in range(len(hierarchy.children)):
        left, right = (chosen[np.isin(codes[chosen], side)] for side in hierarchy.sides(node))
        rows = np.concatenate([left, right])
        models.append(clone(estimator).fit(features[rows], np.repeat([0, 1], [len(left), len(right)])))
    return models + [clone(estimator).fit(features, (codes == c).astype(int)) for c in range(codes.max() + 1)]


def hyperplanes(models: list[Any]) -> tuple[np.ndarray, np.ndarray] | None:
    """The models' weights and biases, if they are linear."""
    if not all(hasattr(models[0], name) for name in ("coef_", "intercept_", "decision_function")):
        return None
    weight = np.vstack([model.coef_ for model in models], dtype=np.float32)
    return weight, np.hstack([model.intercept_ for model in models], dtype=np.float32)


def score(model: Any, features: np.ndarray) -> np.ndarray:
    if hasattr(model, "decision_function"):
        return model.decision_function(features)
    return special.logit(model.predict_proba(features)[:, 1].astype(np.float64).clip(1e-15, 1 - 1e-15))


def traverse(
    features: np.ndarray, hierarchy: Hierarchy, models: list[Any], depth: int, slack: float
) -> tuple[np.ndarray, np.ndarray]:
    """What csrc/traverse.cpp computes, a node at a time: a model's overhead is then paid once a batch."""
    inner, count = len(hierarchy.children), len(features)
    costs = np.zeros(count, np.int64)
    arrivals = defaultdict(list, {0: [(np.arange(count), np.zeros(count), np.zeros(count, np.int64))]})
    contests = defaultdict(list)  # class -> the rows for which it is a candidate
    for node in range(len(hierarchy.spans)):
        if node not in arrivals:
            continue
        rows, overruled, steps = map(np.concatenate, zip(*arrivals.pop(node)))
        order = np.lexsort((steps, overruled))
        best = order[np.unique(rows[order], return_index=True)[1]]  # each row once, by its best path
        ended = (steps[best] >= depth) | (node >= inner)
        if ended.any():
            finished = rows[best[ended]]
            for c in hierarchy.classes(node):
                contests[c].append(finished)
        if ended.all():
            continue
        rows, overruled, steps = (column[best[~ended]] for column in (rows, overruled, steps))
        scores = score(models[node], features[rows])
        costs[rows] += 1
        for side, child in enumerate(hierarchy.children[node]):
            preferred = (scores > 0) == side
            total = overruled + np.where(preferred, 0, abs(scores))
            taken = preferred | (total < slack)
            arrivals[child].append((rows[taken], total[taken], steps[taken] + 1))

    candidates = {c: np.unique(np.concatenate(contests[c])) for c in sorted(contests)}
    rivals = np.bincount(np.concatenate(list(candidates.values())), minlength=count)
    found, highest = np.zeros(count, np.int64), np.full(count, -np.inf)
    for c, rows in candidates.items():
        found[rows[rivals[rows] == 1]] = c
        if len(rows := rows[rivals[rows] > 1]):
            scores = score(models[inner + c], features[rows])
            better = scores > highest[rows]
            found[rows[better]], highest[rows[better]] = c, scores[better]
    return found, costs + np.where(rivals > 1, rivals, 0)
