"""`hrnfast export`, what it writes, and the examples that use it."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import onnx
import onnxruntime
import pytest
import torch

from hrnfast import Predictor, runs
from hrnfast.deploy import checking, export_bundle
from hrnfast.models import method_class
from tests.deploy.samples import SIZE, TREE, assert_same, other_method, pixels

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_graph_alone_answers_as_the_run_does(run, bundle):
    session, images = onnxruntime.InferenceSession(bundle / "model.onnx"), pixels(17, seed=4)
    assert [(given.name, given.type) for given in session.get_inputs()] == [("images", "tensor(uint8)")]
    expected = Predictor(run, device="cpu", threshold=0.6)(images)
    assert tuple(output.name for output in session.get_outputs()) == expected._fields
    assert_same(session.run(None, {"images": images.numpy()}), expected)
    spatial = [node for node in onnx.load(bundle / "model.onnx").graph.node if node.op_type == "Conv"]
    assert all(len(node.input) == 3 for node in spatial)  # each has a bias: its batch norm is folded in


@pytest.mark.parametrize(
    ("options", "nodes", "confidences"),
    [
        ({}, [-1, 6, 6, 11, 6], [0, 0.86, 0.9991, 0.6194, 0.9999]),
        ({"accuracy": 0.95}, [-1, 6, 6, -1, 6], [0, 0.8175, 0.9969, 0, 0.9995]),
    ],
)
def test_a_stored_bundle_of_version_1_answers_as_its_run_did(options, nodes, confidences):
    """The folder was exported once from a tiny synthetic run, and is never to be written again."""
    predictor = Predictor(Path(__file__).parent / "stored", **options)
    colours = torch.tensor([[0, 0, 0], [255, 0, 0], [0, 255, 0], [0, 0, 255], [255, 255, 255]]).byte()
    answer = predictor(colours[:, :, None, None].expand(-1, -1, SIZE, SIZE))
    assert_same(answer[:2], [torch.tensor(nodes), torch.tensor(confidences)], atol=2e-4)
    assert predictor.taxonomy.path(6) == ("Mammalia", "Felidae", "leo")
    assert (predictor.taxonomy.ranks, predictor.preprocessing.resize) == (TREE.ranks, SIZE + 4)


def test_images_may_be_one_path(photos, tmp_path, monkeypatch):
    monkeypatch.chdir(photos.parent)
    model = other_method("chang")
    manifest = export_bundle(model, tmp_path, precision="float16", images=photos.name, samples=3)
    assert manifest["agreement"]["images"] == 3


def test_example_needs_neither_hrnfast_nor_torch(bundle, photos):
    files = sorted(photos.iterdir())
    without = "import sys, runpy; sys.modules.update(torch=None, hrnfast=None); del sys.argv[0]; "
    start = [sys.executable, "-c", without + "runpy.run_path(sys.argv[0])"]
    printed = subprocess.check_output([*start, EXAMPLES / "onnx_runtime.py", bundle, *files], text=True)
    [(_, expected)] = Predictor(bundle, batch_size=len(files)).stream(photos)
    for line, node, confidence in zip(printed.splitlines(), expected.node, expected.confidence, strict=True):
        _, lineage, share = line.split("\t")
        assert lineage == (" > ".join(TREE.path(int(node))) if node >= 0 else "")
        assert float(share) == pytest.approx(float(confidence), abs=1e-3)


def test_int8_reports_its_agreement_on_other_images(run, photos, command, tmp_path):
    options = "--precision", "int8", "--images", photos, "--allow", "--top", 3
    result = command("export", run, "-o", tmp_path / "new" / "bundle", *options)
    assert "Agreement of int8 with float32 on 40 images" in result.out
    bundle = tmp_path / "new" / "bundle"
    ours, theirs = (Predictor(source, device="cpu") for source in (bundle, run))
    [(_, images)] = theirs.batches(sorted(photos.iterdir()))
    assert 1e-3 < (ours.scores(images) - theirs.scores(images)).norm() / theirs.scores(images).norm() < 0.15
    assert json.loads((bundle / "manifest.json").read_text())["agreement"]["node"] >= 0.7

    # Speed depends on ONNX Runtime finding its integer kernels, for all but the first convolution.
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    settings.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    onnxruntime.InferenceSession(bundle / "model.onnx", settings)
    operators = [node.op_type for node in onnx.load(tmp_path / "optimized.onnx").graph.node]
    assert "QLinearConv" in operators and operators.count("Conv") + operators.count("FusedConv") == 1


@pytest.mark.parametrize("name", ["hmc-lmlp", "hmcn", "chang", "c-hmcnn", "b-cnn", "capsnet", "ml-capsnet"])
def test_every_single_path_method_exports(name, tmp_path):
    model = other_method(name)
    export_bundle(model, tmp_path)
    assert_same(Predictor(tmp_path)(pixels(5)), Predictor(model, device="cpu")(pixels(5)))


def test_a_failed_check_leaves_no_bundle(command, tmp_path, monkeypatch):
    runs.save(method_class("flat")(TREE, 4, False), tmp_path / "run")
    monkeypatch.setattr(checking.Session, "__call__", lambda _, rows: {"scores": torch.ones(len(rows), 9)})
    result = command("export", tmp_path / "run", "-o", tmp_path / "bundle")
    assert result.code == 1 and "off PyTorch's" in result.err
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_only_a_bundle_is_overwritten_and_only_on_request(run, bundle, command, tmp_path):
    assert "is no bundle" in command("export", run, "-o", run, "--overwrite").err
    old = shutil.copytree(bundle, tmp_path / "old")
    (old / "notes.txt").write_text("mine")
    assert "--overwrite" in command("export", run, "-o", old).err
    export_bundle(method_class("flat")(TREE, 4, False), old, overwrite=True)
    assert Predictor(old)(torch.randn(2, 4)).node.shape == (2,)
    assert (old / "notes.txt").read_text() == "mine" and len(list(old.rglob("*.onnx"))) == 1


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("model.onnx", None, "model.onnx is missing"),
        ("manifest.json", None, "manifest.json is missing"),
        ("model.onnx", lambda content: content[:-100], "model.onnx is truncated"),
        ("model.onnx", lambda content: content[:-9] + bytes(9), "model.onnx is damaged"),
        ("manifest.json", lambda content: content[:200], "manifest.json is damaged"),
        ("manifest.json", lambda content: content.replace(b'"version": 1', b'"version": 2', 1), "upgrade"),
        (
            "manifest.json",
            lambda content: content.replace(b'"pica", "corax"', b'"corax", "pica"'),
            "not the one",
        ),
    ],
)
def test_a_damaged_bundle_names_the_file(name, damage, message, bundle, photos, command, tmp_path):
    file = shutil.copytree(bundle, tmp_path / "bundle") / name
    file.write_bytes(damage(file.read_bytes())) if damage else file.unlink()
    result = command("predict", file.parent, photos)
    assert result.code == 1 and message in result.err and not result.out


def test_triton_config_fits_its_schema_and_the_graph(bundle):
    schema = pytest.importorskip("tritonclient.grpc.model_config_pb2")
    from google.protobuf import text_format

    folder = bundle / "triton" / "hrnfast"
    config = text_format.Parse((folder / "config.pbtxt").read_text(), schema.ModelConfig())
    assert (config.platform, config.max_batch_size) == ("onnxruntime_onnx", 64)
    session = onnxruntime.InferenceSession(folder / "1" / "model.onnx")
    types = {
        "tensor(uint8)": schema.TYPE_UINT8,
        "tensor(int64)": schema.TYPE_INT64,
        "tensor(float)": schema.TYPE_FP32,
    }
    tensors = *session.get_inputs(), *session.get_outputs()
    for stated, real in zip([*config.input, *config.output], tensors, strict=True):
        shape = stated.reshape.shape if stated.HasField("reshape") else stated.dims
        assert (stated.name, stated.data_type, list(shape)) == (real.name, types[real.type], real.shape[1:])
        assert stated.dims
