import numpy as np
import pytest
from sklearn.datasets import load_wine
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from hrnfast.taxonomy.learn import TreeClassifier, discriminant, leave_one_out_confusion
from hrnfast.taxonomy.learn.discriminant import Discriminant, separate, shrinkage_target


@pytest.mark.parametrize("width", [3, 20, 90])  # fewer than classes, more, and more than twice the samples
def test_held_out_scores_equal_refitting_without_the_sample(families, width):
    x, y, _, _ = families(count=2, size=3, samples=5, width=width)
    means = np.stack([x[y == c].mean(0) for c in range(6)])
    freedom = len(y) - 6
    shrinkage = width / (width + 2 * freedom)
    target = shrinkage_target(means.mean(0), means - means.mean(0), x - means[y])
    scores = Discriminant(x, y).held_out_scores(np.arange(len(y)))
    for row in range(len(y)):
        rest, labels = np.delete(x, row, 0).astype(np.float64), np.delete(y, row)
        means = np.stack([rest[labels == c].mean(0) for c in range(6)])
        scatter = (rest - means[labels]).T @ (rest - means[labels])
        precision = np.linalg.inv((1 - shrinkage) * scatter / freedom + shrinkage * np.diag(target))
        expected = -np.einsum("ci,ij,cj->c", x[row] - means, precision, x[row] - means) / 2
        np.testing.assert_allclose(scores[row] - scores[row, 0], expected - expected[0], atol=2e-3)


def test_confusion_does_not_depend_on_the_block_size(families, monkeypatch):
    x, y, _, _ = families()
    whole = leave_one_out_confusion(x, y)
    monkeypatch.setattr(discriminant, "BLOCK", 24 * 100)  # the blocks end inside classes
    np.testing.assert_allclose(leave_one_out_confusion(x, y), whole, atol=0.02)
    np.testing.assert_allclose(whole.sum(1), 1, rtol=1e-5)
    same_family = np.arange(24) % 4 == np.arange(24)[:, None] % 4
    assert whole[same_family].min() > whole[~same_family].max()


def test_a_lone_sample_is_never_credited_to_its_own_class(families):
    x, y, _, _ = families()
    confusion = leave_one_out_confusion(np.vstack([x, x[y == 5].mean(0)]), np.append(y, 24))
    assert confusion[24, 24] == 0 and confusion[24].argmax() == 5


def test_features_in_very_different_units_all_count():
    x, y = load_wine(return_X_y=True)  # standard deviations from 0.1 to 300
    peer = LinearDiscriminantAnalysis().fit(x[::2], y[::2]).score(x[1::2], y[1::2])
    assert TreeClassifier(depth=0).fit(x[::2], y[::2]).score(x[1::2], y[1::2]) >= peer - 0.02


def test_constant_features_change_little(families):
    x, y, test, truth = families()
    padded, padded_test = (
        np.hstack([a, np.tile(np.float32([0, 0.1, 77.7]), (len(a), 1))]) for a in (x, test)
    )
    plain = TreeClassifier().fit(x, y).score(test, truth)
    assert TreeClassifier().fit(padded, y).score(padded_test, truth) == pytest.approx(plain, abs=0.02)


def test_one_class_is_not_outvoted_by_many():
    crowd = np.random.default_rng(0).normal(size=(99, 2)) * [0.01, 1]
    normal, offset = separate(np.array([[-6.0, 0]]), crowd)
    np.testing.assert_allclose([*normal, offset], [1, 0, 3], atol=0.15)
