"""Seeded output layers, and what the oracle makes of them."""

import math

import torch
import torch.nn.functional as F

from hrnfast import TreeHead, linear_tree_loss
from tests.oracle import Oracle


def random_head(tax, kind, rows, width=5, seed=0, removed=0.0, dtype=torch.float64, device="cpu", **options):
    """A head with scores of about unit size, features for it, and labels at any depth."""
    torch.manual_seed(seed)
    head = TreeHead(width, tax, kind, dtype=torch.float64, **options)
    with torch.no_grad():
        head.weight.normal_(std=width**-0.5)
        if head.bias is not None:
            head.bias.normal_().masked_fill_(torch.rand(head.out_features) < removed, -math.inf)
    features = torch.randn(rows, width).to(device, dtype).requires_grad_()
    return head.to(device, dtype), features, torch.randint(len(tax), (rows,)).to(device)


def assert_near(actual, expected, tolerance):
    """Infinities must agree; the rest is compared by norm, as rounding in a matrix product should be."""
    actual, expected = actual.detach().to_dense().cpu().double(), expected.detach().cpu().double()
    finite = expected.isfinite()
    torch.testing.assert_close(actual[~finite], expected[~finite], equal_nan=True)
    assert (actual - expected)[finite].norm() <= tolerance * (expected[finite].norm() + 0.01)


def assert_matches_oracle(head, features, target, tolerance, node_weight=None, **options):
    """The loss, and its gradients under a random upstream gradient."""
    inputs = [tensor for tensor in (features, head.weight, head.bias) if tensor is not None]
    layer = features, head.weight, head.bias, target, head.taxonomy, head.kind
    loss = linear_tree_loss(*layer, node_weight=node_weight, sparse=head.sparse, **options)
    assert loss.dtype == torch.promote_types(features.dtype, torch.float32)

    exact = [tensor.detach().cpu().double().requires_grad_() for tensor in inputs]
    oracle = Oracle(F.linear(*exact), head.taxonomy.to("cpu"), head.kind)
    expected = oracle.loss(target.cpu(), node_weight, **options)
    assert_near(loss, expected, tolerance)
    upstream = torch.randn_like(expected)
    actual = torch.autograd.grad(loss, inputs, upstream.to(loss))
    for ours, theirs in zip(actual, torch.autograd.grad(expected, exact, upstream)):
        assert_near(ours, theirs, tolerance)
