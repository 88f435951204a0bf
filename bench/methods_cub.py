"""HRN beside its four comparison methods on CUB: `python -m bench.methods_cub [--seeds N]`.

Every method has its default schedule on the same frozen features (resnet50.tv_in1k at 160 px).
"""

import argparse
import os
import time
from itertools import product
from pathlib import Path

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
    folder = Path(os.environ["HRNFAST_DATA"]) / "cub"
    examples = features("cub-train", Examples.read(folder / "train.csv"))
    test = features("cub-test", Examples.read(folder / "test.csv", examples.taxonomy))
    for seed, share, name in product(range(args.seeds), (0.0, 0.5, 0.9), args.method or METHODS):
        if (share, name, seed) not in recorded("methods-cub"):
            start = time.process_time()
            model = train(
                examples, relabel=share, seed=seed, calibrate=False, progress=False, **METHODS[name]
            )
            seconds = time.process_time() - start
            figures = judge(model, test)
            kept = {key: figures[key] for key in ("accuracy", "auprc", "own")}
            record("methods-cub", [share, name, seed], kept | {"core_seconds": seconds})
    ranks = [f"accuracy.{rank}" for rank in examples.taxonomy.ranks]
    summarise(
        "methods-cub", *ranks, "auprc", *(f"own.{rank}" for rank in ranks), "own.consistency", "core_seconds"
    )
