"""The Triton kernels against the oracle: on a GPU, and without one in Triton's interpreter.

The interpreter has to be chosen before Triton is imported, so one test runs the others in a new process.
"""

import math
import os
import subprocess
import sys

import pytest
import torch

from hrnfast import Taxonomy
from hrnfast.head import blocks, totals
from hrnfast.head.layout import CLASSES, layout_of
from hrnfast.head.search import beam_topk
from tests.head.layers import assert_matches_oracle, assert_near, random_head
from tests.ops.samples import close, every_kind, random_tree
from tests.oracle import Oracle

softmax = pytest.importorskip("hrnfast.kernels.softmax")
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


@pytest.fixture(params=["cpu" if INTERPRETED else pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request, monkeypatch):
    if INTERPRETED:
        monkeypatch.setattr(totals, "uses_triton", lambda device, dtype: True)
    return request.param


@pytest.mark.skipif(INTERPRETED, reason="this is that process")
def test_in_the_interpreter():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__]
    run = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert run.returncode == 0 and " passed, 1 skipped" in run.stdout, run.stdout + run.stderr


@every_kind
def test_loss_with_removed_nodes_and_an_ignored_nan(kind, device):
    tax = random_tree(2, size=400, for_loss=True)  # several column tiles a program, and a ragged last one
    head, features, target = random_head(
        tax, kind, 7, width=70, removed=0.03, dtype=torch.float32, device=device
    )
    target[2] = -100
    assert_matches_oracle(head, features, target, 1e-5, reduction="none")
    features.data[2:4] = math.nan
    assert head.loss(features, target, reduction="none").isnan().nonzero().tolist() == [[3]]


@pytest.mark.parametrize(("kind", "size"), [("hrn", 261), ("hrn", 131), ("flat", 200)])  # wide and tall
def test_smoothing_in_several_blocks(kind, size, device, small_blocks):
    tax = random_tree(4, size=size, for_loss=True)
    head, features, target = random_head(tax, kind, 135, width=32, dtype=torch.float32, device=device)
    assert_matches_oracle(head, features, target, 1e-5, torch.rand(size), label_smoothing=0.3)


@pytest.mark.parametrize("apart", [False, True])
def test_half_precision_column_sums(apart, device, monkeypatch):
    """In float16, since the interpreter does not round bfloat16 as a GPU does."""
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: apart)
    torch.manual_seed(0)
    x, w = (torch.randn(rows, 1024, device=device).half() / 8 for rows in (130, 300))
    bounds = torch.tensor([[0, 5, 9, 300]] * 130, dtype=torch.int32, device=device)
    block = blocks.Block(x, w, torch.randn(300, device=device), None, bounds)
    totals, upstream = torch.rand(2, 130, 3, device=device)
    sums = torch.ones(2, 300, device=device)
    gradient = softmax.score_gradient(block, totals, upstream, sums[0], torch.float16)
    exact = block._replace(x=x.float(), w=w.float())
    assert_near(gradient, blocks.score_gradient(exact, totals, upstream, sums[1], torch.float32), 1e-3)
    assert_near(*sums, 1e-3)


def test_spines_of_several_steps(device):
    tax = Taxonomy.from_parents([-1, *range(149)])
    head, features, target = random_head(tax, "hrn", 3, width=32, dtype=torch.float32, device=device)
    assert_matches_oracle(head, features, target, 1e-4)


@pytest.mark.parametrize(("seed", "size", "rank"), [(2, 40, None), (4, 40, 1), (6, 3, None)])
def test_a_beam_as_wide_as_the_tree_is_exact(seed, size, rank, device):
    tax = random_tree(seed, size)
    head, features, _ = random_head(tax, "conditional", 3, 19, seed, 0.1, torch.float32, device)
    expected = Oracle(head(features).detach() / 2, tax, "conditional").topk(3, rank)
    features.data[2] = math.nan
    layout = layout_of(tax.plan, features.device)
    node, prob = beam_topk(features, head.weight, head.bias, layout, rank or CLASSES, 3, 20, 2.0)
    close(node[:2], expected[0][:2])
    close(prob[:2], expected[1][:2])
    assert (node[2] == -1).all() and prob[2].isnan().all()


def test_a_narrow_beam_misses_what_lies_under_a_weaker_parent(device):
    # Node 0 has 0.6, split among 300 leaves; node 1 has 0.4 and one leaf.
    tax = Taxonomy.from_parents([-1, -1, 1] + [0] * 300)
    head, features, _ = random_head(tax, "conditional", 1, dtype=torch.float32, device=device)
    head.weight.data.zero_()
    head.bias.data.zero_()
    head.bias.data[[0, 250]] = torch.tensor([1.5, 101.0], device=device).log()
    layout = layout_of(tax.plan, features.device)
    for beam, node, prob in ((1, 250, 0.6 * 101 / 400), (2, 2, 0.4)):
        answer = beam_topk(features, head.weight, head.bias, layout, CLASSES, 1, beam, 1.0)
        close(torch.cat(answer, 1), [[node, prob]])
