"""Which backend serves a call: our kernels on the CPU and on CUDA, else plain torch."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.compiler
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_tracing
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from hrnfast.ops import native, plain
from hrnfast.ops.launchers import extension

VECTOR_WIDTHS: tuple[str, ...] = extension.vector_widths if extension else ()
HAS_CUDA: bool = extension is not None and extension.has_cuda
_plain_only = extension is None


def backend_for(scores: Tensor) -> Any:
    # In torch 2.11, is_exporting() is also true under torch.compile; the flag behind it is not.
    if _plain_only or torch.compiler._is_exporting_flag:
        return plain
    if _are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return plain
    if not is_dynamo_compiling() and _is_tracing():  # a traced file must load without us
        return plain
    if scores.is_cpu or (HAS_CUDA and scores.is_cuda):
        return native
    if scores.is_cuda and not is_dynamo_compiling():
        warnings.warn(
            "hrnfast was built where nvcc was not on the PATH, so GPU tensors run on plain torch, several "
            "times slower. Install the CUDA toolkit, then install hrnfast again.",
            stacklevel=1,
        )
    return plain


@contextmanager
def use_backend(name: str, tile: int = 0) -> Iterator[None]:
    """For tests and benchmarks: run the whole process on one backend.

    ``name`` is "plain", "native", one of VECTOR_WIDTHS, or "team", which gives CPU tensors to the GPU's
    program on host threads. ``tile`` is the size of the GPU tiles of trees that are first used meanwhile.
    """
    global _plain_only
    if name not in (known := ("plain", "native", "team", *VECTOR_WIDTHS)):
        raise ValueError(f"the backend must be one of {known}, not {name!r}")
    extension.select_backend(name, tile)
    _plain_only = name == "plain"
    try:
        yield
    finally:
        extension.select_backend("native", 0)
        _plain_only = False
