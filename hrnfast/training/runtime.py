"""Where training runs: the device, its precision, the other processes and the progress bars."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn

from hrnfast._extras import require

Item = TypeVar("Item")
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class Runtime:
    """One process of a job, which `torchrun` or `accelerate launch` may have started beside others."""

    def __init__(self, device: str | None = None, precision: str = "auto", progress: bool = True) -> None:
        wanted = _usable(device)
        launched = int(os.environ.get("WORLD_SIZE", 1)) > 1
        # accelerate fixes its precision and device once a process, so those stay ours: calls may differ.
        self.accelerator = require("accelerate", "train").Accelerator(cpu=launched and wanted.type == "cpu")
        self.device = self.accelerator.device if launched and wanted.type != "cpu" else wanted
        self.rank, self.processes = self.accelerator.process_index, self.accelerator.num_processes
        self.main = self.rank == 0
        self.dtype = _fastest(self.device) if precision == "auto" else DTYPES[precision]
        self.progress = progress and self.main

    def autocast(self, enabled: bool = True) -> torch.autocast:
        return torch.autocast(self.device.type, self.dtype, enabled and self.dtype != torch.float32)

    def distribute(self, module: nn.Module) -> nn.Module:
        if self.processes == 1:
            return module
        if self.device.type == "cuda":
            # torch's own conversion would drop the activations that timm keeps inside its norm layers.
            module = require("timm.layers", "train").convert_sync_batchnorm(module)
        self.accelerator.free_memory()  # it would keep every model that it ever prepared
        return self.accelerator.prepare_model(module, device_placement=False)

    def gather(self, item: Item) -> list[Item]:
        """Every process's ``item``, by rank."""
        return require("accelerate.utils", "train").gather_object([item])

    def barrier(self) -> None:
        self.accelerator.wait_for_everyone()

    def seed(self, seed: int) -> None:
        """Seed torch's own generators. `torch.manual_seed` is too slow for every step."""
        torch.default_generator.manual_seed(seed)
        if self.device.type != "cpu":
            torch.get_device_module(self.device).manual_seed(seed)

    def track(self, items: Iterable[Item], title: str, total: int, done: int = 0) -> Iterator[Item]:
        if not self.progress:
            yield from items
            return
        rich: Any = require("rich.progress", "cli")
        columns = [*rich.Progress.get_default_columns(), rich.TimeElapsedColumn()]
        with rich.Progress(*columns, console=require("rich.console", "cli").Console(stderr=True)) as bars:
            task = bars.add_task(title.ljust(20), total=total, completed=done)
            for item in items:
                yield item
                bars.advance(task)
            bars.update(task, completed=total)


def mix(*numbers: int) -> int:
    """A seed that depends on all of ``numbers``."""
    return int(np.random.SeedSequence(numbers).generate_state(1)[0])


def _usable(name: str | None) -> torch.device:
    present = torch.accelerator.current_accelerator(check_available=True)
    if name is None:
        return present or torch.device("cpu")
    try:
        device = torch.device(name)
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"cannot use device {name!r}: {str(error).splitlines()[0]}") from error
    return device


def _fastest(device: torch.device) -> torch.dtype:
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32
