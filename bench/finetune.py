"""The paper's convolutional blocks, fine-tuned by each recipe: `python -m bench.finetune CUB [RUN...]`.

CUB holds train.csv and test.csv. All runs have the same trunk, batch size and number of steps. The paper's
batch of 8 becomes 32, and its learning rates grow by the same factor.
"""

import argparse
import tempfile
import time
from pathlib import Path

import torch

from bench.conftest import hardware
from bench.methods_study import record
from bench.recipes import figures
from hrnfast.images import read_batches
from hrnfast.training import Examples, train

RUNS = {
    "default-0": {},
    "default-90": {"relabel": 0.9},
    "paper-0": {"recipe": "paper", "lr": 8e-3},
    "paper-90": {"recipe": "paper", "relabel": 0.9, "lr": 4e-4},
    # The paper's rate at 90% is meant for 100 epochs, so higher ones are tried too.
    "paper-90-3x": {"recipe": "paper", "relabel": 0.9, "lr": 1.2e-3},
    "paper-90-10x": {"recipe": "paper", "relabel": 0.9, "lr": 4e-3},
    "unrefined-90": {"relabel": 0.9, "refine": False},
    "lean-0": {"model_options": {"blocks": "lean"}},
    "lean-90": {"model_options": {"blocks": "lean"}, "relabel": 0.9},
}


@torch.no_grad()
def embedded(model, test, device):
    batches = read_batches(test.inputs, model.preprocessing, 256)
    for (_, pixels), target in zip(batches, test.target.split(256)):
        yield model.embed(model.preprocessing.normalize(pixels.to(device))), target.to(device)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cub", type=Path)
    parser.add_argument("runs", nargs="*", default=list(RUNS))
    parser.add_argument("--weights", help="a file of the trunk's weights, instead of a download")
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--image-size", type=int, default=128)
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    known = Examples.read(args.cub / "train.csv")
    test = Examples.read(args.cub / "test.csv", known.taxonomy)
    shared = {
        "backbone": "resnet18.tv_in1k",
        "image_size": args.image_size,
        "epochs": args.epochs,
        "batch_size": 32,
    }
    for name in args.runs:
        start = time.perf_counter()
        with tempfile.TemporaryDirectory() as run:
            model = train(known, run, pretrained=args.weights or True, progress=False, **shared, **RUNS[name])
        notes = {**shared, "seconds": time.perf_counter() - start, "hardware": hardware(device)}
        record("finetune", [name], figures(model.to(device), embedded(model, test, device)) | notes)
