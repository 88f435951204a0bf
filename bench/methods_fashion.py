"""The capsule networks and B-CNN on Fashion-MNIST: `python -m bench.methods_fashion FOLDER [MODEL...]`.

FOLDER holds the data set's four .gz files. The networks have their full widths, and shorter schedules.
"""

import argparse
import gzip
import time
from pathlib import Path

import numpy as np
import torch
from torchvision.utils import save_image

from bench.conftest import RESULTS, hardware
from bench.methods_study import record
from hrnfast.taxonomy.builtin import builtin
from hrnfast.training import Examples, train
from hrnfast.training.compare import judge

SCHEDULES = {
    "ml-capsnet": {"epochs": 5, "batch_size": 256},
    "b-cnn": {"epochs": 20, "batch_size": 256, "lr": 0.01},
    "capsnet": {"epochs": 20, "batch_size": 256},
}


def read(folder, part):
    def numbers(name, header):
        content = gzip.decompress((folder / f"{part}-{name}-ubyte.gz").read_bytes())
        return torch.tensor(np.frombuffer(content, np.uint8, offset=header))

    pixels = numbers("images-idx3", 16).view(-1, 1, 28, 28)
    return Examples(builtin("fashion-mnist"), numbers("labels-idx1", 8).long(), pixels)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="*", default=list(SCHEDULES))
    parser.add_argument("--epochs", type=int)
    args = parser.parse_args()
    examples, test = read(args.folder, "train"), read(args.folder, "t10k")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for name in args.models:
        schedule = SCHEDULES[name] | ({"epochs": args.epochs} if args.epochs else {})
        start = time.perf_counter()
        model = train(examples, model=name, calibrate=False, progress=False, **schedule).to(device)
        notes = {**schedule, "seconds": time.perf_counter() - start, "hardware": hardware(device)}
        figures = judge(model, test)
        kept = {key: figures[key] for key in ("count", "accuracy", "exact_match", "consistency", "per_level")}
        record("methods-fashion", [name, schedule["epochs"]], kept | notes)
        if hasattr(model, "reconstruct"):
            pixels = test.inputs[:20].to(device) / 255
            save_image(
                torch.cat([pixels, model.reconstruct(pixels)]), RESULTS / f"{name}-redrawn.png", nrow=20
            )
