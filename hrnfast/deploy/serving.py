"""A model repository for Triton Inference Server."""

import shutil
from pathlib import Path
from typing import Any

MODEL = "hrnfast"
TYPES = {"bool": "TYPE_BOOL", "uint8": "TYPE_UINT8", "int64": "TYPE_INT64", "float32": "TYPE_FP32"}
PLATFORMS = {".onnx": "onnxruntime_onnx", ".plan": "tensorrt_plan"}


def write_repository(
    folder: Path, file: Path, inputs: dict[str, Any], outputs: dict[str, Any], max_batch: int
) -> None:
    """Make ``folder`` a repository that serves ``file``, a graph or an engine, with dynamic batching."""
    version = folder / MODEL / "1"
    version.mkdir(parents=True)
    shutil.copyfile(file, version / file.name)
    lines = [f'platform: "{PLATFORMS[file.suffix]}"', f"max_batch_size: {max_batch}", "dynamic_batching {}"]
    for role, tensors in (("input", inputs), ("output", outputs)):
        for name, tensor in tensors.items():
            # Triton leaves out the batch axis, and has no tensor without a further one.
            dims = (
                f"dims: {tensor['shape'][1:]}" if tensor["shape"][1:] else "dims: [1] reshape { shape: [] }"
            )
            lines.append(f'{role} {{ name: "{name}" data_type: {TYPES[tensor["dtype"]]} {dims} }}')
    (version.parent / "config.pbtxt").write_text("\n".join(lines) + "\n", encoding="utf-8")
