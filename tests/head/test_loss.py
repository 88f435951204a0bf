import copy
import math
import pickle

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from hrnfast import Taxonomy, TreeHead, linear_tree_loss, tree_loss
from hrnfast.head import RowAdam, library, optimizer
from tests.head.layers import assert_matches_oracle, assert_near, random_head
from tests.ops.samples import every_kind, random_tree

SHAPES = {
    "star": [300] * 300 + [-1],  # one family across several blocks
    "chain": [-1, *range(199)],  # spines longer than a tile
    "flat": [-1] * 129,
    "single": [-1],
}


@every_kind
@pytest.mark.parametrize("seed", range(12))
def test_options_match_the_oracle(kind, seed, device, small_blocks):
    tax = random_tree(seed, size=300 if seed > 7 else None, for_loss=True)
    smoothing = 0.2 * (seed % 3 == 1)
    removed = 0.1 * (seed % 4 == 0)
    head, features, target = random_head(
        tax, kind, 9, seed=seed, removed=removed, device=device, bias=seed != 5
    )
    target[1] = -100
    node_weight = torch.rand(len(tax)).double() if seed % 5 > 2 else None
    if node_weight is not None and not smoothing:
        node_weight[target[::2]] = 0  # this cancels even an infinite loss
    for reduction in ("none", "mean", "sum")[: 3 if seed < 4 else 1]:
        assert_matches_oracle(
            head, features, target, 1e-10, node_weight, reduction=reduction, label_smoothing=smoothing
        )


@every_kind
@pytest.mark.parametrize("shape", SHAPES)
def test_extreme_shapes(kind, shape, device, small_blocks):
    tax = Taxonomy.from_parents(SHAPES[shape])
    head, features, target = random_head(tax.with_classes(tax.leaves.tolist()), kind, 6, device=device)
    assert_matches_oracle(head, features, target, 1e-10, reduction="none")


@every_kind
@pytest.mark.parametrize(("rows", "nodes"), [(300, 140), (130, 700)])  # a GPU cuts the longer side
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float16", 1e-2), ("bfloat16", 1e-2)])
def test_narrow_types(kind, rows, nodes, dtype, tolerance, device, small_blocks):
    tax = random_tree(4, size=nodes, for_loss=True)
    head, features, target = random_head(
        tax, kind, rows, width=128, dtype=getattr(torch, dtype), device=device
    )
    assert_matches_oracle(head, features, target, tolerance, reduction="none")


@every_kind
@pytest.mark.parametrize(
    ("rows", "dtype"), [(20, torch.bfloat16), (210, torch.bfloat16), (20, torch.float16)]
)
def test_autocast_keeps_float32_gradients(kind, rows, dtype, device):
    head, features, target = random_head(
        random_tree(2, 200, True), kind, rows, 16, dtype=torch.float32, device=device
    )
    with torch.autocast(device, dtype):
        assert_matches_oracle(head, features.detach().to(dtype).requires_grad_(), target, 1e-2)


@every_kind
def test_a_label_of_probability_e_to_the_minus_500(kind, device):
    head, features, _ = random_head(
        Taxonomy.from_parents([3, 3, -1, -1]), kind, 2, dtype=torch.float32, device=device
    )
    head.bias.data[2] = 500
    assert_matches_oracle(head, features, torch.tensor([0, 3], device=device), 1e-5, reduction="none")


@every_kind
@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_bad_rows_stay_apart(kind, smoothing, device):
    head, features, target = random_head(
        random_tree(2, for_loss=True), kind, 4, dtype=torch.float32, device=device
    )
    target[0] = -100
    clean = head.loss(features, target, reduction="none", label_smoothing=smoothing)
    expected = torch.autograd.grad(clean.sum(), [features, head.weight])
    features.data[0] = math.nan
    ignored = head.loss(features, target, reduction="none", label_smoothing=smoothing)
    torch.testing.assert_close(torch.autograd.grad(ignored.sum(), [features, head.weight]), expected)
    features.data[1] = math.nan
    losses = head.loss(features, target, reduction="none", label_smoothing=smoothing)
    assert losses[1].isnan()
    torch.testing.assert_close(losses[[0, 2, 3]], clean[[0, 2, 3]])


@every_kind
@pytest.mark.parametrize("rows", [0, 3])
def test_a_batch_without_labels_gives_zero(kind, rows, device):
    head, features, target = random_head(
        random_tree(2, for_loss=True), kind, rows, dtype=torch.float32, device=device
    )
    loss = head.loss(features, target.fill_(-100))
    loss.backward()
    assert loss == 0
    assert not any(tensor.grad.any() for tensor in (features, head.weight, head.bias))


@every_kind
def test_strided_inputs_frozen_parts_and_a_second_backward(kind, device):
    head, features, target = random_head(
        random_tree(2, for_loss=True), kind, 6, dtype=torch.float32, device=device
    )
    expected = torch.autograd.grad(head.loss(features, target), [features, head.weight])
    for index in (0, 1):
        x, weight = (
            t.detach().T.contiguous().T.requires_grad_(i == index)
            for i, t in enumerate([features, head.weight])
        )
        loss = linear_tree_loss(x, weight, head.bias.detach(), target.int(), head.taxonomy, kind)
        for _ in range(2):
            assert_near(
                torch.autograd.grad(loss, (x, weight)[index], retain_graph=True)[0], expected[index], 1e-6
            )


@every_kind
def test_deterministic_mode_repeats_bit_for_bit(kind, device, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    head, features, target = random_head(
        random_tree(2, 3000, True), kind, 64, 32, dtype=torch.float32, device=device
    )
    inputs = features, head.weight, head.bias
    usual = torch.autograd.grad(head.loss(features, target), inputs)
    torch._C._set_deterministic_algorithms(True)  # the public switch also imports Inductor
    try:
        first, second = (torch.autograd.grad(head.loss(features, target), inputs) for _ in range(2))
    finally:
        torch._C._set_deterministic_algorithms(False)
    assert all(map(torch.equal, first, second))
    torch.testing.assert_close(first, usual)


def test_sparse_gradients_hold_only_the_groups_on_the_paths(device):
    tax = Taxonomy.from_parents([4, 4, 5, 5, -1, -1])
    head, features, _ = random_head(tax, "conditional", 2, sparse=True, device=device)
    target = torch.tensor([1, 5], device=device)
    assert_matches_oracle(head, features, target, 1e-10)
    head.loss(features, target).backward()
    for parameter in head.parameters():
        assert parameter.grad.coalesce().indices().tolist() == [[0, 1, 4, 5]]


def test_row_adam_is_sparse_adam(device, monkeypatch):
    monkeypatch.setattr(optimizer, "MB", 1)  # several runs of rows
    head, features, target = random_head(random_tree(2, 100), "conditional", 8, sparse=True, device=device)
    twin = copy.deepcopy(head)
    for model, make in ((head, RowAdam), (twin, torch.optim.SparseAdam)):
        updater = make(model.parameters(), lr=0.1)
        for rows in torch.arange(8).split(2):
            model.loss(features[rows], target[rows]).backward()
            updater.step()
            if rows[0]:  # the first gradient stays, and the second is added to it
                updater.zero_grad()
    torch.testing.assert_close(head.state_dict(), twin.state_dict())
    head.weight.grad = torch.zeros_like(head.weight)
    with pytest.raises(ValueError, match="sparse=True"):
        RowAdam(head.parameters()).step()


@every_kind
def test_a_small_problem_goes_unfused(kind, device, monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr("hrnfast.head.loss.fused_loss", None)
    head, features, target = random_head(random_tree(2, for_loss=True), kind, 4, device=device)
    target[0] = 77
    assert_matches_oracle(head, features, target, 1e-10, torch.rand(len(head.taxonomy)), ignore_index=77)
    features.data[0] = math.nan
    head.loss(features, target, ignore_index=77).backward()
    assert head.weight.grad.isfinite().all()


@every_kind
@pytest.mark.parametrize(("reduction", "smoothing"), [("mean", 0), ("sum", 0.1), ("none", 0)])
def test_a_tall_batch_goes_by_whole_rows(kind, reduction, smoothing, whole_rows):
    head, features, target = random_head(random_tree(2, 30, for_loss=True), kind, 515)
    target[::9] = -100
    assert_matches_oracle(
        head, features, target, 1e-10, torch.rand(30), reduction=reduction, label_smoothing=smoothing
    )
    features.data[0] = math.nan
    loss = head.loss(features, target)
    first, second = (torch.autograd.grad(3 * loss, head.weight, retain_graph=True) for _ in range(2))
    torch.testing.assert_close(first, second)
    with torch.no_grad():
        assert_near(head.loss(features, target), loss, 1e-12)


@pytest.mark.parametrize("rows", [20, 300])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_whole_rows_in_half_precision(rows, dtype, whole_rows):
    head, features, target = random_head(random_tree(4, 30, for_loss=True), "hrn", rows, 32, dtype=dtype)
    assert_matches_oracle(head, features, target, 1e-2)
    with torch.autocast("cpu", dtype):
        assert_matches_oracle(head.float(), features, target, 1e-2, reduction="none")


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.numel())
        return result


@every_kind
@pytest.mark.parametrize("by_rows", [False, True])
def test_no_tensor_comes_near_the_size_of_the_scores(kind, by_rows, monkeypatch):
    if by_rows:
        monkeypatch.undo()
    monkeypatch.setattr("hrnfast.head.schedule.REUSED", 1 << 20)  # what two threads get
    head, features, target = random_head(
        Taxonomy.from_parents([-1] * 20_000), kind, 1024, dtype=torch.float32
    )
    with Largest() as largest:
        head.loss(features, target).backward()
    assert largest.elements < 1024 * 20_000 / 10


@every_kind
def test_a_head_is_an_ordinary_module(kind):
    head, features, target = random_head(random_tree(2, for_loss=True), kind, 3)
    with torch.inference_mode():  # tables made here must still serve training
        expected = head.loss(features, target)
    head.loss(features, target).backward()
    assert_near(tree_loss(head(features), target, head.taxonomy, kind), expected, 1e-10)
    assert pickle.loads(pickle.dumps(head)).loss(features, target) == copy.deepcopy(head).loss(
        features, target
    )
    torch.nn.Linear(head.in_features, head.out_features).load_state_dict(head.state_dict())


@every_kind
@pytest.mark.parametrize("options", [{}, {"reduction": "none", "label_smoothing": 0.1}])
def test_the_loss_compiles_into_one_graph(kind, options, device):
    torch.compiler.reset()
    step = torch.compile(
        lambda head, x, target: head.loss(x.tanh(), target, **options), fullgraph=True, backend="aot_eager"
    )
    for seed, rows in (2, 3), (4, 7):  # the second call makes the tree and the sizes symbolic
        head, features, target = random_head(
            random_tree(seed, for_loss=True), kind, rows, bias=not options, device=device
        )
        inputs = features, *head.parameters()
        losses = step(head, features, target), head.loss(features.tanh(), target, **options)
        upstream = torch.randn_like(losses[0])
        torch.testing.assert_close(*((loss, torch.autograd.grad(loss, inputs, upstream)) for loss in losses))


def test_the_ops_keep_their_contract(whole_rows):
    head, features, target = random_head(random_tree(2, 30, for_loss=True), "hrn", 3)
    layer, tree = (features, head.weight.detach(), head.bias), (head.taxonomy.plan.handle, "hrn")
    torch.library.opcheck(library.loss, (*layer, target, None, *tree, -100, "mean", 0.0, None))
    layer = *(part.detach() for part in layer), None
    torch.library.opcheck(library.decode, (*layer, *tree, 1.0, 0.5, head.taxonomy.depth, None))
    torch.library.opcheck(library.topk, (*layer, *tree, 1.0, 2, -1, None, None))


def test_a_compiled_caller_gets_sparse_gradients():
    head, features, target = random_head(random_tree(2), "conditional", 3, sparse=True)
    torch.compile(lambda x: head.loss(x.tanh(), target), backend="eager")(features).backward()
    assert head.weight.grad.is_sparse


@every_kind
@pytest.mark.parametrize("by_rows", [False, True])
def test_a_second_derivative_is_refused(kind, by_rows, request):
    if by_rows:
        request.getfixturevalue("whole_rows")
    head, features, target = random_head(random_tree(2, 30, for_loss=True), kind, 3)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(head.loss(features, target), features, create_graph=True)


def test_torch_func_gets_the_unfused_loss():
    head, features, target = random_head(random_tree(2, 30, for_loss=True), "hrn", 3)
    (expected,) = torch.autograd.grad(head.loss(features, target), features)
    assert_near(torch.func.grad(head.loss)(features, target), expected, 1e-10)


def test_conditional_smoothing_reads_the_weight_once_each_way(monkeypatch, small_blocks):
    monkeypatch.setattr("hrnfast.head.fused.chunked_loss", None)  # which reads it for every few rows
    tax = Taxonomy.from_parents([5, 5, 6, 6, 7, 7, -1, -1]).with_classes([0, 1, 4, 6])
    head, features, target = random_head(tax, "conditional", 5)
    head.bias.data[tax.parents == 3] = -math.inf  # a family is removed, and its parent is a class
    assert_matches_oracle(head, features, target % 4, 1e-10, label_smoothing=0.2)


def test_deep_paths_are_not_followed_step_by_step(whole_rows):
    head, features, target = random_head(Taxonomy.from_parents(SHAPES["chain"]), "conditional", 20)
    assert head.loss(features, target) == 0


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"target": torch.tensor([0, 3])}, IndexError, "target 3"),
        ({"target": torch.tensor([0, -7])}, IndexError, "target -7"),
        ({"target": torch.zeros(2)}, TypeError, "integer"),
        ({"weight": torch.zeros(2, 4), "bias": None}, ValueError, 'kind="flat"'),
        ({"bias": torch.zeros(2)}, ValueError, "bias"),
        ({"features": torch.zeros(2, 5)}, ValueError, r"\[B, 4\]"),
        ({"features": torch.zeros(2, 4).double()}, TypeError, "float64"),
        ({"sparse": True}, ValueError, "conditional"),
        ({"sparse": True, "kind": "conditional", "label_smoothing": 0.1}, ValueError, "cannot be sparse"),
        ({"reduction": "all"}, ValueError, "reduction"),
    ],
)
def test_bad_arguments(change, error, message):
    head = TreeHead(4, Taxonomy.from_parents([2, 2, -1]))
    good = {
        "features": torch.zeros(2, 4),
        "weight": head.weight,
        "bias": head.bias,
        "target": torch.tensor([0, 2]),
    }
    with pytest.raises(error, match=message):
        linear_tree_loss(**good | change, taxonomy=head.taxonomy)


@pytest.mark.cuda
@pytest.mark.parametrize("kind", ["hrn", "flat"])
def test_a_step_replays_as_a_cuda_graph(kind):
    head, features, target = random_head(
        random_tree(2, 300, True), kind, 8, 32, dtype=torch.float32, device="cuda"
    )

    def step():
        return torch.autograd.grad(head.loss(features, target), [features, *head.parameters()])

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = step()
    target.copy_(target.flip(0))
    graph.replay()
    torch.testing.assert_close(replayed, step())


@pytest.mark.cuda
@every_kind
def test_a_target_out_of_range_is_nan_on_a_gpu(kind):
    head, features, _ = random_head(
        Taxonomy.from_parents([2, 2, -1]), kind, 3, dtype=torch.float32, device="cuda"
    )
    losses = head.loss(features, torch.tensor([3, 0, -7], device="cuda"), reduction="none")
    assert losses.isnan().tolist() == [True, False, True]
