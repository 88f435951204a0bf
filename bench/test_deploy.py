"""Inference from uint8 pixels to answers. Weights are untrained and pixels synthetic."""

import copy
import subprocess
import sys
import time
from functools import partial

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2
from torchvision.transforms.functional import to_pil_image

from bench.trees import every_tree, tree
from hrnfast import HRN, Decoder, Predictor, Taxonomy, export_onnx, runs
from hrnfast.deploy import export_bundle
from hrnfast.deploy.fusing import Body
from hrnfast.deploy.replay import Replay
from hrnfast.deploy.session import Session
from hrnfast.images import Preprocessing

SHAPED_LIKE_CUB = Taxonomy.from_paths([(f"o{i % 38 % 13}", f"f{i % 38}", f"s{i}") for i in range(200)])


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def pixels(rows, size):
    coarse = torch.rand(rows, 3, size // 16, size // 16, generator=torch.Generator().manual_seed(rows))
    return (255 * F.interpolate(coarse, size, mode="bilinear")).byte()


def without_zeros(model):
    """timm starts each residual branch at zero, which no trained network has."""
    for part in model.modules():
        if isinstance(part, nn.BatchNorm2d):
            part.weight.data.clamp_(min=0.5)
    return model.eval()


@pytest.fixture(scope="module")
def paper():
    """The paper's network: ResNet-50 and three convolutional blocks, at 448 px."""
    torch.manual_seed(0)
    model = without_zeros(HRN(SHAPED_LIKE_CUB, "resnet50", pretrained=False))
    model.preprocessing = Preprocessing(448, 550)
    return model


def eager_baselines(model, images):
    """The network alone, on inputs that are already normalised: ours also normalises and decodes."""
    plain = copy.deepcopy(model).to(images.device)
    last = copy.deepcopy(plain).to(memory_format=torch.channels_last)
    inputs = model.preprocessing.normalize(images).contiguous()
    inputs_last = inputs.contiguous(memory_format=torch.channels_last)
    return {
        "float32 eager": lambda: plain(inputs),
        "autocast channels-last": torch.autocast(images.device.type)(lambda: last(inputs_last)),
    }


@pytest.fixture(scope="module")
def cpu_paths(paper, tmp_path_factory):
    folder = tmp_path_factory.mktemp("graphs")
    sessions = {}
    for precision in ("int8", "float32"):
        export_onnx(paper, pixels(1, 448), folder / "model.onnx", precision=precision, images=pixels(4, 448))
        sessions[precision] = Session((folder / "model.onnx").read_bytes())
    return sessions["int8"], {
        "our float32 graph": sessions["float32"],
        "our run": Predictor(paper, device="cpu"),
    }


@pytest.mark.parametrize("rows", [1, 8])
def test_int8_graph(race, paper, cpu_paths, rows):
    images, (int8, others) = pixels(rows, 448), cpu_paths
    others = {name: partial(path, images) for name, path in others.items()}
    race(lambda: int8(images), eager_baselines(paper, images) | others, rounds=9 if rows == 1 else 3)


@pytest.mark.parametrize("rows", [1, 8])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_blocks_apart(race, device, rows):
    """The three levels' convolutions as `Predictor` runs them, beside one wide and one grouped layer."""
    dtype, maps = torch.half if device == "cuda" else torch.float, torch.randn(rows, 2048, 14, 14)

    def levels(count):
        wide = nn.Conv2d(2048, count * 1024, 1), nn.ReLU()
        grouped = nn.Conv2d(count * 1024, count * 2048, 3, padding=1, groups=count), nn.ReLU()
        return Body(nn.Sequential(*wide, *grouped).to(device), dtype)

    def call(*bodies):
        def pooled(maps):
            return torch.cat([body(maps).mean((2, 3)) for body in bodies], 1)

        inputs = maps.to(device, memory_format=torch.channels_last)
        return partial(Replay(pooled, inputs.device) if inputs.is_cuda else pooled, inputs)

    race(call(levels(1), levels(1), levels(1)), {"merged": call(levels(3))}, device=device, rounds=3)


def test_photos_to_answers(race, tmp_path):
    """A frozen run's shape (ResNet-50, lean blocks, 160 px) on 48 JPEGs of 1600 x 1200."""
    model = without_zeros(HRN(SHAPED_LIKE_CUB, "resnet50", pretrained=False, blocks="lean"))
    model.preprocessing = reading = Preprocessing(160, 160)
    (folder := tmp_path / "photos" / "birds").mkdir(parents=True)
    for number, picture in enumerate(pixels(48, 400)):
        to_pil_image(picture).resize((1600, 1200)).save(folder / f"{number}.jpg", quality=90)
    steps = v2.Resize((160, 160)), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)
    photos = ImageFolder(folder.parent, v2.Compose([*steps, v2.Normalize(reading.mean, reading.std)]))
    loader = DataLoader(photos, batch_size=8, num_workers=2, persistent_workers=True)
    predictor = Predictor(model, device="cpu")
    usual = {"DataLoader and eager": lambda: [model(images) for images, _ in loader]}
    race(lambda: list(predictor.stream(folder)), usual, rounds=3)


def latencies(call, count):
    """Milliseconds from a call to its finished result."""
    taken = []
    for _ in range(count + 5):
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        taken.append(1e3 * (time.perf_counter() - start))
    median, slow = np.percentile(taken[5:], [50, 99]).round(3).tolist()
    return {"median": median, "p99": slow}


@pytest.mark.cuda
@pytest.mark.parametrize("rows", [1, 8, 64])
def test_run_on_gpu(race, paper, rows):
    images, predictor = pixels(rows, 448).cuda(), Predictor(paper)
    calls = {"ours": lambda: predictor(images), **eager_baselines(paper, images)}
    latency = {
        name: latencies(call, 300 if rows < 64 or name == "ours" else 30) for name, call in calls.items()
    }
    race(calls.pop("ours"), calls, device="cuda", latency_ms=latency)


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    """A ResNet-50 in ONNX Runtime, at 224 px."""
    path = tmp_path_factory.mktemp("resnet") / "resnet.onnx"
    network = without_zeros(timm.create_model("resnet50", num_classes=1))
    export_onnx(
        nn.Sequential(network, Decoder(Taxonomy.from_parents([-1]))), torch.zeros(1, 3, 224, 224), path
    )
    return Session(path.read_bytes())


@pytest.mark.parametrize("rows", [1, 8])
@pytest.mark.parametrize("options", ["plain", "threshold", "threshold-top5-allow"])
@pytest.mark.parametrize("kind", ["hrn", "flat", "conditional"])
def test_decoder_on_inat21(race, resnet, kind, options, rows, tmp_path):
    taxonomy, everything = tree("inat21"), "allow" in options
    decoder = Decoder(taxonomy, kind, None if options == "plain" else 0.9)
    scores = 3 * torch.randn(rows, len(taxonomy.classes if kind == "flat" else taxonomy))
    inputs = [scores, torch.rand(rows, len(taxonomy.classes)) < 0.5][: 1 + everything]
    export_onnx(decoder, inputs, tmp_path / "decoder.onnx", top_k=5 if everything else None)
    session, images = Session((tmp_path / "decoder.onnx").read_bytes()), torch.randn(rows, 3, 224, 224)
    race(lambda: session(*inputs), {"resnet50": lambda: resnet(images)}, rounds=5 if rows == 1 else 1)


def exported(decoder, scores, path, **options):
    """The decoder's session, and what it took to get."""
    start = time.perf_counter()
    export_onnx(decoder, scores[:1], path, **options)
    written = time.perf_counter()
    session = Session(path.read_bytes())
    notes = {"export_s": round(written - start, 2), "start_ms": round(1e3 * (time.perf_counter() - written))}
    return session, notes | {"bytes_per_node": round(path.stat().st_size / len(decoder.taxonomy))}


def exported_softmax(scores):
    """What a flat classifier's graph ends in: the best column and its probability."""
    from hrnfast.deploy.graph import Graph, declared  # the GPU's benchmarks run without onnx

    graph = Graph()
    graph.inputs = [declared("scores", scores)]
    graph.outputs = [declared("node", scores.argmax(1)), declared("confidence", scores[:, 0])]
    prob = graph.add("Softmax", "scores")
    graph.add("ArgMax", prob, axis=1, keepdims=0, output="node")
    graph.add("ReduceMax", prob, graph.constant([1]), keepdims=0, output="confidence")
    return Session(graph.serialized())


@pytest.mark.parametrize("rows", [1, 64])
@pytest.mark.parametrize("kind", ["hrn", "flat", "conditional"])
@every_tree
def test_decoder_options(race, tax, kind, rows, tmp_path):
    torch.manual_seed(0)
    scores = 3 * torch.randn(rows, len(tax.classes if kind == "flat" else tax))
    allow, decoder = torch.rand(rows, len(tax.classes)) < 0.5, Decoder(tax, kind)

    def graph(*masks, threshold=None, **options):
        session, _ = exported(Decoder(tax, kind, threshold), scores, tmp_path / "x.onnx", **options)
        return partial(session, scores, *masks)

    others = {
        "softmax graph": partial(exported_softmax(scores), scores),
        "native kernel": lambda: decoder(scores),
        "threshold 0.9": graph(threshold=0.9),
        "threshold 0.3": graph(threshold=0.3),
        "allow": graph(allow, allow=True),
        "top 5": graph(top_k=5),
        "top 5 of a rank": graph(top_k=5, rank=1),
    }
    plain, notes = exported(decoder, scores, tmp_path / "x.onnx")
    assert torch.equal(plain(scores)["path"], decoder(scores).path)
    race(lambda: plain(scores), others, rounds=3, **notes)


def test_decoder_on_ncbi(race, tmp_path):
    decoder = Decoder(tree("ncbi"), threshold=0.9)
    scores = 3 * torch.randn(1, len(decoder.taxonomy))
    session, notes = exported(decoder, scores, tmp_path / "x.onnx")
    others = {
        "softmax graph": partial(exported_softmax(scores), scores),
        "native kernel": lambda: decoder(scores),
    }
    race(lambda: session(scores), others, **notes)


@pytest.mark.parametrize("tax", ["wordnet", "chain"], indirect=True)
def test_command_start(race, tax, tmp_path):
    """`hrnfast predict` on one image with a ResNet-18 at 160 px. "ours" is from a bundle."""
    model = HRN(tax, "resnet18", pretrained=False, blocks="lean")
    model.preprocessing = Preprocessing(160, 160)
    runs.save(model, tmp_path / "run")
    export_bundle(model, tmp_path / "bundle")
    to_pil_image(pixels(1, 400)[0]).save(tmp_path / "photo.jpg")

    def python(*arguments):
        return lambda: subprocess.run([sys.executable, *arguments], check=True, capture_output=True)

    def predict(source):
        return python("-m", "hrnfast", "predict", tmp_path / source, tmp_path / "photo.jpg")

    others = {"run folder": predict("run"), "import torch": python("-c", "import torch")}
    race(predict("bundle"), others | {"import timm": python("-c", "import timm")}, rounds=1)
