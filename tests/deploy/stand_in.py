"""A TensorRT runtime for machines without a GPU.

ONNX Runtime does the arithmetic, on the memory at the addresses that it is given. Every attribute that is
used must exist in the installed bindings, and every call must fit one of their signatures.
"""

import ctypes
import re
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import onnxruntime
import torch

from hrnfast.deploy import engine as runner

TYPES = {"float": ("FLOAT", "f4"), "int64": ("INT64", "i8"), "uint8": ("UINT8", "u1"), "bool": ("BOOL", "?")}
ANNOTATIONS = {"str": str, "tuple": tuple, "list": list, "SupportsInt": int, "Buffer": bytes}


def fits(signature, arguments):
    """Whether the arguments suit a signature as pybind11 prints it."""
    parameters = re.findall(r", \w+: ([\w.]+)( =)?", signature)
    kinds = [ANNOTATIONS.get(annotation.rpartition(".")[2], ()) for annotation, _ in parameters]
    required = sum(not default for _, default in parameters)
    return required <= len(arguments) <= len(kinds) and all(map(isinstance, arguments, kinds))


class Checked:
    def __init__(self, real, fake):
        self.real, self.fake = real, fake

    def __getattr__(self, name):
        binding, member = getattr(self.real, name), getattr(self.fake, name)
        assert callable(member) != isinstance(binding, property)
        if not callable(member):
            return member

        def call(*arguments):
            signatures = re.findall(rf"{name}\((self.*)\) ->", binding.__doc__)
            assert any(fits(signature, arguments) for signature in signatures), (name, arguments)
            return member(*arguments)

        return call


class Fake:
    """The runtime, the engine and the context in one."""

    def __init__(self, trt):
        self.trt, self.shapes, self.addresses = trt, {}, {}
        self.log, self.recording = [], None

    def deserialize_cuda_engine(self, content):
        if not content:
            return None
        self.session = onnxruntime.InferenceSession(content)
        self.tensors = {one.name: one for one in self.session.get_inputs() + self.session.get_outputs()}
        self.num_io_tensors = len(self.tensors)
        return Checked(self.trt.ICudaEngine, self)

    def create_execution_context(self):
        return Checked(self.trt.IExecutionContext, self)

    def get_tensor_name(self, index):
        return list(self.tensors)[index]

    def get_tensor_mode(self, name):
        given = name in [one.name for one in self.session.get_inputs()]
        return self.trt.TensorIOMode.INPUT if given else self.trt.TensorIOMode.OUTPUT

    def get_tensor_dtype(self, name):
        return getattr(self.trt.DataType, TYPES[self.tensors[name].type[7:-1]][0])

    def get_tensor_shape(self, name):
        return self.trt.Dims([-1, *self.tensors[name].shape[1:]])

    def get_tensor_profile_shape(self, name, profile):
        return [self.trt.Dims([rows, *self.tensors[name].shape[1:]]) for rows in (1, 4, 4)]

    def set_input_shape(self, name, shape):
        self.shapes[name] = shape
        return 1 <= shape[0] <= 4

    def set_tensor_address(self, name, address):
        self.addresses[name] = address
        return True

    def execute_async_v3(self, stream):
        shapes, addresses = dict(self.shapes), dict(self.addresses)

        def view(name, shape):
            dtype = np.dtype(TYPES[self.tensors[name].type[7:-1]][1])
            memory = (ctypes.c_char * (dtype.itemsize * int(np.prod(shape)))).from_address(addresses[name])
            return np.frombuffer(memory, dtype).reshape(shape)

        def work(how):
            self.log.append(how)
            results = self.session.run(None, {name: view(name, shape) for name, shape in shapes.items()})
            for output, result in zip(self.session.get_outputs(), results):
                view(output.name, result.shape)[...] = result

        if self.recording is None:
            work(f"stream {stream}")
        else:
            self.recording.replay = lambda: work("replay")
        return True

    def capture(self, work, side):
        graph = self.recording = SimpleNamespace()
        work()
        self.recording = None
        return graph, None


def install(monkeypatch, trt):
    fake, stream = Fake(trt), SimpleNamespace(cuda_stream=7, wait_event=lambda event: None)
    real = trt.Runtime
    monkeypatch.setattr(trt, "Runtime", lambda logger: Checked(real, fake))
    monkeypatch.setattr(runner, "capture", fake.capture)
    cuda = {
        "is_available": lambda: True,
        "device": nullcontext,
        "get_device_name": lambda device: "stand-in",
        "get_device_capability": lambda device: (9, 0),
        "current_stream": lambda: stream,
        "Stream": lambda device: SimpleNamespace(cuda_stream=8),
        "Event": lambda: SimpleNamespace(record=lambda stream: None),
    }
    for name, value in cuda.items():
        monkeypatch.setattr(torch.cuda, name, value)
    return fake
