"""Correctness against specificity for a pretrained ImageNet model, as the threshold rises.

`python -m bench.flat_imagenet` reads $HRNFAST_DATA, and writes bench/results/flat_imagenet.json and the plot.
"""

import json
import os
from pathlib import Path

import torch
from matplotlib.figure import Figure

import hrnfast
from hrnfast.images import read_image
from hrnfast.taxonomy.lists import read_classes
from hrnfast.taxonomy.relations import Relations

ROOT = Path(__file__).parents[1]
THRESHOLDS = [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99]


def logits_of(classifier, files):
    cached = ROOT / ".cache" / "flat_imagenet.pt"
    if not cached.exists():
        transform = classifier.transform
        batches = (files[start : start + 20] for start in range(0, len(files), 20))
        logits = [
            classifier.model(torch.stack([transform(read_image(f)) for f in batch])) for batch in batches
        ]
        cached.parent.mkdir(exist_ok=True)
        torch.save(torch.cat(logits), cached)
    return torch.load(cached, weights_only=True)


def judge(node, truth, taxonomy):
    """Specificity is an answer's share of a class's information: 1 at a leaf, 0 at the root."""
    contains = Relations(taxonomy).contains
    leaves = contains(node[:, None], taxonomy.leaves).sum(1)
    specificity = 1 - leaves.log() / torch.tensor(len(taxonomy.leaves)).log()
    shares = {
        "correct": contains(node, truth),
        "specificity": specificity,
        "at_leaf": node < len(taxonomy.leaves),
    }
    return {name: round(values.float().mean().item(), 3) for name, values in shares.items()}


def plot(curve):
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.plot(*zip(*((row["specificity"], row["correct"]) for row in curve)), marker="o", markersize=4)
    for row in curve:
        if row["threshold"] in (None, 0.3, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99):
            place = row["specificity"], row["correct"]
            axes.annotate(row["threshold"] or "none", place, (4, 4), textcoords="offset points", size=8)
    axes.set(xlabel="specificity (1 = a single class)", ylabel="answers on the true path")
    axes.set_title("resnet50.a1_in1k, labelled by threshold", size=10)
    axes.margins(0.1)
    axes.grid(alpha=0.3)
    figure.savefig(ROOT / "docs" / "flat_imagenet.png", dpi=110)


@torch.inference_mode()
def main():
    data = Path(os.environ["HRNFAST_DATA"])
    tree = hrnfast.Taxonomy.load(data / "taxonomies" / "imagenet_fiveai.csv")
    classifier = hrnfast.FlatClassifier("resnet50.a1_in1k", tree)
    taxonomy, files = classifier.taxonomy, sorted((data / "imagenet").glob("*.JPEG"))
    assert taxonomy.names == read_classes(data / "taxonomies" / "imagenet_class_index.json", tree).names
    truth = torch.tensor([taxonomy.index(file.name.split("_")[0]) for file in files])
    logits = logits_of(classifier, files)
    curve = [
        {
            "threshold": threshold,
            **judge(hrnfast.decode(logits, taxonomy, "flat", threshold).node, truth, taxonomy),
        }
        for threshold in [None, *THRESHOLDS]
    ]
    same = int((classifier.decoder(logits).node == logits.argmax(1)).sum())
    results = {"images": len(files), "equal_to_argmax": same, "curve": curve}
    (ROOT / "bench" / "results" / "flat_imagenet.json").write_text(json.dumps(results, indent=1) + "\n")
    print(f"{same} of {len(files)} equal the argmax", *curve, sep="\n")
    plot(curve)


if __name__ == "__main__":
    main()
