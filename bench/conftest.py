"""The `race` fixture: our code beside its baselines, in one run, saved under bench/results."""

import json
import os
import platform
import statistics
import time
from collections import defaultdict
from pathlib import Path

import pytest
import torch

from bench.trees import untuned
from tests.conftest import data, pytest_runtest_setup  # noqa: F401

RESULTS = Path(os.environ.get("HRNFAST_RESULTS", Path(__file__).parent / "results"))
SHORTEST_SAMPLE = 1e-2  # seconds; quicker calls are repeated within a sample
finished = defaultdict(dict)


def pytest_addoption(parser):
    parser.addoption("--compiled", action="store_true", help="add the baselines that need torch.compile")


@pytest.fixture(scope="module")
def tax(request):
    return untuned(request.param, lambda: request.getfixturevalue("data"))


def hardware(device):
    if device == "cuda":
        return torch.cuda.get_device_name()
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    model = next((line.partition(": ")[2] for line in lines if "model name" in line), platform.machine())
    return f"{model}, {torch.get_num_threads()} threads"


def repeat(call, times, device):
    """Seconds per call, with the device drained before the clock stops."""
    start = time.perf_counter()
    for _ in range(times):
        call()
    if device == "cuda":
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / times


def save(suite, device, rows):
    """A partial run replaces only its own rows."""
    path = RESULTS / f"{suite}-{device}.json"
    saved = json.loads(path.read_text()) if path.exists() else {}
    saved |= {"hardware": hardware(device), "torch": torch.__version__, **rows}
    lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in saved.items())
    RESULTS.mkdir(parents=True, exist_ok=True)
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


@pytest.fixture
def race(benchmark, request):
    """race(ours, {"name": baseline}, device="cpu", rounds=7, **notes) -> median seconds by name.

    The contenders take turns, so that a noisy neighbour slows all alike. Notes are saved with the times.
    """

    def run(ours, baselines, device="cpu", rounds=7, **notes):
        calls = {"ours": ours, **baselines}
        times = {}
        for name, call in calls.items():
            taken = repeat(call, 1, device)
            if taken < 1:  # the first call may have compiled or filled caches
                taken = repeat(call, 1, device)
            times[name] = max(1, int(SHORTEST_SAMPLE / taken))
        samples = {name: [] for name in calls}

        def sample(*names):
            for name in names:
                if times[name] > 1:  # or it would pay for the caches that the last contender emptied
                    repeat(calls[name], 1, device)
                samples[name].append(repeat(calls[name], times[name], device))

        benchmark.pedantic(sample, args=["ours"], setup=lambda: sample(*baselines), rounds=rounds)
        medians = {name: statistics.median(values) for name, values in samples.items()}
        row = {
            "ms": {name: float(f"{1e3 * value:.4g}") for name, value in medians.items()},
            "ours_over": {name: round(medians["ours"] / medians[name], 3) for name in baselines},
            "spread": round(max(samples["ours"]) / min(samples["ours"]), 2),
            **notes,
        }
        benchmark.extra_info.update(row, calls_per_round=times["ours"])
        suite = request.path.stem.removeprefix("test_")
        finished[suite, device][request.node.name] = row
        save(suite, device, {request.node.name: row})
        return medians

    return run


def pytest_terminal_summary(terminalreporter):
    for (suite, device), rows in finished.items():
        terminalreporter.section(f"{suite} on {hardware(device)}: time, and ours over each baseline")
        for name, row in rows.items():
            ratios = "  ".join(f"{ratio:.2f}x {peer}" for peer, ratio in row["ours_over"].items())
            terminalreporter.write_line(f"{name:62} {row['ms']['ours']:9.4f} ms  {ratios}")
