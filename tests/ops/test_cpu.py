"""The CPU has two ways to fill a vector, and redoes extreme rows in logs. No result may show either."""

import math

import pytest
import torch

import hrnfast
from hrnfast import Taxonomy, ops
from hrnfast.ops.backends import VECTOR_WIDTHS, use_backend
from tests.ops.samples import close, every_kind, gradient, random_scores, random_tree
from tests.oracle import Oracle


@pytest.fixture(params=VECTOR_WIDTHS, autouse=True)
def width(request):
    with use_backend(request.param):
        yield


def mild_and_extreme(tax, kind, dtype):
    """Neighbouring rows lie on both sides of every bound within which plain probabilities serve."""
    scores = random_scores(tax, kind, 39, scale=1, dtype=dtype)
    scores[0::3] *= torch.logspace(0, 2.5, 13)[:, None]
    scores[1::3] += torch.linspace(-120, 120, 13)[:, None]
    scores[2, ::2] = -math.inf
    return scores


@every_kind
def test_a_row_gets_the_same_bits_in_any_batch(kind):
    tax = random_tree(2, 3000, for_loss=True)
    scores, target = mild_and_extreme(tax, kind, torch.float32).requires_grad_(), torch.arange(39) * 76
    allow = torch.rand(39, len(tax.classes)) < 0.5

    def results(rows):
        x = scores[rows]
        for smoothing in 0, 0.1:
            loss = hrnfast.tree_loss(x, target[rows], tax, kind, reduction="none", label_smoothing=smoothing)
            yield from (loss, gradient(loss, x))
        for mask in None, allow[rows]:
            p = hrnfast.marginals(x, tax, kind, mask)
            yield from (p, gradient(p.square().sum(), x), *hrnfast.topk(x, tax, 9, kind, allow=mask))
            for threshold in None, 0.3:
                yield from hrnfast.decode(x, tax, kind, threshold, mask)

    for together, *alone in zip(results(slice(None)), *(results([row]) for row in range(39)), strict=True):
        assert torch.equal(torch.cat(alone), together)


@every_kind
@pytest.mark.parametrize("seed", [2, 5])
def test_mild_and_extreme_losses_match_the_oracle(kind, seed):
    tax = random_tree(seed, 120, for_loss=True)
    scores, target = mild_and_extreme(tax, kind, torch.float64).requires_grad_(), torch.arange(39) * 3
    some_zero = torch.rand(len(tax), dtype=torch.float64) * (torch.arange(len(tax)) % 4 == 0)
    for smoothing, weight in (0, None), (0.1, None), (1, None), (0.1, some_zero + 0.5), (0, some_zero):
        options = {"reduction": "none", "label_smoothing": smoothing, "weight": weight}
        loss = hrnfast.tree_loss(scores, target, tax, kind, **options)
        truth = Oracle(scores, tax, kind).loss(target, **options)
        close(loss, truth)
        close(gradient(loss, scores), gradient(truth, scores))


@every_kind
@pytest.mark.parametrize("seed", [2, 5, 7])
def test_mild_and_extreme_answers_match_the_oracle(kind, seed):
    tax = random_tree(seed, 120)
    scores = mild_and_extreme(tax, kind, torch.float64).requires_grad_()
    for allow in None, torch.arange(len(tax.classes)) % 4 == 0:
        oracle = Oracle(scores, tax, kind, allow)
        logs, upstream = hrnfast.log_marginals(scores, tax, kind, allow), torch.randn(39, len(tax))
        close(gradient(logs, scores, upstream), gradient(oracle.log_marginals, scores, upstream))
        close(hrnfast.marginals(scores, tax, kind, allow), oracle.marginals)
        close(hrnfast.decode(scores, tax, kind, 0.3, allow).node, oracle.decode(0.3)[0])
        close(hrnfast.topk(scores, tax, 3, kind, allow=allow).prob, oracle.topk(3, None)[1])


@pytest.mark.parametrize("rows", [1, 16])
@pytest.mark.parametrize("k", [1, 40, 700])
def test_topk_is_a_stable_sort_even_where_probabilities_underflow(rows, k):
    tax = Taxonomy.from_parents([600 + column % 7 for column in range(600)] + [-1] * 7)
    for scale in 0, 1, 100:
        scores = scale * torch.randint(-4, 5, (rows, 600)).float()
        order = scores.argsort(dim=1, descending=True, stable=True)[:, :k]
        assert torch.equal(hrnfast.topk(scores, tax, k, "flat").node[:, :600], order)


@pytest.mark.parametrize("step", [2, 3, 4, 5])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_columns_of_a_wider_tensor(step, dtype):
    tax = random_tree(2, 600)
    scores = torch.randn(17, 600, step, dtype=dtype)[..., -1]
    assert torch.equal(hrnfast.marginals(scores, tax), hrnfast.marginals(scores.contiguous(), tax))


def test_a_child_whose_weight_underflows_can_reach_a_tiny_threshold():
    tax = Taxonomy.from_parents([-1, 0]).with_classes([0, 1])
    assert hrnfast.decode(torch.tensor([[-34.0, -100.0]]), tax, "flat", 1e-30).node == 1


def test_float16_converts_as_torch_does():
    every = torch.arange(-(2**15), 2**15).short().view(torch.float16)
    every = every[every.isfinite()].view(-1, 64)
    pairs = Taxonomy.from_parents([-1] * 32 + list(range(32)))
    expected = every.float()
    expected[:, 32:] += expected[:, :32]
    assert torch.equal(ops.path_sum(every, pairs.plan), expected.half())


@every_kind
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_ban_hides_no_poison(kind, poison):
    tax = Taxonomy.from_paths([("G", "a"), ("G", "b"), ("out",)])
    scores, allow = random_scores(tax, kind, 1, dtype=torch.float32), torch.tensor([False, True, True])
    scores[0, 0] = poison
    assert hrnfast.decode(scores, tax, kind, allow=allow).confidence.isnan().all()
