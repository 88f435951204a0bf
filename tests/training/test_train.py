import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import hrnfast
from hrnfast import metrics, runs
from hrnfast.images import read_batches
from hrnfast.training import Examples, features, loop, train
from tests.training.samples import PATHS, TINY, TREE, blobs, same_weights

QUICK = {"epochs": 2, "progress": False}


def accuracy_on_photos(run, labels):
    model = hrnfast.load(run)
    examples = Examples.read(labels, model.taxonomy)
    [(_, pixels)] = read_batches(examples.inputs, model.preprocessing, 1000)
    return (
        (model.decoder()(model(model.preprocessing.normalize(pixels))).node == examples.target).float().mean()
    )


def test_coarse_labels_help_and_confidences_hold_on_new_samples():
    known, test = blobs((150,) * 8, noise=1.8).relabel(0.97), blobs((300,) * 8, seed=1, noise=1.8)

    def figures(examples, **options):
        model = train(examples, epochs=8, progress=False, **options)
        return metrics.score(
            model(test.inputs).detach(), test.target, TREE, "hrn", model.decoder().temperature
        )

    alone = figures(known.subset(known.fine), calibrate=False)
    assert figures(known, calibrate=False)["accuracy"]["species"] > alone["accuracy"]["species"] + 0.1
    assert figures(blobs((300,) * 8, noise=1.8))["ece"] < 0.05


def test_held_out_scores_come_from_models_that_never_saw_the_samples(tmp_path):
    noise = Examples(TREE, torch.arange(160) % 8, torch.randn(160, 200, generator=torch.manual_seed(0)))
    model = train(noise, tmp_path, epochs=10, progress=False, model_options={"level_width": 32})
    record = runs.describe(tmp_path)["training"]
    assert record["samples"] == record["held_out"]["count"] == 160
    assert (model.decoder()(model(noise.inputs)).node == noise.target).float().mean() > 0.5
    assert record["held_out"]["accuracy"]["species"] < 0.25
    assert model.decoder()(model(torch.randn(500, 200))).confidence.mean() < 0.25


def test_the_seed_decides_the_result_and_torchs_own_state_is_left_alone():
    examples, before = blobs().relabel(0.5), torch.get_rng_state()
    first, again, other = (train(examples, seed=seed, calibrate=False, **QUICK) for seed in (1, 1, 2))
    same_weights(first, again)
    assert not torch.equal(first.heads[0].weight, other.heads[0].weight)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("source", ["labels.csv", "photos"])
def test_a_frozen_run_from_a_label_file_or_class_folders(tmp_path, photos, weights, command, source):
    broken = tmp_path.joinpath("photos", *PATHS[0], "0.png")
    good = broken.read_bytes()
    broken.write_bytes(good[:100])
    arguments = ["--backbone", "test_resnet", "--weights", weights, "--image-size", 32, "--epochs", 15]
    result = command("train", tmp_path / source, "-o", tmp_path / "run", "--freeze", *arguments)
    assert result.code == 0 and "31 samples" in result.out and "Held-out accuracy" in result.out
    assert {path.name for path in (tmp_path / "run").iterdir()} == {
        "run.json",
        "taxonomy.json",
        "model.safetensors",
        "logs",
    }
    broken.write_bytes(good)
    assert accuracy_on_photos(tmp_path / "run", photos) > 0.9
    trunk = hrnfast.load(tmp_path / "run").trunk.net.state_dict()
    assert all(torch.equal(value, torch.load(weights)[key]) for key, value in trunk.items())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("recipe", ["default", "paper"])
def test_fine_tuning_moves_the_trunk_and_logs_its_progress(tmp_path, photos, weights, recipe, device):
    options = {"recipe": recipe, "relabel": 0.25, "low_resolution": True, "batch_size": 12, "device": device}
    model = train(photos, tmp_path / "run", pretrained=weights, validation=0.2, **TINY, **QUICK, **options)
    assert model.options["blocks"] == "conv" and model.calibration
    assert not torch.equal(
        model.trunk.net.layer4[0].conv2.weight, torch.load(weights)["layer4.0.conv2.weight"]
    )
    assert (model.kind, model.preprocessing.resize) == {"default": ("hrn", 37), "paper": ("flat", 39)}[recipe]
    same_weights(model, hrnfast.load(tmp_path / "run"))
    logs = EventAccumulator(str(tmp_path / "run/logs")).Reload()
    assert [event.step for event in logs.Scalars("validation/family")] == [2, 4]
    assert logs.Scalars("train/loss")[0].value > 0


def test_images_give_the_same_model_from_memory_and_from_disk(photos, weights, monkeypatch):
    options = {"pretrained": weights, "calibrate": False, **TINY, **QUICK}
    in_memory = train(photos, **options)
    monkeypatch.setattr(features, "IN_MEMORY", 0)
    same_weights(train(photos, **options), in_memory)


def test_features_line_up_with_their_rows_and_test_rows_are_left_out(tmp_path, command):
    examples = blobs(noise=0.1)
    splits = ["train", "train", "val", "test"] * 40
    rows = [f"{','.join(PATHS[leaf])},{split}" for leaf, split in zip(examples.target, splits)]
    rows[0] = ",,,train"
    examples.inputs[3::4] = torch.nan
    (tmp_path / "labels.csv").write_text("\n".join(["order,family,species,split", *rows]))
    np.save(tmp_path / "x.npy", examples.inputs)
    arguments = ("train", tmp_path / "labels.csv", "--features", tmp_path / "x.npy", "--epochs", 20)
    result = command(*arguments, "-o", tmp_path / "run", "--set", "relu=False")
    assert "79 samples" in result.out and "species 100.0% of 40" in result.out
    assert hrnfast.load(tmp_path / "run").relu is False


@pytest.mark.parametrize(("model", "seed"), [("flat", 1), ("hrn", 0)])  # an HRN's prototypes follow the data
def test_a_run_can_be_trained_further(tmp_path, model, seed):
    first = train(blobs(), tmp_path, model=model, calibrate=False, **QUICK)
    same_weights(train(blobs(seed=seed), init=tmp_path, lr=1e-9, weight_decay=0, **QUICK), first, 1e-6)


@pytest.mark.parametrize("options", [{"model": "flat"}, {"model_options": {"kind": "flat"}}])
def test_a_flat_model_trains_on_a_tree_whose_leaves_do_not_come_first(options):
    parents = TREE.parents.flip(0)
    backwards = hrnfast.Taxonomy.from_parents(torch.where(parents < 0, -1, len(TREE) - 1 - parents))
    examples = blobs(noise=0.3)
    examples = Examples(backwards, len(TREE) - 1 - examples.target, examples.inputs)
    model = train(examples.relabel(0.5), epochs=30, calibrate=False, progress=False, **options)
    assert torch.equal(model.decoder()(model(examples.inputs)).node, examples.target)


def test_the_command_takes_the_cures_that_an_ambiguous_taxonomy_asks_for(tmp_path, command):
    (tmp_path / "tree.csv").write_text("parent,child\nA,x\nA,y\nB,y\nB,z\n")
    (tmp_path / "labels.csv").write_text("label\nx\ny\nz\n")
    np.save(tmp_path / "x.npy", np.eye(3))
    arguments = ["train", tmp_path / "labels.csv", "--features", tmp_path / "x.npy", "-o", tmp_path / "run"]
    arguments += ["--taxonomy", tmp_path / "tree.csv", "--epochs", 1]
    assert "--multiple-parents" in command(*arguments).err
    assert command(*arguments, "--multiple-parents", "first").code == 0
    assert hrnfast.load(tmp_path / "run").taxonomy.path(1) == ("A", "y")


def test_the_command_takes_the_rank_columns_of_a_label_file(tmp_path, command):
    (tmp_path / "labels.csv").write_text("item,shelf,colour\nx,A,red\ny,A,blue\nz,B,red\nx,A,blue\n")
    np.save(tmp_path / "x.npy", np.eye(4))
    arguments = [tmp_path / "labels.csv", "--features", tmp_path / "x.npy"]
    training = ["train", *arguments, "-o", tmp_path / "run", "--epochs", 1]
    assert command(*training, "--ranks", "shelf,item").code == 0
    assert hrnfast.load(tmp_path / "run").taxonomy.path(0) == ("A", "x")
    assert "4 samples" in command("evaluate", tmp_path / "run", *arguments).out


def test_data_frames_are_read_by_row(photos):
    frame = pd.DataFrame(np.random.default_rng(0).random((32, 40), np.float32))
    examples = Examples.read(photos, features=frame)
    assert examples.inputs.tolist() == frame.to_numpy().tolist()
    assert torch.equal(Examples(TREE, examples.target, frame).inputs, examples.inputs)
    assert Examples(TREE, [0, 1], np.array(["a.png", "b.png"])).inputs == ["a.png", "b.png"]


def test_only_the_validation_samples_may_have_label_sets():
    held = Examples(TREE, [[0, 1], [2, -1]], torch.zeros(2, 24))
    assert not train(blobs(), model="c-hmcnn", validation=held, **QUICK).calibration


@pytest.mark.parametrize(
    ("run", "plain", "careful"),
    [
        (
            "default",
            ([3, 3, 0, 0], [0.9037, 0.5114, 0.8489, 0.9386]),
            ([3, 3, 0, 0], [0.8192, 0.4588, 0.6883, 0.8221]),
        ),
        (
            "paper",
            ([6, 3, 5, 5], [0.726, 0.5759, 0.5451, 0.7526]),
            ([6, 11, 11, 12], [0.5365, 0.5364, 0.6674, 0.5538]),
        ),
    ],
)
def test_a_run_of_format_1_opens_and_answers_as_when_it_was_written(run, plain, careful):
    """The folders hold tiny models of `blobs`. They stand for users' runs, so never write them anew."""
    model = hrnfast.load(Path(__file__).parent / "stored" / run)
    assert (model.taxonomy.names, model.taxonomy.ranks) == (TREE.names, TREE.ranks)
    scores = model(torch.linspace(-2, 2, 24).view(4, 6).sin())
    for accuracy, (nodes, confidences) in (None, plain), (0.8, careful):
        answers = model.decoder(accuracy=accuracy)(scores)
        assert answers.node.tolist() == nodes
        assert answers.confidence.tolist() == pytest.approx(confidences, abs=1e-4)


def test_an_existing_run_is_replaced_only_on_request_and_only_by_a_finished_one(tmp_path, monkeypatch):
    options = {"calibrate": False, **QUICK}
    first = train(blobs(), tmp_path / "run", **options)
    (tmp_path / "run/notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="--overwrite"):
        train(blobs(), tmp_path / "run", **options)
    with pytest.raises(FileExistsError, match="other files"):
        train(blobs(), tmp_path, overwrite=True, **options)
    with pytest.raises(ValueError, match="seed = 0, not 1"):
        train(blobs(), tmp_path / "run", resume=True, seed=1, **options)
    with pytest.raises(ValueError, match="other data"):
        train(blobs(seed=1), tmp_path / "run", resume=True, **options)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(loop.Loop, "run", lambda self: 1 / 0)
        train(blobs(), tmp_path / "run", overwrite=True, seed=1, **options)
    same_weights(hrnfast.load(tmp_path / "run"), first)
    second = train(blobs(), tmp_path / "run", overwrite=True, seed=1, **options)
    same_weights(hrnfast.load(tmp_path / "run"), second)
    assert (tmp_path / "run/notes.txt").read_text() == "mine"
    assert len(list((tmp_path / "run/logs").iterdir())) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"relabel": 90}, "share between 0 and 1"),
        ({"epochs": 0}, "epochs must be positive"),
        ({"recipe": "best"}, "default, paper"),
        ({"model": "hrm"}, "choose from hrn"),
        ({"model_options": {"blocks": "conv"}}, "needs a trunk"),
        ({"backbone": "resnet50"}, "take the place of a backbone"),
        ({"validation": 10}, "between 0 and 0.5"),
        ({"device": "abacus"}, "cannot use device"),
        ({"lr": 1e30, "weight_decay": 0}, "lower learning rate"),
    ],
)
def test_bad_options_get_a_clear_error_and_leave_no_folder(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        train(blobs(), tmp_path / "run", **QUICK | options)
    assert not (tmp_path / "run").exists()


def test_bad_data_gets_a_clear_error(tmp_path, photos):
    with pytest.raises(ValueError, match="also training images"):
        train(photos, validation=photos, pretrained=False, **TINY)
    tmp_path.joinpath("photos", *PATHS[0], "1.png").unlink()
    with pytest.raises(FileNotFoundError, match=r"1 of 32 images are missing.*line 3"):
        train(photos)
    with pytest.raises(ValueError, match=r"\[32, width\]"):
        train(photos, features=np.zeros((31, 4)))
    with pytest.raises(ValueError, match="sample 0 hold NaN"):
        train(photos, features=np.full((32, 4), np.nan))
    with pytest.raises(ValueError, match="several labels"):
        train(Examples(TREE, [[0, 1], [2, -1]], torch.zeros(2, 3)))
    with pytest.raises(IndexError, match="node ids"):
        Examples(TREE, [len(TREE)], torch.zeros(1, 3))


def test_the_demo_answers_at_both_depths(command):
    out = command("demo").out
    assert float(re.search(r"gets ([\d.]+)%", out)[1]) > 90
    assert re.search(r"says \d \d+%", out) and re.search(r"says \d-or-\d", out)


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_frozen_run_on_a_gpu(tmp_path, photos, weights, precision):
    options = {"freeze": True, "relabel": 0.25, "epochs": 15, "precision": precision, "device": "cuda"}
    train(photos, tmp_path / "run", pretrained=weights, progress=False, **TINY, **options)
    assert accuracy_on_photos(tmp_path / "run", photos) > 0.9
