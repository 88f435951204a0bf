"""Every Triton kernel compiles for Ampere and Hopper, and fits their shared memory. No GPU is needed."""

import pytest
import torch

triton = pytest.importorskip("triton")

from hrnfast.kernels import beam, fold, softmax  # noqa: E402
from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.compiler import ASTSource  # noqa: E402

SHARED_BYTES = {80: 99 << 10, 90: 227 << 10}  # of the smallest card that runs each binary
POINTERS = {
    "*bf16": "x w weight folded gradient",
    "*fp32": "bias spread totals upstream sums crown logs",
    "*i32": "keys bounds order leave spines lengths slots offsets children",
    "*i64": "nodes",
    "*i8": "answers",
    "fp32": "scale",
}


def variant(name, width):
    """A kernel, its tile for bfloat16, and its constants between the width and the tile."""
    totals, gradient = softmax.tilings(torch.empty(0, width, dtype=torch.bfloat16))
    return {
        "totals": (softmax.totals_kernel, totals, (width, "tf32")),
        "gradient": (softmax.gradient_kernel, gradient, (width, "tf32")),
        "fold": (fold.fold_kernel, fold.tiling(128, torch.bfloat16), (width, "tf32")),
        "unfold": (fold.unfold_kernel, fold.tiling(128, torch.bfloat16), (triton.language.bfloat16, "tf32")),
        "beam": (beam.beam_kernel, beam.tiling(width), (8,)),
    }[name]


@pytest.mark.parametrize(("capability", "width"), [(80, 256), (90, 1024)])
@pytest.mark.parametrize("name", ["totals", "gradient", "fold", "unfold", "beam"])
def test_compiles(name, capability, width, monkeypatch):
    monkeypatch.setattr(softmax, "shared_memory", lambda device: SHARED_BYTES[capability])
    kernel, tile, options = variant(name, width)
    types = {argument: kind for kind, names in POINTERS.items() for argument in names.split()}
    values = width, *options, *tile[:3]
    constants = dict(zip(kernel.arg_names[-len(values) :], values))
    signature = {arg: "constexpr" if arg in constants else types.get(arg, "i32") for arg in kernel.arg_names}
    aligned = {
        (index,): [["tt.divisibility", 16]]
        for index, (arg, kind) in enumerate(signature.items())
        if kind.startswith("*") or arg == "stride"
    }
    compiled = triton.compile(
        ASTSource(kernel, signature, constants, aligned),
        target=GPUTarget("cuda", capability, 32),
        options={"num_warps": tile.warps, "num_stages": tile.stages, "maxnreg": tile.registers},
    )
    assert compiled.asm["cubin"]
    assert compiled.metadata.shared <= SHARED_BYTES[capability]
    if name != "beam":
        assert ("wgmma" if capability == 90 else "mma.sync") in compiled.asm["ptx"]
