"""Small inputs with known answers, and the shapes and values that break such code."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import hrnfast
from hrnfast import Taxonomy
from hrnfast.ops.backends import use_backend
from tests.ops.samples import close, every_kind, gradient, random_parents, random_scores, random_tree
from tests.oracle import Oracle

GENUS = Taxonomy.from_paths([("G", "a"), ("G", "b"), ("out",)])  # a, b, out, G


def scores_for(tax, kind, leaves, device):
    """Scores that give each leaf its probability, and next to none to stopping early."""
    p = torch.tensor([leaves], dtype=torch.float64)
    if kind == "flat":
        return p.log().float().to(device)
    if kind == "hrn":
        return F.pad(p.log() + 25, (0, len(tax) - len(leaves))).float().to(device)
    return Oracle(p.log(), tax, "flat").log_marginals.float().to(device)


def matches_the_oracle(tax, kind, scores, device):
    exact, scores = scores.double().requires_grad_(), scores.to(device).requires_grad_()
    oracle, target = Oracle(exact, tax, kind), torch.tensor([0, len(tax) - 1][: len(scores)])
    close(hrnfast.marginals(scores, tax, kind), oracle.marginals)
    close(hrnfast.decode(scores, tax, kind).node, oracle.decode()[0])
    loss, expected = hrnfast.tree_loss(scores, target.to(device), tax, kind), oracle.loss(target)
    close(loss, expected)
    close(gradient(loss, scores), gradient(expected, exact))


@every_kind
def test_a_coarse_label_sums_its_leaves(device, kind):
    target = torch.tensor([GENUS.index("G")], device=device)
    close(
        hrnfast.tree_loss(scores_for(GENUS, kind, [0.2, 0.3, 0.5], device), target, GENUS, kind), math.log(2)
    )


def test_a_shallow_leaf_is_a_leaf(device):
    close(hrnfast.marginals(torch.zeros(1, 3, device=device), GENUS, "flat"), [[1 / 3, 1 / 3, 1 / 3, 2 / 3]])


@every_kind
def test_many_unlikely_species_make_a_likely_genus(device, kind):
    tax = Taxonomy.from_paths([*(("G", f"s{i}") for i in range(10)), ("H", "outsider")])
    scores = scores_for(tax, kind, [0.08] * 10 + [0.2], device)
    coarse, fine = hrnfast.decode(scores, tax, kind, 0.7), hrnfast.decode(scores, tax, kind)
    assert coarse.path.tolist() == [[tax.index("G"), -1]]
    close(coarse.confidence, [0.8])
    assert fine.path.tolist() == [[tax.index("H"), tax.index("outsider")]]


@every_kind
@pytest.mark.parametrize(("threshold", "name"), [(0.4, "a"), (0.9, "G")])
def test_the_threshold_sets_the_depth(device, kind, threshold, name):
    scores = scores_for(GENUS, kind, [0.5, 0.45, 0.05], device)
    assert hrnfast.decode(scores, GENUS, kind, threshold).node.item() == GENUS.index(name)


@every_kind
def test_a_removed_genus(device, kind):
    removed = [0, 1] if kind == "flat" else [3]
    scores = random_scores(GENUS, kind, 1).index_fill(1, torch.tensor(removed), -math.inf).to(device)
    scores.requires_grad_()
    assert hrnfast.marginals(scores, GENUS, kind)[0, [0, 1, 3]].tolist() == [0, 0, 0]
    elsewhere, inside = (
        hrnfast.tree_loss(scores, torch.tensor([y], device=device), GENUS, kind) for y in (2, 0)
    )
    slope = gradient(elsewhere, scores)[0]
    assert elsewhere.isfinite() and slope.isfinite().all() and not slope[[0, 1, *removed]].any()
    assert inside == math.inf and not gradient(inside, scores).any()


@every_kind
def test_allow_renormalises_globally(device, kind):
    scores, allow = scores_for(GENUS, kind, [0.891, 0.009, 0.1], device), torch.tensor([False, True, True])
    close(hrnfast.marginals(scores, GENUS, kind, allow)[0, :2], [0, 0.009 / 0.109])


@every_kind
def test_topk_pads_when_few_classes_are_allowed(device, kind):
    tax = random_tree(2, 60)
    allow = torch.arange(len(tax.classes)) < 3
    best = hrnfast.topk(random_scores(tax, kind, 1).to(device), tax, 5, kind, allow=allow)
    assert sorted(best.node[0, :3].tolist()) == tax.classes[:3].tolist()
    assert best.node[0, 3:].tolist() == [-1, -1] and best.prob[0, 3:].tolist() == [0, 0]


@pytest.mark.parametrize("kind", ["hrn", "flat"])
def test_ties_go_to_the_lowest_id(device, kind):
    tax = random_tree(4, 120)
    scores = torch.zeros_like(random_scores(tax, kind, 9), device=device, dtype=torch.float32)
    assert hrnfast.decode(scores, tax, kind).node.tolist() == [tax.leaves[0]] * 9
    assert hrnfast.topk(scores[:1], tax, 6, kind).node.tolist() == [tax.leaves[:6].tolist()]


@every_kind
def test_what_underflows_is_still_right(device, kind):
    scores = torch.tensor([[-500.0, -501, 0, 0 if kind == "hrn" else -500]])[:, : 3 if kind == "flat" else 4]
    oracle = Oracle(scores, GENUS, kind)
    close(hrnfast.log_marginals(scores.to(device), GENUS, kind), oracle.log_marginals)
    assert hrnfast.topk(scores.to(device), GENUS, 3, kind).node.tolist() == [[2, 0, 1]]
    matches_the_oracle(GENUS, kind, scores.repeat(2, 1), device)


@every_kind
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_summed_in_float32(device, kind, dtype):
    tax = random_tree(2, 50, for_loss=True)
    half = random_scores(tax, kind, 9, removed=0.02, dtype=dtype).to(device)
    half[0, :3] = torch.tensor([30, 29, -30])
    half[1] *= 1e-5  # subnormal in float16
    single, target = half.float().requires_grad_(), torch.arange(9, device=device)
    with torch.autocast(device, dtype):
        loss = hrnfast.tree_loss(half.requires_grad_(), target, tax, kind, reduction="none")
        assert torch.equal(hrnfast.marginals(half, tax, kind), hrnfast.marginals(single, tax, kind))
    expected = hrnfast.tree_loss(single, target, tax, kind, reduction="none")
    assert loss.dtype == torch.float32 and torch.equal(loss, expected)
    assert torch.equal(gradient(loss, half), gradient(expected, single).to(dtype))


def test_a_loss_scale_reaches_float16_gradients_before_they_round(native):
    scores = torch.tensor([[0, -20, 0]], dtype=torch.float16, device=native, requires_grad=True)
    loss = hrnfast.tree_loss(scores, torch.tensor([0], device=native), GENUS, "flat")
    close(gradient(loss * 2**15, scores)[0, 1] * 1e5, 2**14 * math.exp(-20) * 1e5, 1e-2)


@pytest.mark.parametrize("offset", [1e4, -1e9, torch.finfo(torch.float32).min])
def test_flat_scores_far_from_zero(device, offset):
    scores = torch.tensor([[0.0, 1, 2]] * 9, device=device)
    scores[1:] += offset
    oracle = Oracle(scores - scores.amax(1, keepdim=True), GENUS, "flat")
    close(hrnfast.marginals(scores, GENUS, "flat"), oracle.marginals, 1e-6)
    close(hrnfast.decode(scores, GENUS, "flat", 0.6).prob, oracle.decode(0.6)[3], 1e-6)


def test_a_conditional_family_of_huge_scores(device):
    scores = torch.tensor([[-1e9, -1e9, 0, 0]], device=device)
    close(hrnfast.marginals(scores, GENUS, "conditional"), [[0.25, 0.25, 0.5, 0.5]])


@pytest.mark.parametrize("kind", ["flat", "conditional"])
def test_a_lone_root_reaches_a_threshold_of_one(device, kind):
    tax = Taxonomy.from_parents([50] * 50 + [-1])
    scores = random_scores(tax, kind, 20, dtype=torch.float32).to(device)
    assert hrnfast.decode(scores, tax, kind, 1.0).node.tolist() == [50] * 20
    assert hrnfast.log_marginals(scores, tax, kind).max() == 0


def test_ids_survive_half(native):
    decoder = hrnfast.Decoder(Taxonomy.from_parents([80_000] * 80_000 + [-1]), "flat").to(native).half()
    scores = F.one_hot(torch.tensor([79_999], device=native)).half()
    assert decoder(scores).path.tolist() == [[80_000, 79_999]]


@every_kind
def test_batch_sizes_and_strides(device, kind):
    tax = random_tree(2, 30, for_loss=True)
    scores, target = random_scores(tax, kind, 2).to(device), torch.tensor([3, 0, 29, 0], device=device)[::2]

    def results(x, y):
        x = x.detach().requires_grad_()
        loss = hrnfast.tree_loss(x, y, tax, kind, reduction="none")
        p = hrnfast.marginals(x, tax, kind)
        return loss, gradient(loss, x), p, gradient(p.sum(), x), *hrnfast.decode(x, tax, kind)

    views = (
        scores.T.contiguous().T,
        scores.repeat(1, 2)[:, : scores.shape[1]],
        scores.repeat_interleave(2, 1)[:, ::2],
    )
    expected = results(scores, target.contiguous())
    for view, rows in *((view, [0, 1]) for view in views), (scores[:0], []), (scores[:1], [0]):
        for actual, whole in zip(results(view, target[: len(rows)]), expected, strict=True):
            close(actual, whole[rows])
    for actual, whole in zip(results(scores[:1].expand(2, -1), target[:1].expand(2)), expected, strict=True):
        close(actual, whole[[0, 0]])
    assert hrnfast.tree_loss(scores[:0], target[:0], tax, kind) == 0


@every_kind
@pytest.mark.parametrize("size", [1, 127, 129, 1025, 10_007])
def test_widths(device, kind, size):
    parents = random_parents(np.random.default_rng(size), size)
    tax = Taxonomy.from_parents(parents)
    tax = tax.with_classes(tax.leaves.tolist())
    matches_the_oracle(tax, kind, random_scores(tax, kind, 2, dtype=torch.float32), device)


@every_kind
@pytest.mark.parametrize(
    "parents", [[200_000] * 200_000 + [-1], [*range(1, 1000), -1]], ids=["star", "chain"]
)
def test_extreme_shapes(native, kind, parents):
    tax = Taxonomy.from_parents(parents)
    matches_the_oracle(tax, kind, random_scores(tax, kind, 1, scale=1, dtype=torch.float32), native)


@every_kind
def test_float32_holds_at_a_million_nodes(native, kind, million):
    scores = random_scores(million, kind, 1, dtype=torch.float32)
    with use_backend("plain"):
        expected = hrnfast.marginals(scores.double(), million, kind)
    assert (hrnfast.marginals(scores.to(native), million, kind).cpu() - expected).abs().max() < 1e-5


@every_kind
def test_threads_that_share_a_row_change_no_bit(kind, million):
    scores, before = random_scores(million, kind, 1, dtype=torch.float32), torch.get_num_threads()

    def results(threads):
        torch.set_num_threads(threads)
        return hrnfast.marginals(scores, million, kind), *hrnfast.decode(scores, million, kind, 0.01)

    try:
        assert all(map(torch.equal, results(1), results(3)))
    finally:
        torch.set_num_threads(before)


@pytest.fixture(scope="module")
def million():
    rng = np.random.default_rng(0)
    return Taxonomy.from_parents(
        np.floor(np.arange(1, 1_000_001) * rng.random(1_000_000) ** 2).astype(int) - 1
    )


@every_kind
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_poisoned_row_leaves_the_others_alone(device, kind, poison):
    tax = random_tree(2, 60, for_loss=True)
    clean = random_scores(tax, kind, 4).to(device)
    scores, target = clean.clone(), torch.tensor([0, 1, -100, 2], device=device)
    scores[0, 5] = scores[1, -1] = scores[2, 0] = poison
    loss = hrnfast.tree_loss(scores.requires_grad_(), target, tax, kind, reduction="none")
    slope = gradient(loss, scores)
    assert loss[:2].isnan().all() and slope[:2].isnan().any(1).all()
    assert loss[2] == 0 and not slope[2].any()
    assert loss[3] == hrnfast.tree_loss(clean, target, tax, kind, reduction="none")[3]
    for options in {}, {"threshold": 0.3}, {"allow": torch.arange(len(tax.classes)) > 6}:
        answer = hrnfast.decode(scores, tax, kind, **options)
        assert answer.node[:3].tolist() == [-1] * 3 and answer.confidence[:3].isnan().all()
        assert answer.node[3] == hrnfast.decode(clean, tax, kind, **options).node[3]
    assert hrnfast.marginals(scores, tax, kind)[:3].isnan().all()


@every_kind
def test_nothing_left(device, kind):
    scores = random_scores(GENUS, kind, 1).to(device)
    for x, allow in (scores - math.inf, None), (scores, torch.zeros(3, dtype=torch.bool)):
        assert not hrnfast.marginals(x, GENUS, kind, allow).any()
        assert [part.tolist() for part in hrnfast.decode(x, GENUS, kind, allow=allow)] == [
            [-1],
            [0],
            [[-1, -1]],
            [[0, 0]],
        ]


@every_kind
def test_no_weight_gives_zero(device, kind):
    scores = random_scores(GENUS, kind, 2).to(device).requires_grad_()
    for target, weight in ([-100, -100], None), ([0, 3], torch.tensor([0.0, 1, 1, 0])):
        loss = hrnfast.tree_loss(scores, torch.tensor(target, device=device), GENUS, kind, weight)
        assert loss == 0 and not gradient(loss, scores).any()


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_a_flat_loss_on_leaves_is_cross_entropy(device, reduction):
    tax = random_tree(2, 40, for_loss=True)
    scores, weight = (
        random_scores(tax, "flat", 4).to(device),
        torch.rand(40, dtype=torch.float64, device=device),
    )
    target, options = torch.tensor([0, 3, 1, 2], device=device), {"ignore_index": 3, "label_smoothing": 0.1}
    expected = F.cross_entropy(scores, target, weight[: len(tax.classes)], reduction=reduction, **options)
    close(hrnfast.tree_loss(scores, target, tax, "flat", weight, reduction=reduction, **options), expected)


def test_the_authors_loss(device, data):
    reference = {
        name: torch.from_numpy(array) for name, array in np.load(data / "reference/hrn_cub_loss.npz").items()
    }
    tax, scores = Taxonomy.from_parents(reference["parents"]), reference["scores"].to(device).requires_grad_()
    loss = hrnfast.tree_loss(scores, reference["target"].to(device), tax)
    close(loss, reference["loss"].squeeze())
    close(gradient(loss, scores), reference["grad"])
    close(hrnfast.marginals(scores, tax), reference["marginals"])


@every_kind
def test_every_kernel_on_a_tree_of_several_chunks(device, kind):
    """Small enough for compute-sanitizer, which `make gpu-check` runs it under."""
    tax = random_tree(3, 700, for_loss=True)
    exact, target = random_scores(tax, kind, 2).requires_grad_(), torch.tensor([0, 699])
    allow = torch.arange(len(tax.classes)) % 3 > 0
    oracle, masked = Oracle(exact, tax, kind), Oracle(exact, tax, kind, allow)
    slope = gradient(oracle.loss(target, label_smoothing=0.1), exact)
    for dtype in torch.float32, torch.float64:
        scores = exact.detach().to(device, dtype)
        matches_the_oracle(tax, kind, scores.cpu().clone(), device)
        close(hrnfast.marginals(scores, tax, kind, allow), masked.marginals)
        close(hrnfast.decode(scores, tax, kind, 0.1, allow).path, masked.decode(0.1)[2])
        close(hrnfast.topk(scores, tax, 3, kind).node, oracle.topk(3)[0])
        loss = hrnfast.tree_loss(scores.requires_grad_(), target.to(device), tax, kind, label_smoothing=0.1)
        close(gradient(2 * loss, scores), 2 * slope)
    order = torch.randperm(700, device=device).float()[None].requires_grad_()
    peaks = hrnfast.ops.subtree_max(order, tax.plan)
    wins = peaks[0].long().bincount(minlength=700)[order[0].long()]  # the subtrees that each node tops
    assert torch.equal(gradient(peaks, order)[0], wins.float())
