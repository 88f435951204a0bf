"""Each option and interface beside the plain call, on trees that the kernels were not tuned to.

Scores are synthetic, about four million of them. "ours" is the plain call.
"""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import hrnfast
from bench.trees import every_tree

every_kind = pytest.mark.parametrize("kind", ["hrn", "flat", "conditional"])


@pytest.fixture
def case(tax, kind):
    """A taxonomy that suits the kind, its scores, and a mask that allows half of the classes, rounded up."""
    if kind == "flat" and len(tax.leaves) == 1:
        pytest.skip("one column is no classifier")
    torch.manual_seed(0)
    torch.compiler.reset()
    tax = tax.with_classes(tax.leaves.tolist()) if kind == "flat" else tax
    rows = max(64, 2**22 // len(tax) // 32 * 32)
    allow = torch.rand(rows, len(tax.classes)).argsort(1) % 2 == 0
    return tax, torch.randn(rows, len(tax.classes if kind == "flat" else tax)), allow


def variants(call, scores):
    others = {"float16": scores.half(), "bfloat16": scores.bfloat16(), "transposed": scores.T.contiguous().T}
    others["every other column"] = scores.repeat_interleave(2, 1)[:, ::2]
    others["extreme scores"] = 100 * scores
    return {name: lambda x=x: call(x) for name, x in others.items()}


@every_kind
@every_tree
def test_loss(race, request, case, kind):
    tax, scores, _ = case
    target, weight = torch.randint(len(tax), scores.shape[:1]), torch.rand(len(tax))

    def step(loss, x=scores, y=target, **options):
        x = x.detach().requires_grad_()
        torch.autograd.grad(loss(x, y, **options).sum(), x)

    def plain(x, y, **options):
        return hrnfast.tree_loss(x, y, tax, kind, **options)

    module, columns = hrnfast.TreeLoss(tax, kind), target % scores.shape[1]
    others = {
        "cross-entropy": lambda: step(F.cross_entropy, y=columns),
        "module": lambda: step(module),
        "weight": lambda: step(plain, weight=weight),
        "label_smoothing": lambda: step(plain, label_smoothing=0.1),
        "weight and label_smoothing": lambda: step(plain, weight=weight, label_smoothing=0.1),
        "reduction none": lambda: step(plain, reduction="none"),
        **variants(lambda x: step(plain, x), scores),
    }
    if request.config.getoption("--compiled"):
        compiled = torch.compile(module, fullgraph=True)
        others["compiled module"] = lambda: step(compiled)
    race(lambda: step(plain), others)


@every_kind
@every_tree
def test_marginals(race, case, kind):
    tax, scores, allow = case
    others = {
        "softmax": lambda: scores.softmax(1),
        "log": lambda: hrnfast.log_marginals(scores, tax, kind),
        "allow": lambda: hrnfast.marginals(scores, tax, kind, allow),
        **variants(lambda x: hrnfast.marginals(x, tax, kind), scores),
    }
    race(lambda: hrnfast.marginals(scores, tax, kind), others)


@every_kind
@every_tree
def test_marginals_and_backward(race, case, kind):
    tax, scores, allow = case
    upstream = torch.randn(len(scores), len(tax))

    def step(function, *arguments):
        x = scores.detach().requires_grad_()
        result = function(x, *arguments)
        torch.autograd.grad(result, x, upstream if result.shape == upstream.shape else scores)

    others = {
        "softmax": lambda: step(torch.softmax, 1),
        "log": lambda: step(hrnfast.log_marginals, tax, kind),
        "allow": lambda: step(hrnfast.marginals, tax, kind, allow),
    }
    race(lambda: step(hrnfast.marginals, tax, kind), others)


@every_kind
@every_tree
def test_decode(race, request, case, kind):
    tax, scores, allow = case
    module = hrnfast.Decoder(tax, kind)
    others = {
        "softmax": lambda: scores.softmax(1),
        "module": lambda: module(scores),
        "threshold": lambda: hrnfast.decode(scores, tax, kind, 0.7),
        "allow": lambda: hrnfast.decode(scores, tax, kind, allow=allow),
        "top 5": lambda: hrnfast.topk(scores, tax, 5, kind),
        "rank": lambda: hrnfast.topk(scores, tax, 5, kind, rank=1),
        "top 100": lambda: hrnfast.topk(scores, tax, 100, kind),
        "torch's top 100": lambda: scores.topk(100),
        **variants(lambda x: hrnfast.decode(x, tax, kind), scores),
    }
    if request.config.getoption("--compiled"):
        compiled = torch.compile(module, fullgraph=True)
        others["compiled module"] = lambda: compiled(scores)
    race(lambda: hrnfast.decode(scores, tax, kind), others)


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
