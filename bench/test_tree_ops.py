"""The public functions beside flat cross-entropy, softmax and level-by-level torch. Scores are synthetic.

On a GPU each contender is also timed as a replayed CUDA graph, which leaves Python out. "copy" moves the
bytes that the op must: the scores in, and one result out.
"""

from functools import cache

import pytest
import torch
import torch.nn.functional as F

import hrnfast
from bench.levelwise import Levelwise
from bench.trees import tree

SIZES = {
    "cpu": {
        "cub": (1, 64, 1024),
        "imagenet21k": (1, 256),
        "inat21": (1, 64, 256, 1024),
        "ncbi": (1, 4, 16, 64),
    },
    "cuda": {"cub": (64,), "imagenet21k": (2048,), "inat21": (1, 1024, 4096), "ncbi": (1, 16, 256)},
}
CASES = [
    pytest.param(device, name, rows, marks=[pytest.mark.cuda] * (device == "cuda"))
    for device, trees in SIZES.items()
    for name, batches in trees.items()
    for rows in batches
]
# Compiling a level-by-level function takes from seconds to, on the deep trees, minutes: so only these,
# and only for the default kind.
COMPILED = {"cpu": {("cub", 1), ("cub", 64), ("inat21", 1), ("inat21", 256)}, "cuda": {("inat21", 1024)}}
pytestmark = [
    pytest.mark.parametrize("kind", ["hrn", "flat", "conditional"]),
    pytest.mark.parametrize(("device", "name", "rows"), CASES),
]


@cache
def levelwise(name, device):
    return Levelwise(tree(name), device)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def contest(race, request, device, name, rows, kind):
    """Races `ours(tax)` on both id orders, `by_level(baseline, wrap)`, and any others."""

    def run(ours, by_level, others, compile_too=True):
        sorted_ids, shuffled_ids = tree(name), tree(name, "shuffled")
        baselines = {"shuffled ids": lambda: ours(shuffled_ids), **others}
        baselines["levelwise"] = by_level(levelwise(name, device), lambda function: function)
        compile_too = compile_too and kind == "hrn" and (name, rows) in COMPILED[device]
        if compile_too and request.config.getoption("--compiled"):
            baselines["levelwise compiled"] = by_level(levelwise(name, device), torch.compile)
        notes = {}
        if device == "cuda":
            calls = {"ours": lambda: ours(sorted_ids), **baselines}
            notes["graph_us"] = {peer: replay_microseconds(call) for peer, call in calls.items()}
        race(lambda: ours(sorted_ids), baselines, device, rounds=5 if device == "cpu" else 3, **notes)

    return run


@cache
def side_stream():
    return torch.cuda.Stream()


def replay_microseconds(call, replays=10):
    if torch.cuda.memory_reserved() > 2**34:  # a capture cannot reclaim what earlier graphs left
        torch.cuda.empty_cache()
    graph, stream = torch.cuda.CUDAGraph(), side_stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call()
        graph.capture_begin()
        call()
        graph.capture_end()
        start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        graph.replay()
        start.record()
        for _ in range(replays):
            graph.replay()
        stop.record()
    stop.synchronize()
    return round(1e3 * start.elapsed_time(stop) / replays, 1)


@pytest.fixture
def scores(device, name, rows, kind):
    tax = tree(name)
    torch.manual_seed(0)
    return torch.randn(rows, len(tax.classes) if kind == "flat" else len(tax), device=device)


def copy_of(scores, columns):
    """A copy that reads and writes as many bytes as the scores and a result of this width."""
    source = scores.new_empty(len(scores), (scores.shape[1] + columns) // 2).normal_()
    sink = torch.empty_like(source)
    return lambda: sink.copy_(source)


def test_loss(contest, request, scores, device, name, kind):
    leaves = torch.randint(len(tree(name).leaves), scores.shape[:1], device=device)
    mixed = torch.randint(len(tree(name)), scores.shape[:1], device=device)

    def step(loss, *arguments):
        x = scores.detach().requires_grad_()
        loss(x, *arguments).backward()

    def by_level(baseline, wrap):
        loss = wrap(baseline.loss)
        return lambda: step(loss, mixed, kind)

    others = {
        "cross-entropy": lambda: step(F.cross_entropy, leaves),
        "copy": copy_of(scores, scores.shape[1]),
    }
    if (
        request.config.getoption("--compiled")
        and device == "cuda"
        and kind == "hrn"
        and scores.numel() > 16e6
    ):
        compiled = torch.compile(lambda x, y: F.cross_entropy(x, y), dynamic=False)
        others["cross-entropy compiled"] = lambda: step(compiled, leaves)
    contest(lambda tax: step(hrnfast.tree_loss, mixed, tax, kind), by_level, others)


def test_marginals(contest, scores, name, kind):
    def by_level(baseline, wrap):
        marginals = wrap(baseline.marginals)
        return lambda: marginals(scores, kind)

    others = {"softmax": lambda: scores.softmax(1), "copy": copy_of(scores, len(tree(name)))}
    contest(lambda tax: hrnfast.marginals(scores, tax, kind), by_level, others)


@pytest.mark.parametrize("threshold", [None, 0.7])
def test_decode(contest, scores, device, kind, threshold):
    def by_level(baseline, wrap):
        decode = wrap(baseline.decode)
        return lambda: decode(scores, kind, threshold)

    others = {"softmax": lambda: scores.softmax(1)}
    contest(lambda tax: hrnfast.decode(scores, tax, kind, threshold), by_level, others, device == "cpu")
