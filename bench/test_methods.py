"""C-HMCNN's loss, capsule routing and beam search beside their direct forms in torch."""

import pytest
import torch

from bench.trees import tree
from hrnfast.models.methods.c_hmcnn import max_constraint_loss
from hrnfast.models.methods.levels import membership
from hrnfast.models.methods.routing import route, squash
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
