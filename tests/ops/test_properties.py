"""Random trees against the oracle, on every backend."""

import math

import pytest
import torch

import hrnfast
from hrnfast import ops
from tests.ops.samples import close, every_kind, gradient, random_scores, random_tree
from tests.oracle import Oracle, paths_of

SEEDS = range(12)


def cases(kind, device, for_loss=False):
    """Rows on both sides of a vector's width; some removed nodes; both precisions."""
    for seed in SEEDS:
        torch.manual_seed(seed)
        tax = random_tree(seed, for_loss=for_loss)
        dtype = torch.float32 if seed % 5 < 2 else torch.float64
        scores = random_scores(tax, kind, [3, 19, 1][seed // 2 % 3], seed, 0.25 * (seed % 4 > 1), dtype=dtype)
        yield tax, scores.to(device).requires_grad_(), scores.double().requires_grad_()


def masks(tax, scores):
    shape = len(scores), len(tax.classes)
    return None, (torch.rand(shape[1]) < 0.7).to(scores.device), (torch.rand(shape) < 0.3).to(scores.device)


@every_kind
@pytest.mark.parametrize("name", ["marginals", "log_marginals"])
def test_marginals_and_their_gradients(device, kind, name):
    for tax, scores, exact in cases(kind, device):
        for allow in masks(tax, scores):
            expected = getattr(Oracle(exact, tax, kind, allow), name)
            actual = getattr(hrnfast, name)(scores, tax, kind, allow)
            close(actual, expected)
            close(getattr(hrnfast, name)(scores.detach(), tax, kind, allow), expected)
            upstream = torch.randn_like(expected) / math.sqrt(len(tax))
            close(gradient(actual, scores, upstream), gradient(expected, exact, upstream))


@every_kind
def test_a_parent_is_never_below_its_child(device, kind):
    for tax, scores, _ in cases(kind, device):
        for allow in masks(tax, scores):
            p = hrnfast.marginals(scores.detach() * 8, tax, kind, allow).cpu()
            assert (p <= torch.nn.functional.pad(p, (0, 1), value=1)[:, tax.parents]).all()


@every_kind
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_loss_and_its_gradient(device, kind, reduction):
    for tax, scores, exact in cases(kind, device, for_loss=True):
        target = torch.randint(len(tax), (len(scores),))
        weight = torch.rand(len(tax)) + 0.1
        ignored = int(target[0])
        for options in (
            {},
            {"weight": weight, "ignore_index": ignored},
            {"weight": weight, "label_smoothing": 0.2},
        ):
            expected = Oracle(exact, tax, kind).loss(target, reduction=reduction, **options)
            criterion = hrnfast.TreeLoss(tax, kind, reduction=reduction, **options).to(device)
            close(criterion(scores.detach(), target.to(device)), expected)
            for upstream in None, torch.randn_like(expected):
                actual = criterion(scores, target.to(device))
                close(actual, expected)
                truth = Oracle(exact, tax, kind).loss(target, reduction=reduction, **options)
                close(gradient(actual, scores, upstream), gradient(truth, exact, upstream))


@every_kind
def test_decode(device, kind):
    for tax, scores, exact in cases(kind, device):
        for allow in masks(tax, scores):
            oracle = Oracle(exact.detach() / 2, tax, kind, allow)
            for threshold in None, 0.02, 0.4, 0.9:
                actual = hrnfast.Decoder(tax, kind, threshold, temperature=2.0)(scores, allow)
                for field, expected in zip(actual, oracle.decode(threshold), strict=True):
                    close(field, expected)


@every_kind
def test_topk(device, kind):
    for tax, scores, exact in cases(kind, device):
        for allow in masks(tax, scores):
            oracle = Oracle(exact.detach(), tax, kind, allow)
            for k, rank in (1, None), (7, None), (4, tax.depth // 2):
                actual = hrnfast.topk(scores, tax, k, kind, rank, allow)
                for field, expected in zip(actual, oracle.topk(k, rank), strict=True):
                    close(field, expected)


@pytest.mark.parametrize("name", ["path_sum", "subtree_sum", "subtree_max"])
def test_bare_passes(device, name):
    for seed in SEEDS:
        tax = random_tree(seed)
        exact = random_scores(tax, "hrn", 19 if seed % 4 < 2 else 2, seed).requires_grad_()
        values = exact.detach().to(device).requires_grad_()
        _, end, through = paths_of(tuple(tax.parents.tolist()))
        source, sink = (through, end) if name == "path_sum" else (end, through)
        expected = torch.zeros_like(exact).scatter_reduce(
            1,
            sink.expand(len(exact), -1),
            exact[:, source],
            "amax" if "max" in name else "sum",
            include_self=False,
        )
        actual, upstream = getattr(ops, name)(values, tax.plan), torch.randn_like(exact)
        close(actual, expected)
        close(gradient(actual, values, upstream), gradient(expected, exact, upstream))
