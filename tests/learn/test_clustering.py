import numpy as np
import pytest
import torch

import hrnfast
from hrnfast import Taxonomy, learn_taxonomy
from hrnfast.taxonomy.learn import discriminant

methods = pytest.mark.parametrize("method", ["spectral", "greedy"])


def groups(taxonomy):
    """The set of classes under each inner node."""
    found = {}
    for leaf in taxonomy.leaves.tolist():
        for node in taxonomy.lineage(leaf)[:-1]:
            found.setdefault(node, set()).add(leaf)
    return {frozenset(classes) for classes in found.values()}


def blocks(sizes, leak=0.0):
    rng = np.random.default_rng(0)
    block = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    confusion = rng.uniform(1, 2, (len(block),) * 2) * np.where(block == block[:, None], 1, leak)
    expected = {frozenset(np.flatnonzero(block == b).tolist()) for b in range(len(sizes))}
    return confusion + 20 * np.eye(len(block)), expected


@methods
@pytest.mark.parametrize("leak", [0, 0.001])
@pytest.mark.parametrize("sizes", [(5, 5, 5, 5), (12, 2), (3, 9, 20), (150, 100, 70)])  # the last: Lanczos
def test_confused_classes_become_groups(method, sizes, leak):
    confusion, expected = blocks(sizes, leak)
    assert expected <= groups(learn_taxonomy(confusion, method=method))
    assert groups(learn_taxonomy(confusion, method=method, levels=[len(sizes)])) == expected


@methods
@pytest.mark.parametrize("confusion", [np.eye(64), np.zeros((64, 64)), np.ones((64, 64)), np.eye(300)])
def test_no_evidence_gives_a_balanced_tree(method, confusion):
    taxonomy = learn_taxonomy(confusion, method=method)
    assert taxonomy.depth == np.ceil(np.log2(len(confusion)))
    assert taxonomy.leaves.tolist() == list(range(len(confusion)))


@methods
@pytest.mark.parametrize("levels", [None, 1, 3, 10**9])
@pytest.mark.parametrize("count", [1, 2, 3])
def test_very_few_classes(method, levels, count):
    taxonomy = learn_taxonomy(np.eye(count), list("abc"[:count]), method, levels)
    assert [taxonomy.names[leaf] for leaf in taxonomy.leaves] == list("abc"[:count])


@methods
def test_levels_give_an_ordinary_taxonomy(method, tmp_path):
    taxonomy = learn_taxonomy(blocks((9, 9, 9), 0.01)[0], method=method, levels=3, rank="species")
    assert taxonomy.depths.bincount().tolist() == [3, 9, 27]
    assert taxonomy.ranks == ("level0", "level1", "species")
    taxonomy.save(tmp_path / "taxa.json")
    assert Taxonomy.load(tmp_path / "taxa.json") == taxonomy
    logits, target = torch.randn(4, 27), torch.arange(4)
    loss = hrnfast.tree_loss(logits, target, taxonomy, kind="flat")
    torch.testing.assert_close(loss, torch.nn.functional.cross_entropy(logits, target))


def test_counts_and_rates_give_one_tree():
    confusion = blocks((4, 6, 5), 0.05)[0]
    assert groups(learn_taxonomy(confusion * 2.0 ** np.arange(15)[:, None])) == groups(
        learn_taxonomy(confusion)
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"confusion": np.ones((2, 3))}, "square"),
        ({"confusion": -np.eye(3)}, "Negative"),
        ({"confusion": np.full((3, 3), np.nan)}, "NaN"),
        ({"names": ["a"]}, "1 names for 4 classes"),
        ({"method": "ward"}, "'spectral' or 'greedy'"),
        ({"levels": 0}, "at least 1"),
        ({"levels": [3, 2]}, "must rise"),
        ({"levels": [4]}, "must rise"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        learn_taxonomy(**{"confusion": np.eye(4), **arguments})


def test_too_many_classes_are_refused(monkeypatch):
    monkeypatch.setattr(discriminant, "MAX_CONFUSED", 3)
    with pytest.raises(ValueError, match="at most 3 classes"):
        learn_taxonomy(np.eye(4))
