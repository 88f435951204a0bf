"""Learning 10,000 synthetic classes: `python -m bench.learned_scale METHOD [DATA]`.

Each run records its time, peak memory and accuracy, and leaves its classifier for bench/test_learn.py.
"""

import json
import resource
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np

from bench.trees import FOLDER, tree
from hrnfast import RelaxedClassifier, TreeClassifier
from hrnfast.taxonomy.learn.tradeoff import measure

RESULTS = Path(__file__).parent / "results" / "learned-scale.json"
METHODS = {
    "spectral": TreeClassifier,
    "greedy": partial(TreeClassifier, "greedy"),
    "relaxed": RelaxedClassifier,
}
WIDTH, SAMPLES = 512, 10
# The distance between class means, set so that one against the rest is right 60 to 80% of the time.
STEP = {"related": 0.17, "unrelated": 0.3}


def model_path(method, data="related"):
    return FOLDER.parent / "learned" / f"{data}-{method}.skops"


def synthetic(data, samples, seed):
    """Gaussian classes in correlated features.

    The means of "related" classes drift down iNat21's tree by an equal step at every rank. Those of
    "unrelated" ones are independent, so that there is no tree to find.
    """
    rng = np.random.default_rng(0)
    taxonomy = tree("inat21", "shuffled")
    steps = STEP[data] * rng.standard_normal((len(taxonomy), WIDTH), np.float32)
    lineages = (taxonomy.lineage(leaf) if data == "related" else [leaf] for leaf in taxonomy.leaves.tolist())
    means = np.stack([steps[list(lineage)].sum(0) for lineage in lineages])
    mixing = np.eye(WIDTH, dtype=np.float32) + rng.standard_normal((WIDTH, WIDTH), np.float32) / 50
    labels = np.tile(np.arange(len(means)), samples)
    noise = np.random.default_rng(seed).standard_normal((len(labels), WIDTH), np.float32)
    return (means[labels] + noise) @ mixing, labels


def main(method, data="related"):
    train = synthetic(data, SAMPLES, seed=1)
    start = time.process_time()
    model = METHODS[method]().fit(*train)
    row = {
        "cpu_seconds": round(time.process_time() - start),
        "peak_gb": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9, 2),
        "nodes": len(model.hierarchy_.children),
    }
    model.save(model_path(method, data))
    features, labels = synthetic(data, 1, seed=2)
    dense = features @ model.weight_[row["nodes"] :].T + model.bias_[row["nodes"] :]
    row["flat_accuracy"] = float((dense.argmax(1) == labels).mean())
    row["evaluations_and_accuracy"] = {
        f"slack {slack}": np.round(measure(model, features, labels, slack=slack), 4).tolist()
        for slack in (0, 0.5, 1, 1.25, 2, 3)
    }
    print(row)
    saved = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    write_rows(RESULTS, saved | {f"{data} {method}": row})


def write_rows(path, rows):
    lines = ",\n".join(f" {json.dumps(key)}: {json.dumps(value)}" for key, value in rows.items())
    path.write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
