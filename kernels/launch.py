"""What the kernels' launchers share."""

from typing import Any, NamedTuple

import torch


class Tiling(NamedTuple):
    """One program's tile of a matrix product, `rows` x `columns` in steps of `depth`."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    registers: int | None = None  # a cap a thread, so that more programs fit a multiprocessor


def shared_memory(device: torch.device) -> int:
    """The most bytes that one program may have. The interpreter, on the CPU, counts as a small card."""
    if device.type != "cuda":
        return 0
    properties: Any = torch.cuda.get_device_properties(device)  # torch's type stub lacks the field
    return properties.shared_memory_per_block_optin


def precision(dtype: torch.dtype) -> str:
    """How `tl.dot` multiplies float32: as exactly as torch's own products are set to."""
    exact = dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32"
    return "tf32x3" if exact else "tf32"


def launch(kernel: Any, grid: tuple[int, ...], tile: Tiling, *arguments: object) -> None:
    """Runs `kernel`, whose last three parameters are the tile's shape, on the current device."""
    kernel[grid](*arguments, *tile[:3], num_warps=tile.warps, num_stages=tile.stages, maxnreg=tile.registers)
