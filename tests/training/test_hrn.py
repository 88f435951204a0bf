import json
import sys
import types

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

import hrnfast
from hrnfast import HRN, Taxonomy, runs
from hrnfast.head import TreeHead
from hrnfast.images import Preprocessing
from hrnfast.training import authors
from tests.training.samples import TREE

RAGGED = Taxonomy.from_paths([("a",), ("b", "1"), ("b", "2", "x"), ("b", "2", "y")])
CHAIN = Taxonomy.from_parents(list(range(-1, 39)))


def test_it_has_the_papers_number_of_parameters():
    parents = [-1] * 13 + [family % 13 for family in range(38)] + [13 + leaf % 38 for leaf in range(200)]
    with torch.device("meta"):
        trunk = torchvision.models.resnet50()
    model = HRN(Taxonomy.from_parents(parents), trunk, sigmoid=True, leaf_channel=True)
    assert sum(tensor.numel() for tensor in model.parameters()) == 94_559_747


@pytest.mark.parametrize("taxonomy", [TREE, RAGGED, CHAIN])
def test_a_node_is_scored_from_the_sum_of_the_blocks_down_to_its_level(taxonomy):
    model, features = HRN(taxonomy, 5, level_width=7), torch.randn(3, 5)
    assert len(model.blocks) == min(8, taxonomy.depth)
    scores = model(features)
    for node, level in enumerate(model.level_of.tolist()):
        hidden = sum(block(features) for block in model.blocks[: level + 1]).relu()
        row = model.node_rows()[f"heads.{level}.weight"].tolist().index(node)
        torch.testing.assert_close(scores[:, node], model.heads[level](hidden)[:, row])


def test_a_node_under_a_blank_rank_keeps_the_block_of_its_rank():
    taxonomy = Taxonomy.from_paths([("O", "F", "a"), ("O", "", "b")], ranks=("order", "family", "species"))
    assert HRN(taxonomy, 4).level_of[[taxonomy.index("a"), taxonomy.index("b")]].tolist() == [2, 2]


@pytest.mark.parametrize("labels", [["species1", "family2", "species6"], ["order0", "family2", "family0"]])
def test_the_papers_loss_adds_cross_entropy_over_the_leaf_labels_alone(labels):
    model, features = HRN(TREE, 5, sigmoid=True, leaf_channel=True), torch.randn(3, 5)
    target = torch.tensor([TREE.index(label) for label in labels])
    expected = hrnfast.tree_loss(model.tree_logits(model.hidden(features)).sigmoid(), target, TREE)
    if (leaf := target < 8).any():
        expected = expected + F.cross_entropy(model(features)[leaf], target[leaf])
    torch.testing.assert_close(model.loss(features, target), expected)


def test_a_large_tree_ends_in_a_tree_head():
    taxonomy = Taxonomy.from_parents([12000 + leaf // 100 for leaf in range(12000)] + [-1] * 120)
    model, features, target = HRN(taxonomy, 6, level_width=8), torch.randn(3, 6), torch.tensor([5, 12001, 9])
    assert isinstance(model.heads[0], TreeHead)
    torch.testing.assert_close(
        model.loss(features, target), hrnfast.tree_loss(model(features), target, taxonomy)
    )


@pytest.mark.parametrize(
    "backbone",
    ["test_resnet", "test_vit", "test_convnext", "test_mambaout", "torchvision/shufflenet_v2_x0_5"],
)
def test_a_run_gives_back_its_model_whatever_the_trunk(tmp_path, backbone):
    model = HRN(RAGGED, backbone, pretrained=False, level_width=8).eval()
    model.preprocessing, model.calibration = Preprocessing(64, 70), {}
    model.trunk.set_size(64)
    runs.save(model, tmp_path)
    loaded, images = hrnfast.load(tmp_path), torch.randn(2, 3, 64, 64)
    assert loaded.taxonomy == RAGGED and loaded.preprocessing == model.preprocessing
    assert loaded(images).shape == (2, len(RAGGED))
    assert torch.equal(loaded(images), model(images))


def test_a_damaged_or_foreign_run_is_refused(tmp_path):
    runs.save(HRN(TREE, 4), tmp_path)
    description = runs.describe(tmp_path)
    swapped = Taxonomy.from_paths([TREE.path(leaf) for leaf in (1, 0, *range(2, 8))], ranks=TREE.ranks)
    for name, content, message in [
        ("run.json", json.dumps(description | {"version": 2}), "upgrade"),
        ("run.json", "{", "damaged"),
        ("run.json", json.dumps(description | {"backbone": 5}), "does not fit"),
        ("model.safetensors", "cut short", "damaged"),
        ("taxonomy.json", json.dumps(swapped.to_dict()), "not the taxonomy"),
    ]:
        before = (tmp_path / name).read_bytes()
        (tmp_path / name).write_text(content)
        with pytest.raises(ValueError, match=message):
            hrnfast.load(tmp_path)
        (tmp_path / name).write_bytes(before)


class Published(nn.Module):
    """The layout of the authors' two-level network, on a narrower trunk."""

    __module__ = "RFM_car"

    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(*list(torchvision.models.resnet18().children())[:-2])
        for level, count in ((1, 2), (2, 3)):
            convolutions = [nn.Conv2d(512, 256, 1, bias=False), nn.Conv2d(256, 512, 3, padding=1, bias=False)]
            block = nn.Sequential(nn.Sequential(), nn.Sequential())
            for part, conv in zip(block, convolutions):
                part.conv, part.bn, part.relu = conv, nn.BatchNorm2d(conv.out_channels), nn.ReLU()
            fc = [
                nn.BatchNorm1d(512),
                nn.Linear(512, 256),
                nn.BatchNorm1d(256),
                nn.ELU(),
                nn.Linear(256, 512),
            ]
            self.add_module(f"conv_block{level}", block)
            self.add_module(f"fc{level}", nn.Sequential(*fc))
            self.add_module(f"classifier_{level}", nn.Sequential(nn.Linear(512, count), nn.Sigmoid()))
        self.classifier_2_1 = nn.Sequential(nn.Linear(512, 3))

    def forward(self, images):
        maps = self.features(images)
        coarse = self.fc1(self.conv_block1(maps).mean((2, 3)))
        fine = (coarse + self.fc2(self.conv_block2(maps).mean((2, 3)))).relu()
        return self.classifier_1(coarse.relu()), self.classifier_2_1(fine)


def test_the_authors_checkpoint_gives_the_same_outputs_under_our_node_ids(tmp_path, monkeypatch, command):
    monkeypatch.setattr(authors, "BACKBONE", "torchvision/resnet18")
    theirs, images = Published(), torch.randn(4, 3, 32, 32)
    theirs(images)  # gives the batch norms statistics of their own
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "RFM_car", types.SimpleNamespace(Published=Published))
        torch.save(theirs.eval(), tmp_path / "whole.pt")
    tree = tmp_path / "cars.csv"
    tree.write_text("type,model,type_id,model_id\nvan,v1,2,3\ncab,c1,1,1\nvan,v2,2,2\n")
    arguments = ("import", tmp_path / "whole.pt", "--taxonomy", tree, "-o", tmp_path / "run")
    assert command(*arguments).code == 0
    assert "other files" in command(*arguments).err

    coarse, leaves = theirs(images)
    for model in hrnfast.load(tmp_path / "run"), hrnfast.import_hrn(theirs.state_dict(), tree):
        nodes = [model.taxonomy.index(name) for name in ("cab", "van", "c1", "v2", "v1")]
        ours = model.node_scores(model.embed(images))[:, nodes]
        torch.testing.assert_close(ours, torch.cat([coarse, leaves.softmax(1)], 1))
        assert (model.preprocessing.size, model.preprocessing.resize) == (448, 550)
    unnumbered = Taxonomy.from_paths([("van", "v1"), ("cab", "c1"), ("van", "v2")])
    with pytest.raises(ValueError, match="which output is which"):
        hrnfast.import_hrn(theirs.state_dict(), unnumbered)


def test_no_code_in_a_checkpoint_is_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    torch.save({"features.0.weight": Trap()}, tmp_path / "trap.pt")
    with pytest.raises(ValueError, match="state dict"):
        hrnfast.import_hrn(tmp_path / "trap.pt", TREE)
    with pytest.raises(ValueError, match="state dict"):
        HRN(TREE, "test_resnet", pretrained=tmp_path / "trap.pt")
    assert not (tmp_path / "sprung").exists()
