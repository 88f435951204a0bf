"""Real trees for the benchmarks, kept as compact parent arrays in an ignored folder.

`python -m bench.trees` fills the folder from $HRNFAST_DATA and $HRNFAST_NCBI (the folder of nodes.dmp).
"""

import os
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from hrnfast import Taxonomy

FOLDER = Path(__file__).parents[1] / ".cache" / "trees"
SOURCES = {
    "cub": ("HRNFAST_DATA", "taxonomies/cub_13_38_200_hrn.csv"),
    "imagenet21k": ("HRNFAST_DATA", "taxonomies/imagenet21k.csv"),
    "inat21": ("HRNFAST_DATA", "taxonomies/inat21.csv"),
    "ncbi": ("HRNFAST_NCBI", "nodes.dmp"),
}
FILES = {
    "wordnet": ("wordnet.parent-child.pruned.txt", {"multiple_parents": "first"}),
    "google": ("google_2021_with_ids.txt", {}),
    "speciesnet": ("speciesnet.labels.txt", {}),
}
SHAPES = {"chain": [*range(1, 1000), -1], "star": [50_000] * 50_000 + [-1]}
# For the `tax` fixture: trees that nothing was tuned to.
every_tree = pytest.mark.parametrize("tax", [*FILES, *SHAPES, "wordnet-shuffled"], indirect=True)


def parents_of(name):
    cached = FOLDER / f"{name}.npz"
    if not cached.exists():
        variable, file = SOURCES[name]
        if not (source := Path(os.environ.get(variable, "")) / file).exists():
            pytest.skip(f"set {variable} to the folder that holds {file}")
        FOLDER.mkdir(parents=True, exist_ok=True)
        np.savez_compressed(cached, parents=Taxonomy.load(source).parents.int().numpy())
    return np.load(cached)["parents"].astype(np.int64)


def renumber(parents, order):
    """The same tree, in which node i is the old node order[i]."""
    new = np.full(len(parents) + 1, -1)
    new[order] = np.arange(len(parents))
    return new[parents[order]]


@cache
def tree(name, ids="sorted"):
    """A tree with its leaves first, as users' constructors number it.

    Leaves and inner nodes each come in the order of a file "sorted" by lineage, or "shuffled".
    """
    parents = parents_of(name)
    if ids == "sorted":
        order = Taxonomy.from_parents(parents).plan.enter.numpy().argsort()
    else:
        order = np.random.default_rng(0).permutation(len(parents))
    inner = np.isin(order, parents)
    return Taxonomy.from_parents(renumber(parents, order[inner.argsort(kind="stable")]))


def untuned(name, data):
    """`data()` gives the folder of public data, for the trees that need it."""
    name, _, shuffled = name.partition("-")
    if name in SHAPES:
        return Taxonomy.from_parents(SHAPES[name])
    tax = Taxonomy.load(data() / "taxonomies" / FILES[name][0], **FILES[name][1])
    order = np.random.default_rng(0).permutation(len(tax))
    return Taxonomy.from_parents(renumber(tax.parents.numpy(), order)) if shuffled else tax


if __name__ == "__main__":
    for name in SOURCES:
        print(name, len(parents_of(name)))
