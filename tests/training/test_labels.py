"""Relabelling, holding out and refining."""

import pytest
import torch

from hrnfast import Taxonomy
from hrnfast.metrics import score
from hrnfast.training import Examples, holdout, prototypes, train
from hrnfast.training.prototypes import Prototypes
from tests.training.samples import TREE, blobs


@pytest.mark.parametrize(("share", "left"), [(0.3, 4200), (0.5, 3000), (0.7, 1800), (0.9, 600)])
def test_relabelling_cub_leaves_as_many_species_labels_as_the_paper(data, share, left):
    assert Examples.read(data / "cub/train.csv").relabel(share).fine.sum() == left


def test_relabelling_keeps_the_first_of_each_class_and_gives_the_rest_their_parent():
    family, order = TREE.index("family0"), TREE.index("order0")
    examples = Examples(TREE, [0, 1, 0, family, 0, 1, order, family, 2], torch.zeros(9, 1))
    assert examples.relabel(0.5).target.tolist() == [0, 1, 0, family, family, family, order, family, 2]


def test_folds_are_disjoint_and_leave_every_class_a_label_if_all_have_one():
    examples = blobs((1, 2, 3, 30, 30, 30, 30, 30)).relabel(0.5)
    folds = holdout.folds(examples, seed=0)
    assert len(torch.cat(folds).unique()) == len(torch.cat(folds)) > 140
    for rows in folds:
        assert set(holdout.split(examples, rows)[0].target.tolist()) == set(examples.target.tolist())
    assert len(holdout.folds(blobs((300,) * 8), seed=0)) == 1


@pytest.mark.parametrize(
    ("sizes", "held"),
    [
        ((0, 0, 1, 1, 9, 9, 9, 9), 2),
        ((0, 0, 0, 1, 9, 9, 9, 9), 1),
        ((0, 0, 1, 1, 1, 1, 9, 9), 1),  # 2 of 22 labels are owed, and 18 others are held out
        ((0, 1, 1, 1, 1, 1, 1, 1), 0),  # a gallery of one picture each says nothing about new ones
    ],
)
def test_folds_take_single_labels_to_stand_for_the_classes_that_have_none(sizes, held):
    examples = blobs(sizes)
    rows = torch.cat([torch.zeros(0).long(), *holdout.folds(examples, seed=0)])
    assert (torch.tensor(sizes)[examples.target[rows]] == 1).sum() == held


def test_a_requested_accuracy_holds_when_many_classes_have_no_label():
    tree = Taxonomy.from_paths([(f"genus{i // 5}", f"species{i}") for i in range(400)])
    generator = torch.Generator().manual_seed(0)
    centres = torch.randn(80, 32, generator=generator).repeat_interleave(5, 0)
    centres += 0.5 * torch.randn(400, 32, generator=generator)
    target = torch.multinomial(1 / torch.arange(1.0, 401), 4400, True, generator=generator) * 7 % 400
    samples = Examples(tree, target, centres[target] + 0.1 * torch.randn(4400, 32, generator=generator))
    known, new = samples.subset(torch.arange(400)), samples.subset(torch.arange(400, 4400))
    assert (~torch.isin(new.target, known.target)).float().mean() > 0.2
    model = train(known, epochs=10, lr=0.01, progress=False, model_options={"level_width": 64})
    decoder = model.decoder(accuracy=0.95)
    figures = score(model(new.inputs), new.target, tree, "hrn", decoder.temperature, decoder.threshold)
    assert figures["correct"] > 0.92 and figures["specificity"] > 0.5


def test_guesses_do_not_depend_on_the_chunks_or_the_numbering(monkeypatch):
    order = torch.randperm(120, generator=torch.Generator().manual_seed(0)).tolist()
    tree = Taxonomy.from_paths([(f"o{i // 40}", f"f{i // 4}", f"s{i}") for i in order])
    target = torch.arange(960) % 120
    features = torch.randn(120, 16, generator=torch.manual_seed(0))[target] + 0.3 * torch.randn(960, 16)
    target[240:] = tree.parents[target[240:]]
    target[900:] = tree.parents[target[900:]]

    def shares():
        guesses = Prototypes(features, target, tree)
        return torch.zeros(960, len(tree)).scatter_add_(1, guesses.nodes, guesses.shares)

    whole = shares()
    assert (whole.argmax(1) == torch.arange(960) % 120).float().mean() > 0.98
    monkeypatch.setattr(prototypes, "CHUNK", 240 * 120)  # which still gauges on every labelled sample
    torch.testing.assert_close(shares(), whole, rtol=0, atol=1e-4)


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


@pytest.mark.parametrize(("order", "warns"), [("AVES", True), ("Aves.", True), ("Aves", False)])
def test_a_second_spelling_of_a_label_is_pointed_out(tmp_path, caplog, order, warns):
    (file := tmp_path / "labels.csv").write_text(f"order,species\nAves,a\n{order},b\n")
    Examples.read(file, features=torch.zeros(2, 3))
    assert (f"'Aves' and '{order}' count as two taxa" in caplog.text) == warns
