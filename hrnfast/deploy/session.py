"""An exported graph in ONNX Runtime, on the CPU."""

from collections.abc import Iterable

import torch
from torch import Tensor

from hrnfast._extras import require

SCORES = "scores"  # what every exported graph calls its decoder's input


def expose(graph: bytes, names: Iterable[str]) -> bytes:
    """The serialized graph with these inner float32 tensors as further outputs."""
    onnx = require("onnx", "export")
    outputs = [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in names]
    # Protobuf merges messages that follow each other, so the weights need not be parsed and written again.
    return graph + onnx.ModelProto(graph=onnx.GraphProto(output=outputs)).SerializeToString()


class Session:
    """``session(*inputs)`` gives the graph's outputs by name."""

    def __init__(self, graph: bytes) -> None:
        runtime = require("onnxruntime", "export")
        options = runtime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.log_severity_level = 3
        # Spinning between runs would take the cores from the threads that decode images.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self.session = runtime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        self.inputs = [tensor.name for tensor in self.session.get_inputs()]
        self.outputs = [tensor.name for tensor in self.session.get_outputs()]

    def __call__(self, *inputs: Tensor) -> dict[str, Tensor]:
        feed = {name: tensor.numpy(force=True) for name, tensor in zip(self.inputs, inputs, strict=True)}
        return dict(zip(self.outputs, map(torch.from_numpy, self.session.run(None, feed))))
