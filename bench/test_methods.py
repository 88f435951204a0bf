"""C-HMCNN's loss, capsule routing and beam search beside their direct forms in torch."""

from functools import cache

import pytest
import torch

from bench import methods_tabular
from bench.trees import tree
from hrnfast import Taxonomy
from hrnfast.metrics.membership import membership
from hrnfast.models.methods.beam import beam_search
from hrnfast.models.methods.c_hmcnn import max_constraint_loss
from hrnfast.models.methods.routing import route, squash
from hrnfast.training import Examples, train
from tests.methods import direct

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
# Primary capsules, classes of each level, and rounds.
CAPSULES = {
    "ml-capsnet-fashion": (256, [2, 6, 10], 2),
    "ml-capsnet-cifar100": (256, [8, 20, 100], 2),
    "capsnet-mnist": (1152, [10], 3),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "batch", "labels"), [("inat21", 256, 1), ("inat21", 256, 5), ("cub", 64, 1)]
)
def test_max_constraint_loss(race, name, batch, labels, device):
    torch.manual_seed(0)
    taxonomy = tree(name).to(device)
    logits = torch.randn(batch, len(taxonomy), device=device, requires_grad=True)
    target = torch.randint(len(taxonomy.leaves), (batch, labels), device=device)
    # The baseline is handed its closed targets; ours closes them on the clock.
    member, scatter_loss = membership(target, taxonomy)[0], direct.scatter_loss(taxonomy)

    def ours():
        return torch.autograd.grad(max_constraint_loss(logits, target, taxonomy), logits)

    def scatter():
        return torch.autograd.grad(scatter_loss(logits, member), logits)

    torch.testing.assert_close(ours()[0] * logits.numel(), scatter()[0] * logits.numel())
    race(ours, {"scatter_reduce": scatter}, device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("backward", [True, False], ids=["train", "predict"])
@pytest.mark.parametrize("batch", [32, 128])
@pytest.mark.parametrize("name", CAPSULES)
def test_routing(race, name, batch, backward, device):
    inputs, sizes, rounds = CAPSULES[name]
    u = squash(torch.randn(batch, inputs, 8, device=device)).requires_grad_(backward)
    weights = [
        (0.1 * torch.randn(inputs, size, 16, 8, device=device)).requires_grad_(backward) for size in sizes
    ]
    joined = torch.cat(weights, 1).permute(1, 2, 3, 0).contiguous().detach().requires_grad_(backward)

    def timed(call, *leaves):
        return (lambda: torch.autograd.grad(call().sum(), leaves)) if backward else call

    race(
        timed(lambda: route(u.mT, joined, sizes, rounds), u, joined),
        {
            "votes, sums": timed(lambda: direct.route_by_sums(u, weights, rounds), u, *weights),
            "votes, products": timed(lambda: direct.route_by_products(u, weights, rounds), u, *weights),
        },
        device,
        rounds=5,
    )


@cache
def trained(name, device):
    """A briefly trained CNN-RNN, since an untrained one ends every path at once; and inputs new to it."""
    if name == "enron":
        examples, test = methods_tabular.read(name)
        inputs = test.inputs
    else:  # 1 to 5 of 1,000 tags with Zipf frequencies; the features are their noisy sum
        torch.manual_seed(0)
        target = torch.multinomial(1 / torch.arange(1.0, 1001).expand(2512, -1), 5)
        target[torch.arange(5) > torch.randint(5, (2512, 1))] = -1
        vectors = torch.cat([torch.randn(1000, 128), torch.zeros(1, 128)])
        features = vectors[target].sum(1) + torch.randn(2512, 128)
        examples = Examples(Taxonomy.from_parents([-1] * 1000), target[512:], features[512:])
        inputs = features[:512]
    model = train(examples, model="cnn-rnn", epochs=6, lr=3e-3, device=device, progress=False).to(device)
    return model, model._image(inputs.to(device)).detach()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("batch", [1, 64, 512])
@pytest.mark.parametrize("name", ["enron", "synthetic-1000-tags"])
def test_beam_search(race, request, name, batch, device):
    if name == "enron":
        request.getfixturevalue("data")
    model, images = trained(name, device)
    batches, longest = images[: 8 * batch].split(batch), int(model.longest)

    def ours():
        return [beam_search(model.rnn, part, 5, 1, 0, longest) for part in batches]

    def unshared():
        return [direct.batched_beam_search(model.rnn, part, 5, longest) for part in batches]

    found = ours()
    torch.testing.assert_close(found[0].log_prob[:, 0], unshared()[0][1], atol=1e-3, rtol=0)
    labels = torch.cat([paths.labels for paths in found]).ge(0).sum((1, 2)).float().mean().item()
    race(ours, {"batched, unshared": unshared}, device, rounds=5, calls=len(batches), labels=round(labels, 1))
