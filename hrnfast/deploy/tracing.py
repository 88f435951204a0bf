"""From a `Pipeline` to ONNX: the network through PyTorch's exporter, and the decoder behind it."""

import copy
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from hrnfast._extras import require
from hrnfast.decoding import checked_topk
from hrnfast.deploy.graph import OPSET, Graph, declared
from hrnfast.deploy.pipeline import Pipeline
from hrnfast.deploy.recording import record
from hrnfast.deploy.session import SCORES
from hrnfast.ops import plain

MASK = "decoder_allow"


def network_graph(pipeline: Pipeline, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> Graph:
    """The float32 graph of ``results = pipeline(*inputs)``, for any batch size."""
    names = pipeline.input_names(inputs)
    if pipeline.bare:
        graph = Graph()
        graph.inputs = graph.outputs = [*map(declared, names, inputs)]
        return graph

    require("onnxscript", "export")
    batch, outputs = torch.export.Dim("batch"), [SCORES, MASK][: len(results)]
    with _quiet():
        try:
            program = torch.onnx.export(
                pipeline,
                tuple(inputs),
                input_names=names,
                output_names=outputs,
                dynamic_shapes=({0: batch}, tuple({0: batch} for _ in inputs[1:]))[: len(inputs)],
                opset_version=OPSET,
                dynamo=True,
                optimize=False,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise ValueError(f"PyTorch cannot export this module to ONNX: {cause}") from error
        assert program is not None
        _simplify(program.model)
    # The weights stay out of the protobuf message, which would copy them.
    stored: Any = program.model.graph.initializers
    weights = {name: stored.pop(name).const_value.numpy() for name in list(stored)}
    graph = Graph(program.model_proto.graph.node, weights)
    graph.inputs, graph.outputs = [*map(declared, names, inputs)], [*map(declared, outputs, results)]
    for node in graph.nodes:
        del node.metadata_props[:]  # stack traces, with the paths of this machine
    return graph


def with_answers(network: Graph, pipeline: Pipeline, results: Sequence[Tensor]) -> Graph:
    """The network's graph with the decoder behind it. The scores stay, as an inner tensor of that name."""
    graph, decoder = copy.copy(network), pipeline.decoder
    graph.nodes, graph.constants, graph.outputs = list(network.nodes), dict(network.constants), []
    plan = decoder.taxonomy.plan

    def answer(scores: Tensor, allow: Tensor | None = None) -> list[Tensor]:
        given = scores, plan, decoder.kind, allow
        answers = [*plain.decode(*given, decoder.threshold or 0.0, decoder.temperature)]
        if pipeline.top_k is not None:
            k, rank = checked_topk(plan, pipeline.top_k, pipeline.rank)
            answers += plain.topk(*given, k, rank, decoder.temperature, exporting=True)
        return answers

    inputs = {output.name: result[:2] for output, result in zip(network.outputs, results)}
    for name, (source, like) in zip(pipeline.outputs, record(graph, answer, inputs)):
        graph.outputs.append(declared(graph.add("Identity", source, output=name), like))
    return graph


def _simplify(model: Any) -> None:
    """Fold constants and batch norms. The exporter's own optimizer would also drop a ``+ 1e-8``, as if 0."""
    from onnx_ir.passes import common as passes
    from onnxscript import optimizer, rewriter
    from onnxscript.rewriter.rules import common as rules

    optimizer.inline(model)
    optimizer.fold_constants(model, onnx_shape_inference=True)
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    folds = rules.fuse_batchnorm_into_conv_rule, rules.fuse_batchnorm_into_gemm_rule
    rewriter.rewrite(model, [*folds, rules.fuse_pad_into_conv_rule, rules.no_op_cast_rule])
    passes.NameFixPass()(model)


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
