import pytest
import torch

from hrnfast.models.methods import CapsNet, MLCapsNet, routing
from hrnfast.models.methods.capsules import PixelDecoder, lengths
from hrnfast.taxonomy.builtin import builtin
from tests.methods import direct

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("reference", [direct.route_by_sums, direct.route_by_products])
@pytest.mark.parametrize(("sizes", "rounds"), [([4], 1), ([1, 3, 7], 2), ([2, 5], 3)])
def test_routing_equals_the_form_with_votes(reference, sizes, rounds, device):
    torch.manual_seed(0)
    options = {"dtype": torch.float64, "device": device, "requires_grad": True}
    u, weight = torch.randn(5, 9, 4, **options), torch.randn(9, sum(sizes), 6, 4, **options)
    ours = routing.route(u.mT, weight.permute(1, 2, 3, 0), sizes, rounds)
    theirs = reference(u, weight.split(sizes, 1), rounds)
    torch.testing.assert_close(ours, theirs)
    upstream = torch.randn_like(theirs)
    torch.testing.assert_close(*(torch.autograd.grad(out, [u, weight], upstream) for out in (ours, theirs)))


@pytest.mark.parametrize("vector_bytes", [16, 32, 64])
# One row and part of a vector; a remainder of every block of rows; more rows than are packed at once.
@pytest.mark.parametrize(("batch", "inputs"), [(1, 5), (5, 48), (131, 21)])
def test_native_routing_is_as_close_to_the_truth_as_float32_gets(monkeypatch, batch, inputs, vector_bytes):
    monkeypatch.setattr(routing, "VECTOR_BYTES", vector_bytes)
    monkeypatch.delattr(routing, "_contract")
    torch.manual_seed(0)
    u, weight = (
        torch.randn(batch, inputs, 8, requires_grad=True),
        (0.1 * torch.randn(inputs, 6, 16, 8)).requires_grad_(),
    )
    ours = routing.route(u.mT, weight.permute(1, 2, 3, 0), [1, 2, 3], 3)
    truth = direct.route_by_sums(u.double(), weight.double().split([1, 2, 3], 1), 3).float()
    torch.testing.assert_close(ours, truth)
    upstream = torch.randn_like(truth)
    gradients = (torch.autograd.grad(out, [u, weight], upstream) for out in (ours, truth))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_native_routing_has_a_second_derivative():
    torch.manual_seed(0)
    u, weight = torch.randn(3, 5, 8, requires_grad=True), (0.1 * torch.randn(5, 4, 16, 8)).requires_grad_()

    def penalty_gradients(capsules):
        (slope,) = torch.autograd.grad(capsules.sum(), u, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [u, weight])

    ours = penalty_gradients(routing.route(u.mT, weight.permute(1, 2, 3, 0), [4], 3))
    torch.testing.assert_close(
        ours, penalty_gradients(direct.route_by_sums(u, [weight], 3)), atol=1e-4, rtol=1e-4
    )


def test_squash_keeps_the_direction_and_is_smooth_at_zero():
    torch.testing.assert_close(routing.squash(torch.tensor([3.0, 4.0])), torch.tensor([0.6, 0.8]) * 25 / 26)
    zero = torch.zeros(2, requires_grad=True)
    assert torch.autograd.grad(routing.squash(zero).sum(), zero)[0].tolist() == [0, 0]


def test_the_decoder_sees_only_the_longest_allowed_capsule():
    capsules = (torch.tensor([0.2, 0.1, 0.05])[:, None] * torch.ones(3, 3, 16)).requires_grad_()
    allowed = torch.tensor([[True, True, True], [False, True, True], [False, False, False]])
    PixelDecoder(3, (1, 4, 4))(capsules, allowed).sum().backward()
    assert capsules.grad.any(2).int().tolist() == [[1, 0, 0], [0, 1, 0], [0, 0, 0]]


def test_ml_capsnet_weighs_its_margins_and_the_reconstruction():
    taxonomy = builtin("fashion-mnist")
    model = MLCapsNet(taxonomy, (1, 8, 8), channels=[8]).eval()
    pixels = torch.rand(1, 1, 8, 8)
    capsules, path = model.capsules(pixels), list(taxonomy.lineage(6))
    weights, margin = [16 / 36, 12 / 36, 8 / 36], 0
    for node, length in enumerate(lengths(capsules)[0].tolist()):
        miss = max(0, 0.9 - length) ** 2 if node in path else 0.5 * max(0, length - 0.1) ** 2
        margin += weights[taxonomy.depths[node]] * miss
    true = torch.isin(torch.arange(18), torch.tensor(path))[None]
    error = (model._paint(capsules, true) - pixels).square().sum().item()
    assert model.loss(pixels, torch.tensor([6])).item() == pytest.approx(
        0.0005 * error + 0.9995 * margin, 1e-5
    )
    assert model.reconstruct(pixels).shape == pixels.shape


def test_capsnet_has_the_papers_size():
    model = CapsNet(builtin("mnist"), (1, 28, 28))
    assert model.routing.weight.shape == (10, 16, 8, 1152)
    assert sum(parameter.numel() for parameter in model.parameters()) == 8_215_568
    with pytest.raises(ValueError, match="17 pixels"):
        CapsNet(builtin("mnist"), (1, 16, 16))
