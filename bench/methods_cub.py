"""HRN beside its four comparison methods on CUB: `python -m bench.methods_cub [--seeds N]`.

Every method has its default schedule on the same frozen features (resnet50.tv_in1k at 160 px).
"""

import argparse
import os
from itertools import product
from pathlib import Path

import torch

from bench.conftest import hardware
from bench.methods_study import record, recorded, summarise
from bench.recipes import features
from hrnfast.training import Examples, train
from hrnfast.training.compare import ONE_LABEL, judge

METHODS = {"hrn, paper's recipe": {"recipe": "paper"}} | {
    name: {"model": name} for name in ("flat", *ONE_LABEL)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--method", action="append", choices=METHODS)
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    folder = Path(os.environ["HRNFAST_DATA"]) / "cub"
    examples = features("cub-train", Examples.read(folder / "train.csv"))
    test = features("cub-test", Examples.read(folder / "test.csv", examples.taxonomy))
    for seed, share, name in product(range(args.seeds), (0.0, 0.5, 0.9), args.method or METHODS):
        if (share, name, seed) not in recorded("methods-cub"):
            model = train(
                examples, relabel=share, seed=seed, calibrate=False, progress=False, **METHODS[name]
            )
            figures = judge(model, test)
            kept = {key: figures[key] for key in ("accuracy", "auprc", "per_level")}
            record("methods-cub", [share, name, seed], kept | {"hardware": hardware(device)})
    ranks = [f"accuracy.{rank}" for rank in examples.taxonomy.ranks]
    summarise(
        "methods-cub", *ranks, "auprc", *(f"per_level.{rank}" for rank in ranks), "per_level.consistency"
    )
