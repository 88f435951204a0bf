"""An ONNX graph as plain lists, to edit and to add to."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from onnx import NodeProto, ValueInfoProto, helper, numpy_helper
from torch import Tensor

OPSET, IR_VERSION = 18, 9  # old enough for TensorRT 10.0


class Graph:
    """``nodes`` are kept in the order of their use. Those that no output needs are left out on writing.

    ``constants`` are arrays, which can share the memory of a module's weights.
    """

    def __init__(
        self, nodes: Iterable[NodeProto] = (), constants: dict[str, np.ndarray] | None = None
    ) -> None:
        self.nodes, self.constants = list(nodes), dict(constants or {})
        self.inputs: list[ValueInfoProto] = []
        self.outputs: list[ValueInfoProto] = []
        self.count = 0

    def fresh(self, stem: str) -> str:
        self.count += 1
        return f"{stem}/{self.count}"

    def constant(self, array: Any) -> str:
        """Named by its content, so that a table is stored once however often it is used."""
        array = np.asarray(array)
        name = hashlib.sha256(f"{array.dtype}{array.shape}".encode() + array.tobytes()).hexdigest()[:16]
        self.constants.setdefault(name, array)
        return name

    def add(self, operator: str, *inputs: str, output: str | None = None, **attributes: Any) -> str:
        """Append a node, and give its output's name."""
        name = self.fresh(operator)
        self.nodes.append(helper.make_node(operator, inputs, [output or name], name, **attributes))
        return output or name

    def add_several(self, operator: str, inputs: Sequence[str], count: int, **attributes: Any) -> list[str]:
        """`add`, for a node with ``count`` outputs."""
        self.add(operator, *inputs, **attributes)
        self.nodes[-1].output.extend(self.fresh(operator) for _ in range(count - 1))
        return list(self.nodes[-1].output)

    def serialized(self) -> bytes:
        nodes, wanted = [], {output.name for output in self.outputs}
        for node in reversed(self.nodes):
            if not wanted.isdisjoint(node.output):
                nodes.append(node)
                wanted.update(filter(None, node.input))
        model = helper.make_model(
            helper.make_graph(nodes[::-1], "hrnfast", self.inputs, self.outputs),
            opset_imports=[helper.make_opsetid("", OPSET)],
            ir_version=IR_VERSION,
            producer_name="hrnfast",
        )
        for name, array in self.constants.items():
            if name in wanted:
                model.graph.initializer.append(numpy_helper.from_array(array, name))
        return model.SerializeToString()


def declared(name: str, like: Tensor) -> ValueInfoProto:
    """An input or output with any number of rows like these."""
    kind = helper.np_dtype_to_tensor_dtype(like.numpy().dtype)
    return helper.make_tensor_value_info(name, kind, ["batch", *like.shape[1:]])


def described(tensors: Sequence[ValueInfoProto]) -> dict[str, Any]:
    return {
        tensor.name: {
            "dtype": helper.tensor_dtype_to_np_dtype(tensor.type.tensor_type.elem_type).name,
            "shape": [dim.dim_param or dim.dim_value for dim in tensor.type.tensor_type.shape.dim],
        }
        for tensor in tensors
    }


def attribute(node: NodeProto, name: str, default: Any) -> Any:
    return next(
        (helper.get_attribute_value(given) for given in node.attribute if given.name == name), default
    )
