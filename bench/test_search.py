"""Search against dense decoding, on `"conditional"` heads trained on synthetic features.

Each node has a random direction, and a sample is the sum of those on its path, plus noise. Species are
long-tailed, as sightings are, so many in the test set are rare or unseen in training.
"""

import os
from functools import lru_cache
from pathlib import Path

import pytest
import torch

from bench.trees import tree
from hrnfast import Taxonomy, TreeHead, decode, topk
from hrnfast.head.layout import CLASSES, LEAVES, layout_of
from hrnfast.head.products import linear
from hrnfast.head.search import best_first

CACHE = Path(os.environ.get("HRNFAST_HEADS", Path(__file__).parents[1] / ".cache" / "heads"))  # 1 GB
ZIPF = 1.15
NOISE = {("inat21", 256): 7.0, ("inat21", 1024): 14.0}  # or else 2: dense accuracy is then 60 to 80%
STEPS, BATCH, QUERIES, TIMED = 50, 2048, 256, 64


class Samples:
    def __init__(self, tax, width, noise, device):
        self.tax, self.noise, self.random = tax.to(device), noise, torch.Generator(device).manual_seed(0)
        options = {"generator": self.random, "device": device}
        self.directions = torch.randint(2, (len(tax) + 1, width), dtype=torch.int8, **options).mul_(2).sub_(1)
        self.directions[-1] = 0  # for the padding of a short path
        self.abundance = (torch.randperm(len(tax.leaves), **options) + 1.0).double() ** -ZIPF
        self.mean = 0
        self.mean = self.draw(BATCH)[0].mean(0)

    def draw(self, rows):
        target = self.tax.leaves[self.abundance.multinomial(rows, replacement=True, generator=self.random)]
        signal = self.directions[layout_of(self.tax.plan, target.device).paths(target)].sum(1).float()
        noise = torch.empty_like(signal).normal_(0, self.noise, generator=self.random)
        return (signal + noise) / signal.shape[1] ** 0.5 - self.mean, target


def train(head, samples):
    """SGD with each row's gradient clipped, so that rare nodes learn quickly and common ones stay stable."""
    for step in range(STEPS):
        head.loss(*samples.draw(BATCH), reduction="sum").backward()
        for parameter in head.parameters():
            rows = parameter.grad._values().view(parameter.grad._nnz(), -1)
            rows /= (rows.norm(dim=1, keepdim=True) / 4).clamp(min=1)
            parameter.data.add_(parameter.grad, alpha=-0.4 * (1 - step / STEPS))
        head.zero_grad()


@lru_cache(maxsize=1)
def head_and_queries(name, width, trained, device):
    """A "balanced" tree has a million leaves at one depth, so no shallow leaf ends a search early."""
    tax = Taxonomy.from_parents(torch.arange(1_111_110) // 10 - 1) if name == "balanced" else tree(name)
    torch.manual_seed(0)
    head = TreeHead(width, tax, "conditional", sparse=True, device=device)
    samples = Samples(tax, width, NOISE.get((name, width), 2.0), device)
    queries = samples.draw(QUERIES if device == "cpu" else 1024)
    saved = CACHE / f"{name}-{width}.pt"
    if trained and device == "cpu" and saved.exists():
        head.load_state_dict(torch.load(saved, weights_only=True, mmap=True))
    elif trained:
        train(head, samples)
        if device == "cpu":
            CACHE.mkdir(parents=True, exist_ok=True)
            torch.save(head.state_dict(), saved)
    return head.requires_grad_(False), *queries


QUESTIONS = {"best": (CLASSES, 1, None), "top5": (CLASSES, 5, None), "threshold": (LEAVES, 1, 0.5)}


@pytest.mark.parametrize("question", QUESTIONS)
@pytest.mark.parametrize(
    ("name", "width", "state"),
    [
        ("inat21", 256, "trained"),
        ("inat21", 1024, "trained"),
        ("ncbi", 256, "trained"),
        ("ncbi", 256, "untrained"),
        ("balanced", 256, "untrained"),
    ],
)
def test_search(race, name, width, state, question):
    """One query a call; the times are for all the timed queries together."""
    head, features, target = head_and_queries(name, width, state == "trained", "cpu")
    tax, (rank, k, threshold) = head.taxonomy, QUESTIONS[question]
    features = features[: QUERIES if state == "trained" else 8]

    def search(x):
        return head.topk(x, k) if k > 1 else head.decode(x, threshold)

    def dense(x, layer=torch.nn.functional.linear):
        scores = layer(x, head.weight, head.bias)
        return topk(scores, tax, k, head.kind) if k > 1 else decode(scores, tax, head.kind, threshold)

    rows = features.split(1)
    expected = torch.cat([dense(chunk).node for chunk in features.split(64)])
    assert torch.equal(torch.cat([search(x).node for x in rows]), expected)
    layout = layout_of(tax.plan, target.device)
    found = (best_first(x, head.weight, head.bias, layout, rank, k, threshold) for x in rows)
    scored = [len(tax) if search is None else int(search.scored) for search in found]  # None: it gave up
    notes = {"queries": len(rows), "scored_mean": sum(scored) // len(rows), "scored_max": max(scored)}
    if question == "best":
        notes["accuracy"] = round((expected == target[: len(rows)]).float().mean().item(), 3)
    timed = rows[:TIMED]
    baselines = {
        "dense": lambda: [dense(x) for x in timed],
        "dense, our product": lambda: [dense(x, linear) for x in timed],
    }
    rounds = 1 if len(tax) > 10**5 else 5
    race(lambda: [search(x) for x in timed], baselines, rounds=rounds, timed=len(timed), **notes)


@pytest.mark.cuda
@pytest.mark.parametrize("rows", [1, 1024])
@pytest.mark.parametrize(("k", "beam"), [(1, 1), (1, 4), (5, 8), (5, 32)])
def test_beam(race, k, beam, rows):
    head, features, target = head_and_queries("ncbi", 256, True, "cuda")
    exact, found = head.topk(features, k).node, head.topk(features, k, beam=beam).node
    recall = (exact[:, :, None] == found[:, None]).any(2).float().mean().item()
    accuracy = (exact[:, 0] == target).float().mean().item()
    batches = features[: 32 * rows].split(rows)
    race(
        lambda: [head.topk(x, k, beam=beam) for x in batches],
        {"dense": lambda: [topk(head(x), head.taxonomy, k, head.kind) for x in batches]},
        "cuda",
        rounds=3,
        calls=len(batches),
        recall=round(recall, 4),
        accuracy=round(accuracy, 3),
    )
