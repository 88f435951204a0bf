"""Real engines are built for every kind and precision. Without a GPU, the runner meets a stand-in."""

import copy
import json
from importlib.util import find_spec
from unittest import mock

import onnx
import pytest
import torch

from hrnfast import Decoder, Predictor, Taxonomy, export_onnx
from hrnfast.deploy import Engine, build_engine, engine, export_bundle, tracing
from hrnfast.deploy.export import checked_graph, with_decoder
from hrnfast.deploy.pipeline import Pipeline
from hrnfast.deploy.session import Session, expose
from tests.deploy import stand_in
from tests.deploy.samples import KINDS, TREE, assert_same, network, pixels

pytestmark = pytest.mark.skipif(
    not (find_spec("tensorrt") or find_spec("tensorrt_rtx")), reason="needs the tensorrt extra"
)
TRACED = {}  # tracing takes most of an export's time, and is the same for every precision
SCORE_ERRORS = {"float32": 1e-4, "float16": 0.01, "int8": 0.1}


def exported(kind, precision):
    def trace_once(*arguments, trace=tracing.network_graph):
        TRACED[kind] = TRACED.get(kind) or trace(*arguments)
        return copy.deepcopy(TRACED[kind])

    model = network(kind)
    pipeline = Pipeline(with_decoder(model, 0.6), model.preprocessing, 3, None, True)
    with mock.patch.object(tracing, "network_graph", trace_once):
        return model, checked_graph(pipeline, [pixels(2)], precision, pixels(32), tensorrt=True)[0]


@pytest.mark.parametrize("precision", SCORE_ERRORS)
@pytest.mark.parametrize("kind", KINDS)
def test_an_engine_builds_from_a_graph_that_is_right(kind, precision):
    model, graph = exported(kind, precision)
    assert len(build_engine(graph, max_batch=16)) > 10_000
    images, allow = pixels(9, seed=5), TREE.mask(drop=["leo"]).expand(9, -1)
    outputs = Session(expose(graph, ["scores"]))(images, allow)
    expected = model(model.preprocessing.normalize(images))
    assert (outputs["scores"] - expected).norm() < SCORE_ERRORS[precision] * expected.norm()
    assert_same([*outputs.values()][:4], model.decoder(0.6)(outputs["scores"], allow))

    proto = onnx.load_from_string(graph)
    onnx.checker.check_model(proto, full_check=True)
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in proto.graph.initializer}
    assert precision in {array.dtype.name for array in constants.values() if array.ndim == 4}
    zeros = [constants[node.input[2]] for node in proto.graph.node if node.op_type == "DequantizeLinear"]
    assert all(zero.dtype == "int8" and not zero.any() for zero in zeros)  # all that TensorRT takes


def test_a_deep_trees_passes_are_not_inlined_into_each_other(tmp_path):
    chain = Taxonomy.from_parents([*range(1, 5000), -1])
    export_onnx(Decoder(chain), torch.zeros(1, len(chain)), tmp_path / "chain.onnx")
    assert len(build_engine(tmp_path / "chain.onnx")) < 30e6  # inlined, they take over 100 MB


def test_a_refused_graph_gives_tensorrts_reason():
    with pytest.raises(ValueError, match=r"TensorRT cannot read the graph: .*parse"):
        build_engine(b"no graph")


def test_the_command_adds_an_engine(run, command, tmp_path):
    assert (
        command("export", run, "-o", tmp_path, "--format", "tensorrt", "--max-batch", 4, "--triton").code == 0
    )
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    assert manifest["engine"]["version"] == engine.library().__version__
    assert (
        manifest["files"]["model.plan"]["bytes"] == (tmp_path / "triton/hrnfast/1/model.plan").stat().st_size
    )
    assert "tensorrt_plan" in (tmp_path / "triton/hrnfast/config.pbtxt").read_text()
    assert_same(Predictor(tmp_path, device="cpu")(pixels(3)), Predictor(run, device="cpu")(pixels(3)))


@pytest.fixture
def decoder_file(tmp_path):
    export_onnx(Decoder(TREE, threshold=0.6), torch.zeros(1, len(TREE)), tmp_path / "decoder.onnx")
    return tmp_path / "decoder.onnx"


def aligned(rows):
    memory = 3 * torch.randn(rows * len(TREE) + 64)
    return memory[-memory.data_ptr() % 256 // 4 :][: rows * len(TREE)].view(rows, -1)


def test_the_runner_splits_replays_and_never_copies(decoder_file, monkeypatch):
    fake = stand_in.install(monkeypatch, engine.library())
    run, decoder, scores = Engine(decoder_file, "cpu"), Decoder(TREE, threshold=0.6), aligned(3)
    results = []
    for _ in range(3):
        results.append((run(scores.normal_(0, 3)), decoder(scores)))
    assert fake.log == ["stream 7", "replay", "replay"] and fake.addresses["scores"] == scores.data_ptr()
    for other in aligned(3), aligned(11), 3 * torch.randn(len(TREE), 4).T, scores[:0]:
        results.append((run(other), decoder(other)))
    assert len(fake.log) == 3 + 1 + 3 + 1
    for ours, theirs in results:  # the earlier ones too: no result shares the runner's buffers
        assert_same(ours.values(), theirs)
    with pytest.raises(ValueError, match=r"scores must be torch.float32 \[3, 14\]"):
        run(scores[:, 1:])


def test_a_foreign_engine_is_named(decoder_file, monkeypatch):
    stand_in.install(monkeypatch, engine.library())
    foreign = {"library": "tensorrt", "version": "10.3.0", "compute_capability": "8.6"}
    with pytest.raises(
        ValueError, match=r"built with tensorrt 10.3.0 for compute capability 8.6, and this is"
    ):
        Engine(decoder_file, "cpu", foreign)
    with pytest.raises(ValueError, match=r"cannot load the engine on this stand-in.*export it again"):
        Engine(b"", "cpu")


@pytest.fixture
def supported_gpu():
    if engine.library().__name__ == "tensorrt_rtx" and torch.cuda.get_device_capability()[0] in (9, 10):
        pytest.skip("TensorRT-RTX refuses Hopper and Blackwell data-centre GPUs")


@pytest.mark.cuda
@pytest.mark.parametrize("precision", SCORE_ERRORS)
def test_a_real_engine_answers_as_onnx_runtime_does(precision, supported_gpu):
    _, graph = exported("hrn", precision)
    run, reference = Engine(build_engine(graph, max_batch=8)), Session(graph)
    allow = TREE.mask(drop=["leo"]).repeat(19, 1)
    staged, masks = pixels(19).cuda(), allow.cuda()
    with torch.cuda.stream(torch.cuda.Stream()):
        for seed, rows in enumerate([3, 3, 3, 19, 1]):
            ours = run(staged[:rows].copy_(pixels(rows, seed)), masks[:rows])
            theirs = reference(pixels(rows, seed), allow[:rows])
            torch.testing.assert_close(ours["top_prob"].cpu(), theirs["top_prob"], atol=0.05, rtol=0)
            assert (ours["node"].cpu() != theirs["node"]).sum() <= rows // 10


@pytest.mark.cuda
def test_a_predictor_uses_the_engine(tmp_path, supported_gpu):
    export_bundle(model := network(), tmp_path, format="tensorrt", max_batch=4)
    ours, theirs = Predictor(tmp_path).scores(pixels(9)), Predictor(model, device="cpu").scores(pixels(9))
    assert ours.is_cuda and (ours.cpu() - theirs).norm() < 0.01 * theirs.norm()
