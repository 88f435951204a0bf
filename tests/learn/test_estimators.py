import zipfile
from functools import partial

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.datasets import make_circles
from sklearn.linear_model import RidgeClassifier
from sklearn.multiclass import OneVsRestClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC
from sklearn.utils.estimator_checks import check_estimator

from hrnfast import RelaxedClassifier, TreeClassifier
from hrnfast._extras import require
from hrnfast.taxonomy.learn import base
from hrnfast.taxonomy.learn.relaxed import cut_direction

KINDS = {
    "spectral": TreeClassifier,
    "greedy": partial(TreeClassifier, "greedy"),
    "relaxed": RelaxedClassifier,
}
kinds = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


class Recorder(RidgeClassifier):
    """Remembers its samples, and hides that it is linear."""

    def fit(self, X, y):
        self.inner_, self.seen_ = RidgeClassifier().fit(X, y), (X, y)
        return self

    def decision_function(self, X):
        return self.inner_.decision_function(X)


def enumerate_paths(model, x):
    """The prediction and cost for one sample, from every path in turn."""
    tree, scores = model.hierarchy_, model.weight_.astype(np.float64) @ x + model.bias_
    inner, evaluated, candidates = len(tree.children), set(), set()

    def follow(node, overruled, steps):
        if node >= inner or steps == model.depth:
            return candidates.update(tree.classes(node))
        evaluated.add(node)
        follow(tree.children[node, int(scores[node] > 0)], overruled, steps + 1)
        if (overruled := overruled + abs(scores[node])) < model.slack:
            follow(tree.children[node, int(scores[node] <= 0)], overruled, steps + 1)

    follow(0, 0, 0)
    contest = len(candidates) if len(candidates) > 1 else 0
    return max(candidates, key=lambda c: scores[inner + c]), len(evaluated) + contest


@pytest.mark.parametrize("model", [TreeClassifier(), RelaxedClassifier()], ids=repr)
def test_scikit_learns_own_checks(model):
    check_estimator(model, on_skip=None)


@kinds
@pytest.mark.parametrize("width", [5, 64, 131])  # under, at and past the 64 lanes of the dot product
def test_the_traversal_equals_enumerating_paths(families, kind, width):
    x, y, test, _ = families(width=width, spread=3 / width**0.5)
    model = kind().fit(x, y)
    for depth, slack in (None, 0), (0, 0), (2, 0), (2, 1), (None, 1.5), (None, np.inf):
        model.set_params(depth=depth, slack=slack)
        expected = np.array([enumerate_paths(model, row) for row in test[:40]])
        np.testing.assert_array_equal([model.predict(test[:40]), model.evaluations(test[:40])], expected.T)


@kinds
def test_descending_is_cheaper_and_nearly_as_accurate(families, kind):
    x, y, test, truth = families(count=12, size=10, width=48, spread=0.5)
    model = kind(depth=0).fit(x, y)
    flat = model.score(test, truth)
    assert flat > 0.6 and (model.evaluations(test) == 120).all()
    model.set_params(depth=None, slack=1)
    assert model.score(test, truth) > 0.95 * flat
    assert model.evaluations(test).mean() < 20


@kinds
def test_tune_meets_the_accuracy_or_falls_back_to_flat(families, kind):
    x, y, test, truth = families(count=12, size=10, width=48, spread=0.5)
    model = kind(depth=0).fit(x, y)
    flat = model.score(test, truth)
    assert model.tune(test, truth, 0.01).score(test, truth) >= 0.99 * flat
    assert model.evaluations(test).mean() < 30
    model.bias_[0] += 1000  # a root that is wrong half the time
    assert model.tune(test, truth).depth == 0 and model.score(test, truth) == flat


@kinds
def test_linear_and_opaque_plugins_agree(families, kind):
    x, y, test, _ = families(count=3, size=4)
    compiled, opaque = (kind(estimator=node).fit(x, y) for node in (RidgeClassifier(), Recorder()))
    assert compiled.models_ is None and opaque.weight_ is None
    for depth, slack in (None, 0), (2, 0), (3, 0.5), (None, 1):
        for model in compiled, opaque:
            model.set_params(depth=depth, slack=slack)
        np.testing.assert_array_equal(compiled.predict(test), opaque.predict(test))
        np.testing.assert_array_equal(compiled.evaluations(test), opaque.evaluations(test))


@pytest.mark.parametrize("node", [SVC(), GaussianNB(), make_pipeline(RidgeClassifier())], ids=repr)
def test_depth_zero_is_one_against_the_rest(families, node):
    x, y, test, _ = families(count=2, size=3)
    expected = OneVsRestClassifier(node).fit(x, y).predict(test)
    np.testing.assert_array_equal(TreeClassifier(estimator=node, depth=0).fit(x, y).predict(test), expected)


def test_kernel_nodes_separate_rings():
    x, y = make_circles(200, noise=0.05, factor=0.4, random_state=0)
    x, y = np.vstack([x, x + 5]), np.append(y, y + 2)
    for model in TreeClassifier(estimator=SVC(gamma=1)), RelaxedClassifier(estimator=SVC(gamma=1)):
        assert model.fit(x[::2], y[::2]).score(x[1::2], y[1::2]) > 0.98


def test_inner_nodes_train_on_a_fraction(families):
    x, y, test, truth = families(count=2, size=3, samples=30)
    models = TreeClassifier(estimator=Recorder(), train_fraction=0.1).fit(x, y).models_
    assert [len(model.seen_[1]) for model in (models[0], models[-1])] == [18, 180]
    full, thin = (TreeClassifier(train_fraction=fraction).fit(x, y) for fraction in (1, 0.1))
    np.testing.assert_array_equal(full.weight_[5:], thin.weight_[5:])
    assert not np.allclose(full.weight_[:5], thin.weight_[:5], atol=0.01)
    assert thin.score(test, truth) > 0.5


def test_a_supplied_confusion_decides_the_tree(families):
    x, y, _, _ = families(count=2, size=2)  # the data pair 0 with 2
    model = TreeClassifier().fit(x, y, confusion=np.kron(np.eye(2), np.ones((2, 2))))
    parents = model.taxonomy().parents
    assert parents[0] == parents[1] != parents[2] == parents[3]
    with pytest.raises(ValueError, match="4 classes"):
        model.fit(x, y, confusion=np.eye(3))


@pytest.mark.parametrize("width", [4, 40])
def test_the_relaxed_cut_is_the_normalised_cut(width):
    means = np.random.default_rng(0).normal(size=(15, width))
    unit = means - means.mean(0)
    unit /= np.linalg.norm(unit, axis=1, keepdims=True)
    affinity = 1 + unit @ unit.T
    root = affinity.sum(1) ** 0.5
    second = np.linalg.eigh(affinity / root / root[:, None])[1][:, -2]
    assert abs(np.corrcoef(second * root, unit @ cut_direction(means))[0, 1]) > 0.9999


def test_overlap_sharing_and_the_cap(families):
    x, y, test, _ = families(count=1, size=24, width=6, spread=2)
    disjoint, relaxed = (RelaxedClassifier(alpha, max_growth=np.inf).fit(x, y) for alpha in (1, 0.2))
    assert len(disjoint.hierarchy_.children) == 23
    tree = relaxed.hierarchy_
    tree.check(24)
    sets = [frozenset(tree.classes(node)) for node in range(len(tree.spans))]
    assert all(sets[left] | sets[right] == sets[node] for node, (left, right) in enumerate(tree.children))
    assert any(sets[left] & sets[right] for left, right in tree.children)
    assert len(set(sets)) == len(sets) and np.bincount(tree.children.ravel()).max() > 1
    assert relaxed.evaluations(test).mean() > disjoint.evaluations(test).mean()
    capped = RelaxedClassifier(0.2, max_growth=2).fit(x, y).hierarchy_
    held = np.diff(capped.spans[len(capped.children) :]).sum()
    assert 24 < held <= 48 and len(capped.children) < 48 < len(tree.children)


def test_nodes_leave_shared_classes_out(families):
    x, y, _, _ = families(count=1, size=7, spread=0.8)
    model = RelaxedClassifier(0.3, estimator=Recorder()).fit(x, y)
    left, right = (set(model.hierarchy_.classes(child)) for child in model.hierarchy_.children[0])
    rows, sides = model.models_[0].seen_
    classes = y[(rows[:, None] == x).all(2).argmax(1)]
    assert left & right
    assert (set(classes[sides == 0]), set(classes[sides == 1])) == (left - right, right - left)


@kinds
@pytest.mark.parametrize("node", [None, SVC()])
def test_one_class(kind, node):
    model = kind(estimator=node).fit(np.eye(3), ["only"] * 3)
    assert model.predict(np.ones((2, 3))).tolist() == ["only"] * 2
    assert model.evaluations(np.ones((1, 3))) == 0


@kinds
@pytest.mark.parametrize("count", [1, 2, 3, 12])
def test_one_sample_a_class(kind, count):
    x = np.random.default_rng(0).normal(size=(count, 16))
    assert kind().fit(x, np.arange(count)).predict(x).tolist() == list(range(count))


@kinds
def test_a_class_with_one_sample_among_others(families, kind):
    x, y, _, _ = families()
    lone = np.full((1, 24), 3.0)
    assert kind().fit(np.vstack([x, lone]), np.append(y, 99)).predict(lone + 0.1) == 99


@kinds
def test_classes_that_cannot_be_told_apart(kind):
    model = kind().fit(np.ones((12, 4)), np.arange(12) % 4)
    assert np.isfinite(model.weight_).all() and model.predict(np.ones((1, 4)))[0] in range(4)


@kinds
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_features_must_be_finite(families, kind, value):
    x, y, test, _ = families(count=2, size=2)
    model = kind().fit(x, y)
    x[3, 5] = test[-1, -1] = value
    for call in partial(kind().fit, x, y), partial(model.predict, test):
        with pytest.raises(ValueError, match=r"NaN|infinity"):
            call()


def test_tensors_strides_and_empty_batches(families):
    x, y, test, _ = families()
    expected = TreeClassifier().fit(x, y).predict(test)
    model = TreeClassifier().fit(torch.tensor(x, requires_grad=True), torch.tensor(y))
    for same in torch.tensor(test), np.asfortranarray(test), test.astype(np.float64), test.tolist():
        np.testing.assert_array_equal(model.predict(same), expected)
    assert (model.predict(torch.tensor(test).bfloat16()) == expected).mean() > 0.95
    assert model.predict(test[:0]).shape == (0,)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (TreeClassifier(depth=-1), "depth"),
        (TreeClassifier(depth=1.5), "depth"),
        (TreeClassifier(slack=np.nan), "slack"),
        (TreeClassifier(train_fraction=0), "train_fraction"),
        (TreeClassifier(train_fraction=np.nan), "train_fraction"),
        (TreeClassifier(estimator=SVC(kernel="precomputed")), "precomputed"),
        (RelaxedClassifier(1.5), "alpha"),
        (RelaxedClassifier(max_growth=0.5), "max_growth"),
    ],
)
def test_bad_parameters(model, message):
    with pytest.raises(ValueError, match=message):
        model.fit(np.eye(4), [0, 0, 1, 1])


@kinds
@pytest.mark.parametrize("node", [None, RidgeClassifier(), SVC(C=3)], ids=repr)
def test_save_and_load(families, tmp_path, kind, node):
    x, y, test, _ = families(count=2, size=2)
    model = kind(estimator=node, slack=0.5).fit(x, np.array(["007", "NA", "=A1", "Pica"], object)[y])
    model.save(tmp_path / "model.skops")
    loaded = type(model).load(tmp_path / "model.skops")
    assert repr(clone(loaded)) == repr(model)
    np.testing.assert_array_equal(loaded.predict(test), model.predict(test))
    np.testing.assert_array_equal(loaded.evaluations(test), model.evaluations(test))
    assert all(
        name.endswith((".npy", ".json")) for name in zipfile.ZipFile(tmp_path / "model.skops").namelist()
    )


def test_load_refuses_what_it_cannot_rely_on(families, tmp_path, monkeypatch):
    x, y, _, _ = families(count=2, size=2)
    path, model = tmp_path / "model.skops", TreeClassifier().fit(x, y)

    def refused(message, kind=TreeClassifier):
        with pytest.raises((ValueError, TypeError), match=message):
            kind.load(path)

    path.write_text("path,label\n")
    refused("not a saved TreeClassifier")
    require("skops.io", "cli").dump(SVC(), path)
    refused("not a saved TreeClassifier")
    model.save(path)
    refused("use TreeClassifier.load", RelaxedClassifier)
    with monkeypatch.context() as older:
        older.setattr(base, "VERSION", 0)
        refused("upgrade hrnfast")
    model.weight_ = model.weight_[:-1]
    model.save(path)
    refused("damaged")
    model.hierarchy_.children[0, 0] = 1000
    model.save(path)
    refused("do not exist")
    TreeClassifier(estimator=Recorder()).fit(x, y).save(path)
    refused("Untrusted")


@pytest.mark.filterwarnings("error:The number of unique classes")
def test_many_classes_with_few_samples_are_no_regression():
    labels = np.arange(40) % 30
    assert len(TreeClassifier().fit(np.random.default_rng(0).normal(size=(40, 5)), labels).classes_) == 30
