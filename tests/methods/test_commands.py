"""Every network through the one trainer, run folder, predict, evaluate and export."""

import csv
import json

import numpy as np
import pytest
import torch
from PIL import Image

import hrnfast
from hrnfast.models.methods import METHODS
from hrnfast.report.neighbours import draw_neighbours
from hrnfast.training import Examples
from hrnfast.training.compare import LABEL_SETS, ONE_LABEL, compare

COLOURS = {
    ("warm", "red"): (220, 20, 20),
    ("warm", "yellow"): (220, 220, 20),
    ("cold", "blue"): (20, 20, 220),
    ("cold", "green"): (20, 220, 20),
}
TRUNK = ["--backbone", "test_resnet", "--no-pretrained", "--image-size", 32]
TINY = {
    "ml-capsnet": ["--set", "channels=[8,16]", "--image-size", 8],
    "b-cnn": ["--set", "channels=[8,16]", "--image-size", 8, "--lr", 0.05],
    "capsnet": ["--set", "channels=8", "--image-size", 20, "--lr", 0.01],
}
HEAD = [*TRUNK, "--set", "hidden=64", "--freeze", "--lr", 0.02]


def write_rows(path, rows):
    path.write_text("".join(",".join(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Noisy squares of one colour, a quarter with a coarse label; and squares of two, with label sets."""
    folder, random = tmp_path_factory.mktemp("colours"), np.random.default_rng(0)
    paths = list(COLOURS)
    for name, parts in ("one", 1), ("two", 2):
        rows = [("path", "tone", "colour")]
        for number in range(48):
            shown = [paths[number % 4], paths[(number + 1 + number // 4 % 3) % 4]][:parts]
            pixels = np.repeat([COLOURS[path] for path in shown], 32 // parts, 0) + random.integers(
                -20, 20, (32, 32, 3)
            )
            Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{name}{number}.png")
            coarse = parts == 1 and number >= 36
            rows += [(f"{name}{number}.png", tone, "" if coarse else colour) for tone, colour in shown]
        write_rows(folder / f"{name}.csv", rows)
    return folder


@pytest.fixture
def succeed(command):
    def run(*args):
        result = command(*args)
        assert result.code == 0, result.err
        return result.out

    return run


@pytest.mark.parametrize("name", METHODS)
def test_one_label_an_image(succeed, command, folder, tmp_path, name):
    run, table, quick = (
        tmp_path / "run",
        tmp_path / "out.csv",
        ["--epochs", 15, "--batch-size", 16, "--no-calibrate"],
    )
    succeed("train", folder / "one.csv", "-o", run, "--model", name, *quick, *TINY.get(name, HEAD))
    figures = json.loads(succeed("evaluate", run, folder / "one.csv", "--json"))
    assert figures["accuracy"]["colour"] > 0.9 and figures["consistency"] == 1

    succeed("predict", run, folder / "one2.png", "-o", table, "--explain", tmp_path / "why")
    (row,) = csv.DictReader(table.read_text(encoding="utf-8-sig").splitlines())
    assert (row["tone"], row["colour"]) == ("cold", "blue")
    assert len([*(tmp_path / "why").glob("*.png")]) == 1

    result = command("export", run, "-o", tmp_path / "bundle")
    if name == "cnn-rnn":
        assert result.code == 1 and "predict from the run" in result.err
    else:
        assert result.code == 0, result.err
        exported = json.loads(succeed("evaluate", tmp_path / "bundle", folder / "one.csv", "--json"))
        assert exported["accuracy"] == figures["accuracy"]


@pytest.mark.parametrize("name", LABEL_SETS)
def test_label_sets(succeed, folder, tmp_path, name):
    run, table = tmp_path / "run", tmp_path / "out.csv"
    calm = [] if name == "hmc-lmlp" else ["--set", "dropout=0"]
    succeed("train", folder / "two.csv", "-o", run, "--model", name, "--epochs", 60, *HEAD, *calm)
    figures = json.loads(succeed("evaluate", run, folder / "two.csv", "--json"))
    assert figures["overall_f1"] > 0.9 and figures["map"] > 0.9 and figures["consistency"] == 1
    succeed("predict", run, folder / "two1.png", "-o", table, "--explain", tmp_path / "why")
    rows = csv.DictReader(table.read_text(encoding="utf-8-sig").splitlines())
    assert {row["colour"] for row in rows} == {"yellow", "blue"}
    if name == "cnn-rnn":
        draw_neighbours(hrnfast.load(run), tmp_path / "near.png", ["red", "cold"])
        assert np.array(Image.open(tmp_path / "near.png")).std() > 0


@pytest.mark.parametrize("name", ["hmc-lmlp", "hmcn", "chang", "c-hmcnn", "cnn-rnn"])
def test_heads_fine_tune_their_trunk(folder, name):
    settings = {"model": name, "backbone": "test_resnet", "pretrained": False, "image_size": 32, "epochs": 1}
    slow, fast = (hrnfast.train(folder / "one.csv", lr=lr, progress=False, **settings) for lr in (1e-4, 1e-2))
    assert not torch.allclose(next(slow.trunk.parameters()), next(fast.trunk.parameters()))
    assert fast.calibration["temperature"] > 0


@pytest.mark.parametrize(
    ("labels", "names", "column"), [("one", ONE_LABEL, "colour"), ("two", LABEL_SETS, "mAP")]
)
def test_compare_prints_a_row_for_each_method(succeed, folder, labels, names, column):
    header, *rows = (
        succeed("compare", folder / f"{labels}.csv", *TRUNK, "--epochs", 2).split("\n\n")[0].splitlines()
    )
    assert column in header.split()
    assert [row.split()[0] for row in rows] == ["flat", *names]


def test_compare_judges_the_test_split_and_never_trains_on_it(succeed, tmp_path):
    # The test rows contradict the training rows, so a model that scores there has seen them.
    rows = [("train", "a", "x"), ("train", "b", "y")] * 8 + [("test", "b", "y"), ("test", "a", "x")] * 20
    labels = write_rows(
        tmp_path / "labels.csv",
        [("path", "split", "top", "leaf"), *((f"{k}.jpg", *row) for k, row in enumerate(rows))],
    )
    np.save(tmp_path / "features.npy", np.tile(np.eye(2), (28, 1)))
    out = succeed(
        "compare", labels, "--features", tmp_path / "features.npy", "--models", "chang,c-hmcnn", "--json"
    )
    results = json.loads(out)
    assert list(results) == ["flat", "chang", "c-hmcnn"]
    assert {(row["count"], row["accuracy"]["leaf"]) for row in results.values()} == {(40, 0)}


def test_compare_takes_the_options_for_an_ambiguous_taxonomy(command, folder, tmp_path):
    tree = write_rows(tmp_path / "tree.csv", [("a", "b"), *(reversed(path) for path in COLOURS)])
    np.save(tmp_path / "features.npy", np.tile(np.eye(4), (12, 1)))
    labels = write_rows(
        tmp_path / "labels.csv", [("path", "label"), *((f"{k}.jpg", [*COLOURS][k % 4][1]) for k in range(48))]
    )
    quick = "compare", labels, "--features", tmp_path / "features.npy", "--model", "flat", "--epochs", 1
    result = command(*quick, "--taxonomy", tree, "--ranks", "b,a", "--json")
    assert list(json.loads(result.out)["flat"]["accuracy"]) == ["b", "a"]
    assert "describe --taxonomy" in command(*quick, "--format", "ranks").err
    # Without a taxonomy, they are the label file's ranks.
    write_rows(labels, [("path", "a", "b"), *((f"{k}.jpg", *[*COLOURS][k % 4][::-1]) for k in range(48))])
    assert list(json.loads(command(*quick, "--ranks", "b,a", "--json").out)["flat"]["accuracy"]) == ["b", "a"]


def test_compare_refuses_what_it_cannot_compare(folder):
    with pytest.raises(ValueError, match="reads pixels"):
        compare(folder / "one.csv", ["b-cnn"])
    with pytest.raises(ValueError, match="one label a sample"):
        compare(folder / "two.csv", ["chang"])
    with pytest.raises(ValueError, match="also training images"):
        compare(folder / "one.csv", test=folder / "one.csv")
    with pytest.raises(ValueError, match="too few"):
        compare(Examples(hrnfast.Taxonomy.from_parents([-1, -1]), torch.arange(2), torch.eye(2)))
