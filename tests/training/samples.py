"""Small synthetic data sets."""

import csv

import numpy as np
import torch
from PIL import Image

from hrnfast import Taxonomy
from hrnfast.training import Examples

PATHS = [(f"order{i // 4}", f"family{i // 2}", f"species{i}") for i in range(8)]
RANKS = ("order", "family", "species")
TREE = Taxonomy.from_paths(PATHS, ranks=RANKS)
TINY = {"backbone": "test_resnet", "image_size": 32}


def blobs(sizes=(20,) * 8, seed=0, noise=1.0, width=24):
    """Gaussian clouds, with `sizes` samples of each species."""
    centres = torch.randn(8, width, generator=torch.Generator().manual_seed(100))
    target = torch.arange(8).repeat_interleave(torch.tensor(sizes))
    scatter = torch.randn(len(target), width, generator=torch.Generator().manual_seed(seed))
    return Examples(TREE, target, centres[target] + noise * scatter)


def write_photos(folder, each=4):
    """Noisy squares in a colour for each species, in nested class folders; returns their label file."""
    random, rows = np.random.default_rng(0), []
    for species, path in enumerate(PATHS):
        colour = 200 * np.array([species & 1, species >> 1 & 1, species >> 2])
        (folder / "photos").joinpath(*path).mkdir(parents=True)
        for number in range(each):
            name = "/".join(["photos", *path, f"{number}.png"])
            Image.fromarray((colour + random.integers(0, 55, (24, 30, 3))).astype(np.uint8)).save(
                folder / name
            )
            rows.append([name, *path])
    with open(folder / "labels.csv", "w", newline="") as file:
        csv.writer(file).writerows([["path", *RANKS], *rows])
    return folder / "labels.csv"


def same_weights(one, other, tolerance=0.0):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=tolerance, atol=tolerance)
