"""The default recipe beside the paper's and a flat softmax: `python -m bench.recipes DATA FASHION_MNIST`.

DATA holds cub/train.csv and cub/test.csv, and FASHION_MNIST that data set's four .gz files. Every recipe
trains lean blocks on the same cached features for the same number of steps. A run that is recorded in
bench/results is not repeated, so the command can be stopped and started again.
"""

import argparse
import statistics
import time
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import product
from pathlib import Path

import torch

from bench.methods_fashion import read as read_fashion
from bench.methods_study import record, recorded
from hrnfast import metrics
from hrnfast.training import Examples, Options, holdout, recipes, train
from hrnfast.training.features import embed_examples

CACHE = Path(".cache/features")
RECIPES = {
    "paper": {"recipe": "paper"},
    "flat": {"model": "flat"},
    "logits": {"refine": False, "model_options": {"prototypes": False}},
    "default": {},
}
# Changes to the paper's recipe, and to the default.
ABLATIONS = {
    "paper, one block for all levels": ("paper", {"model_options": {"levels": 1}}),
    "paper, no residual sums": ("paper", {"model_options": {"residual": False}}),
    "paper, no ReLU": ("paper", {"model_options": {"relu": False}}),
    "paper, no leaf cross-entropy": ("paper", {"model_options": {"leaf_channel": False}}),
    "default, no refined labels": ("default", {"refine": False}),
    "default, no prototype scores": ("default", {"model_options": {"prototypes": False}}),
}
# Data, share relabelled, seeds.
SETTINGS = [
    *(("cub", share, 1 if share in (0.3, 0.7) else 3) for share in (0.0, 0.3, 0.5, 0.7, 0.9)),
    ("cub, low resolution", 0.9, 1),
    ("cub, long-tailed", 0.0, 1),
    ("cub, long-tailed", 0.9, 1),
    ("fashion-mnist", 0.0, 1),
    ("fashion-mnist", 0.9, 1),
]
SPLITS = 60
RATES = [
    {"lr": lr, "weight_decay": decay}
    for lr, decay in ((7e-4, 2.0), (2e-3, 0.05), (2e-3, 0.5), (2e-3, 2.0), (2e-3, 6.0), (6e-3, 0.5))
]


def features(name, examples, size=160):
    """`examples` with the pooled features of the default backbone, which are computed once."""
    path = CACHE / f"{name}.pt"
    if not path.exists():
        model = recipes.build(examples, Options(freeze=True, image_size=size))
        CACHE.mkdir(parents=True, exist_ok=True)
        torch.save(embed_examples(model, examples).inputs, path.with_suffix(".part"))
        path.with_suffix(".part").rename(path)
    return replace(examples, inputs=torch.load(path, weights_only=True))


@cache
def load(name, share):
    """The training samples, relabelled, and the test samples."""
    if name == "fashion-mnist":
        known, test = (
            read_fashion(args.fashion, part).subset(torch.arange(10000)) for part in ("train", "t10k")
        )
        return features("fashion-train", known, 64).relabel(share), features("fashion-test", test, 64)
    files = Examples.read(args.data / "cub/train.csv")
    known = features("cub-train", files)
    test = features("cub-test", Examples.read(args.data / "cub/test.csv", files.taxonomy))
    if name == "cub, low resolution":
        shrunk = files.relabel(share, low_resolution=True)
        known.inputs[~shrunk.fine] = features(f"cub-low-{share}", shrunk.subset(~shrunk.fine)).inputs
    if name == "cub, long-tailed":  # from 30 images a species down to 3, in a fixed random order
        places = torch.randperm(200, generator=torch.Generator().manual_seed(0))
        sizes = (30 * 0.1 ** (places / 199)).round().int().tolist()
        rows = [(known.target == species).nonzero()[:size, 0] for species, size in enumerate(sizes)]
        known = known.subset(torch.cat(rows))
    return known.relabel(share), test


def figures(model, batches):
    """Of `model` on batches of (features, target). The paper's recipe is also read rank by rank."""
    taxonomy, own, parts = model.taxonomy, metrics.TreeMetrics(model.taxonomy), []
    with torch.no_grad():
        for inputs, target in batches:
            parts.append((model.score(inputs), target))
            own.update(metrics.best_per_rank(model.node_scores(inputs), taxonomy), target)
    scores, target = map(torch.cat, zip(*parts))
    coherent = metrics.score(scores, target, taxonomy, model.kind, model.decoder().temperature)
    result = {key: coherent[key] for key in ("accuracy", "consistency", "ece")}
    if model.has_own_outputs:
        result["per_rank"] = {key: own.compute()[key] for key in ("accuracy", "consistency")}
    with suppress(ValueError):  # not calibrated, or on too few samples
        careful = model.decoder(accuracy=0.95)
        kept = metrics.score(scores, target, taxonomy, model.kind, careful.temperature, careful.threshold)
        result["at_95"] = {key: kept[key] for key in ("correct", "specificity")}
    return result


def measure(study, key, data, **options):
    if key not in recorded(study):
        known, test = data()
        start = time.process_time()
        model = train(known, progress=False, **options)
        seconds = time.process_time() - start
        record(study, key, {**figures(model, [(test.inputs, test.target)]), "cpu_seconds": seconds})
    return recorded(study)[key]


def tuned(recipe, share):
    """A baseline's best rates on a fifth of CUB's training images, with none or 90% relabelled."""
    if recipe == "default":
        return {}
    share = 0.0 if share < 0.5 else 0.9

    def data():
        known, _ = load("cub", 0.0)
        rest, held = holdout.split(known, holdout.take(holdout.deal(known, 0), 0.2))
        return rest.relabel(share), held

    def merit(rates):
        key = (recipe, share, *rates.values())
        return sum(
            finest([measure("recipes-tuning", key, data, calibrate=False, **RECIPES[recipe], **rates)])
        )

    return max(RATES, key=merit)


def row(name, share, recipe, seed, ablation=None):
    options = {**RECIPES[recipe], **tuned(recipe, share), **(ABLATIONS[ablation][1] if ablation else {})}
    calibrate = recipe == "default" and not ablation
    key = (name, share, ablation or recipe, seed)
    return measure("recipes", key, lambda: load(name, share), seed=seed, calibrate=calibrate, **options)


def resplit(seed):
    """The default on a random third of CUB's images after training on the others, half relabelled."""

    def data():
        known, test = load("cub", 0.0)
        # A quarter of the features, to keep the many runs cheap.
        inputs = torch.cat([known.inputs, test.inputs])[:, :512]
        pool = Examples(known.taxonomy, torch.cat([known.target, test.target]), inputs)
        order = torch.randperm(len(pool), generator=torch.Generator().manual_seed(seed))
        return pool.subset(order[3000:]).relabel(0.5), pool.subset(order[:3000])

    return measure("recipes-splits", (seed,), data, seed=seed)["at_95"]["correct"]


def finest(rows):
    """Accuracy at the finest rank and the one above. Where there are two readings, the better one at each."""
    readings = [[r["accuracy"] for r in rows], [r.get("per_rank", r)["accuracy"] for r in rows]]
    ranks = list(readings[0][0])[:-3:-1]
    return [max(statistics.mean(r[rank] for r in reading) for reading in readings) for rank in ranks]


def cell(rows):
    return " / ".join(f"{100 * value:.1f}" for value in finest(rows))


def line(*cells):
    return "| " + " | ".join(cells) + " |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("fashion", type=Path)
    args = parser.parse_args()
    table = [line("Data", "Relabelled", "Seeds", *RECIPES, "ECE", "Right at 95%"), "|---" * 9 + "|"]
    for name, share, seeds in SETTINGS:
        rows = {recipe: [row(name, share, recipe, seed) for seed in range(seeds)] for recipe in RECIPES}
        ece = statistics.mean(r["ece"] for r in rows["default"])
        right = statistics.mean(r["at_95"]["correct"] for r in rows["default"])
        table.append(
            line(name, f"{share:.0%}", str(seeds), *map(cell, rows.values()), f"{ece:.3f}", f"{right:.1%}")
        )
    table += ["", line("CUB, seed 0", "0%", "90%"), "|---" * 3 + "|"]
    for recipe, ablation in product(("paper", "default"), (None, *ABLATIONS)):
        if ablation is None or ABLATIONS[ablation][0] == recipe:
            cells = (cell([row("cub", share, recipe, 0, ablation)]) for share in (0.0, 0.9))
            table.append(line(ablation or recipe, *cells))
    right = [resplit(seed) for seed in range(SPLITS)]
    spread = f"standard deviation {statistics.stdev(right):.2%}"
    table += ["", f"Right at 95%, over {SPLITS} random splits: {statistics.mean(right):.2%} ({spread})"]
    print(*table, sep="\n")
