"""``hrnfast export``."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from hrnfast.cli.predict import Accuracy, Threshold


def export(
    run: Annotated[Path, Argument(help="A run folder.")],
    output: Annotated[Path, Option("--output", "-o", help="The folder to make.")],
    format: Annotated[str, Option(help="onnx, or tensorrt to add an engine.")] = "onnx",
    precision: Annotated[
        str, Option(help="float32, float16 (for GPUs) or int8 (needs --images).")
    ] = "float32",
    images: Annotated[
        list[Path] | None,
        Option(help="A folder or a CSV file of your images, to calibrate on and to compare with float32."),
    ] = None,
    samples: Annotated[int, Option(min=2, help="How many of those images to draw.")] = 256,
    threshold: Threshold = None,
    accuracy: Accuracy = None,
    top: Annotated[
        int, Option(min=0, help="Add outputs for this many best classes, or nodes of --rank.")
    ] = 0,
    rank: Annotated[str | None, Option(help="The rank that --top lists.")] = None,
    allow: Annotated[bool, Option("--allow", help="Add an input that masks the classes.")] = False,
    max_batch: Annotated[int, Option(min=1, help="The largest batch of the engine and of Triton.")] = 64,
    triton: Annotated[bool, Option("--triton", help="Add a Triton Inference Server repository.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the bundle in that folder.")] = False,
) -> None:
    """Write one checked graph from image to answer, for ONNX Runtime or TensorRT."""
    from hrnfast.deploy.bundle import export_bundle

    manifest = export_bundle(
        run,
        output,
        format=format,
        precision=precision,
        images=images,
        samples=samples,
        threshold=threshold,
        accuracy=accuracy,
        top_k=top or None,
        rank=rank,
        allow=allow,
        max_batch=max_batch,
        triton=triton,
        overwrite=overwrite,
        on_error=lambda _, error: print(f"skipped: {error}", file=sys.stderr),
    )
    files = ", ".join(f"{name} ({file['bytes'] / 1e6:.1f} MB)" for name, file in manifest["files"].items())
    print(f"Wrote {output}: {files}. The graph passed its check against PyTorch in ONNX Runtime.")
    if agreement := manifest["agreement"]:
        ranks = ", ".join(f"{name} {share:.1%}" for name, share in agreement["ranks"].items())
        print(
            f"Agreement of {precision} with float32 on {agreement['images']} images: {agreement['node']:.1%} "
            f"({ranks}). Confidence moves by {agreement['confidence_change']:.3f} on average."
        )
    elif precision != "float32":
        print("Agreement with float32 was not measured: pass --images for that.")
