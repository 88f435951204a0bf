import math
from itertools import permutations

import pytest
import torch

from hrnfast import Taxonomy
from hrnfast.models.methods import CNNRNN, beam
from hrnfast.models.methods.beam import beam_search
from tests.methods import direct

TREE = Taxonomy.from_parents([3, 3, -1, -1])
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def sharp_model(taxonomy=TREE, seed=0, **options):
    """Untrained, with weights large enough that images and prefixes matter."""
    torch.manual_seed(seed)
    model = CNNRNN(taxonomy, 6, embedding=8, hidden=5, **options).double().eval()
    for parameter in model.parameters():
        parameter.data *= 2
    return model.requires_grad_(False)


def path_log_prob(model, features, path):
    """The paper's equations, one label at a time."""
    rnn, gate = model.rnn, model.rnn.gate
    image, r, w, total = model.project(features), torch.zeros(5).to(features), rnn.first[0], 0
    for step, label in enumerate([*path, rnn.end]):
        g, i, f, o = (rnn.recurrent.weight @ r + rnn.input(w)).chunk(4)
        r = gate(f) * r + gate(i) * g.relu()
        scores = (rnn.project(gate(o) * r) + image).relu() @ rnn.embedding.T
        scores[:, list(path[:step])] = -math.inf
        total, w = total + scores.log_softmax(1)[:, label], rnn.embedding[label]
    return total


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("keep", "shortest"), [(1, 0), (4, 0), (3, 2)])
@pytest.mark.parametrize(("closed", "gates"), [(False, "sigmoid"), (True, "sigmoid"), (False, "relu")])
def test_a_wide_beam_equals_exhaustive_search(closed, gates, keep, shortest, device):
    model = sharp_model(closed=closed, gates=gates, beam=60).to(device)
    features = torch.randn(40, 6).double().to(device)
    paths = [path for length in range(shortest, 5) for path in permutations(range(4), length)]
    if closed:
        paths = [path for path in paths if all(3 in path[:k] for k, label in enumerate(path) if label < 2)]
    log_prob, best = torch.stack([path_log_prob(model, features, path) for path in paths], 1).topk(keep)
    found = model.search(features, keep, shortest)
    torch.testing.assert_close(found.log_prob, log_prob)
    padded = torch.tensor([[*path, *[-1] * (4 - len(path))] for path in paths], device=device)
    assert torch.equal(found.labels, padded[best])
    assert len(best.unique()) > 2
    alone = [model.search(row, keep, shortest) for row in features[:8].split(1)]
    torch.testing.assert_close([torch.cat(field) for field in zip(*alone)], [field[:8] for field in found])


@pytest.mark.parametrize("width", [1, 2, 5])
def test_a_narrow_beam_equals_one_that_shares_nothing(width):
    rnn = sharp_model(Taxonomy.from_parents([-1] * 12)).rnn
    images = torch.randn(50, 8).double()
    labels, log_prob = direct.batched_beam_search(rnn, images, width, 6)
    found = beam_search(rnn, images, width, 1, 0, 6)
    assert torch.equal(found.labels[:, 0], labels)
    torch.testing.assert_close(found.log_prob[:, 0], log_prob)
    alone = [beam_search(rnn, row, width, 1, 0, 6).labels[:, 0] for row in images.split(1)]
    assert torch.equal(torch.cat(alone), labels)


@pytest.mark.parametrize("rows", [1, 3])
def test_the_search_stops_once_no_live_path_can_win(rows, monkeypatch):
    model = sharp_model(closed=False)
    model.rnn.embedding[-1] = 10
    monkeypatch.setattr(beam, "_extend", None)
    model.project[1].bias += 10
    assert model.search(torch.zeros(rows, 6).double()).labels.eq(-1).all()


def test_searching_under_autocast_leaves_the_weights_their_gradients():
    model, features = CNNRNN(TREE, 6, embedding=8, hidden=5), torch.randn(3, 6)
    with torch.autocast("cpu"):
        model.search(features, shortest=1)
        model.loss(features, torch.tensor([0, 1, 2])).backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_labels_are_learnt_by_falling_frequency_with_parents_first():
    model, features = sharp_model(), torch.randn(3, 6).double()
    target = torch.tensor([[1, 2], [1, 0], [1, -1]])
    model.prepare(None, target)
    assert model.order.tolist() == [3, 1, 2, 0]
    assert model.longest == 3
    paths = [(3, 1, 2), (3, 1, 0), (3, 1)]
    expected = -sum(path_log_prob(model, row[None], path) for row, path in zip(features, paths)) / 3
    torch.testing.assert_close(model.loss(features, target), expected[0])


@pytest.mark.parametrize("closed", [False, True])
def test_probabilities_recover_the_frequencies_of_dependent_labels(closed):
    torch.manual_seed(0)
    model = CNNRNN(TREE, 1, embedding=16, hidden=16, dropout=0, closed=closed)
    target = torch.tensor([[0, 1]] * 5 + [[0, 2]] * 2 + [[2, -1]] * 3)
    features = torch.zeros(10, 1)
    model.prepare(features, target)
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(120):
        optimizer.zero_grad()
        model.loss(features, target).backward()
        optimizer.step()
    chosen, probability = model.eval().label_set(features[:1])
    assert chosen[0].tolist() == [True, True, False, True]
    assert probability[0].tolist() == pytest.approx([0.7, 0.5, 0.5, 0.7], abs=0.03)


def test_neighbours_are_by_cosine_and_never_the_label_itself():
    model = sharp_model()
    model.rnn.embedding[2] = 3 * model.rnn.embedding[0]
    similarity, nodes = model.neighbours(range(4), 10)
    assert nodes.shape == (4, 3)
    assert (nodes[0, 0], nodes[2, 0], similarity[0, 0].item()) == (2, 0, pytest.approx(1))
