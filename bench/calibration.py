"""Does a requested accuracy hold on real birds? `python -m bench.calibration DATA`, with DATA/cub.

Each model is trained once. Its scores on CUB's test images are then split at random, again and again, into
rows that calibrate a decoder and rows that judge it.
"""

import argparse
import json
from pathlib import Path

import torch

from bench.recipes import features, line
from hrnfast import Decoder, TreeMetrics
from hrnfast.calibration import calibrate
from hrnfast.training import Examples, train

ACCURACY, SPLITS = 0.95, 200
MODELS = {
    "default, all labels": {},
    "default, 90% relabelled": {"relabel": 0.9},
    "paper, 90% relabelled": {"recipe": "paper", "relabel": 0.9},
}
HELD_OUT = [(50, 0.0), (1000, 0.0), (1000, 0.9)]  # rows, and the share of them labelled only to family


def judge(decoder, scores, target):
    metrics = TreeMetrics(decoder.taxonomy)
    metrics.update(decoder(scores), target)
    return metrics.compute()


def one_split(model, scores, target, rows, coarse):
    taxonomy = model.taxonomy
    held_out, rest = torch.randperm(len(target)).tensor_split([rows])
    labels, count = target[held_out], round(rows * coarse)
    labels[:count] = taxonomy.parents[labels[:count]]
    calibration = calibrate(scores[held_out], labels, taxonomy, model.kind)
    temperature, threshold = calibration.settings(ACCURACY)
    plain = judge(Decoder(taxonomy, model.kind, None, calibration.temperature), scores[rest], target[rest])
    careful = judge(Decoder(taxonomy, model.kind, threshold, temperature), scores[rest], target[rest])
    paths = min(plain["consistency"], careful["consistency"])
    return careful["correct"], careful["specificity"], plain["ece"], paths


def study(name, known, test):
    model = train(known, calibrate=False, progress=False, **MODELS[name])
    with torch.no_grad():
        scores = model.score(test.inputs)
    raw_ece = judge(model.decoder(), scores, test.target)["ece"]
    for rows, coarse in HELD_OUT:
        torch.manual_seed(0)
        splits = [one_split(model, scores, test.target, rows, coarse) for _ in range(SPLITS)]
        correct, specificity, ece, paths = torch.tensor(splits).T
        figures = {
            "correct": correct.mean(),
            "deviation": correct.std(),
            "specificity": specificity.mean(),
            "raw_ece": raw_ece,
            "ece": ece.mean(),
            "real_paths": paths.min(),
        }
        setting = {"model": name, "rows": rows, "coarse": coarse}
        yield setting | {key: round(float(value), 4) for key, value in figures.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    folder = parser.parse_args().data / "cub"
    known = features("cub-train", Examples.read(folder / "train.csv"))
    test = features("cub-test", Examples.read(folder / "test.csv", known.taxonomy))
    results = [row for name in MODELS for row in study(name, known, test)]
    lines = (json.dumps(row) + "\n" for row in results)
    (Path(__file__).parent / "results/calibration.jsonl").write_text("".join(lines))
    print(
        line("Model", "Held out", "Right", "Specificity", "ECE before", "ECE after"),
        "|---" * 6 + "|",
        sep="\n",
    )
    for row in results:
        held_out = f"{row['rows']:,}" + f", {row['coarse']:.0%} coarse" * bool(row["coarse"])
        right = f"{row['correct']:.1%} ± {100 * row['deviation']:.1f}"
        print(
            line(
                row["model"],
                held_out,
                right,
                *(f"{row[key]:.3f}" for key in ("specificity", "raw_ece", "ece")),
            )
        )
