"""From a module that ends in a `Decoder` to an ONNX graph."""

from __future__ import annotations

import copy
import inspect
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from hrnfast._extras import require
from hrnfast.decoding import Decoder, Prediction
from hrnfast.deploy.session import SCORES
from hrnfast.images import Preprocessing

if TYPE_CHECKING:
    from onnx import ModelProto

OPSET, IR_VERSION = 18, 9  # old enough for TensorRT 10.0 and ONNX Runtime 1.16
MOST_BYTES = 2**31 - 2**27  # protobuf's limit, less room for the tree's tables


class DecoderInput(NamedTuple):
    scores: Tensor
    allow: Tensor | None


class Tap(Decoder):
    """Stands in for a `Decoder`, and hands back what that would have been given."""

    def forward(self, scores: Tensor, allow: Tensor | None = None) -> DecoderInput:  # type: ignore[override]
        return DecoderInput(scores, allow)


class Pipeline(nn.Module):
    """All that the graph does, in PyTorch: normalisation, a copy of the module's network, and decoding.

    With ``allow``, the last input is a mask over the classes.
    """

    def __init__(
        self,
        module: nn.Module,
        preprocessing: Preprocessing | None,
        top_k: int | None,
        rank: str | int | None,
        allow: bool,
    ) -> None:
        super().__init__()
        decoders = [part for part in module.modules() if isinstance(part, Decoder)]
        if len(decoders) != 1:
            raise TypeError(
                f"the module must end in one Decoder, and has {len(decoders)}: "
                "export nn.Sequential(model, Decoder(taxonomy, kind))"
            )
        if rank is not None and top_k is None:
            raise ValueError("a rank applies to the top-k outputs: give their number too")
        if sum(tensor.nbytes for tensor in module.state_dict().values()) > MOST_BYTES:
            raise ValueError("the module's weights pass the 2 GB that one ONNX file can hold")
        self.bare = module is decoders[0]
        self.decoder = decoder = copy.deepcopy(decoders[0])
        tap = Tap(decoder.taxonomy, decoder.kind, decoder.threshold, decoder.temperature)
        self.network = copy.deepcopy(module, {id(decoders[0]): tap})
        self.preprocessing, self.top_k, self.rank, self.allow = preprocessing, top_k, rank, allow
        self.outputs = [*Prediction._fields, *(() if top_k is None else ("top_node", "top_prob"))]
        self.cpu().float().eval().requires_grad_(False)

    def input_names(self, inputs: Sequence[Tensor]) -> list[str]:
        first = SCORES if self.bare else "images" if inputs[0].dim() == 4 else "features"
        further = list(inspect.signature(self.network.forward).parameters)[1 : len(inputs) - self.allow]
        return [first, *further, *["allow"] * self.allow]

    def score(self, first: Tensor, *others: Tensor) -> DecoderInput:
        first = self.preprocessing.normalize(first) if self.preprocessing else first
        given = self.network(first, *others[: len(others) - self.allow])
        if not isinstance(given, DecoderInput):
            raise TypeError("the module must return its Decoder's Prediction as it is")
        allow = given.allow
        if self.allow:
            allow = others[-1] if allow is None else others[-1] & allow
        return DecoderInput(given.scores.float(), allow)

    def answer(self, scores: Tensor, allow: Tensor | None) -> tuple[Tensor, ...]:
        best = () if self.top_k is None else self.decoder.topk(scores, self.top_k, self.rank, allow)
        return *self.decoder(scores, allow), *best

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        scores, allow = self.score(*inputs)
        answers = self.answer(scores, allow)
        return answers if self.bare else (*answers, scores)


def trace(pipeline: Pipeline, inputs: Sequence[Tensor]) -> ModelProto:
    """The float32 graph for any batch size. ``inputs`` have two rows or more, since 1 would be taken as fixed."""
    require("onnxscript", "export")
    batch = torch.export.Dim("batch")
    try:
        with _quiet():
            program = torch.onnx.export(
                pipeline,
                tuple(inputs),
                input_names=pipeline.input_names(inputs),
                output_names=pipeline.outputs if pipeline.bare else [*pipeline.outputs, SCORES],
                dynamic_shapes=(tuple({0: batch} for _ in inputs),),
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ValueError(f"PyTorch cannot export this module to ONNX: {cause}") from error
    assert program is not None
    model = program.model_proto
    model.ir_version = IR_VERSION
    graph = model.graph
    del graph.output[len(pipeline.outputs) :]  # the scores stay, as an inner tensor with a known name
    del graph.value_info[:]
    # The exporter's notes hold stack traces, with the paths of this machine.
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        del part.metadata_props[:]
    for output in graph.output:
        output.type.tensor_type.shape.dim[0].dim_param = "batch"
    return model


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns of its own internals. What matters of its result is checked afterwards."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
