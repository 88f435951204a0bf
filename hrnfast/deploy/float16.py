"""Mixed precision, written into the graph as casts, which is the only form that TensorRT 11 takes."""

from functools import cache

import numpy as np
from onnx import TensorProto

from hrnfast.deploy.graph import Graph

PRODUCTS = {"Conv", "Gemm", "MatMul"}
# These stay in float16 if their data is. Sums, norms, softmax and all else go back to float32.
ELEMENTWISE = {"Add", "Clip", "Concat", "Elu", "Erf", "HardSigmoid", "HardSwish", "Relu", "Sigmoid", "Tanh"}
MOVES = {"Flatten", "MaxPool", "Reshape", "Shape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"}
LARGEST = float(np.finfo(np.float16).max)


def to_float16(graph: Graph) -> None:
    """Run the network's convolutions and matrix products in float16, and the cheap steps between them."""
    nodes, graph.nodes = graph.nodes, []
    outputs = {output.name for output in graph.outputs}
    halves: set[str] = set()

    @cache
    def half(name: str) -> str:
        if name in graph.constants:
            return graph.constant(graph.constants[name].astype(np.float16))
        return name if not name or name in halves else graph.add("Cast", name, to=TensorProto.FLOAT16)

    @cache
    def single(name: str) -> str:
        return graph.add("Cast", name, to=TensorProto.FLOAT) if name in halves else name

    def fits(name: str) -> bool:
        return name not in graph.constants or bool(np.abs(graph.constants[name]).max(initial=0) <= LARGEST)

    for node in nodes:
        data = list(node.input[:1] if node.op_type in MOVES else node.input)
        follows = all(name in halves or name in graph.constants or not name for name in data)
        follows &= node.op_type in ELEMENTWISE | MOVES and not halves.isdisjoint(data)
        if (follows or node.op_type in PRODUCTS) and all(map(fits, data)):
            node.input[: len(data)] = [half(name) for name in data]
            graph.nodes.append(node)
            for place, name in enumerate(node.output if node.op_type != "Shape" else []):
                if name in outputs:  # keeps its name and its type
                    node.output[place] = graph.fresh(name)
                    graph.add("Cast", node.output[place], output=name, to=TensorProto.FLOAT)
                else:
                    halves.add(name)
        else:
            node.input[:] = [single(name) for name in node.input]
            graph.nodes.append(node)
