"""Exported decoders and users' own modules, run by ONNX Runtime alone."""

import json
import math

import onnx
import onnxruntime
import pytest
import torch
from torch import nn

from hrnfast import Decoder, Taxonomy, export_onnx
from hrnfast.deploy import tracing
from hrnfast.deploy.checking import ExportMismatch
from tests.deploy.samples import KINDS, TREE, assert_same

# An inner node and a repeat among a flat model's columns.
FLAT = TREE.with_classes([*TREE.leaves.tolist(), "Corvidae", "leo"])
NOT_PORTABLE = {"NonZero", "ScatterElements", "ScatterND", "ReduceLogSumExp", "Unique", "If", "Loop", "Scan"}


def outputs(path, **inputs):
    return onnxruntime.InferenceSession(path).run(
        None, {name: value.numpy() for name, value in inputs.items()}
    )


@pytest.mark.parametrize(("threshold", "rank"), [(None, None), (0.3, "family"), (0.8, None)])
@pytest.mark.parametrize("kind", KINDS)
def test_decoder_matches_pytorch_on_hard_rows(kind, threshold, rank, tmp_path):
    tree, path = FLAT if kind == "flat" else TREE, tmp_path / "decoder.onnx"
    decoder, width = Decoder(tree, kind, threshold, 1.5), len(tree.classes if kind == "flat" else tree)
    export_onnx(decoder, torch.zeros(1, width), path, top_k=12, rank=rank, allow=True)

    torch.manual_seed(0)
    scores, allow = 3 * torch.randn(200, width), torch.rand(200, len(tree.classes)) < 0.6
    scores[torch.rand_like(scores) < 0.1] = -math.inf
    scores[0], scores[1, 2], scores[2, 3], allow[3] = -math.inf, math.nan, math.inf, False
    scores[4] *= 100
    expected = *decoder(scores, allow), *decoder.topk(scores, 12, rank, allow)
    assert_same(outputs(path, scores=scores, allow=allow), expected)

    model = onnx.load(path)
    onnx.checker.check_model(model, full_check=True)
    assert [output.name for output in model.graph.output][:4] == ["node", "confidence", "path", "prob"]
    assert {node.domain for node in model.graph.node} == {""}
    assert not NOT_PORTABLE & {node.op_type for node in model.graph.node}
    assert b".py" not in path.read_bytes()


@pytest.mark.parametrize("rank", ["apart", "nested", "single", "unused"])
def test_top_of_a_rank_in_any_arrangement(rank, tmp_path):
    parents, rank_of = [5, 4, 6, 4, 7, 7, 5, -1, -1, 2], [1, -1, 1, 1, 0, 0, 1, 2, 0, -1]
    tree = Taxonomy(parents, ranks=["apart", "nested", "single", "unused"], rank_of=rank_of)
    decoder, scores = Decoder(tree), torch.randn(30, 10, generator=torch.Generator().manual_seed(0))
    export_onnx(decoder, scores, tmp_path / "x.onnx", top_k=4, rank=rank)
    expected = *decoder(scores), *decoder.topk(scores, 4, rank)
    assert_same(outputs(tmp_path / "x.onnx", scores=scores), expected)


class Own(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, len(FLAT.classes)), nn.Dropout(0.5))
        self.decoder = Decoder(FLAT, "flat", threshold=0.5)

    def forward(self, features, region):
        return self.decoder(4 * self.body(features), allow=region)


def test_own_module_keeps_its_inputs_and_its_state(tmp_path):
    module, features = Own(), torch.randn(9, 6)
    region = torch.rand(9, len(FLAT.classes)) < 0.7
    export_onnx(module, (features[:1], region[:1]), tmp_path / "own.onnx")
    assert module.training and module.body[0].weight.requires_grad
    assert_same(
        outputs(tmp_path / "own.onnx", features=features, region=region), module.eval()(features, region)
    )

    manifest = json.loads((tmp_path / "own.manifest.json").read_text())
    assert (manifest["version"], manifest["fingerprint"]) == (1, FLAT.fingerprint)
    assert (manifest["names"], manifest["ranks"]) == (list(FLAT.names), list(FLAT.ranks))
    assert manifest["inputs"]["features"] == {"dtype": "float32", "shape": ["batch", 6]}


def test_pytorchs_own_exporter_takes_a_decoder(tmp_path):
    decoder = Decoder(Taxonomy.from_parents([2, 2, -1, -1]), threshold=0.5).eval()
    torch.onnx.export(decoder, (torch.randn(3, 4),), tmp_path / "own.onnx", verbose=False)
    assert_same(outputs(tmp_path / "own.onnx", scores=(scores := 3 * torch.randn(3, 4))), decoder(scores))


def test_size_is_linear_in_the_tree(tmp_path):
    # One huge family beside many small ones: padding every family to the largest would need 5,000 x 5,000.
    parents = [-1] * 5001 + [0] * 5000 + list(range(1, 5001))
    export_onnx(Decoder(Taxonomy.from_parents(parents)), torch.zeros(1, len(parents)), tmp_path / "wide.onnx")
    assert (tmp_path / "wide.onnx").stat().st_size < 100 * len(parents)


@pytest.mark.parametrize("kind", KINDS)
def test_depth_adds_few_operators(kind, tmp_path):
    chain = Taxonomy.from_parents([*range(1, 1000), -1])
    example = torch.zeros(1, 1 if kind == "flat" else 1000)
    export_onnx(Decoder(chain, kind, 0.3), example, tmp_path / "chain.onnx", top_k=2, rank=500, allow=True)
    assert len(onnx.load(tmp_path / "chain.onnx").graph.node) < 500


def test_a_tree_of_one_level_exports(tmp_path):
    decoder, scores = Decoder(Taxonomy.from_parents([-1] * 3), "conditional", 0.4), torch.randn(9, 3)
    export_onnx(decoder, scores, tmp_path / "x.onnx")
    assert_same(outputs(tmp_path / "x.onnx", scores=scores), decoder(scores))


class Drifting(nn.Module):
    def forward(self, scores):
        return scores + 0.1 * torch.onnx.is_in_onnx_export()


def test_a_wrong_network_leaves_no_file(tmp_path):
    with pytest.raises(ExportMismatch, match="scores are"):
        export_onnx(nn.Sequential(Drifting(), Decoder(TREE)), torch.zeros(2, len(TREE)), tmp_path / "x.onnx")
    assert not list(tmp_path.iterdir())


def test_a_wrong_decoder_leaves_no_file(tmp_path, monkeypatch):
    whole = tracing.with_answers

    def damaged(*arguments):
        graph = whole(*arguments)
        next(node for node in graph.nodes if node.op_type == "ArgMax").op_type = "ArgMin"
        return graph

    monkeypatch.setattr(tracing, "with_answers", damaged)
    with pytest.raises(ExportMismatch, match="graph's node is"):
        export_onnx(Decoder(TREE), torch.zeros(2, len(TREE)), tmp_path / "x.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("module", "options", "error", "message"),
    [
        (nn.Identity(), {}, TypeError, "must end in one Decoder"),
        (nn.Sequential(Decoder(TREE, "flat")), {}, ValueError, "flat"),
        (Decoder(TREE), {"precision": "float16"}, ValueError, "always works in float32"),
        (Decoder(TREE), {"precision": "fp8"}, ValueError, "precision must be"),
        (Decoder(TREE), {"rank": "family"}, ValueError, "top-k"),
        (Decoder(TREE), {"rank": "tribe", "top_k": 2}, ValueError, "rank must be"),
        (nn.Sequential(Decoder(TREE)), {"precision": "int8"}, ValueError, "calibrate"),
    ],
)
def test_bad_arguments_name_their_cause(module, options, error, message, tmp_path):
    with pytest.raises(error, match=message):
        export_onnx(module, torch.zeros(2, len(TREE)), tmp_path / "x.onnx", **options)
