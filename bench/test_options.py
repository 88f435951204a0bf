"""Each option and interface beside the plain call, on trees that the kernels were not tuned to.

Scores are synthetic, about four million of them. "ours" is the plain call.
"""

import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import hrnfast
from bench.trees import renumber
from hrnfast import Taxonomy

FILES = {
    "wordnet": ("wordnet.parent-child.pruned.txt", {"multiple_parents": "first"}),
    "google": ("google_2021_with_ids.txt", {}),
    "speciesnet": ("speciesnet.labels.txt", {}),
}
SHAPES = {"chain": [*range(1, 1000), -1], "star": [50_000] * 50_000 + [-1]}
every_tree = pytest.mark.parametrize("tax", [*FILES, *SHAPES, "wordnet-shuffled"], indirect=True)


@pytest.fixture(scope="module")
def tax(request):
    name, _, shuffled = request.param.partition("-")
    if name in SHAPES:
        return Taxonomy.from_parents(SHAPES[name])
    tax = Taxonomy.load(request.getfixturevalue("data") / "taxonomies" / FILES[name][0], **FILES[name][1])
    order = np.random.default_rng(0).permutation(len(tax))
    return Taxonomy.from_parents(renumber(tax.parents.numpy(), order)) if shuffled else tax


@pytest.fixture
def scores(tax):
    torch.manual_seed(0)
    torch.compiler.reset()
    return torch.randn(max(64, 2**22 // len(tax) // 32 * 32), len(tax))


def variants(call, scores):
    others = {"float16": scores.half(), "bfloat16": scores.bfloat16(), "transposed": scores.T.contiguous().T}
    others["every other column"] = scores.repeat_interleave(2, 1)[:, ::2]
    return {name: lambda x=x: call(x) for name, x in others.items()}


@every_tree
def test_loss(race, request, tax, scores):
    target, weight = torch.randint(len(tax), scores.shape[:1]), torch.rand(len(tax))

    def step(loss, x=scores, **options):
        x = x.detach().requires_grad_()
        torch.autograd.grad(loss(x, target, **options).sum(), x)

    def plain(x, y, **options):
        return hrnfast.tree_loss(x, y, tax, **options)

    module = hrnfast.TreeLoss(tax)
    others = {
        "cross-entropy": lambda: step(F.cross_entropy),
        "module": lambda: step(module),
        "weight": lambda: step(plain, weight=weight),
        "label_smoothing": lambda: step(plain, label_smoothing=0.1),
        "reduction none": lambda: step(plain, reduction="none"),
        **variants(lambda x: step(plain, x), scores),
    }
    if request.config.getoption("--compiled"):
        compiled = torch.compile(module, fullgraph=True)
        others["compiled module"] = lambda: step(compiled)
    race(lambda: step(plain), others, rounds=5)


@every_tree
def test_marginals(race, tax, scores):
    allow = torch.rand(len(scores), len(tax.classes)) < 0.5
    others = {
        "softmax": lambda: scores.softmax(1),
        "log": lambda: hrnfast.log_marginals(scores, tax),
        "allow": lambda: hrnfast.marginals(scores, tax, allow=allow),
        **variants(lambda x: hrnfast.marginals(x, tax), scores),
    }
    race(lambda: hrnfast.marginals(scores, tax), others, rounds=5)


@every_tree
def test_decode(race, request, tax, scores):
    allow, module = torch.rand(len(scores), len(tax.classes)) < 0.5, hrnfast.Decoder(tax)
    others = {
        "softmax": lambda: scores.softmax(1),
        "module": lambda: module(scores),
        "threshold": lambda: hrnfast.decode(scores, tax, threshold=0.7),
        "allow": lambda: hrnfast.decode(scores, tax, allow=allow),
        "top 5": lambda: hrnfast.topk(scores, tax, 5),
        "rank": lambda: hrnfast.topk(scores, tax, 5, rank=1),
        **variants(lambda x: hrnfast.decode(x, tax), scores),
    }
    if request.config.getoption("--compiled"):
        compiled = torch.compile(module, fullgraph=True)
        others["compiled module"] = lambda: compiled(scores)
    race(lambda: hrnfast.decode(scores, tax), others, rounds=5)


def test_help(race):
    def python(*arguments):
        return lambda: subprocess.run([sys.executable, *arguments], check=True, capture_output=True)

    race(python("-m", "hrnfast", "--help"), {"bare python": python("-c", "pass")}, rounds=3)


def test_first_loss(race):
    """The note is the time from after `import torch` to the first gradient, in a new process."""
    script = """
import time, torch
start = time.perf_counter()
import hrnfast
tax = hrnfast.Taxonomy.from_parents([2, 2, -1])
hrnfast.tree_loss(torch.zeros(1, 3, requires_grad=True), torch.tensor([0]), tax).backward()
print(time.perf_counter() - start)
"""

    def python(code):
        return subprocess.run([sys.executable, "-c", code], check=True, capture_output=True).stdout

    added = round(sorted(float(python(script)) for _ in range(3))[1], 3)
    race(
        lambda: python(script),
        {"import torch": lambda: python("import torch")},
        rounds=1,
        added_seconds=added,
    )
