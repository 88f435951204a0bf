"""TensorRT engines, built and run by the same calls in TensorRT 10, TensorRT 11 and TensorRT-RTX."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from hrnfast._extras import require
from hrnfast.deploy.replay import Turns, capture
from hrnfast.images import File

USUAL_BATCH = 8  # kernels are tuned for it
DTYPES = {
    "FLOAT": torch.float32,
    "INT64": torch.int64,
    "INT32": torch.int32,
    "UINT8": torch.uint8,
    "BOOL": torch.bool,
}


def library() -> ModuleType:
    """Standard TensorRT if it is installed, else TensorRT-RTX."""
    return require("tensorrt" if find_spec("tensorrt") else "tensorrt_rtx", "tensorrt")


@cache
def _logger() -> Any:
    """One for the process, as TensorRT asks. It keeps the errors, since failed calls give no reason."""
    trt = library()

    class Logger(trt.ILogger):  # type: ignore[name-defined]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: list[str] = []

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.Severity.ERROR):
                self.errors.append(" ".join(message.split()))

    return Logger()


def _failure(what: str) -> ValueError:
    errors = _logger().errors
    reasons, errors[:] = "; ".join(errors[-3:]), []
    return ValueError(f"{what}: {reasons}" if reasons else what)


def platform(device: torch.device | None = None) -> dict[str, Any]:
    """What an engine that is built here is tied to. TensorRT-RTX compiles for the GPU only on loading."""
    trt = library()
    tied = trt.__name__ == "tensorrt"
    if tied and not torch.cuda.is_available():
        raise ValueError(
            "TensorRT builds for the GPU that it runs on, and there is none: export on the target"
        )
    capability = ".".join(map(str, torch.cuda.get_device_capability(device))) if tied else None
    return {"library": trt.__name__, "version": trt.__version__, "compute_capability": capability}


def _in_words(platform: dict[str, Any]) -> str:
    gpu = (
        f" for compute capability {platform['compute_capability']}" if platform["compute_capability"] else ""
    )
    return f"{platform['library']} {platform['version']}{gpu}"


def build_engine(graph: bytes | File, max_batch: int = 64) -> bytes:
    """A serialized engine for batches of 1 to ``max_batch``, in the precision that the ONNX graph states."""
    trt, _ = library(), platform()
    builder = trt.Builder(_logger())
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, _logger())
    graph = graph if isinstance(graph, bytes) else Path(graph).read_bytes()
    if not parser.parse(graph):
        raise _failure("TensorRT cannot read the graph")
    profile = builder.create_optimization_profile()
    for tensor in map(network.get_input, range(network.num_inputs)):
        row = tuple(tensor.shape)[1:]
        profile.set_shape(tensor.name, (1, *row), (min(USUAL_BATCH, max_batch), *row), (max_batch, *row))
    config = builder.create_builder_config()
    config.add_optimization_profile(profile)
    if (engine := builder.build_serialized_network(network, config)) is None:
        raise _failure("TensorRT cannot build an engine")
    return bytes(engine)


class Engine:
    """``engine(*inputs)`` gives the outputs by name, for CUDA tensors with any number of rows.

    It reads contiguous inputs where they are, and works on the caller's stream without waiting for it. From
    the second call in a row on the same input buffers, it replays a CUDA graph.

    Args:
        engine: a serialized engine, or its file.
        built_with: the manifest's ``engine`` entry, to tell a foreign engine by.
    """

    def __init__(
        self,
        engine: bytes | File,
        device: torch.device | str = "cuda",
        built_with: dict[str, Any] | None = None,
    ) -> None:
        if not torch.cuda.is_available():  # some TensorRT runtimes crash without a driver
            raise ValueError("a TensorRT engine needs an NVIDIA GPU, and PyTorch finds none")
        self.device = torch.empty(0, device=device).device
        trt, here = library(), platform(self.device)
        cure = "export it again on this machine"
        if built_with and any(built_with[key] != value for key, value in here.items()):
            raise ValueError(
                f"the engine was built with {_in_words(built_with)}, and this is {_in_words(here)}: {cure}"
            )
        with torch.cuda.device(self.device):
            self.runtime = trt.Runtime(_logger())
            self.engine = self.runtime.deserialize_cuda_engine(
                engine if isinstance(engine, bytes) else Path(engine).read_bytes()
            )
            self.context: Any = None if self.engine is None else self.engine.create_execution_context()
        if self.context is None:
            gpu = torch.cuda.get_device_name(self.device)
            raise _failure(
                f"{_in_words(here)} cannot load the engine on this {gpu}; if it is from another version or "
                f"GPU, {cure}"
            )

        names = [self.engine.get_tensor_name(index) for index in range(self.engine.num_io_tensors)]
        inputs = [name for name in names if self.engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT]
        self.max_batch = self.engine.get_tensor_profile_shape(inputs[0], 0)[2][0]
        self.inputs = {name: self._row(name) for name in inputs}
        with torch.inference_mode(False):
            rows = {name: self._row(name) for name in names if name not in inputs}
            self.buffers = {
                name: torch.empty(self.max_batch, *shape, dtype=dtype, device=self.device)
                for name, (dtype, shape) in rows.items()
            }
        for name, buffer in self.buffers.items():
            self.context.set_tensor_address(name, buffer.data_ptr())
        self.turns, self.side = Turns(self.device), torch.cuda.Stream(self.device)
        self.bound: list[int] = []
        self.graph: torch.cuda.CUDAGraph | None = None

    def _row(self, name: str) -> tuple[torch.dtype, tuple[int, ...]]:
        return DTYPES[self.engine.get_tensor_dtype(name).name], tuple(self.engine.get_tensor_shape(name))[1:]

    def __call__(self, *inputs: Tensor) -> dict[str, Tensor]:
        if len(inputs) != len(self.inputs):
            raise TypeError(
                f"the engine takes {' and '.join(self.inputs)}, and was given {len(inputs)} tensors"
            )
        rows = len(inputs[0])
        for tensor, (name, (dtype, shape)) in zip(inputs, self.inputs.items()):
            if (tensor.dtype, tensor.shape, tensor.device) != (dtype, (rows, *shape), self.device):
                raise ValueError(
                    f"{name} must be {dtype} {[rows, *shape]} on {self.device}, "
                    f"not {tensor.dtype} {[*tensor.shape]} on {tensor.device}"
                )
        with self.turns.take() as stream:
            outputs = {
                name: buffer.new_empty(rows, *buffer.shape[1:]) for name, buffer in self.buffers.items()
            }
            for start in range(0, rows, self.max_batch):
                part = slice(start, start + self.max_batch)
                self._run([_addressable(tensor[part]) for tensor in inputs], stream)
                for name, buffer in self.buffers.items():
                    outputs[name][part] = buffer[: rows - start]
        return outputs

    def _run(self, inputs: list[Tensor], stream: torch.cuda.Stream) -> None:
        binding = [len(inputs[0]), *(tensor.data_ptr() for tensor in inputs)]
        if binding == self.bound:
            self.graph = self.graph or capture(lambda: self._enqueue(self.side), self.side)[0]
            self.graph.replay()
            return
        # A graph is valid only while the context stays as it was recorded.
        self.graph, self.bound = None, []
        for name, tensor in zip(self.inputs, inputs):
            shaped = self.context.set_input_shape(name, tuple(tensor.shape))
            if not (shaped and self.context.set_tensor_address(name, tensor.data_ptr())):
                raise _failure(f"TensorRT refuses the input {name}")
        self._enqueue(stream)
        self.bound = binding

    def _enqueue(self, stream: torch.cuda.Stream) -> None:
        if not self.context.execute_async_v3(stream.cuda_stream):
            raise _failure("TensorRT cannot run the engine")


def _addressable(tensor: Tensor) -> Tensor:
    """TensorRT reads dense tensors that start on a 256-byte boundary."""
    if tensor.is_contiguous() and tensor.data_ptr() % 256 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
