"""CUDA graphs: a whole forward pass as one launch."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor

Result = TypeVar("Result")


class Turns:
    """Lets threads and streams share one set of buffers on a device, one after another."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.lock, self.done = device, threading.Lock(), torch.cuda.Event()

    @contextmanager
    def take(self) -> Iterator[torch.cuda.Stream]:
        """Gives the caller's stream, which waits for the previous turn on the device and not on the host."""
        with self.lock, torch.cuda.device(self.device):
            stream = torch.cuda.current_stream()
            stream.wait_event(self.done)
            try:
                yield stream
            finally:
                self.done.record(stream)


def capture(
    work: Callable[[], Result], side: torch.cuda.Stream, pool: Any = None
) -> tuple[torch.cuda.CUDAGraph, Result]:
    """Record ``work`` without running it. That needs a ``side`` stream: the default one cannot."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(side):
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            result = work()
        finally:
            graph.capture_end()
    return graph, result


class Replay:
    """``function``, which treats each row by itself, as a graph for each batch size that it meets.

    Sizes are rounded up to 1, 2, 4 or a multiple of 8, so that few graphs are kept. They share their memory.
    """

    def __init__(self, function: Callable[[Tensor], Tensor], device: torch.device) -> None:
        self.function, self.turns, self.side = function, Turns(device), torch.cuda.Stream(device)
        self.pool = torch.cuda.graph_pool_handle()
        self.graphs: dict[int, tuple[Tensor, torch.cuda.CUDAGraph, Tensor]] = {}

    def __call__(self, inputs: Tensor) -> Tensor:
        rows = len(inputs)
        size = 1 << (rows - 1).bit_length() if rows < 8 else -(-rows // 8) * 8
        with self.turns.take() as stream:
            if size not in self.graphs:
                self.graphs[size] = self._record(inputs, size, stream)
            staged, graph, result = self.graphs[size]
            staged[:rows].copy_(inputs)
            graph.replay()
            return result[:rows].clone()

    @torch.inference_mode(False)  # later calls write to these buffers, in whichever mode they are made
    @torch.no_grad()
    def _record(
        self, like: Tensor, size: int, stream: torch.cuda.Stream
    ) -> tuple[Tensor, torch.cuda.CUDAGraph, Tensor]:
        layout = torch.channels_last if like.dim() == 4 else torch.contiguous_format
        staged = torch.empty(
            size, *like.shape[1:], dtype=like.dtype, device=stream.device, memory_format=layout
        ).zero_()
        self.side.wait_stream(stream)
        # Libraries choose kernels and allocate on first use, which cannot be recorded.
        with torch.cuda.stream(self.side):
            self.function(staged)
        stream.wait_stream(self.side)
        return staged, *capture(lambda: self.function(staged), self.side, self.pool)
