"""Calibration on a long tail: `python -m bench.long_tail DATA`, with DATA/cub.

Only CUB's training images are used. A model trains on 23 down to 2 images a species, about 330 of them
labelled with it, and is judged on the other images under several mixes of species.
"""

import argparse
import statistics
from dataclasses import replace
from itertools import product
from pathlib import Path

import torch

from bench.methods_study import record, recorded
from bench.recipes import features, figures, line
from hrnfast.training import Examples, train

SPECIES, MOST = 200, 23
SEEDS = (3, 4, 5)  # the rule for unlabelled species was designed on 0, 1 and 2
LABELS = ("each species", "at random")
MIXES = ("as in training", "balanced", "species with at most one label")


def split(known, labels, seed):
    """Training samples, the rows of `known` that are left of each species, and the species' sizes."""
    generator = torch.Generator().manual_seed(seed)
    sizes = (MOST * 0.1 ** (torch.randperm(SPECIES, generator=generator) / (SPECIES - 1))).round().long()
    rows = [(known.target == species).nonzero()[:, 0] for species in range(SPECIES)]
    rows = [own[torch.randperm(len(own), generator=generator)] for own in rows]
    part = known.subset(torch.cat([own[:size] for own, size in zip(rows, sizes)]))
    if labels == "each species":
        part = part.relabel(0.87)
    else:
        kept = torch.rand(len(part), generator=generator) < 0.18
        part = replace(part, target=part.target.where(kept, known.taxonomy.parents[part.target]))
    return part, torch.stack([own[MOST : MOST + 6] for own in rows]), sizes


def measure(known, labels, seed):
    part, left, sizes = split(known, labels, seed)
    model = train(part, seed=seed, progress=False)
    rare = part.target.bincount(minlength=SPECIES)[:SPECIES] <= 1
    for mix, repeats in zip(MIXES, (sizes, 1, rare.long())):
        judged = known.subset(left.repeat_interleave(repeats, 0).flatten())
        found = figures(model, [(judged.inputs, judged.target)])
        record("long-tail", [labels, mix, seed], {key: found[key] for key in ("accuracy", "ece", "at_95")})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    known = features("cub-train", Examples.read(parser.parse_args().data / "cub/train.csv"))
    for labels, seed in product(LABELS, SEEDS):
        if (labels, MIXES[-1], seed) not in recorded("long-tail"):
            measure(known, labels, seed)
    print(
        line("Species labels", "New samples", "Accuracy", "ECE", "Right at 95%"), "|---" * 5 + "|", sep="\n"
    )
    for key in product(LABELS, MIXES):
        rows = [recorded("long-tail")[*key, seed] for seed in SEEDS]
        columns = zip(*((row["accuracy"]["species"], row["ece"], row["at_95"]["correct"]) for row in rows))
        accuracy, ece, right = map(statistics.mean, columns)
        print(line(*key, f"{accuracy:.1%}", f"{ece:.3f}", f"{right:.1%}"))
