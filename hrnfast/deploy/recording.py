"""The decoder as ONNX nodes, written down while the plain-torch backend runs once.

`torch.onnx.export` gives the same arithmetic, but takes seconds and picks slower operators.
The backend keeps to a few operators, each with the batch on axis 0, and these have their ONNX forms here.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from onnx import TensorProto
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakTensorKeyDictionary

from hrnfast.deploy.graph import Graph

TYPES = {torch.float32: TensorProto.FLOAT, torch.int64: TensorProto.INT64, torch.bool: TensorProto.BOOL}
ELEMENTWISE = {name.lower(): name for name in ("Add", "Sub", "Mul", "Div", "Neg", "Exp", "Log")}
ELEMENTWISE |= {"bitwise_and": "And", "bitwise_not": "Not"}
COMPARISONS = {"eq": "Equal", "lt": "Less", "gt": "Greater", "ge": "GreaterOrEqual"}
REDUCTIONS = {"sum": "ReduceSum", "amax": "ReduceMax", "amin": "ReduceMin"}


def record(
    graph: Graph, function: Callable[..., Sequence[Tensor]], inputs: dict[str, Tensor]
) -> list[tuple[str, Tensor]]:
    """Add the work of ``function(*inputs.values())`` to the graph. Gives each result's name and value."""
    with torch.inference_mode(False), torch.no_grad():
        inputs = {name: tensor.clone() for name, tensor in inputs.items()}
        with Recorder(graph, inputs) as recorder:
            results = function(*inputs.values())
    return [(recorder.names[result], result) for result in results]


class Recorder(TorchDispatchMode):
    """Whatever does not depend on the inputs, such as the plan's tables, becomes a constant."""

    def __init__(self, graph: Graph, inputs: dict[str, Tensor]) -> None:
        super().__init__()
        self.graph = graph
        self.names = WeakTensorKeyDictionary({tensor: name for name, tensor in inputs.items()})
        self.made: dict[str, str] = {}
        self.one_column = self.node("Shape", self.cut(next(iter(inputs)), 1, 0, 1))  # [B, 1]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # saves importing it, which takes seconds

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **kwargs or {})
        if any(isinstance(given, Tensor) and given in self.names for given in tree_leaves(args)):
            # Every argument by position, with the defaults filled in.
            rest = operator._schema.arguments[len(args) :]
            args = [*args, *((kwargs or {}).get(given.name, given.default_value) for given in rest)]
            names = self.translate(operator.overloadpacket.__name__, result, *args)
            for tensor, name in zip(tree_leaves(result), tree_leaves(names), strict=True):
                self.names[tensor] = name
        return result

    def node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        """Made once, so that `decode` and `topk` share their passes."""
        key = f"{operator}{inputs}{attributes}"
        if key not in self.made:
            self.made[key] = self.graph.add(operator, *inputs, **attributes)
        return self.made[key]

    def value(self, given: Any, dtype: torch.dtype = torch.int64) -> str:
        """The name of a tensor, a number or a list, as ``dtype``."""
        if not isinstance(given, Tensor) or given not in self.names:
            return self.graph.constant(torch.as_tensor(given, dtype=dtype).numpy())
        name = self.names[given]
        return name if given.dtype == dtype else self.node("Cast", name, to=TYPES[dtype])

    def cut(self, name: str, axis: int, start: int, length: int) -> str:
        return self.node("Slice", name, *(self.value([bound]) for bound in (start, start + length, axis)))

    def columns(self, name: str, index: Tensor) -> str:
        """``tensor[:, index]``. In ONNX Runtime, Gather takes over twice as long as GatherElements."""
        if bool((index.diff() == 1).all()):
            return self.cut(name, 1, int(index[0]), len(index))
        every_row = self.node("Expand", self.value(index[None], torch.int32), self.one_column)
        return self.node("GatherElements", name, every_row, axis=1)

    def translate(self, operator: str, result: Any, first: Any, *args: Any) -> Any:
        node, value = self.node, self.value
        if operator in ELEMENTWISE:
            return node(ELEMENTWISE[operator], *(value(term, result.dtype) for term in (first, *args[:1])))
        if operator == "eq" and args[0] is first:  # a test for NaN, which compilers like to take as true
            return node("Not", node("IsNaN", self.names[first]))
        if operator in COMPARISONS:
            return node(COMPARISONS[operator], value(first, first.dtype), value(args[0], first.dtype))
        if operator in REDUCTIONS:
            return node(REDUCTIONS[operator], self.names[first], value(args[0]), keepdims=int(args[1]))
        match operator:
            case "detach" | "alias" | "_to_copy":
                return value(first, result.dtype)
            case "where":
                return node("Where", value(first, torch.bool), *(value(side, result.dtype) for side in args))
            case "clamp":
                bounds = ("" if bound is None else value(bound, result.dtype) for bound in args)
                return node("Clip", self.names[first], *bounds)
            case "full_like":
                return node("Expand", value(result[:1].tolist(), result.dtype), self.one_column)
            case "view" | "squeeze" | "unsqueeze":
                return node("Reshape", self.names[first], value([0, *result.shape[1:]]))
            case "slice":
                axis, start = args[:2]
                return (
                    self.cut(self.names[first], axis, start or 0, result.shape[axis])
                    if axis
                    else self.names[first]
                )
            case "cat":
                return node("Concat", *(self.names[part] for part in first), axis=args[0])
            case "select":
                return node("Gather", self.names[first], value(args[1]), axis=args[0])
            case "index_select":
                return self.columns(self.names[first], args[1])
            case "index":
                return node("Gather", value(first, first.dtype), *map(value, args[0]))
            case "gather":
                return node("GatherElements", self.names[first], value(args[1]), axis=args[0])
            case "argmax":
                return node("ArgMax", self.names[first], axis=args[0], keepdims=int(args[1]))
            case "topk":
                return self.graph.add_several("TopK", [self.names[first], value(args[:1])], 2, axis=args[1])
        raise NotImplementedError(f"the plain backend uses {operator}, which has no ONNX form here")
