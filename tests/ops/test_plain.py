"""What only the plain-torch backend has to show."""

import numpy as np
import pytest
import torch

import hrnfast
from hrnfast import Taxonomy
from hrnfast.ops import use_backend
from tests.ops.samples import close, every_kind, random_scores
from tests.oracle import Oracle

SHAPES = {
    "chain": [*range(1, 300), -1],
    "comb": [node // 2 * 2 - 2 if node > 1 else -1 for node in range(300)],
    "no inner node": [-1] * 5,
    "strands": np.maximum(np.arange(300) - np.random.default_rng(0).integers(1, 6, 300), -1),
}


@every_kind
@pytest.mark.parametrize("shape", SHAPES)
def test_deep_and_flat_trees(kind, shape):
    tax = Taxonomy.from_parents(SHAPES[shape])
    scores = random_scores(tax, kind, 3, scale=1)
    oracle = Oracle(scores, tax, kind)
    with use_backend("plain"):
        close(hrnfast.log_marginals(scores, tax, kind), oracle.log_marginals)
        for threshold in None, 0.1, 0.7:
            for actual, expected in zip(
                hrnfast.decode(scores, tax, kind, threshold), oracle.decode(threshold)
            ):
                close(actual, expected)
        p = hrnfast.marginals(random_scores(tax, kind, 200, dtype=torch.float32), tax, kind)
    assert (p <= torch.nn.functional.pad(p, (0, 1), value=1)[:, tax.parents]).all()


@pytest.mark.parametrize("wrong", [3, -7])
def test_a_target_out_of_range_raises_on_the_cpu(wrong):
    tax, scores = Taxonomy.from_parents([2, 2, -1]), torch.zeros(2, 3)
    per_sample = torch.vmap(torch.func.grad(lambda row, node: hrnfast.tree_loss(row[None], node[None], tax)))
    assert per_sample(scores, torch.tensor([0, -100])).isfinite().all()
    with pytest.raises(IndexError, match=f"target {wrong} is out of range"):
        per_sample(scores, torch.tensor([0, wrong]))
    with use_backend("plain"), pytest.raises(IndexError, match=f"target {wrong} is out of range"):
        hrnfast.tree_loss(scores, torch.tensor([0, wrong]), tax)


def test_a_compiled_function_moves_the_tables_itself():
    tax, scores = Taxonomy.from_parents([2, 2, -1]), torch.zeros(2, 3, device="meta")
    compiled = torch.compile(lambda x: hrnfast.marginals(x, tax), fullgraph=True, backend="aot_eager")
    assert compiled(scores).is_meta and hrnfast.marginals(scores, tax).is_meta
