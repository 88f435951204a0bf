"""Relabelling, holding out and refining."""

import pytest
import torch

from hrnfast.training import Examples, holdout
from hrnfast.training.prototypes import Prototypes
from tests.training.samples import TREE, blobs


@pytest.mark.parametrize(("share", "left"), [(0.3, 4200), (0.5, 3000), (0.7, 1800), (0.9, 600)])
def test_relabelling_cub_leaves_as_many_species_labels_as_the_paper(data, share, left):
    assert Examples.read(data / "cub/train.csv").relabel(share).fine.sum() == left


def test_relabelling_keeps_the_first_of_each_class_and_gives_the_rest_their_parent():
    family, order = TREE.index("family0"), TREE.index("order0")
    examples = Examples(TREE, [0, 1, 0, family, 0, 1, order, family, 2], torch.zeros(9, 1))
    assert examples.relabel(0.5).target.tolist() == [0, 1, 0, family, family, family, order, family, 2]


def test_folds_are_disjoint_and_never_take_a_classes_last_label():
    examples = blobs((1, 2, 3, 30, 30, 30, 30, 30)).relabel(0.5)
    folds = holdout.folds(examples, seed=0)
    assert len(torch.cat(folds).unique()) == len(torch.cat(folds)) > 140
    for rows in folds:
        assert set(holdout.split(examples, rows)[0].target.tolist()) == set(examples.target.tolist())
    assert len(holdout.folds(blobs((300,) * 8), seed=0)) == 1


def test_refinement_recovers_classes_of_very_unequal_size():
    truth = blobs((200, 20) * 4, noise=0.7)
    examples = truth.relabel(0.9)
    guesses = Prototypes(examples.inputs, examples.target, TREE)
    best = guesses.nodes.gather(1, guesses.shares.argmax(1, keepdim=True))[:, 0]
    assert torch.equal(best[examples.fine], truth.target[examples.fine])
    assert (best == truth.target).float().mean() > 0.95  # an even split would get at most 59%
    possible = guesses.shares > 0
    assert (TREE.parents[guesses.nodes] == TREE.parents[truth.target][:, None])[possible].all()


def test_a_label_with_no_labelled_class_under_it_stays_coarse():
    examples = blobs().relabel(0.5)
    examples = examples.subset(examples.target > 1)
    guesses = Prototypes(examples.inputs, examples.target, TREE)
    family = TREE.index("family0")
    assert (guesses.nodes[examples.target == family] == family).all()
    torch.testing.assert_close(guesses.shares.sum(1), torch.ones(len(examples)))
