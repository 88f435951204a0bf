"""Regularised linear discriminant analysis: the one factorisation that all default classifiers share.

Whitening by the pooled within-class covariance makes each class a cloud of unit variance about its mean.
The flat classifier, its leave-one-out confusion and every node's hyperplane follow from those means.
"""

import numpy as np
from scipy import linalg, optimize, sparse, special
from sklearn.utils import gen_batches

BLOCK = 1 << 22  # scores held at a time
NEIGHBOURS = 7  # the rivals that set the local scale, as in self-tuning spectral clustering
MAX_CONFUSED = 25_000  # classes; a confusion matrix is dense


def check_class_count(count: int) -> None:
    if count > MAX_CONFUSED:
        raise ValueError(
            f"a confusion matrix holds at most {MAX_CONFUSED:,} classes, not {count:,}; "
            "RelaxedClassifier needs none"
        )


def class_means(values: np.ndarray, codes: np.ndarray) -> np.ndarray:
    weights = (1 / np.bincount(codes)).astype(values.dtype)
    return sparse.csr_array((weights[codes], (codes, np.arange(len(codes))))) @ values


def shrinkage_target(centre: np.ndarray, means: np.ndarray, residuals: np.ndarray) -> np.ndarray:
    """The mean variance for every feature, but not so much that it drowns one in small units."""
    variance = np.einsum("ij,ij->j", residuals, residuals, dtype=np.float64) / len(residuals)
    # The floors keep a feature without spread from magnifying its own rounding errors.
    variance += 1e-4 * means.var(0, dtype=np.float64) + (1e-3 * centre.astype(np.float64)) ** 2
    variance[variance == 0] = variance.mean() or 1
    return np.minimum(variance.mean(), 4 * variance)


class Discriminant:
    """The model of float32 ``features`` [n, d] whose ``codes`` [n] use every class from 0 to C - 1.

    ``(x - centre) @ projection`` has k <= min(C, d) whitened coordinates. In those, ``means`` [C, k] are the
    classes and ``means[codes] + residuals`` [n, k] the samples.
    """

    def __init__(self, features: np.ndarray, codes: np.ndarray) -> None:
        rows, width = features.shape
        means = class_means(features, codes)
        residuals = features - means[codes]
        self.codes = codes
        self.centre = means.mean(0)
        means -= self.centre
        scale = (shrinkage_target(self.centre, means, residuals) ** -0.5).astype(np.float32)
        means *= scale
        residuals *= scale

        freedom = max(rows - len(means), 1)
        shrinkage = max(width / (width + 2 * freedom), 1e-3)
        weight = (1 - shrinkage) / freedom  # of one residual in the covariance
        # Very wide features are factorised within the span of the samples.
        span = linalg.qr((means[codes] + residuals).T, mode="economic")[0] if width > 2 * rows else None
        if span is not None:
            means, residuals = means @ span, residuals @ span
        covariance = weight * (residuals.T @ residuals).astype(np.float64)
        covariance[np.diag_indices_from(covariance)] += shrinkage
        whiten = linalg.lapack.dtrtri(linalg.cholesky(covariance))[0].astype(np.float32)
        means, residuals = means @ whiten, residuals @ whiten

        # Leaving a sample out moves its class mean and takes a rank-one term from the covariance.
        sizes = np.bincount(codes)[codes]
        self._alone = sizes == 1
        self._growth = (sizes / np.maximum(sizes - 1, 1)).astype(np.float32)
        self._pull = self._growth * np.float32(weight)
        self._lengths = np.einsum("ij,ij->i", residuals, residuals)
        self._stretch = 1 / np.maximum(1 - self._pull * self._lengths, 1e-6)

        if len(means) < len(whiten):  # only the span of the means tells classes apart
            basis = linalg.qr(means.T, mode="economic")[0]
            whiten, means, residuals = whiten @ basis, means @ basis, residuals @ basis
        self.projection = scale[:, None] * (whiten if span is None else span @ whiten)
        self.means, self.residuals = means, residuals
        self.bias = -np.einsum("ij,ij->i", means, means) / 2

    def in_feature_space(self, weight: np.ndarray, bias: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The linear functions of raw features that equal these of whitened ones."""
        weight = weight @ self.projection.T
        return weight, bias - weight @ self.centre

    def held_out_positions(self, rows: np.ndarray, direction: np.ndarray) -> np.ndarray:
        """Where samples lie along ``direction``, with the wider spread that unseen samples have."""
        spread = self._growth[rows] * self._stretch[rows] * (self.residuals[rows] @ direction)
        classes, index = np.unique(self.codes[rows], return_inverse=True)
        return (self.means[classes] @ direction)[index] + spread

    def held_out_scores(self, rows: np.ndarray) -> np.ndarray:
        """[rows, C] class scores, up to a constant a row, of the model fitted without that row.

        Exact, by the Sherman-Morrison formula, for a fixed shrinkage.
        """
        own = self.codes[rows]
        at_own = np.arange(len(rows)), own
        along = self.residuals[rows] @ self.means.T
        along = along[at_own][:, None] - along
        scores = self.means[own] @ self.means.T + self.bias + self.bias[own, None]
        scores -= self._stretch[rows, None] * along * (1 + self._pull[rows, None] / 2 * along)
        moved = (1 - self._growth[rows] ** 2) * self._lengths[rows] * self._stretch[rows] / 2
        scores[at_own] = np.where(self._alone[rows], -np.inf, moved)
        return scores

    def confusion(self) -> np.ndarray:
        """float32 [C, C]: the mean over each class's samples of their softened leave-one-out predictions."""
        count = len(self.means)
        check_class_count(count)
        if count <= 2 and self._alone.all():
            return np.eye(count, dtype=np.float32)[::-1].copy()
        order = np.argsort(self.codes, kind="stable")
        block = max(BLOCK // count, 1)
        # A few samples a class make few outright mistakes, so near misses must count too: at this
        # temperature the seventh rival typically gets e^-2 of the winner's share.
        ranked = np.sort(self.held_out_scores(order[:: -(-len(order) // block)]))[:, ::-1]
        gaps = ranked[:, 0] - ranked[:, min(NEIGHBOURS, count - 1 - self._alone.any())]
        temperature = max(float(np.median(gaps)) / 2, 1.0)
        confusion = np.zeros((count, count), np.float32)
        for batch in gen_batches(len(order), block):
            rows = order[batch]
            shares = special.softmax(self.held_out_scores(rows) / temperature, axis=1)
            classes, codes, sizes = np.unique(self.codes[rows], return_inverse=True, return_counts=True)
            confusion[classes] += sizes[:, None] * class_means(shares, codes)
        confusion /= confusion.sum(1, keepdims=True)
        return confusion


def separate(left: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, float]:
    """The unit normal and offset of a hyperplane that is negative on ``left`` and positive on ``right``.

    Each row is the mean of a Gaussian of unit variance. The exponential loss over such clouds has a closed
    form, E exp(w . x) = exp(w . mean + |w|^2 / 2), so no sample is visited. Both sides weigh the same.
    """
    origin = (left.mean(0) + right.mean(0)) / 2
    sides = (left - origin).astype(np.float64), (origin - right).astype(np.float64)

    def log_mean_exp(side: np.ndarray, normal: np.ndarray) -> tuple[float, np.ndarray]:
        margins = side @ normal
        highest = margins.max()
        shares = np.exp(margins - highest)
        total = shares.sum()
        return highest + np.log(total / len(side)), shares @ side / total

    def loss(normal: np.ndarray) -> tuple[float, np.ndarray]:
        (a, slope_a), (b, slope_b) = (log_mean_exp(side, normal) for side in sides)
        return normal @ normal + a + b, 2 * normal + slope_a + slope_b

    normal = -sides[0].mean(0)  # already the optimum for two classes
    if len(left) + len(right) > 2:
        options = {"ftol": 1e-4, "maxiter": 100}
        normal = optimize.minimize(loss, normal, jac=True, method="L-BFGS-B", options=options).x
    offset = (log_mean_exp(sides[1], normal)[0] - log_mean_exp(sides[0], normal)[0]) / 2 - normal @ origin
    length = np.linalg.norm(normal) or 1.0
    return (normal / length).astype(np.float32), offset / length
