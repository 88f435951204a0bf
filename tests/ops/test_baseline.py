"""A benchmark means something only if its baseline computes what we do."""

import torch

import hrnfast
from bench.levelwise import Levelwise
from tests.ops.samples import close, every_kind, random_scores, random_tree


@every_kind
def test_the_level_by_level_baseline_agrees(kind):
    baseline = Levelwise(random_tree(2, 80), "cpu")
    tax, scores = baseline.tax, random_scores(baseline.tax, kind, 6, scale=6)
    close(baseline.marginals(scores, kind), hrnfast.marginals(scores, tax, kind))
    close(
        baseline.loss(scores, torch.arange(6), kind), -hrnfast.log_marginals(scores, tax, kind).diag().mean()
    )
    for threshold in None, 0.7:
        ours = hrnfast.decode(scores, tax, kind, threshold).node
        assert (ours >= 0).any()
        assert torch.equal(baseline.decode(scores, kind, threshold)[0], ours.clamp(min=0))
