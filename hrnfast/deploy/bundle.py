"""A run as a bundle: a folder that a service can use with neither hrnfast nor torch."""

import random
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

from torch import Tensor

from hrnfast import runs
from hrnfast.deploy import engine
from hrnfast.deploy.export import checked_graph, with_decoder
from hrnfast.deploy.inputs import image_files, model_input
from hrnfast.deploy.manifest import (
    ENGINE,
    GRAPH,
    MANIFEST,
    Manifest,
    read_manifest,
    signature,
    write_manifest,
)
from hrnfast.deploy.pipeline import Pipeline
from hrnfast.deploy.serving import MODEL, write_repository
from hrnfast.deploy.session import SCORES, expose
from hrnfast.images import File, OnError, Preprocessing, read_batches
from hrnfast.models.method import Method

FORMATS = ("onnx", "tensorrt")
REPOSITORY = "triton"


def export_bundle(
    run: File | Method,
    output: File,
    *,
    format: str = "onnx",
    precision: str = "float32",
    images: File | Iterable[File] | None = None,
    samples: int = 256,
    threshold: float | None = None,
    accuracy: float | None = None,
    top_k: int | None = None,
    rank: str | None = None,
    allow: bool = False,
    max_batch: int = 64,
    triton: bool = False,
    overwrite: bool = False,
    on_error: OnError | None = None,
) -> Manifest:
    """Export a run into the folder ``output``, which appears only if every check passes.

    Args:
        format: "tensorrt" adds an engine for batches of up to ``max_batch`` to the ONNX graph.
        images: one or more image files, folders or label files, of which up to ``samples`` are drawn. See
            `export_onnx` for what they serve, and for ``precision``, ``top_k``, ``rank`` and ``allow``.
        threshold, accuracy: where answers stop, as in `Method.decoder`.
        triton: add a model repository for Triton Inference Server.
        on_error: is told of each image that cannot be read. Without it, such an image is an error.
    """
    output = Path(output)
    if format not in FORMATS:
        raise ValueError(f"format must be {' or '.join(FORMATS)}, not {format!r}")
    if max_batch < 1 or samples < 2:
        raise ValueError(
            f"max_batch must be at least 1 and samples at least 2, not {max_batch} and {samples}"
        )
    _check_output(output, overwrite)
    built_with = engine.platform() if format == "tensorrt" else None
    model = run if isinstance(run, Method) else runs.load(run)
    preprocessing = model.preprocessing
    pipeline = Pipeline(with_decoder(model, threshold, accuracy), preprocessing, top_k, rank, allow)
    pixels = _draw(images, samples, preprocessing, on_error) if images else None
    example = model_input(model) if pixels is None else pixels
    graph, manifest = checked_graph(pipeline, [example], precision, pixels, tensorrt=format == "tensorrt")
    files = {GRAPH: graph}
    if built_with:
        # With the scores, `Predictor` can serve any threshold or mask from the one engine.
        files[ENGINE] = engine.build_engine(expose(graph, [SCORES]), max_batch)
        manifest["engine"] = built_with | {"max_batch": max_batch}
    manifest |= {"calibration": model.calibration, "files": {name: signature(files[name]) for name in files}}

    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{output.name}.", dir=output.parent) as scratch:
        staged = Path(scratch, "bundle")
        staged.mkdir()
        for name, content in files.items():
            (staged / name).write_bytes(content)
        write_manifest(staged / MANIFEST, manifest)
        if triton:
            outputs, served = manifest["outputs"], ENGINE if built_with else GRAPH
            if built_with:
                width = len(model.taxonomy.classes if model.kind == "flat" else model.taxonomy)
                outputs = outputs | {SCORES: {"dtype": "float32", "shape": ["batch", width]}}
            write_repository(staged / REPOSITORY, staged / served, manifest["inputs"], outputs, max_batch)
        _publish(staged, output)
    return manifest


def _check_output(output: Path, overwrite: bool) -> None:
    if not output.exists() or (output.is_dir() and not any(output.iterdir())):
        return
    try:
        read_manifest(output)
    except (OSError, ValueError):
        raise FileExistsError(f"{output} exists and is no bundle: choose a new folder") from None
    if not overwrite:
        raise FileExistsError(f"{output} already holds a bundle: choose a new folder, or pass --overwrite")


def _publish(staged: Path, output: Path) -> None:
    """Whatever else an old bundle's folder holds stays there."""
    if not output.exists():
        staged.rename(output)
        return
    (output / ENGINE).unlink(missing_ok=True)
    if (output / REPOSITORY / MODEL).exists():
        shutil.rmtree(output / REPOSITORY / MODEL)
    shutil.copytree(staged, output, copy_function=shutil.move, dirs_exist_ok=True)


def _draw(
    sources: File | Iterable[File], count: int, preprocessing: Preprocessing | None, on_error: OnError | None
) -> Tensor:
    """Up to ``count`` of the images, the same ones each time."""
    if preprocessing is None:
        raise ValueError("this run was trained on precomputed features, and reads no images")
    paths = list(image_files(sources))
    drawn = random.Random(0).sample(paths, min(count, len(paths)))
    for _, pixels in read_batches(drawn, preprocessing, count, on_error):
        return pixels.contiguous()
    raise ValueError("found no readable image among those given (--images)")
