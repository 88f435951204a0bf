"""Calibrated int8, written into the graph as QuantizeLinear / DequantizeLinear pairs.

Three choices here each lower the error of a ResNet-50's features against plain min/max calibration:
the first convolution stays in float32, ranges are clipped where that lowers the squared error, and each bias
takes up the mean error of its rounded weights.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from onnx import NodeProto
from torch import Tensor

from hrnfast.deploy.graph import Graph, attribute
from hrnfast.deploy.session import Session, expose

SAMPLES = 2048  # values kept of each tensor and batch
CLIPS = (1.0, 0.85, 0.7, 0.6, 0.5, 0.42, 0.35, 0.3)  # candidate shares of the observed range


@dataclass
class Observed:
    """What calibration saw of one tensor."""

    low: float = 0.0
    high: float = 0.0
    samples: list[Tensor] = field(default_factory=list)
    channel_means: list[Tensor] = field(default_factory=list)

    def add(self, values: Tensor, generator: torch.Generator) -> None:
        low, high = values.aminmax()
        self.low, self.high = min(self.low, float(low)), max(self.high, float(high))
        self.samples.append(values.flatten()[torch.randint(values.numel(), [SAMPLES], generator=generator)])
        if values.dim() == 4:
            self.channel_means.append(values.mean((0, 2, 3)))

    def grid(self, symmetric: bool) -> tuple[np.float32, np.integer]:
        """The scale and zero point that lose least of the samples."""
        samples = torch.cat(self.samples)

        def place(low: float, high: float) -> tuple[float, int]:
            scale = max(max(high, -low) / 127 if symmetric else (high - low) / 255, 1e-12)
            return scale, 128 if symmetric else round(-low / scale)

        def error(low: float, high: float) -> float:
            rounded = torch.fake_quantize_per_tensor_affine(samples, *place(low, high), 0, 255)
            return float(torch.dist(rounded, samples))

        if symmetric:
            peak = max(self.high, -self.low)
            peak = min((peak * clip for clip in CLIPS), key=lambda peak: error(-peak, peak))
            return np.float32(place(-peak, peak)[0]), np.int8(0)
        high = min((self.high * clip for clip in CLIPS), key=lambda high: error(self.low, high))
        low = min({self.low * clip for clip in CLIPS}, key=lambda low: error(low, high))
        scale, zero = place(low, high)
        return np.float32(scale), np.uint8(zero)


def to_int8(graph: Graph, batches: Iterable[Sequence[Tensor]], tensorrt: bool) -> None:
    """Quantise the network's convolutions and token-wise linear layers, with ranges from ``batches``.

    TensorRT wants symmetric int8 at the layers' inputs alone, and fuses the rest. ONNX Runtime picks its
    integer kernels only where outputs are quantised too, and gains a bit after each ReLU from uint8.
    """
    nodes, readers_of = graph.nodes, defaultdict(list)
    for node in nodes:
        for name in node.input:
            readers_of[name].append(node)
    layers = [node for node in nodes if _is_layer(node, graph)]
    if not layers:
        raise ValueError("int8 needs a network with convolutions or attention layers: export it in float16")
    observed = {layer.input[0]: Observed() for layer in layers}
    for node in [] if tensorrt else nodes:
        residual = node.op_type == "Add" and all(name in observed for name in node.input)
        if residual or (node.op_type == "Conv" and _is_layer(node, graph)):
            readers = readers_of[node.output[0]]
            fused = len(readers) == 1 and readers[0].op_type in ("Relu", "Clip")
            observed.setdefault((readers[0] if fused else node).output[0], Observed())
    for output in graph.outputs:  # the scores themselves are never rounded
        observed.pop(output.name, None)
    _observe(graph, batches, observed)
    grids = {name: seen.grid(symmetric=tensorrt) for name, seen in observed.items()}

    # ONNX Runtime would move the rounding ahead of a MaxPool, whose uint8 kernel is ten times slower.
    pooled = {node.output[0] for node in nodes if node.op_type == "MaxPool" and not tensorrt}
    rounded: dict[str, str] = {}
    graph.nodes = []
    for node in nodes:
        if _is_layer(node, graph):
            source = node.input[0]
            _round_weights(node, graph, observed[source], grids[source][0], whole_bias=not tensorrt)
        for place, name in enumerate(node.input):
            if name in grids and name not in rounded:
                rounded[name] = _round_tensor(name, *grids[name], graph, scale_first=name in pooled)
            node.input[place] = rounded.get(name, name)
        graph.nodes.append(node)


def _is_layer(node: NodeProto, graph: Graph) -> bool:
    if node.op_type not in ("Conv", "MatMul") or not all(name in graph.constants for name in node.input[1:]):
        return False
    shape = graph.constants[node.input[1]].shape
    if node.op_type == "MatMul":
        return len(shape) == 2
    return len(shape) == 4 and shape[1] * attribute(node, "group", 1) > 3  # not the one that reads pixels


def _observe(graph: Graph, batches: Iterable[Sequence[Tensor]], observed: dict[str, Observed]) -> None:
    session, generator = Session(expose(graph.serialized(), observed)), torch.Generator().manual_seed(0)
    for batch in batches:
        for name, values in session(*batch).items():  # freed before the next batch's are made
            if name in observed:
                observed[name].add(values, generator)


def _round_tensor(name: str, scale: np.float32, zero: np.integer, graph: Graph, scale_first: bool) -> str:
    step = scale
    if scale_first:
        name, step = graph.add("Mul", name, graph.constant(1 / scale)), np.float32(1)
    steps = graph.add("QuantizeLinear", name, graph.constant(step), graph.constant(zero))
    return graph.add("DequantizeLinear", steps, graph.constant(scale), graph.constant(zero))


def _round_weights(
    node: NodeProto, graph: Graph, seen: Observed, input_scale: np.float32, whole_bias: bool
) -> None:
    """Give the layer int8 weights with a scale for each output channel, and its corrected bias."""
    weight, convolution = graph.constants[node.input[1]], node.op_type == "Conv"
    rows = weight.reshape(len(weight), -1) if convolution else weight.T
    bias = graph.constants[node.input[2]] if len(node.input) > 2 else np.zeros(len(rows), np.float32)
    # A channel that is nearly all bias needs a scale at which that bias still fits 32 bits.
    scale = np.maximum(np.abs(rows).max(1) / 127, np.abs(bias) / input_scale / 2**30).clip(min=1e-12)
    steps = np.rint(rows / scale[:, None])

    def dequantized(values: np.ndarray, scale: np.ndarray, axis: int) -> str:
        parts = values, scale.astype(np.float32), np.zeros(len(scale), values.dtype)
        return graph.add("DequantizeLinear", *map(graph.constant, parts), axis=axis)

    stored = steps.reshape(weight.shape) if convolution else steps.T
    node.input[1] = dequantized(stored.astype(np.int8), scale, axis=0 if convolution else 1)
    if convolution:
        groups, channels = attribute(node, "group", 1), weight.shape[1]
        error = (steps * scale[:, None] - rows).reshape(groups, len(rows) // groups, channels, -1).sum(3)
        mean = torch.stack(seen.channel_means).mean(0).numpy().reshape(groups, 1, channels)
        bias = bias - (error * mean).sum(2).ravel()
        if whole_bias:
            name = dequantized(np.rint(bias / (scale * input_scale)).astype(np.int32), scale * input_scale, 0)
        else:
            name = graph.constant(bias.astype(np.float32))
        node.input[2:] = [name]
