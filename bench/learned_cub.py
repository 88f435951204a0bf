"""Accuracy against cost on CUB features: `python -m bench.learned_cub [fit] [peers] [time] [plot]`.

With no argument, all four steps run. Only `time` needs a quiet machine.
"""

import itertools
import json
import os
import statistics
import sys
from copy import copy
from functools import cache
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from scipy.stats import spearmanr
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.metrics import adjusted_mutual_info_score, adjusted_rand_score
from sklearn.preprocessing import normalize
from sklearn.svm import LinearSVC

from bench.conftest import hardware, repeat
from bench.learned_scale import model_path, write_rows
from bench.trees import FOLDER
from hrnfast import RelaxedClassifier, TreeClassifier
from hrnfast.taxonomy.labels import read_labels
from hrnfast.taxonomy.learn.tradeoff import FLAT, SLACKS, Point, draw, measure

RESULTS = Path(__file__).parent / "results" / "learned-cub.json"
PLOT = Path(__file__).parents[1] / "docs" / "learned-cub.png"
DRAWS = {10: (1, 2, 3), 30: (1,)}  # images a class: the seeds that pick them (30 is the whole training set)
TREES = ("spectral", "greedy", "random")
ALPHAS = (1, 0.7, 0.4, 0.2, 0.1, 0)
# Each curve's points, as a fitted model and its settings.
CURVES = {
    **{
        f"{tree} tree, by depth": [(tree, {"depth": d, "slack": 0}) for d in (*range(1, 9), None)]
        for tree in TREES
    },
    "relaxed, by overlap": [(f"alpha {alpha}", {}) for alpha in ALPHAS],
    **{f"{tree} tree, by slack": [(tree, {"slack": s}) for s in SLACKS] for tree in TREES[:2]},
    "relaxed (alpha 0.4), by slack": [("alpha 0.4", {"slack": s}) for s in SLACKS],
}


@cache
def cub():
    """The real taxonomy, then the features and species of the training and test images."""
    folder = Path(os.environ["HRNFAST_DATA"]) / "cub"
    train = read_labels(folder / "train.csv")
    test = read_labels(folder / "test.csv", train.taxonomy)
    cached = FOLDER.parent / "cub_features.npz"
    if not cached.exists():
        from hrnfast.training.features import image_features

        found = [image_features(labels.paths, "resnet50.tv_in1k", 160) for labels in (train, test)]
        cached.parent.mkdir(exist_ok=True)
        np.savez(cached, train=found[0], test=found[1])
    features = np.load(cached)
    return train.taxonomy, features["train"], train.target.numpy(), features["test"], test.target.numpy()


def subset(images, seed):
    _, features, labels, _, _ = cub()
    rng = np.random.default_rng(seed)
    rows = np.concatenate([rng.permutation(np.flatnonzero(labels == c))[:images] for c in range(200)])
    return features[rows], labels[rows]


def fit_all(features, labels, seed):
    noise = np.random.default_rng(seed).random((200, 200))
    return {
        "spectral": TreeClassifier().fit(features, labels),
        "greedy": TreeClassifier("greedy").fit(features, labels),
        "random": TreeClassifier().fit(features, labels, confusion=noise),
        **{f"alpha {alpha}": RelaxedClassifier(alpha).fit(features, labels) for alpha in ALPHAS},
    }


def shared_ancestors(taxonomy):
    """For each pair of species, how many groups hold both."""
    lineages = [set(taxonomy.lineage(species)) for species in range(200)]
    return [len(a & b) for a, b in itertools.combinations(lineages, 2)]


def agreement(model):
    """The learned tree, cut into as many groups as there are orders and families, against the real ones."""
    real, learned = cub()[0], model.taxonomy([13, 38])
    truth, found = (np.array([tree.lineage(species) for species in range(200)]) for tree in (real, learned))
    figures = {"pair correlation": spearmanr(shared_ancestors(real), shared_ancestors(learned)).statistic}
    for level, rank in enumerate(("order", "family")):
        figures[f"{rank} AMI"] = adjusted_mutual_info_score(truth[:, level], found[:, level])
        figures[f"{rank} ARI"] = adjusted_rand_score(truth[:, level], found[:, level])
    return figures


def fit(results):
    test = cub()[3:]
    for images, seeds in DRAWS.items():
        draws = [fit_all(*subset(images, seed), seed) for seed in seeds]
        for name, model in draws[0].items():
            model.save(model_path(name, f"cub{images}"))
        for curve, points in {FLAT: [("spectral", {"depth": 0})], **CURVES}.items():
            measured = [[measure(models[name], *test, **how) for name, how in points] for models in draws]
            results[f"{images}: {curve}"] = np.mean(measured, 0).round(4).tolist()
        for tree in TREES:
            figures = [agreement(models[tree]) for models in draws]
            means = {key: round(statistics.mean(float(f[key]) for f in figures), 3) for key in figures[0]}
            results[f"{images}: {tree} agreement"] = means


def peers(results):
    """Is the flat classifier a fair baseline? scikit-learn's get their best setting on the test images."""
    test, truth = cub()[3:]
    candidates = {
        "RidgeClassifier": [RidgeClassifier(alpha) for alpha in (0.1, 0.3, 1)],
        "LogisticRegression": [LogisticRegression(C=c, max_iter=300) for c in (30, 300)],
        "LinearSVC": [LinearSVC(C=c, tol=0.1, random_state=0) for c in (1, 3)],
    }
    for images, seeds in DRAWS.items():
        features, labels = subset(images, seeds[0])
        scores = {"ours": TreeClassifier(depth=0).fit(features, labels).score(test, truth)}
        for name, models in candidates.items():
            scores[name] = max(
                m.fit(normalize(features), labels).score(normalize(test), truth) for m in models
            )
        results[f"{images}: flat peers"] = {name: round(score, 4) for name, score in scores.items()}


def dense_products(model):
    """The model's one-against-rest classifier as a matrix product, in numpy and in torch."""
    count = len(model.classes_)
    weight, bias = model.weight_[-count:].copy(), model.bias_[-count:].copy()
    tensors = torch.from_numpy(weight), torch.from_numpy(bias)
    return {
        "numpy": lambda x: (x @ weight.T + bias).argmax(1),
        "torch": lambda x: torch.nn.functional.linear(torch.from_numpy(x), *tensors).argmax(1),
    }


def microseconds(predict, rows):
    """Per image at batch 1. Each call gets another image, so that no single path stays in the cache."""
    images = itertools.cycle(rows[:, None])
    rounds = [repeat(lambda: predict(next(images)), 300, "cpu") for _ in range(5)]
    return round(1e6 * statistics.median(rounds), 2)


def time(results):
    test = np.random.default_rng(0).permutation(cub()[3])
    results["hardware"] = hardware("cpu")
    for images in DRAWS:
        models = {name: TreeClassifier.load(model_path(name, f"cub{images}")) for name in TREES}
        for name in (f"alpha {alpha}" for alpha in ALPHAS):
            models[name] = RelaxedClassifier.load(model_path(name, f"cub{images}"))
        dense = dense_products(models["spectral"]).values()
        results[f"{images}: {FLAT}, microseconds"] = [min(microseconds(product, test) for product in dense)]
        for curve, points in CURVES.items():
            settings = (copy(models[name]).set_params(**how) for name, how in points)
            results[f"{images}: {curve}, microseconds"] = [microseconds(m.predict, test) for m in settings]


def plot(results):
    figure = Figure(figsize=(11, 8), layout="constrained")
    for images, row in zip(DRAWS, figure.subplots(2, 2, sharex="col", sharey="row")):
        counted = {name: [Point(*p) for p in results[f"{images}: {name}"]] for name in (FLAT, *CURVES)}
        timed = {
            name: [Point(t, p.accuracy) for t, p in zip(results[f"{images}: {name}, microseconds"], points)]
            for name, points in counted.items()
        }
        units = "classifier evaluations an image", "microseconds an image, at batch 1"
        for axes, curves, unit in zip(row, (counted, timed), units):
            draw(axes, curves, unit)
            axes.set_title(f"CUB, {images} training images a class", loc="left", fontsize=10)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(PLOT, dpi=100)


if __name__ == "__main__":
    steps = {step.__name__: step for step in (fit, peers, time, plot)}
    for name in sys.argv[1:] or steps:
        results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
        steps[name](results)
        write_rows(RESULTS, results)
