import math

import pytest
import torch

from hrnfast import Taxonomy
from hrnfast.head import answers, library
from hrnfast.head.layout import CLASSES, LEAVES, layout_of
from hrnfast.head.products import linear
from hrnfast.head.search import best_first
from tests.head.layers import random_head
from tests.ops.samples import close, every_kind, random_tree
from tests.oracle import Oracle


def assert_same(answer, expected, tolerance=None):
    for ours, theirs in zip(answer, expected, strict=True):
        close(ours, theirs, tolerance)


def balanced(branching, depth):
    count = sum(branching**level for level in range(1, depth + 1))
    return Taxonomy.from_parents(torch.arange(count) // branching - 1)


@every_kind
@pytest.mark.parametrize("seed", range(10))
def test_answers_match_the_oracle(kind, seed, device, small_blocks):
    tax = random_tree(seed)
    head, features, _ = random_head(
        tax, kind, 11 if seed > 7 else 5, 19, seed, 0.15 * (seed % 3), device=device
    )
    allow = torch.rand(len(features), len(tax.classes)) < 0.7 if seed % 5 == 4 else None
    oracle = Oracle(head(features).detach() / 0.5, tax, kind, allow)
    for threshold in (None, 0.02, 0.3, 0.8):
        assert_same(head.decode(features, threshold, allow, temperature=0.5), oracle.decode(threshold))
    for rank in (None, 0, tax.depth // 2):
        assert_same(head.topk(features, 4, rank, allow, temperature=0.5), oracle.topk(4, rank))


def test_a_batch_is_searched_when_that_reads_little(monkeypatch):
    head, features, _ = random_head(balanced(8, 4), "conditional", 20, dtype=torch.float32)
    head.weight.data *= 8
    expected = Oracle(head(features).detach(), head.taxonomy, "conditional").decode()
    monkeypatch.setattr(answers, "_by_rows", None)
    assert_same(head.decode(features), expected)


def test_a_search_that_would_read_most_of_the_tree_gives_up():
    head, features, _ = random_head(balanced(8, 4), "conditional", 2)
    head.weight.data *= 0.01
    head.bias.data.zero_()
    layout = layout_of(head.taxonomy.plan, features.device)
    assert best_first(features, head.weight, head.bias, layout, CLASSES) is None
    assert_same(head.decode(features), Oracle(head(features).detach(), head.taxonomy, "conditional").decode())


@every_kind
def test_decoders_compile_into_one_graph(kind, device):
    head, features, _ = random_head(random_tree(2), kind, 3, device=device)
    allow = torch.arange(len(head.taxonomy.classes)) > 0

    def ask(x):
        return head.decode(x), head.decode(x, 0.3, allow, 2.0), head.topk(x, 3, rank=0)

    torch.compiler.reset()
    torch.testing.assert_close(
        torch.compile(ask, fullgraph=True, backend="aot_eager")(features), ask(features)
    )


def test_a_compiled_decoder_still_searches(monkeypatch):
    head, features, _ = random_head(balanced(2, 3), "conditional", 2)
    expected = head.decode(features)
    monkeypatch.setattr(answers, "_by_rows", None)
    assert_same(torch.compile(head.decode, fullgraph=True, backend="eager")(features), expected)


def test_an_exported_decoder_takes_any_batch(small_blocks):
    head, features, _ = random_head(balanced(2, 3), "conditional", 30)
    head.forward = lambda x: head.decode(x).node
    program = torch.export.export(
        head, (features[:2].detach(),), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}]
    )
    assert "hrnfast" not in program.graph_module.code
    assert torch.equal(program.module()(features), head(features))


def test_decoding_under_autocast_leaves_the_weight_its_gradient():
    head, features, _ = random_head(balanced(2, 3), "hrn", 2, dtype=torch.float32)
    with torch.autocast("cpu"):
        assert not head.decode(features).prob.requires_grad
        with torch.no_grad():  # as a compiled graph calls it
            library.topk(
                features,
                head.weight,
                None,
                None,
                head.taxonomy.plan.handle,
                "hrn",
                1,
                1,
                -1,
                None,
                torch.bfloat16,
            )
        head(features).sum().backward()
    assert head.weight.grad.any()


def test_a_sure_head_reads_one_group_a_level():
    head, features, _ = random_head(balanced(8, 4), "conditional", 1)
    head.bias.data[3::8] = 50
    layout = layout_of(head.taxonomy.plan, features.device)
    for rank, threshold in ((CLASSES, None), (LEAVES, 0.9)):
        assert best_first(features, head.weight, head.bias, layout, rank, 1, threshold).scored == 4 * 8


def test_a_rank_nested_in_itself(device):
    tax = Taxonomy.from_parents([-1, 0, 1, 1, -1], ranks=["clade", "species"], rank_of=[0, 0, 1, 1, 0])
    head, features, _ = random_head(tax, "conditional", 2, dtype=torch.float32, device=device)
    assert head.topk(features, 3, "clade", beam=4).node.sort().values.tolist() == [[0, 1, 4]] * 2


def test_ties_go_to_the_lowest_id():
    head, features, _ = random_head(Taxonomy.from_parents([5, 4, 5, 4, -1, -1]), "conditional", 1, bias=False)
    head.weight.data.zero_()
    assert head.topk(features, 3).node.tolist() == [[0, 1, 2]]
    assert [head.decode(features, threshold).node.item() for threshold in (None, 0.25, 0.5, 1)] == [
        0,
        0,
        4,
        -1,
    ]


@every_kind
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_bad_row_gets_no_answer(kind, bad, device):
    head, features, _ = random_head(random_tree(2), kind, 3, device=device)
    clean = head.decode(features)
    features.data[1] = bad
    answer = head.decode(features)
    assert answer.node[1] == -1 and answer.confidence[1].isnan()
    assert_same([field[::2] for field in answer], [field[::2] for field in clean])


@every_kind
def test_an_empty_batch(kind, device):
    head, features, _ = random_head(balanced(2, 3), kind, 0, device=device)
    assert head.decode(features).path.shape == (0, 3)
    assert head.topk(features, 2).prob.shape == (0, 2)


def test_a_wide_beam_is_exact(device):
    head, features, _ = random_head(random_tree(2, 100), "conditional", 7, dtype=torch.float32, device=device)
    assert_same(
        head.topk(features, 5, beam=64), Oracle(head(features).detach(), head.taxonomy, "conditional").topk(5)
    )


def test_bad_arguments():
    head, features, _ = random_head(balanced(2, 2), "conditional", 2)
    with pytest.raises(ValueError, match="threshold"):
        head.decode(features, 0)
    with pytest.raises(ValueError, match=r"\[B, 5\]"):
        head.decode(features[:, :4])
    with pytest.raises(ValueError, match="at least 1"):
        head.topk(features, 0)
    with pytest.raises(ValueError, match="between k = 3"):
        head.topk(features, 3, beam=2)
    with pytest.raises(ValueError, match="conditional"):
        random_head(head.taxonomy, "hrn", 2)[0].topk(features, 1, beam=2)


@pytest.mark.parametrize("layout", ["plain", "transposed", "strided"])
@pytest.mark.parametrize("rows", [1, 5, 130])  # our own kernel, and oneDNN
def test_products_read_any_strides(layout, rows):
    torch.manual_seed(0)
    x, weight, bias = torch.randn(rows, 262), torch.randn(1003, 262), torch.randn(1003)
    if layout == "transposed":
        x, weight = x.T.contiguous().T, weight.T.contiguous().T
    elif layout == "strided":
        x, weight = x[:, ::2], weight[:, 1::2]
    close(linear(x, weight, bias), x.double() @ weight.double().T + bias, 1e-4)
