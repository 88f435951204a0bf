"""The fused output layer against `F.linear` and a loss on its scores. Features and labels are synthetic.

The largest CPU cases need 16 GB and minutes; pick cases with -k.
"""

import ctypes
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from bench.trees import every_tree, tree
from hrnfast import Taxonomy, TreeHead, decode, tree_loss
from hrnfast.head import RowAdam
from hrnfast.head.layout import layout_of

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
DTYPES = {"cpu": torch.float32, "cuda": torch.bfloat16}
MB = 1e6
SCORES = 500_000_000  # or a little more: rows come in multiples of 64


def problem(taxonomy, kind, rows, width, device, **options):
    torch.manual_seed(0)
    head = TreeHead(width, taxonomy, kind, device=device, dtype=DTYPES[device], **options)
    features = torch.randn(rows, width, device=device, dtype=DTYPES[device], requires_grad=True)
    return head, features, taxonomy.leaves[torch.randint(len(taxonomy.leaves), (rows,))].to(device)


def stepper(loss, head, features):
    return lambda: torch.autograd.grad(loss(), [features, *head.parameters()])


def peak_bytes(call, device):
    """How far the call raises the process's memory: allocated on a GPU, resident on the CPU."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before

    def status(field):
        return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # restarts the high-water mark
    before = status("VmRSS")
    call()
    return status("VmHWM") - before


def memory(step, head, features):
    """Peak memory beyond the weight gradient, beside what the scores and their gradient would take."""
    layout_of(head.taxonomy.plan, features.device).columns(head.kind)  # these tables are built once, and stay
    extra = peak_bytes(step, features.device.type) - head.weight.nbytes * (not head.sparse)
    scores = 2 * len(features) * head.out_features * features.element_size()
    return {"extra_mb": round(extra / MB, 1), "scores_mb": round(scores / MB, 1)}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["hrn", "flat", "conditional"])
@pytest.mark.parametrize("width", [256, 1024])
@pytest.mark.parametrize("name", ["inat21", "ncbi"])
def test_loss(race, name, width, kind, device):
    taxonomy = tree(name)
    columns = len(taxonomy.classes) if kind == "flat" else len(taxonomy)
    rows = -(-SCORES // (64 * columns)) * 64
    head, features, target = problem(taxonomy, kind, rows, width, device)
    ours = stepper(lambda: head.loss(features, target), head, features)
    losses = {"linear + tree_loss": lambda: tree_loss(head(features), target, taxonomy, kind)}
    if device == "cuda":
        losses["linear + cross_entropy"] = lambda: F.cross_entropy(head(features), target)
    baselines = {peer: stepper(loss, head, features) for peer, loss in losses.items()}
    if device == "cuda":
        ours()  # cuBLAS makes its workspaces
    used = {}

    def measured():
        """The warm-up call doubles as the one whose memory is read: a call can take 20 s."""
        return ours() if used else used.update(memory(ours, head, features))

    race(measured, baselines, device, rounds=7 if device == "cuda" else 1, rows=rows, memory=used)


@every_tree
@pytest.mark.parametrize("kind", ["hrn", "conditional"])
@pytest.mark.parametrize("rows", [32, 256])
def test_untuned(race, tax, rows, kind):
    """The loss at width 256 beside the unfused ones and its own options; then decoding, fused and not."""
    head, features, target = problem(tax, kind, rows, 256, "cpu")
    torch.compiler.reset()
    compiled = torch.compile(head.loss, fullgraph=True, backend="aot_eager")
    losses = {
        "linear + cross_entropy": lambda: F.cross_entropy(head(features), target),
        "linear + tree_loss": lambda: tree_loss(head(features), target, tax, kind),
        "label_smoothing": lambda: head.loss(features, target, label_smoothing=0.1),
        "reduction=none": lambda: head.loss(features, target, reduction="none").sum(),
        "compiled": lambda: compiled(features, target),
    }
    others = {name: stepper(loss, head, features) for name, loss in losses.items()}
    others["decode"] = lambda: head.decode(features)
    others["linear + decode"] = torch.no_grad()(lambda: decode(head(features), tax, kind))
    race(stepper(lambda: head.loss(features, target), head, features), others, rounds=5)


OPTIMIZERS = {
    "sgd": (lambda p: torch.optim.SGD(p, 0.1), lambda p: torch.optim.SGD(p, 0.1, fused=True)),
    "adam": (RowAdam, lambda p: torch.optim.Adam(p, fused=True)),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("rows", [256, 1024])
def test_conditional_step(race, rows, optimizer, device):
    taxonomy = tree("ncbi")
    head, features, target = problem(taxonomy, "conditional", rows, 256, device, sparse=True)

    def training(loss, make):
        updater = make(head.parameters())

        def step():
            loss().backward()
            updater.step()
            updater.zero_grad()

        return step

    sparse, dense = OPTIMIZERS[optimizer]
    ours = training(lambda: head.loss(features, target), sparse)
    unfused = training(lambda: tree_loss(head(features), target, taxonomy, "conditional"), dense)
    race(ours, {"unfused": unfused}, device, rounds=7 if device == "cuda" else 2)


@pytest.mark.parametrize("nodes", [10**power for power in range(3, 8)])
def test_growth(race, nodes):
    """A synthetic tree with ten children a node, 256 rows, width 32."""
    head, features, target = problem(
        Taxonomy.from_parents(torch.arange(nodes) // 10 - 1), "hrn", 256, 32, "cpu"
    )
    ours = stepper(lambda: head.loss(features, target), head, features)
    unfused = stepper(lambda: tree_loss(head(features), target, head.taxonomy), head, features)
    baselines = {"linear + tree_loss": unfused} if nodes <= 10**6 else {}
    race(ours, baselines, rounds=3 if baselines else 1, memory=memory(ours, head, features))
