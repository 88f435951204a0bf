"""A whole frozen run over the time of its trunk alone: `python -m bench.frozen_run CUB [RELABEL]`.

The run is the command in a new process, imports included. The baseline is in a process that has already
imported everything. CUB holds train.csv.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from bench.conftest import hardware
from bench.methods_study import record
from hrnfast.training import Examples
from hrnfast.training.features import image_features
from hrnfast.training.recipes import BACKBONE


def seconds(call, *arguments, **options):
    start = time.perf_counter()
    call(*arguments, **options)
    return time.perf_counter() - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cub", type=Path)
    parser.add_argument("relabel", nargs="?", default="0")
    parser.add_argument("--output", help="keep the run in this folder")
    args = parser.parse_args()
    labels = args.cub / "train.csv"
    paths = Examples.read(labels).inputs
    image_features(paths[:32], BACKBONE, 160)
    trunk = seconds(image_features, paths, BACKBONE, 160)
    with tempfile.TemporaryDirectory() as scratch:
        options = ["-o", args.output or scratch, "--freeze", "--image-size", "160", "--relabel", args.relabel]
        run = seconds(
            subprocess.run, [sys.executable, "-m", "hrnfast", "train", labels, *options], check=True
        )
    device = "cuda" if torch.cuda.is_available() else "cpu"
    figures = {"trunk_seconds": trunk, "run_seconds": run, "ratio": run / trunk, "hardware": hardware(device)}
    record("frozen-run", [float(args.relabel)], figures)
