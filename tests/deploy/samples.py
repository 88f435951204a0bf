import csv
import io

import torch
from torch import nn

from hrnfast import HRN, Taxonomy
from hrnfast.images import Preprocessing
from hrnfast.models import method_class

KINDS = ("hrn", "flat", "conditional")
SIZE = 32
SMALL = {"b-cnn": [8, 8, 8], "capsnet": 8, "ml-capsnet": [8, 8, 8]}  # channels
# Ragged, with a skipped rank, one name under two parents, and a name that a spreadsheet would run.
TREE = Taxonomy.from_paths(
    [
        ("Aves", "Corvidae", "pica"),
        ("Aves", "Corvidae", "corax"),
        ("Aves", "Corvidae", "=SUM(A1)"),
        ("Aves", "Paridae", "major"),
        ("Aves", "", "incertae"),
        ("Mammalia", "Felidae", "major"),
        ("Mammalia", "Felidae", "leo"),
        ("Mammalia", "Ursidae"),
        ("Fungi",),
    ],
    ranks=("class", "family", "species"),
)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.relu = nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()

    def forward(self, maps):
        return self.relu(self.norm(self.conv(maps)) + maps)


def small_trunk():
    stem = nn.Conv2d(3, 16, 3, 2, bias=False), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*stem, Residual())


def pixels(count, seed=0):
    """Smooth synthetic pictures that differ in colour."""
    coarse = torch.rand(count, 3, 2, 2, generator=torch.Generator().manual_seed(seed))
    return (255 * nn.functional.interpolate(coarse, SIZE, mode="bilinear")).byte()


@torch.no_grad()
def settled(model):
    """Give an untrained model real batch statistics, as folding would hide its faults behind 0 and 1."""
    for part in model.modules():
        if isinstance(part, nn.BatchNorm1d | nn.BatchNorm2d):
            part.momentum = None
            part.weight.uniform_(0.5, 1.5), part.bias.uniform_(-0.3, 0.3)
    model.train()(model.preprocessing.normalize(pixels(32)))
    return model.eval()


def network(kind="hrn", backbone=None):
    """A small HRN with the paper's blocks, whose answers are varied and fairly sure."""
    torch.manual_seed(0)
    model = HRN(TREE, backbone or small_trunk(), pretrained=False, kind=kind, level_width=16)
    model.preprocessing = Preprocessing(SIZE, SIZE + 4)
    for head in model.heads:
        head.weight.data *= 8
    return settled(model)


def assert_same(ours, theirs, atol=1e-4):
    """Node ids exactly, probabilities within ``atol``."""
    for one, other in zip(ours, theirs, strict=True):
        one = torch.as_tensor(one).cpu()
        torch.testing.assert_close(one, other.cpu(), atol=atol, rtol=0, equal_nan=True)


def table(text):
    return list(csv.DictReader(io.StringIO(text)))


def other_method(name):
    torch.manual_seed(0)
    method = method_class(name)
    if method.reads == "pixels":
        model = method(TREE, (3, SIZE, SIZE), False, channels=SMALL[name])
        model.preprocessing = Preprocessing(SIZE, SIZE, (0.0,) * 3, (1.0,) * 3)
    else:
        model = method(TREE, small_trunk(), False)
        model.preprocessing = Preprocessing(SIZE, SIZE)
    return settled(model)
