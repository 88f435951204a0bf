"""The multi-label methods on Eisen, Cellcycle and Enron: `python -m bench.methods_tabular [--seeds N]
[SET...]`.

As published, models train on the training and validation files together, and labels are complete.
"""

import argparse
import os
import time
from itertools import product
from pathlib import Path

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from bench.methods_study import record, recorded, summarise
from hrnfast import Taxonomy
from hrnfast.training import Examples, train
from hrnfast.training.compare import judge, without_hierarchy

FILES = {
    "eisen": ["eisen_FUN.train", "eisen_FUN.valid", "eisen_FUN.test"],
    "cellcycle": ["cellcycle_FUN.train", "cellcycle_FUN.valid", "cellcycle_FUN.test"],
    "enron": ["Enron_corr_trainvalid", "Enron_corr_test"],
}
# C-HMCNN's published width, epochs and learning rate.
PUBLISHED = {"eisen": (500, 110, 1e-4), "cellcycle": (500, 106, 1e-4), "enron": (1000, 133, 1e-5)}
METHODS = ["c-hmcnn published", "c-hmcnn", "hmcn", "hmc-lmlp"]
ON_ENRON = ["cnn-rnn", "sigmoids"]
COLUMNS = [
    "auprc",
    "map",
    *(f"{kind}_{name}" for kind in ("class", "overall") for name in ("precision", "recall", "f1")),
]


def read_rows(path, taxonomy):
    lines = [line for line in path.read_text().splitlines() if line.strip() and line[0] not in "@%"]
    rows = [line.replace("?", "nan").split(",") for line in lines]
    labels = [
        torch.tensor([taxonomy.index(label.split("/")) for label in row[-1].split("@")]) for row in rows
    ]
    return np.array([row[:-1] for row in rows], np.float32), labels


def read(name):
    """The training and the test samples, with the training mean for each missing value."""
    *known, test = (Path(os.environ["HRNFAST_DATA"], "hmc", f"{file}.arff") for file in FILES[name])
    taxonomy = Taxonomy.load(test)
    parts = []
    for paths in known, [test]:
        tables, labels = zip(*(read_rows(path, taxonomy) for path in paths))
        parts.append(
            (np.concatenate(tables), pad_sequence([row for rows in labels for row in rows], True, -1))
        )
    mean = np.nanmean(parts[0][0], 0)
    return [Examples(taxonomy, target, np.where(np.isnan(table), mean, table)) for table, target in parts]


def fit(name, method, examples, seed):
    model, _, variant = method.partition(" ")
    settings = {"model_options": {"complete": True}}
    if variant == "published":
        hidden, epochs, lr = PUBLISHED[name]
        options = {"complete": True, "hidden": hidden}
        settings = {"model_options": options, "epochs": epochs, "lr": lr, "batch_size": 4}
    elif model == "cnn-rnn":
        settings = {}
    elif model == "sigmoids":
        model, examples = "c-hmcnn", without_hierarchy(examples)
    return train(examples, model=model, seed=seed, calibrate=False, progress=False, device="cpu", **settings)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", default=list(FILES))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--method", action="append", choices=METHODS + ON_ENRON)
    args = parser.parse_args()
    torch.set_flush_denormal(True)  # weight decay drives the weights of unseen words to them
    for name in args.sets:
        examples, test = read(name)
        for method, seed in product(args.method or METHODS + ON_ENRON * (name == "enron"), range(args.seeds)):
            if (name, method, seed) not in recorded("methods-tabular"):
                start = time.process_time()
                model = fit(name, method, examples, seed)
                seconds = time.process_time() - start
                figures = judge(model, test, sets=True, complete=True)
                kept = {key: figures[key] for key in [*COLUMNS, "exact_match", "consistency"]}
                record("methods-tabular", [name, method, seed], kept | {"core_seconds": seconds})
    summarise("methods-tabular", *COLUMNS, "exact_match", "consistency", "core_seconds")
