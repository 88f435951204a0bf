"""Loading trees, and rolling a wide flat model up to one rank."""

import contextlib
import csv
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch

import hrnfast
import hrnfast.cli.decode
from bench.trees import FOLDER
from hrnfast import Taxonomy
from hrnfast.taxonomy.readers.paths import SEVEN_RANKS

COLUMNS = 350_000


def ncbi_folder():
    if not (folder := Path(os.environ.get("HRNFAST_NCBI", ""))).joinpath("nodes.dmp").exists():
        pytest.skip("set HRNFAST_NCBI to the folder that holds nodes.dmp")
    return folder


def peak_megabytes(code):
    """The peak resident memory of a fresh interpreter that runs `code`, torch included."""
    report = "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    run = subprocess.run([sys.executable, "-c", f"{code}\n{report}"], capture_output=True, check=True)
    return int(run.stdout.split()[-1]) // 1024


def parse(path, **dialect):
    """The floor for any reader: splitting the file into cells."""
    with path.open(encoding="utf-8", newline="") as stream:
        return sum(map(len, csv.reader(stream, **dialect)))


@cache
def species(order):
    """350,000 of NCBI's species that have a genus, under seven ranks, as a BioCLIP model has them."""
    cached = FOLDER / "species.json"
    if not cached.exists():
        ncbi = Taxonomy.load(ncbi_folder())
        ranks = [(*ncbi.ranks, "")[rank] for rank in ncbi.rank_of.tolist()]
        lineages = (ncbi.lineage(node) for node, rank in enumerate(ranks) if rank == "species")
        named = ({ranks[node]: ncbi.source_ids[node] for node in lineage} for lineage in lineages)
        paths = [[names.get(rank, "") for rank in SEVEN_RANKS] for names in named if "genus" in names]
        chosen = np.random.default_rng(0).permutation(len(paths))[:COLUMNS]
        Taxonomy.from_paths(sorted(paths[at] for at in chosen), SEVEN_RANKS).save(cached)
    taxonomy = Taxonomy.load(cached)
    return (
        taxonomy
        if order == "sorted"
        else taxonomy.with_classes(np.random.default_rng(0).permutation(COLUMNS))
    )


@pytest.mark.parametrize("file", ["inat21.csv", "google_2021_with_ids.txt", "speciesnet.labels.txt"])
def test_load(race, data, file):
    path = data / "taxonomies" / file
    race(lambda: Taxonomy.load(path), {"csv.reader": lambda: parse(path)})


def test_load_ncbi(race):
    folder = ncbi_folder()
    peak = peak_megabytes(f"from hrnfast import Taxonomy; Taxonomy.load({str(folder)!r})")
    split = {
        "csv.reader": lambda: [
            parse(folder / f"{name}.dmp", delimiter="|", quotechar=None) for name in ("nodes", "names")
        ]
    }
    race(lambda: Taxonomy.load(folder), split, rounds=1, peak_mb=peak)


@pytest.mark.parametrize("shape", ["ncbi", "chain", "star"])
def test_commands(race, tmp_path, shape):
    """Each command in this process, beside the load that it starts with. Chain and star are synthetic."""
    if shape == "ncbi":
        path = ncbi_folder()
    else:
        parents = [*range(1, 10_000), -1] if shape == "chain" else [50_000] * 50_000 + [-1]
        letters = np.random.default_rng(0).choice([*"abcdefghijklmnopqrstuvwxyz"], (len(parents), 12))
        Taxonomy.from_parents(parents, map("".join, letters)).save(path := tmp_path / "taxa.csv")

    def command(*arguments):
        with contextlib.suppress(SystemExit):
            hrnfast.cli.main(["taxonomy", *arguments])

    commands = {
        "check": lambda: command("check", path),
        "show --depth 2": lambda: command("show", path, "--depth", 2),
        "convert": lambda: command("convert", path, tmp_path / "taxa.json"),
        "diff": lambda: command("diff", path, tmp_path / "taxa.json"),
    }
    race(lambda: Taxonomy.load(path), commands, rounds=1)


@pytest.mark.parametrize("leaves", [9_000, 90_000, 900_000])
def test_load_rank_columns(race, tmp_path, leaves):
    """Synthetic: ten children a node. Ten times the rows should take ten times as long."""
    path = tmp_path / "taxa.csv"
    rows = (",".join(f"taxon {leaf // 10**level}" for level in range(6, -1, -1)) for leaf in range(leaves))
    path.write_text("\n".join([",".join(SEVEN_RANKS), *rows]))
    race(lambda: Taxonomy.load(path), {"csv.reader": lambda: parse(path)}, rounds=1 if leaves > 1e5 else 3)


@pytest.mark.parametrize("constructor", ["from_parents", "from_edges", "from_paths"])
def test_build_a_million_nodes(race, constructor):
    """Synthetic: ten children a node."""
    parents, names = np.arange(-1, 999_999) // 10, [f"taxon {node}" for node in range(1_000_000)]
    given = parents
    if constructor == "from_edges":
        given = [(names[parent], name) for parent, name in zip(parents[1:].tolist(), names[1:])]
    if constructor == "from_paths":
        paths = [()]
        for parent, name in zip(parents.tolist(), names):
            paths.append((*paths[parent + 1], name))
        given = paths[100_001:]
    race(lambda: getattr(Taxonomy, constructor)(given), {}, rounds=1)


@pytest.mark.parametrize("rows", [1, 8, 64])
@pytest.mark.parametrize("rank", ["genus", "family", "phylum"])
@pytest.mark.parametrize("order", ["sorted", "shuffled"])
def test_roll_up(race, order, rank, rows):
    """The baselines only sum; ours also picks the best five."""
    taxonomy, scores = species(order), 3 * torch.randn(rows, COLUMNS)
    nodes = taxonomy.classes
    for _ in range(taxonomy.depth):  # climb to the rank; a column with no such ancestor ends at -1
        climbing = (nodes >= 0) & (taxonomy.rank_of[nodes] != taxonomy.ranks.index(rank))
        nodes = taxonomy.parents[nodes].where(climbing, nodes)
    groups, group = nodes.unique(return_inverse=True)

    def ours():
        return hrnfast.topk(scores, taxonomy, 5, "flat", rank)

    def index_add():
        return torch.zeros(rows, len(groups)).index_add_(1, group, scores.softmax(1))

    def scatter_add():
        return torch.zeros(rows, len(groups)).scatter_add_(1, group.expand(rows, -1), scores.softmax(1))

    torch.testing.assert_close(ours().prob, index_add()[:, groups >= 0].topk(5).values, rtol=2e-3, atol=0)
    race(ours, {"softmax + index_add_": index_add, "softmax + scatter_add_": scatter_add})


@pytest.mark.parametrize(("file", "rows"), [("cub_13_38_200_hrn.csv", 30_000), ("inat21.csv", 3_000)])
def test_decode_command_options(race, data, tmp_path, file, rows):
    """Random logits. All calls run in this process, so no import time hides the difference."""
    tree, scores, allow = data / "taxonomies" / file, tmp_path / "scores.npy", tmp_path / "allow.txt"
    taxonomy = Taxonomy.load(tree)
    np.save(scores, 3 * torch.randn(rows, len(taxonomy.classes)).numpy())
    allow.write_text(f"!{taxonomy.names[0]}\n")

    def decode(**options):
        return lambda: hrnfast.cli.decode.decode(scores, tree, output=tmp_path / "out.csv", **options)

    options = {"top": 5, "rank": taxonomy.ranks[-2], "threshold": 0.9, "allow": allow}
    race(decode(), {f"--{name}": decode(**{name: value}) for name, value in options.items()}, rounds=5)


def test_decode_command_in_constant_memory(race, tmp_path):
    """`hrnfast decode --rank family` beside loading the file and a softmax, with its peak memory."""
    species("sorted")
    peaks, scores = {}, tmp_path / "scores.npy"
    arguments = [
        "decode",
        scores,
        "--taxonomy",
        FOLDER / "species.json",
        "--rank",
        "family",
        "-o",
        tmp_path / "out.csv",
    ]
    code = f"import hrnfast.cli\ntry: hrnfast.cli.main({[*map(str, arguments)]})\nexcept SystemExit: pass"
    for rows in 64, 640:
        np.save(scores, np.tile(torch.randn(64, COLUMNS).numpy(), (rows // 64, 1)))
        peaks[f"peak_mb_{rows}_rows"] = peak_megabytes(code)
        assert len((tmp_path / "out.csv").read_text().splitlines()) == rows + 1
    floor = {"load + softmax": lambda: torch.from_numpy(np.load(scores)).softmax(1)}
    race(lambda: exec(code), floor, rounds=1, **peaks)
    scores.unlink()
