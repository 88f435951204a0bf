"""The ways to get from a batch of pixels to scores: PyTorch, ONNX Runtime and TensorRT."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from hrnfast.deploy.engine import Engine
from hrnfast.deploy.fusing import streamlined
from hrnfast.deploy.manifest import ENGINE, GRAPH, Manifest, read_verified
from hrnfast.deploy.replay import Replay
from hrnfast.deploy.session import SCORES, Session, expose
from hrnfast.models.method import Method

Network = Callable[[Tensor], Tensor]


def run_networks(model: Method, device: torch.device, half: bool) -> tuple[Network, Network]:
    """Functions for the scores and the features of a model on ``device``. Their inputs may be anywhere."""
    on_gpu = device.type == "cuda"
    fast = streamlined(model, torch.float16 if on_gpu and half else torch.float32)
    gain = shift = None
    if model.preprocessing:
        # Normalisation is affine. Its two constants stay on the device, as a CUDA graph needs.
        corners = torch.tensor([0, 255], device=device).view(2, 1, 1, 1)
        shift, white = model.preprocessing.normalize(corners)
        gain = (white - shift) / 255

    def features(inputs: Tensor) -> Tensor:
        inputs = inputs.to(device)
        return fast.embed(inputs if shift is None or gain is None else torch.addcmul(shift, inputs, gain))

    def scores(inputs: Tensor) -> Tensor:
        return fast.score(features(inputs))

    if not on_gpu:
        return scores, features
    replayed = Replay(features, device)
    if not model.traceable:
        return lambda inputs: fast.score(replayed(inputs)), replayed
    return Replay(scores, device), replayed


def bundle_network(bundle: Path, manifest: Manifest, device: torch.device) -> Network:
    """The scores of the engine on a GPU, and of the ONNX graph on the CPU."""
    run: Engine | Session
    if device.type == "cpu":
        run = Session(expose(read_verified(bundle, GRAPH, manifest), [SCORES]))
    elif "engine" in manifest:
        run = Engine(read_verified(bundle, ENGINE, manifest), device, manifest["engine"])
    else:
        raise ValueError(f"{bundle} runs on the CPU only: for {device}, use the run or --format tensorrt")
    mask = manifest["inputs"].get("allow")

    def scores(inputs: Tensor) -> Tensor:
        masks = [torch.ones(len(inputs), mask["shape"][1], dtype=torch.bool, device=device)] if mask else []
        return run(inputs.to(device), *masks)[SCORES]

    return scores
