import numpy as np
import pytest
import torch
from PIL import Image

from hrnfast import Taxonomy
from hrnfast.taxonomy.labels import read_labels
from hrnfast.training import features as training_features


@pytest.fixture
def learn(command, tmp_path):
    """Run the command on these lines of a label file and, if given, these features."""

    def run(lines, features, *options, output="taxa.json"):
        (tmp_path / "labels.csv").write_text("\n".join(lines))
        if features is not None:
            np.save(tmp_path / "features.npy", features)
            options += ("--features", tmp_path / "features.npy")
        return command("taxonomy", "learn", tmp_path / "labels.csv", "-o", tmp_path / output, *options)

    return run


def table(labels):
    return ["path,species", *(f"{row}.png,{label}" for row, label in enumerate(labels))]


@pytest.mark.parametrize("method", ["spectral", "greedy"])
def test_the_tree_the_drawing_and_the_plot(learn, families, tmp_path, method):
    x, y, _, _ = families(count=3, size=3)
    result = learn(table(f"{'abc'[c % 3]}{c}" for c in y), x, "--levels", 2, "--method", method)
    assert result.code == 0 and "right at 9.0 evaluations" in result.out
    taxonomy = Taxonomy.load(tmp_path / "taxa.json")
    assert taxonomy.ranks == ("level0", "species")
    assert len({(group, name[0]) for group, name in map(taxonomy.path, range(9))}) == 3
    assert len(read_labels(tmp_path / "labels.csv", taxonomy)) == len(y)
    for name in "tree", "cost":
        with Image.open(tmp_path / f"taxa.{name}.png") as picture:
            assert np.asarray(picture).std() > 0


def test_coarse_labels_test_rows_and_repeated_names(learn, command, tmp_path):
    rows = ["G1,rufipes,train", "G2,rufipes,train", "G2,alba,train"] * 3 + ["G1,,train", "G2,alba,test"]
    lines = ["path,genus,species,split", *(f"{i}.png,{row}" for i, row in enumerate(rows))]
    result = learn(lines, np.random.default_rng(0).normal(size=(11, 4)))
    assert "3 classes from 9 samples" in result.out and "left out 1 " in result.err
    taxonomy = Taxonomy.load(tmp_path / "taxa.json")
    assert taxonomy.names[:3] == ("G1 rufipes", "G2 rufipes", "alba")
    assert read_labels(tmp_path / "labels.csv", taxonomy).target.tolist() == [0, 1, 2] * 3 + [2]
    for folder in "G1/rufipes", "G2/alba":
        (tmp_path / "images" / folder).mkdir(parents=True)
        (tmp_path / "images" / folder / "a.png").touch()
    assert read_labels(tmp_path / "images", taxonomy).target.tolist() == [0, 2]
    assert "Rank gaps" not in command("taxonomy", "check", tmp_path / "taxa.json").out


@pytest.mark.parametrize("labels", ["aaa", "abc"])
def test_one_class_or_one_sample_each_gives_a_tree_and_no_plot(learn, tmp_path, labels):
    result = learn(table(labels), np.eye(3))
    assert result.code == 0 and "No plot" in result.out
    assert len(Taxonomy.load(tmp_path / "taxa.json").leaves) == len(set(labels))


def test_images_with_an_unreadable_one(learn, tmp_path, monkeypatch):
    make_trunk = training_features.make_trunk
    monkeypatch.setattr(training_features, "make_trunk", lambda name, _: make_trunk(name, False))
    torch.manual_seed(0)
    for row, colour in enumerate(["red", "blue"] * 4):
        Image.new("RGB", (32, 32), colour).save(tmp_path / f"{row}.png")
    (tmp_path / "0.png").write_bytes(b"")
    result = learn(table(["red", "blue"] * 4), None, "--backbone", "test_resnet", "--image-size", 32)
    assert "0.png" in result.err and "2 classes from 7 samples" in result.out
    assert "100.0% right at 2.0" in result.out


@pytest.mark.parametrize(
    ("features", "options", "output", "message"),
    [
        (np.full((4, 2), np.nan), (), "taxa.json", "NaN"),
        (np.eye(3), (), "taxa.json", "a row for each row"),
        (np.eye(4), ("--method", "ward"), "taxa.json", "'spectral' or 'greedy'"),
        (np.eye(4), (), "labels.csv", ".json"),
    ],
)
def test_bad_input_writes_nothing(learn, tmp_path, features, options, output, message):
    result = learn(table("aabb"), features, *options, output=output)
    assert result.code == 1 and message in result.err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["features.npy", "labels.csv"]
    assert (tmp_path / "labels.csv").read_text().splitlines() == table("aabb")
