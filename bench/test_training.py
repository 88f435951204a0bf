"""A training step and the judging of its scores, on trees that nothing was tuned to. Data are synthetic."""

import torch
import torch.nn.functional as F
from torch import nn

from bench.trees import every_tree
from hrnfast import HRN, decode, marginals
from hrnfast.calibration import calibrate
from hrnfast.metrics import score

BATCH, WIDTH = 128, 2048


@every_tree
def test_step(race, tax):
    """Lean blocks, beside a flat network with as many hidden units and outputs."""
    model = HRN(tax, WIDTH)
    hidden = model.options["level_width"]
    blocks = nn.Linear(WIDTH, hidden * len(model.blocks))
    head = nn.Linear(hidden, len(tax))
    features, target = torch.randn(BATCH, WIDTH), torch.randint(len(tax), [BATCH])

    def ours():
        torch.autograd.grad(model.loss(features, target), [*model.parameters()])

    def flat():
        logits = head(blocks(features).view(BATCH, -1, hidden).sum(1).relu())
        torch.autograd.grad(F.cross_entropy(logits, target), [*blocks.parameters(), *head.parameters()])

    race(ours, {"flat": flat}, rounds=3)


@every_tree
def test_judging(race, tax):
    """Every figure of `metrics.score`, beside its inputs alone and beside a calibration."""
    scores = torch.randn(2**22 // len(tax), len(tax))
    target = torch.randint(len(tax), scores.shape[:1])
    others = {
        "decode and marginals": lambda: (decode(scores, tax), marginals(scores, tax)),
        "calibrate": lambda: calibrate(scores, target, tax),
    }
    race(lambda: score(scores, target, tax), others, rounds=3)
