"""Editing the network part of an exported graph, a node at a time. The decoder is never touched."""

from collections import defaultdict
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, helper, numpy_helper

from hrnfast.deploy.session import SCORES


class Rewrite:
    """Read ``network``, put what is to replace it in ``nodes``, then `finish`. Changes the model in place."""

    def __init__(self, model: ModelProto) -> None:
        self.model = model
        self.constants = {tensor.name: tensor for tensor in model.graph.initializer}
        nodes = list(model.graph.node)
        self.network = _needed(nodes, {SCORES})
        inside = set(map(id, self.network))
        self.decoder = [node for node in nodes if id(node) not in inside]
        self.decoder_inputs = {name for node in self.decoder for name in node.input}
        self.readers: dict[str, list[NodeProto]] = defaultdict(list)
        for node in nodes:
            for name in node.input:
                self.readers[name].append(node)
        self.nodes: list[NodeProto] = []
        self.count = 0

    def array(self, name: str) -> np.ndarray:
        return numpy_helper.to_array(self.constants[name])

    def fresh(self, stem: str) -> str:
        self.count += 1
        return f"{stem}/{self.count}"

    def constant(self, array: Any) -> str:
        name = self.fresh("constant")
        self.constants[name] = numpy_helper.from_array(np.asarray(array), name)
        return name

    def add(self, operator: str, *inputs: str, output: str | None = None, **attributes: Any) -> str:
        """Append a node, and give its output's name."""
        name = self.fresh(operator)
        self.nodes.append(helper.make_node(operator, inputs, [output or name], name, **attributes))
        return output or name

    def finish(self) -> None:
        graph = self.model.graph
        nodes = _needed(self.nodes + self.decoder, {output.name for output in graph.output})
        used = dict.fromkeys(name for node in nodes for name in node.input)
        constants = [self.constants[name] for name in used if name in self.constants]
        del graph.node[:], graph.initializer[:]
        graph.node.extend(nodes)
        graph.initializer.extend(constants)


def attribute(node: NodeProto, name: str, default: Any) -> Any:
    return next(
        (helper.get_attribute_value(given) for given in node.attribute if given.name == name), default
    )


def _needed(nodes: list[NodeProto], wanted: set[str]) -> list[NodeProto]:
    """The nodes that the wanted tensors depend on, in their order."""
    kept = []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.output):
            kept.append(node)
            wanted.update(filter(None, node.input))
    return kept[::-1]
