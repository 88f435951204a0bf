"""python onnx_runtime.py BUNDLE IMAGE...    Needs onnxruntime and pillow, and neither hrnfast nor torch."""

import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

manifest = json.loads(Path(sys.argv[1], "manifest.json").read_bytes())
session = onnxruntime.InferenceSession(Path(sys.argv[1], "model.onnx"))
size, resize, mean, method = map(manifest["preprocessing"].get, ["size", "resize", "mean", "interpolation"])
crop = slice((resize - size) // 2, (resize + size) // 2)

for file in sys.argv[2:]:
    image = Image.open(file)
    image.draft(None, (2 * resize, 2 * resize))  # decodes a large JPEG at a fraction of its size
    image = (
        ImageOps.exif_transpose(image)
        .convert("RGB")
        .resize((resize, resize), Image.Resampling[method.upper()])
    )
    pixels = np.atleast_3d(image.convert("L") if len(mean) == 1 else image)[crop, crop].transpose(2, 0, 1)
    [path], [confidence] = session.run(["path", "confidence"], {"images": pixels[None]})
    print(
        file, " > ".join(manifest["names"][node] for node in path if node >= 0), f"{confidence:.3f}", sep="\t"
    )
