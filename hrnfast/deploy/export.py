"""One checked ONNX graph from input to coherent answer, with its manifest."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import torch
from torch import Tensor, nn

from hrnfast._extras import require
from hrnfast.deploy.checking import BATCH_SIZES, SCORE_ERROR, agreement, answers, check
from hrnfast.deploy.manifest import Manifest, signature, tree_fields, write_manifest
from hrnfast.deploy.pipeline import Pipeline
from hrnfast.images import File, Preprocessing
from hrnfast.models.method import Method
from hrnfast.taxonomy.output import replacing


def export_onnx(
    module: nn.Module,
    example_input: Tensor | Sequence[Tensor],
    path: File,
    *,
    top_k: int | None = None,
    rank: str | int | None = None,
    allow: bool = False,
    preprocessing: Preprocessing | None = None,
    precision: str = "float32",
    images: Tensor | None = None,
) -> Manifest:
    """Write the graph to ``path`` and its manifest beside it, once ONNX Runtime agrees with PyTorch.

    The outputs are named as `Prediction`'s fields, and the batch size is free. The module is not changed.

    Args:
        module: a `Decoder`, a module that ends in one, or a loaded run, which brings its own.
        example_input: a batch, or a tuple of them if the module takes several.
        top_k, rank: add the outputs ``top_node`` and ``top_prob``, as `topk` gives them.
        allow: add the input ``allow``, a bool mask over the classes, [B, C].
        preprocessing: makes the graph take uint8 pixels and normalise them. A run brings its own, which is
            used if the example is uint8.
        precision: of the network: "float32", "float16" or "int8". The decoder is always float32.
        images: real inputs, like the example. int8 calibrates on half of them. On the rest, the manifest's
            ``agreement`` compares the reduced graph with float32.
    """
    inputs = [example_input] if isinstance(example_input, Tensor) else list(example_input)
    if not inputs or not all(
        isinstance(tensor, Tensor) and tensor.dim() and len(tensor) for tensor in inputs
    ):
        raise TypeError("example_input must be a tensor with at least one row, or a tuple of such tensors")
    if len(set(map(len, inputs))) > 1:
        raise ValueError(f"every example input must have the same rows, not {[*map(len, inputs)]}")
    if isinstance(module, Method):
        preprocessing = preprocessing or (module.preprocessing if inputs[0].dtype == torch.uint8 else None)
        module = with_decoder(module)
    if preprocessing:
        shape = len(inputs[0]), len(preprocessing.mean), preprocessing.size, preprocessing.size
        if inputs[0].dtype != torch.uint8 or inputs[0].shape != shape:
            raise ValueError(f"with this preprocessing, example_input must be uint8 {[*shape]}")
    graph, manifest = checked_graph(
        Pipeline(module, preprocessing, top_k, rank, allow), inputs, precision, images
    )
    path = Path(path)
    manifest["files"] = {path.name: signature(graph)}
    with replacing(path.with_suffix(".manifest.json")) as new_manifest, replacing(path) as new_graph:
        new_graph.write_bytes(graph)
        write_manifest(new_manifest, manifest)
    return manifest


def with_decoder(model: Method, threshold: float | None = None, accuracy: float | None = None) -> nn.Module:
    if model.multi_label or not model.traceable:
        raise ValueError("this run predicts sets of labels, and a graph gives one path: predict from the run")
    return nn.Sequential(model, model.decoder(threshold, accuracy))


@torch.no_grad()
@torch.autocast("cpu", enabled=False)
def checked_graph(
    pipeline: Pipeline,
    example: Sequence[Tensor],
    precision: str,
    images: Tensor | None,
    tensorrt: bool = False,
) -> tuple[bytes, Manifest]:
    """The serialized graph and its description. Raises `ExportMismatch` rather than give a wrong one."""
    require("onnx", "export")
    from hrnfast.deploy import float16, int8, tracing
    from hrnfast.deploy.graph import described

    _check_precision(pipeline, example, precision, images)
    inputs = _trial_inputs(pipeline, example)
    results = pipeline(*inputs)
    pipeline.answer(*results)  # a bad option fails here, early and with its own message
    every_class = [torch.ones_like(inputs[-1][:1])] * pipeline.allow
    real = [] if images is None or precision == "float32" else images.cpu().split(1)
    batches = [[row, *every_class] for row in real]
    calibration, compared = (batches[::2], batches[1::2]) if precision == "int8" else ([], batches)

    network = tracing.network_graph(pipeline, inputs, results)
    whole = tracing.with_answers(network, pipeline, results)
    exact, agreed = answers(check(whole, pipeline, inputs, "float32"), compared), None

    if precision != "float32":
        if precision == "int8":
            int8.to_int8(network, calibration, tensorrt)
        else:
            float16.to_float16(network)
        if compared:  # noise lies outside calibrated ranges, so real images take its place
            inputs[0] = torch.cat([compared[row % len(compared)][0] for row in range(len(inputs[0]))])
        whole = tracing.with_answers(network, pipeline, results)
        reduced = answers(check(whole, pipeline, inputs, precision), compared)
        agreed = agreement(reduced, exact, pipeline.decoder.taxonomy) if compared else None

    decoder = pipeline.decoder
    return whole.serialized(), {
        "inputs": described(whole.inputs),
        "outputs": described(whole.outputs),
        "preprocessing": pipeline.preprocessing and asdict(pipeline.preprocessing),
        "kind": decoder.kind,
        "threshold": decoder.threshold,
        "temperature": decoder.temperature,
        "top_k": pipeline.top_k,
        "rank": pipeline.rank,
        "precision": precision,
        "agreement": agreed,
        **tree_fields(decoder.taxonomy),
    }


def _check_precision(
    pipeline: Pipeline, example: Sequence[Tensor], precision: str, images: Tensor | None
) -> None:
    if precision not in SCORE_ERROR:
        raise ValueError(f"precision must be one of {', '.join(SCORE_ERROR)}, not {precision!r}")
    if precision != "float32" and pipeline.bare:
        raise ValueError(f"a Decoder always works in float32: {precision} applies to a network before it")
    if precision == "int8" and (images is None or len(images) < 2):
        raise ValueError("int8 needs real images to calibrate on: give a few hundred (--images)")
    if images is None:
        return
    if len(example) > 1 or images.dtype != example[0].dtype or images.shape[1:] != example[0].shape[1:]:
        raise ValueError("images must be the module's only input, with the example's dtype and shape")


def _trial_inputs(pipeline: Pipeline, example: Sequence[Tensor]) -> list[Tensor]:
    """Rows of the example, then random ones: an example of zeros would hide most faults."""
    generator, inputs = torch.Generator().manual_seed(0), []
    for tensor in example:
        rows = tensor.detach().cpu()[torch.arange(sum(BATCH_SIZES)) % len(tensor)]
        if rows.is_floating_point():
            rows = rows.float()
            rows[-2:] += torch.randn(rows[-2:].shape, generator=generator) * (4 if pipeline.bare else 1)
        elif rows.dtype == torch.uint8:
            rows[-2:] = torch.randint(256, rows[-2:].shape, generator=generator)
        inputs.append(rows)
    if pipeline.allow:
        classes = len(pipeline.decoder.taxonomy.classes)
        inputs.append(torch.rand(len(inputs[0]), classes, generator=generator) < 0.7)
    return inputs
