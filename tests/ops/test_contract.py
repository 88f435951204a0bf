"""The ops among the rest of PyTorch: errors, autograd, compilers, graphs and copies."""

import copy
import gc
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import hrnfast
from hrnfast import Taxonomy, ops
from hrnfast.ops import launchers, library
from hrnfast.taxonomy.plan import Plan
from tests.ops.samples import close, every_kind, gradient, random_scores, random_tree
from tests.oracle import Oracle

TAX = Taxonomy.from_paths([("G", "a"), ("G", "b"), ("out",)], ranks=["genus", "species"])
X, Y = torch.zeros(2, 4), torch.tensor([0, 3])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: hrnfast.marginals(X[:, :3], TAX), ValueError, 'kind="flat"'),
        (lambda: hrnfast.marginals(X, TAX, "flat"), ValueError, 'kind="hrn"'),
        (lambda: hrnfast.marginals(X[0], TAX), ValueError, r"\[B, 4\]"),
        (lambda: hrnfast.marginals(X, TAX, "soft"), ValueError, "kind must"),
        (lambda: hrnfast.marginals(X.long(), TAX), TypeError, "floating-point"),
        (lambda: hrnfast.marginals(X.numpy(), TAX), TypeError, "ndarray"),
        (lambda: hrnfast.marginals(X, [2, 2, -1]), TypeError, "Taxonomy"),
        (lambda: hrnfast.marginals(X, TAX, allow=torch.ones(3)), TypeError, "bool"),
        (lambda: hrnfast.marginals(X, TAX, allow=torch.ones(3, 3) > 0), ValueError, r"\[2, 3\]"),
        (lambda: hrnfast.tree_loss(X, Y.float(), TAX), TypeError, "integer"),
        (lambda: hrnfast.tree_loss(X, Y[:1], TAX), ValueError, r"shape \[2\]"),
        (lambda: hrnfast.tree_loss(X, Y + 1, TAX), IndexError, "target 4 in row 1"),
        (lambda: hrnfast.tree_loss(X, Y - 7, TAX), IndexError, "target -7"),
        (lambda: hrnfast.tree_loss(X, Y, TAX, weight=torch.ones(3)), ValueError, "per node"),
        (lambda: hrnfast.TreeLoss(TAX, reduction="max"), ValueError, "reduction"),
        (lambda: hrnfast.TreeLoss(TAX, label_smoothing=1.5), ValueError, "label_smoothing"),
        (lambda: hrnfast.TreeLoss(Taxonomy.from_parents([-1, 0, 0]), "flat"), ValueError, "with_classes"),
        (lambda: hrnfast.Decoder(TAX, threshold=0), ValueError, "threshold"),
        (lambda: hrnfast.decode(X, TAX, threshold=float("nan")), ValueError, "threshold"),
        (lambda: hrnfast.topk(X, TAX, 0), ValueError, "at least 1"),
        (lambda: hrnfast.topk(X, TAX, 1, rank="order"), ValueError, "genus"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.cuda
def test_a_bad_target_on_cuda_gives_nan():
    loss = hrnfast.tree_loss(
        X.repeat(2, 1).cuda(), torch.tensor([4, -7, 2**40, 0]).cuda(), TAX, reduction="none"
    )
    assert loss.isnan().tolist() == [True, True, True, False]


@every_kind
def test_gradcheck_to_second_order(native, kind):
    tax = random_tree(2, 9, for_loss=True)
    scores, target = (
        random_scores(tax, kind, 2).to(native).requires_grad_(),
        torch.tensor([0, 8], device=native),
    )
    for function in (
        lambda x: hrnfast.tree_loss(x, target, tax, kind),
        lambda x: hrnfast.tree_loss(x, target, tax, kind, reduction="none", label_smoothing=0.1),
        lambda x: hrnfast.marginals(x, tax, kind),
        lambda x: hrnfast.log_marginals(x, tax, kind),
    ):
        assert torch.autograd.gradcheck(function, scores, check_batched_grad=True, check_forward_ad=True)
        assert torch.autograd.gradgradcheck(function, scores, fast_mode=True)


def test_backward_twice(native):
    scores = torch.randn(2, 4, device=native, requires_grad=True)
    loss = hrnfast.tree_loss(scores, Y.to(native), TAX)
    (first,) = torch.autograd.grad(3 * loss, scores, retain_graph=True)
    close(3 * gradient(loss, scores), first)


def test_hooks_run_once_and_a_gradient_penalty_works(native):
    def penalty(marginals, device):
        scores = torch.arange(8.0, device=device).view(2, 4).requires_grad_()
        scores.register_hook(torch.neg)
        (slope,) = torch.autograd.grad((marginals(scores) - 0.5).abs().sum(), scores, create_graph=True)
        return slope, gradient(slope.square().sum(), scores)

    ours, truth = (
        penalty(lambda x: hrnfast.marginals(x, TAX), native),
        penalty(lambda x: Oracle(x, TAX).marginals, "cpu"),
    )
    for actual, expected in zip(ours, truth, strict=True):
        close(actual, expected)


@pytest.mark.parametrize("compiled", [False, True])
def test_an_ignored_row_has_no_gradient_whatever_comes_back(native, compiled):
    torch.compiler.reset()
    tree_loss = torch.compile(hrnfast.tree_loss, fullgraph=True, backend="aot_eager", disable=not compiled)
    scores, target = (
        torch.randn(2, 4, device=native, requires_grad=True),
        torch.tensor([0, -100], device=native),
    )
    for reduction in "none", "sum":
        loss = tree_loss(scores, target, TAX, reduction=reduction)
        slope = gradient(loss, scores, torch.full_like(loss, torch.inf))
        assert slope[0].isinf().all() and not slope[1].any()


def test_lazily_negated_scores(native):
    scores = torch.randn(2, 4, device=native)
    close(hrnfast.marginals(torch.complex(scores, scores).conj().imag, TAX), hrnfast.marginals(-scores, TAX))


def test_torch_func(native):
    scores, target = torch.randn(2, 4, device=native, requires_grad=True), Y.to(native)
    each = torch.func.vmap(torch.func.grad(lambda x, y: hrnfast.tree_loss(x[None], y[None], TAX)))(
        scores, target
    )
    close(each, gradient(hrnfast.tree_loss(scores, target, TAX, reduction="sum"), scores))


def test_opcheck(native):
    x, y, tree = torch.randn(2, 4, device=native), Y.to(native), TAX.plan.handle
    torch.library.opcheck(library.dense, (x.half(), tree, launchers.MARGINALS, 0, 4))
    torch.library.opcheck(library.dense, (x, tree, launchers.SUBTREE_MAX_BACKWARD, 0, 4, None, x + 1))
    torch.library.opcheck(library.loss, (x, y, None, tree, 0, -100, 2, 0.1, True))
    torch.library.opcheck(library.decode, (x, tree, 2, None, 1.0, 0.5, 2))
    torch.library.opcheck(library.topk, (x, tree, 0, None, 1.0, 3, -1))


def everything(scores, target, tax):
    p = (
        hrnfast.log_marginals(scores, tax).mean()
        + ops.subtree_max(ops.path_sum(scores, tax.plan), tax.plan).mean()
    )
    answer, best = hrnfast.decode(scores, tax, threshold=0.3), hrnfast.topk(scores, tax, 2, rank=0)
    return hrnfast.tree_loss(scores * 2, target, tax) + p, answer.path, best.prob


def check_training(run, tax, device, rows=3):
    scores, target = (
        torch.randn(rows, len(tax), device=device, requires_grad=True),
        torch.arange(rows, device=device),
    )
    actual, expected = run(scores, target, tax), everything(scores, target, tax)
    for a, b in zip(actual, expected, strict=True):
        close(a, b)
    close(gradient(actual[0], scores), gradient(expected[0], scores))


def test_inductor_meets_a_new_taxonomy(native):
    torch.compiler.reset()
    check_training(torch.compile(everything, fullgraph=True), random_tree(2, 20), native)


def test_one_compiled_function_serves_more_trees_than_the_recompile_limit(native):
    torch.compiler.reset()
    compiled = torch.compile(everything, fullgraph=True, backend="aot_eager")
    for size in range(20, 32):
        check_training(
            compiled, Taxonomy.from_parents([size // 2] * (size // 2) + [-1] * (size - size // 2)), native
        )


def test_compiled_modules(native):
    torch.compiler.reset()
    scores, target = torch.randn(2, 4, device=native), Y.to(native)
    criterion, decoder = (
        hrnfast.TreeLoss(TAX, weight=torch.rand(4)).to(native),
        hrnfast.Decoder(TAX, threshold=np.float64(0.3)).to(native),
    )
    close(
        torch.compile(criterion, fullgraph=True, backend="aot_eager")(scores, target),
        criterion(scores, target),
    )
    close(torch.compile(decoder, fullgraph=True, backend="aot_eager")(scores).prob, decoder(scores).prob)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("first_use", ["export", "strict export", "inference", "make_fx", "jit"])
def test_a_new_taxonomy_trains_after_any_first_use(native, first_use):
    with torch.inference_mode(first_use == "inference"):
        tax = random_tree(2, 20)
        decoder, example = hrnfast.Decoder(tax).to(native), torch.randn(2, 20, device=native)
        if "export" in first_use:
            decoder = torch.export.export(decoder, (example,), strict="strict" in first_use).module()
        elif first_use != "inference":
            decoder = (
                make_fx(decoder)(example, None)
                if first_use == "make_fx"
                else torch.jit.trace(decoder, example)
            )
        scores = torch.randn(2, 20, device=native)
        close(decoder(*[scores, None][: 1 + (first_use == "make_fx")])[3], Oracle(scores, tax).decode()[3])
    check_training(everything, tax, native)
    assert torch.autograd.gradgradcheck(
        lambda x: hrnfast.marginals(x, tax), example.double().requires_grad_(), fast_mode=True
    )


@pytest.mark.cuda
@pytest.mark.parametrize("tile", [0, 40])
def test_a_new_taxonomy_inside_a_cuda_graph(tile):
    scores, target = torch.zeros(3, 200, device="cuda", requires_grad=True), torch.arange(3, device="cuda")
    tax, graph = random_tree(2, 200), torch.cuda.CUDAGraph()
    with ops.use_backend("native", tile), torch.cuda.graph(graph):
        captured = everything(scores, target, tax)
        slope = gradient(captured[0], scores)
    fresh = torch.randn(3, 200, requires_grad=True)
    scores.data.copy_(fresh)
    graph.replay()
    expected = everything(fresh, target.cpu(), tax)
    for a, b in zip((*captured, slope), (*expected, gradient(expected[0], fresh)), strict=True):
        close(a, b)


@pytest.mark.cuda
def test_a_side_stream():
    tax, scores, stream = random_tree(2, 20), torch.randn(2, 20), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        late = torch.zeros(2, 20, device="cuda")
        torch.cuda._sleep(50_000_000)  # a kernel on any other stream would read the zeros
        p = hrnfast.marginals(late.copy_(scores.pin_memory(), non_blocking=True), tax)
    stream.synchronize()
    close(p, Oracle(scores, tax).marginals)


def test_modules_copy_and_move(native):
    tax, scores = random_tree(2, 20), torch.randn(2, 20, device=native)
    criterion, expected = hrnfast.TreeLoss(tax).to(native), Oracle(scores, tax).loss(Y)
    assert criterion.taxonomy.plan.parents.device.type == native
    assert not criterion.state_dict() and not list(criterion.buffers())
    twins = copy.deepcopy(criterion), pickle.loads(pickle.dumps(criterion))
    del tax, criterion
    gc.collect()
    for twin in twins:
        close(twin(scores, Y.to(native)), expected)


def test_tables_go_with_their_last_user():
    plan = random_tree(2, 20).plan
    handle, moved = plan.handle, plan.to("meta")
    assert plan.to("meta") is moved and plan.to("cpu") is plan
    gc.disable()
    try:
        del plan
        assert Plan.of(handle) is moved
        del moved
        with pytest.raises(RuntimeError, match="is gone"):
            Plan.of(handle)
    finally:
        gc.enable()


def test_a_missing_extension_is_reported_once():
    script = """
import sys
sys.modules["hrnfast._C"] = None
import torch, hrnfast
for _ in range(2):
    print(hrnfast.marginals(torch.zeros(1, 2), hrnfast.Taxonomy.from_parents([-1, -1]), "flat").tolist())
"""
    result = subprocess.run(
        [sys.executable, "-W", "always", "-c", script], capture_output=True, text=True, check=True
    )
    assert result.stdout == "[[0.5, 0.5]]\n" * 2
    assert result.stderr.count("extension did not load") == 1
