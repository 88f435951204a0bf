import base64
import csv
import json
import re
import subprocess
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from PIL import Image
from pytest import approx

import hrnfast
from hrnfast import runs
from hrnfast.calibration import calibrate
from hrnfast.images import Preprocessing
from hrnfast.metrics import score
from hrnfast.models import method_class
from hrnfast.report import charts, findings

RANKS = ["order", "<i>family</i>", "species"]
PATHS = [
    ("<b>x</b>", "$\\bad$", "=SUM(A1)"),
    ("<b>x</b>", "$\\bad$", "喜鹊"),
    ("<b>x</b>", "NA", "[red]007"),
    ("B", "_F", '"><script>'),
]
TREE = hrnfast.Taxonomy.from_paths(PATHS, RANKS)


def write(path, header, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def save(folder, name="hrn", backbone=6, multi_label=False, **options):
    """An untrained model, which makes mistakes of every sort."""
    torch.manual_seed(0)
    model = method_class(name)(TREE, backbone, False, **options).eval()
    model.multi_label = multi_label
    model.preprocessing = Preprocessing(32, 32) if isinstance(backbone, str) else None
    runs.save(model, folder)
    return model


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """A run, and labels for twelve images of noise. The last label is coarse."""
    folder, noise = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    rows = [[f"{i}&.png", *PATHS[i % 4]] for i in range(12)]
    for name, *_ in rows:
        Image.fromarray(noise.integers(256, size=(40, 50, 3), dtype=np.uint8)).save(folder / name)
    rows[-1][-1] = ""
    save(folder / "run", backbone="test_resnet", blocks="lean")
    return folder, rows


@pytest.fixture
def table(tmp_path):
    """Features, their targets, and the command's arguments for them."""
    features, target = (
        5 * torch.randn(300, 6, generator=torch.Generator().manual_seed(0)),
        torch.arange(300) % 4,
    )
    np.save(tmp_path / "x.npy", features)
    labels = write(tmp_path / "labels.csv", RANKS, [PATHS[node] for node in target])
    return features, target, (tmp_path / "run", labels, "--features", tmp_path / "x.npy")


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_command_gives_the_figures_of_the_library(command, table, tmp_path):
    features, target, arguments = table
    model = save(tmp_path / "run")
    for options, threshold in ((), None), (("--threshold", 0.6), 0.6):
        figures = json.loads(command("evaluate", *arguments, "--json", *options).out)
        expected = score(model(features), target, TREE, threshold=threshold)
        assert "per_level" not in figures
        for key in "accuracy", "auprc", "hierarchical", "ece", "correct", "consistency":
            assert figures[key] == approx(expected[key], abs=1e-5)


def test_the_figures_are_those_of_what_predict_writes(command, photos):
    folder, rows = photos
    labels = write(folder / "all.csv", ["path", *RANKS], rows)
    figures = json.loads(command("evaluate", folder / "run", labels, "--json", "--batch-size", 5).out)
    command("predict", folder / "run", *(folder / row[0] for row in rows), "-o", folder / "answers.csv")
    with (folder / "answers.csv").open(encoding="utf-8-sig") as file:
        right = [answer["order"] == row[1] for answer, row in zip(csv.DictReader(file), rows)]
    assert figures["accuracy"]["order"] == approx(np.mean(right))
    assert list(figures["support"].values()) == [12, 12, 11]


def test_bad_images_and_blank_rows_are_counted_and_shift_no_label(command, photos):
    folder, rows = photos
    (folder / "cut.png").write_bytes((folder / rows[0][0]).read_bytes()[:200])
    odd = [["cut.png", *PATHS[1]], ["gone.png", *PATHS[2]], ["blank.png", "", "", ""]]
    clean = hrnfast.evaluate(folder / "run", write(folder / "all.csv", ["path", *RANKS], rows))
    result = command(
        "evaluate", folder / "run", write(folder / "odd.csv", ["path", *RANKS], odd + rows), "--json"
    )
    assert json.loads(result.out) == clean | {"unreadable": 2, "unlabelled": 1}
    assert "cut.png" in result.err and "gone.png" in result.err
    result = command("evaluate", folder / "run", write(folder / "none.csv", ["path", *RANKS], odd))
    assert result.code == 1 and "none of the 2 images" in result.err


def test_training_rows_are_not_scored_by_default(command, photos):
    folder, rows = photos
    splits = ["train"] * 7 + ["val"] * 3 + ["Test", "testing"]
    rows = [[*row, split] for row, split in zip(rows, splits)]
    for count, options, expected in (12, (), 2), (10, (), 3), (12, ("--split", "all"), 12):
        labels = write(folder / "split.csv", ["path", *RANKS, "split"], rows[:count])
        assert (
            json.loads(command("evaluate", folder / "run", labels, "--json", *options).out)["count"]
            == expected
        )
    result = command("evaluate", folder / "run", write(labels, ["path", *RANKS, "split"], rows[:7]))
    assert result.code == 1 and "['train', 'all']" in result.err
    rows[-1][-1] = "test."
    result = command("evaluate", folder / "run", write(labels, ["path", *RANKS, "split"], rows))
    assert result.code == 1 and "line 13: split 'test.'" in result.err


def test_the_report_stands_alone_and_keeps_names_as_text(command, photos):
    folder, rows = photos
    labels, report = write(folder / "all.csv", ["path", *RANKS], rows), folder / "new" / "report.html"
    result = command("evaluate", folder / "run", labels, "--report", report)
    assert re.search(r"<i>family</i> +12 +0\.\d{3}", result.out)
    page = Page(report)
    assert not page.tags & {"b", "i", "script", "link"}
    assert all(name in page.text for name in ("<b>x</b>", "<i>family</i>", '"><script>', "&.png"))
    assert str(folder) not in page.text
    files = [re.fullmatch("data:(.*);base64,(.*)", source).groups() for source in page.sources]
    drawings = [ElementTree.fromstring(base64.b64decode(data)) for kind, data in files if "svg" in kind]
    drawn = {text for drawing in drawings for text in drawing.itertext()}
    assert len(drawings) == 5 and {"$\\bad$", "_F", "<b>x</b>", "喜鹊"} <= drawn
    wrong = round(12 * (1 - hrnfast.evaluate(folder / "run", labels)["correct"]))
    assert len(files) - len(drawings) == wrong > 0


def test_the_report_of_a_deep_tree_draws_its_largest_ranks(tmp_path, monkeypatch):
    monkeypatch.setattr(findings, "MOST_RANKS", 2)
    paths = [[f"trunk{depth}" for depth in range(29)] + [f"fork{i // 2}", f"leaf{i}"] for i in range(4)]
    tree = hrnfast.Taxonomy.from_paths(paths)
    runs.save(hrnfast.HRN(tree, 3), tmp_path / "run")
    labels = write(tmp_path / "labels.csv", ["label"], [path[-1:] for path in paths])
    hrnfast.evaluate(tmp_path / "run", labels, features=np.eye(4, 3), report=tmp_path / "page.html")
    assert re.findall("<h3>(.*)</h3>", (tmp_path / "page.html").read_text()) == list(tree.ranks[-2:])


def test_a_report_never_replaces_another_kind_of_file(command, photos):
    folder, rows = photos
    before = (labels := write(folder / "all.csv", ["path", *RANKS], rows)).read_bytes()
    assert command("evaluate", folder / "run", labels, "--report", labels).code == 1
    assert labels.read_bytes() == before


def test_confusion_rows_follow_the_tree_and_a_wide_rank_is_drawn_by_its_groups():
    def names(leaves):
        tree = hrnfast.Taxonomy.from_paths([(f"g{i % 3}", f"s{i}") for i in range(leaves)])
        svg = charts.confusion({(node, node): 1 for node in range(leaves)}, tree).decode()
        return list(dict.fromkeys(re.findall(r">([gs]\d+)<", svg)))

    assert names(6) == ["s0", "s3", "s1", "s4", "s2", "s5"]
    assert names(3000) == ["g0", "g1", "g2"]


@pytest.mark.parametrize(
    ("name", "options"), [("hrn", {"sigmoid": True, "leaf_channel": True}), ("chang", {})]
)
def test_per_level_outputs_are_judged_beside_the_coherent_answers(command, table, tmp_path, name, options):
    features, target, arguments = table
    outputs = save(tmp_path / "run", name, **options).node_scores(features)
    figures = json.loads(command("evaluate", *arguments, "--json").out)
    best = [outputs.where(TREE.depths == depth, -1).argmax(1) for depth in range(3)]
    agree = (TREE.parents[best[2]] == best[1]) & (TREE.parents[best[1]] == best[0])
    assert figures["per_level"]["consistency"] == approx(agree.float().mean()) != figures["consistency"] == 1
    assert figures["per_level"]["exact_match"] == approx((agree & (best[2] == target)).float().mean())
    assert "per-level accuracy" in command("evaluate", *arguments).out


@pytest.mark.parametrize("name", ["c-hmcnn", "cnn-rnn", "hrn"])
def test_label_sets(command, photos, tmp_path, name):
    folder, rows = photos
    options = {"blocks": "lean"} if name == "hrn" else {}
    model = save(tmp_path / "run", name, "test_resnet", multi_label=name != "hrn", **options)
    labels = write(folder / "sets.csv", ["path", *RANKS], [*rows[:4], [rows[0][0], *PATHS[3]]])
    result = command("evaluate", tmp_path / "run", labels, "--json", "--report", tmp_path / "report.html")
    pixels = torch.stack([model.preprocessing.read(folder / row[0]) for row in rows[:4]])
    features = model.embed(model.preprocessing.normalize(pixels))
    if name == "hrn":
        chosen = model.decoder()(model.score(features)).node[:, None] == torch.arange(4)
    else:
        chosen = model.label_set(features)[0]
    hits = chosen.diagonal().sum() + chosen[0, 3]
    assert json.loads(result.out)["overall_recall"] == approx(hits / 5)
    assert all(figure in Page(tmp_path / "report.html").text for figure in ("C-P", "O-F1", "mAP"))


def test_a_requested_accuracy_is_reached_by_a_run_and_by_its_bundle(command, table, tmp_path):
    features, _, (run, labels, *options) = table
    model = save(run)
    scores = model(features).detach()
    target = torch.multinomial(hrnfast.marginals(3 * scores, TREE)[:, :4], 1)[:, 0]
    model.calibration = calibrate(scores, target, TREE).to_dict()
    runs.save(model, run)
    write(labels, RANKS, [PATHS[node] for node in target])
    assert command("export", run, "-o", tmp_path / "bundle").code == 0
    ours, exported = (
        json.loads(command("evaluate", source, labels, *options, "--json", "--accuracy", 0.9).out)
        for source in (run, tmp_path / "bundle")
    )
    assert ours["correct"] == approx(0.9, abs=0.03) and 0 < ours["specificity"] < 1
    for key in "correct", "specificity", "auprc", "threshold":
        assert exported[key] == approx(ours[key], abs=1e-4)


def test_what_does_not_fit_the_model_is_named(command, table, photos, tmp_path):
    assert "reads images" in command("evaluate", photos[0] / "run", *table[2][1:]).err
    save(tmp_path / "sets", "hmcn", multi_label=True)
    assert "no threshold" in command("evaluate", tmp_path / "sets", *table[2][1:], "--threshold", 0.9).err
    save(tmp_path / "run")
    assert "--features" in command("evaluate", *table[2][:2]).err
    assert "calibrated" in command("evaluate", *table[2], "--accuracy", 0.95).err


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_200_batches_take_the_memory_of_2(photos, tmp_path):
    paths = [("o", f"f{i // 50}", f"s{i}") for i in range(10_000)]
    model = hrnfast.HRN(
        hrnfast.Taxonomy.from_paths(paths, RANKS), "test_resnet", False, blocks="lean", level_width=8
    )
    model.preprocessing = Preprocessing(96, 96)
    runs.save(model, tmp_path / "run")
    rows = [[f"{i}.png", *paths[i]] for i in range(1600)]
    for name, *_ in rows:
        (tmp_path / name).symlink_to(photos[0] / photos[1][0][0])
    for batches in 2, 200:
        write(tmp_path / f"{batches}.csv", ["path", *RANKS], rows[: 8 * batches])
    script = """
import re, sys, pytest
from hrnfast.cli import main
for labels in "2.csv", "200.csv":
    for command in ["predict", "-o", "answers.csv"], ["evaluate"]:
        assert not pytest.raises(SystemExit, main, [*command, "run", labels, "--batch-size", 8]).value.code
    print("peak", re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    early, late = map(int, re.findall(r"peak (\d+)", output))
    assert late - early < 25_000  # kB; the pixels alone would take 43,000, and the scores 64,000


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("name", "sets"), [("chang", False), ("flat", False), ("flat", True), ("hmcn", True)]
)
def test_the_gpu_gives_the_same_evaluation(command, table, tmp_path, name, sets):
    run, labels, *options = table[2]
    save(run, name, multi_label=name == "hmcn")
    if sets:
        write(labels, ["path", "labels"], [[row, f"{PATHS[row % 3][2]};B"] for row in range(300)])
    options += ["--json", "--report", tmp_path / "report.html"]
    cpu, cuda = (
        json.loads(command("evaluate", run, labels, *options, "--device", d).out) for d in ("cpu", "cuda")
    )
    for key in "accuracy", "auprc", "hierarchical":
        assert cuda[key] == approx(cpu[key], abs=0.01)
