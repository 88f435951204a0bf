"""`Predictor` and `hrnfast predict`."""

import copy
import itertools
import os
import shutil
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image

import hrnfast
from hrnfast import Predictor, runs
from hrnfast.deploy.fusing import streamlined
from hrnfast.images import Preprocessing, UnreadableImage
from hrnfast.models import method_class
from tests.deploy.samples import SIZE, TREE, assert_same, network, other_method, pixels, settled, table


@pytest.mark.parametrize("options", [{"threshold": 0.6}, {"threshold": 0.9}, {"accuracy": 0.9}])
def test_run_and_bundle_answer_as_the_model_does(run, bundle, options):
    model, images = hrnfast.load(run), pixels(21, seed=3)
    with torch.no_grad():
        scores = model(model.preprocessing.normalize(images))
    expected, mask = model.decoder(**options)(scores), TREE.mask(drop=["Corvidae"])
    assert len(expected.node.unique()) > 2
    for source in (run, bundle):
        predictor = Predictor(source, device="cpu", batch_size=8, **options)
        with torch.autocast("cpu"):  # the caller's mode changes nothing
            assert_same(predictor(images), expected)
        assert_same(predictor(images.numpy(), mask), model.decoder(**options)(scores, mask))
        assert predictor(images[:0]).path.shape == (0, TREE.depth)


def test_a_bundle_keeps_its_threshold(bundle):
    assert Predictor(bundle).decoder.threshold == 0.6


@pytest.mark.parametrize(
    "backbone", ["test_resnet", "test_efficientnet", "mobilenetv1_100", "test_convnext", "test_vit"]
)
def test_streamlining_changes_no_score(backbone):
    model = hrnfast.HRN(TREE, backbone, pretrained=False)
    model.preprocessing = Preprocessing(SIZE, SIZE)
    model.trunk.set_size(SIZE)
    fast, inputs = streamlined(settled(model), torch.float32), torch.randn(3, 3, SIZE, SIZE)
    torch.testing.assert_close(fast(inputs), model(inputs), atol=1e-3, rtol=1e-3)
    with mock.patch("torch.batch_norm", wraps=torch.batch_norm) as unfolded:
        fast(inputs)
    assert {call.args[0].dim() for call in unfolded.call_args_list} == {2}  # those after pooling


@pytest.mark.parametrize("images", [pixels(2).float(), pixels(2)[0], pixels(2).permute(0, 2, 3, 1)])
def test_a_wrong_input_is_told_the_right_one(run, bundle, images):
    for source in (run, bundle):
        with pytest.raises(ValueError, match=r"must be torch.uint8 of shape \[B, 3, 32, 32\]"):
            Predictor(source)(images)


def test_streaming_reads_only_a_little_ahead(bundle, photos):
    taken = itertools.count()
    endless = (photos / "00.jpg" for _ in taken)
    for paths, prediction in itertools.islice(Predictor(bundle, batch_size=4).stream(endless), 30):
        assert len(paths) == len(prediction.node) == 4
    assert next(taken) < 30 * 4 + 20


def test_streaming_raises_for_a_bad_file_unless_told(bundle, tmp_path):
    with pytest.raises(UnreadableImage, match=r"none\.jpg"):
        list(Predictor(bundle).stream(tmp_path / "none.jpg"))


def test_command_writes_one_table_for_run_and_bundle(run, bundle, photos, command, tmp_path):
    (tmp_path / "birds.txt").write_text("Aves\n")
    options = "--threshold", 0.7, "--top", 2, "--allow", tmp_path / "birds.txt"
    ours, theirs = (
        table(command("predict", x, photos, "--device", "cpu", *options).out) for x in (run, bundle)
    )
    assert [row["path"] for row in ours] == sorted(map(str, photos.iterdir()))
    assert {row["class"] for row in ours} <= {"Aves", ""} and all(row["top2"] for row in ours)
    for one, other in zip(ours, theirs, strict=True):
        assert (one["lineage"], one["top1"]) == (other["lineage"], other["top1"])
        assert float(one["confidence"]) == pytest.approx(float(other["confidence"]), abs=1e-4)


def test_the_top_columns_show_display_names(command, tmp_path):
    tree = hrnfast.Taxonomy.from_parents([2, 2, -1], ["n1", "n2", "n3"], display_names=["cat", "dog", "pet"])
    runs.save(method_class("flat")(tree, 4, False), tmp_path / "run")
    np.save(tmp_path / "features.npy", np.zeros((1, 4)))
    [row] = table(command("predict", tmp_path / "run", tmp_path / "features.npy", "--top", 2).out)
    assert {(row[top], row[f"{top}_display_name"]) for top in ("top1", "top2")} == {
        ("n1", "cat"),
        ("n2", "dog"),
    }


def test_a_file_name_that_is_no_utf8_keeps_its_bytes(bundle, photos, command, tmp_path):
    shutil.copy(photos / "00.jpg", tmp_path / os.fsdecode(b"m\xe9sange.jpg"))
    assert command("predict", bundle, tmp_path, "-o", tmp_path / "out.csv").code == 0
    assert b"m\xe9sange.jpg," in (tmp_path / "out.csv").read_bytes()


def test_one_bad_image_costs_one_row(bundle, photos, command, tmp_path):
    folder = shutil.copytree(photos, tmp_path / "photos")
    (folder / "05.jpg").write_bytes((photos / "05.jpg").read_bytes()[:700])
    result = command("predict", bundle, folder, "-o", tmp_path / "out.csv")
    assert result.code == 0 and "05.jpg" in result.err and "skipped 1 " in result.err
    written = (tmp_path / "out.csv").read_text()
    whole = table(command("predict", bundle, photos).out)
    assert [row["node"] for row in table(written)] == [row["node"] for row in whole[:5] + whole[6:]]

    result = command("predict", bundle, folder / "05.jpg", "-o", tmp_path / "out.csv")
    assert result.code == 1 and (tmp_path / "out.csv").read_text() == written


def test_an_image_is_never_the_output(run, photos, command):
    before = (photos / "00.jpg").read_bytes()
    assert command("predict", run, "-o", *sorted(photos.iterdir())).code == 1
    assert (photos / "00.jpg").read_bytes() == before


def test_a_table_lists_images(bundle, photos, command, tmp_path):
    shutil.copytree(photos, tmp_path / "in")
    (tmp_path / "list.csv").write_text("site;Path\r\nA;in\\03.jpg\r\nB;in/01.jpg\r\nB;in/01.jpg\r\n")
    rows = table(command("predict", bundle, tmp_path / "list.csv").out)
    assert [row["path"] for row in rows] == [str(tmp_path / "in" / name) for name in ("03.jpg", "01.jpg")]


def test_answers_saved_in_a_subfolder_list_their_images(bundle, photos, command, tmp_path, monkeypatch):
    shutil.copytree(photos, tmp_path / "in")
    (tmp_path / "out").mkdir()
    monkeypatch.chdir(tmp_path)
    command("predict", bundle, "in/01.jpg", "-o", "out/answers.csv")
    again = table(command("predict", bundle, "out/answers.csv").out)
    assert [row["path"] for row in again] == ["in/01.jpg"]


def test_explain_draws_each_image_and_overwrites_none(run, bundle, photos, command, tmp_path):
    Image.open(photos / "00.jpg").save(tmp_path / "00.png")
    before = (tmp_path / "00.png").read_bytes()
    rows = table(command("predict", run, photos / "00.jpg", tmp_path / "00.png", "--explain", tmp_path).out)
    assert [Image.open(row["picture"]).format for row in rows] == ["PNG", "PNG"]
    assert {path.name for path in tmp_path.iterdir()} == {"00.png", "00-2.png", "00-3.png"}
    assert (tmp_path / "00.png").read_bytes() == before
    assert "needs the run folder" in command("predict", bundle, photos, "--explain", tmp_path).err


def test_label_sets_get_a_row_for_each_finest_label(command, tmp_path):
    model = method_class("c-hmcnn")(TREE, 4, False).eval()
    model.multi_label = True
    last = [part for part in model.modules() if isinstance(part, torch.nn.Linear)][-1]
    last.weight.data.zero_()
    wanted = [TREE.index("pica"), TREE.index("Felidae")]
    last.bias.data.fill_(-5)[wanted] = 5
    runs.save(model, tmp_path / "run")
    np.save(tmp_path / "features.npy", np.zeros((2, 4)))
    rows = table(command("predict", tmp_path / "run", tmp_path / "features.npy").out)
    assert [(row["row"], int(row["node"])) for row in rows] == [
        (row, node) for row in "01" for node in wanted
    ]
    assert "sets of labels" in command("export", tmp_path / "run", "-o", tmp_path / "bundle").err


@pytest.mark.cuda
@pytest.mark.parametrize(("half", "error"), [(True, 0.02), (False, 0.01)])
def test_gpu_graphs_match_the_cpu_at_every_batch_size(run, half, error):
    gpu, cpu = Predictor(run, half=half, batch_size=16), Predictor(run, device="cpu")
    batches = [pixels(rows, seed=rows) for rows in (1, 3, 9, 40, 3, 1)]
    with torch.inference_mode():
        gpu(batches[0])
    with torch.cuda.stream(torch.cuda.Stream()):
        results = [(gpu.scores(batch), gpu.features(batch.cuda())) for batch in batches]
    torch.cuda.synchronize()
    for batch, found in zip(batches, results):
        for ours, theirs in zip(found, (cpu.scores(batch), cpu.features(batch))):
            assert ours.dtype == torch.float32 and (ours.cpu() - theirs).norm() < error * theirs.norm()


@pytest.mark.cuda
@pytest.mark.parametrize(
    "name", ["hmc-lmlp", "hmcn", "chang", "c-hmcnn", "cnn-rnn", "b-cnn", "capsnet", "ml-capsnet"]
)
def test_every_method_predicts_on_the_gpu(name):
    model = other_method(name)
    ours, theirs = (Predictor(model, device=device).scores(pixels(5)).cpu() for device in ("cuda", "cpu"))
    assert (ours - theirs).norm() < 0.03 * theirs.norm()


def test_a_model_in_memory_is_left_as_it_was():
    model = network().train()
    before = copy.deepcopy(model.state_dict())
    Predictor(model)(pixels(2))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training and all(weight.requires_grad for weight in model.parameters())
