"""Any timm or torchvision classifier, cut off before its pooling."""

from __future__ import annotations

import os
import pickle
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn

from hrnfast._extras import require
from hrnfast.images import File, Preprocessing

TORCHVISION = "torchvision/"


class Trunk(nn.Module):
    """Normalised images [B, 3, H, W] -> maps [B, width, h, w]."""

    width: int
    native: Preprocessing  # as in pretraining

    def set_size(self, size: int) -> None:
        """Get ready for images of ``size`` pixels a side."""


class TimmTrunk(Trunk):
    def __init__(self, net: Any) -> None:
        super().__init__()
        net.reset_classifier(0)
        self.net = net
        config = net.pretrained_cfg
        size = config["input_size"][-1]
        self.native = Preprocessing(size, size, config["mean"], config["std"], config["interpolation"])
        self.size = size if config.get("fixed_input_size") else None
        self.prefix = getattr(net, "num_prefix_tokens", 0)
        # Families differ in the layout of their output, and not all declare it.
        maps = _probe(self, net.forward_features, size)
        self.tokens = maps.dim() == 3
        self.channels_last = getattr(net, "output_fmt", "") == "NHWC" or maps.shape[1] != net.num_features
        self.width = self.as_maps(maps).shape[1]

    def as_maps(self, output: Tensor) -> Tensor:
        if self.tokens:
            return token_maps(output, self.prefix)
        return output.permute(0, 3, 1, 2) if self.channels_last else output

    def forward(self, images: Tensor) -> Tensor:
        return self.as_maps(self.net.forward_features(images))

    def set_size(self, size: int) -> None:
        if self.size not in (None, size):
            if not hasattr(self.net, "set_input_size"):
                raise ValueError(f"this backbone takes images of {self.size} pixels only, not {size}")
            self.net.set_input_size(img_size=(size, size))
            self.size = size


class TorchvisionTrunk(Trunk):
    """The stages of a convolutional network or a Swin transformer, up to its pool or classifier."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        stages: OrderedDict[str, nn.Module] = OrderedDict()
        for name, child in net.named_children():
            if name in ("avgpool", "classifier", "fc"):
                break
            if not name.lower().startswith("aux"):
                stages[name] = nn.Sequential(*child) if isinstance(child, nn.ModuleList) else child
        self.net = nn.Sequential(stages)
        self.native = Preprocessing(224, 224)
        if getattr(net, "transform_input", False):  # Inception's weights expect pixels in -1..1
            self.native = Preprocessing(224, 224, (0.5,) * 3, (0.5,) * 3)
        self.width = _probe(self, self.net, 224).shape[1]

    def forward(self, images: Tensor) -> Tensor:
        return self.net(images)


class TorchvisionViT(Trunk):
    def __init__(self, net: Any) -> None:
        super().__init__()
        self.patches, self.class_token, self.encoder = net.conv_proj, net.class_token, net.encoder
        self.native = Preprocessing(net.image_size, net.image_size)
        self.width = 2 * net.hidden_dim

    def forward(self, images: Tensor) -> Tensor:
        patches = self.patches(images).flatten(2).transpose(1, 2)
        tokens = torch.cat([self.class_token.expand(patches.shape[0], -1, -1), patches], 1)
        return token_maps(self.encoder(tokens), prefix=1)

    def set_size(self, size: int) -> None:
        if size != self.native.size:
            raise ValueError(f"this backbone takes images of {self.native.size} pixels only, not {size}")


def token_maps(tokens: Tensor, prefix: int) -> Tensor:
    """A transformer's tokens [B, prefix + h * h, F] as maps. A class token is joined to every patch, so that
    pooling gives both it and the mean patch."""
    patches = tokens[:, prefix:]
    if prefix:
        patches = torch.cat([patches, tokens[:, :1].expand_as(patches)], 2)
    return patches.transpose(1, 2).unflatten(2, (round(int(patches.shape[1]) ** 0.5), -1))


@torch.no_grad()
def _probe(trunk: Trunk, function: Any, size: int) -> Tensor:
    trunk.eval()  # so that batch norms do not learn from it
    output = function(next(trunk.parameters()).new_zeros(1, 3, size, size))
    trunk.train()
    return output


def make_trunk(backbone: str | nn.Module, pretrained: bool | File) -> Trunk:
    net = backbone if isinstance(backbone, nn.Module) else _create(backbone, pretrained)
    if hasattr(net, "forward_features"):
        return TimmTrunk(net)
    return TorchvisionViT(net) if hasattr(net, "class_token") else TorchvisionTrunk(net)


def _create(name: str, pretrained: bool | File) -> nn.Module:
    download = pretrained is True
    if name.startswith(TORCHVISION):
        from torchvision.models import get_model

        net = get_model(name.removeprefix(TORCHVISION), weights="DEFAULT" if download else None)
    else:
        timm = require("timm", "train")
        try:
            net = timm.create_model(name, pretrained=download)
        except RuntimeError as error:
            raise ValueError(f"backbone {name!r} is no timm model that can be loaded: {error}") from error
    if not isinstance(pretrained, bool):
        try:
            net.load_state_dict(read_weights(pretrained))
        except RuntimeError as error:
            raise ValueError(f"{pretrained} does not hold the weights of {name}: {brief(error)}") from error
    return net


def read_weights(path: File) -> dict[str, Tensor]:
    """A state dict from safetensors or from `torch.save`. No code in the file is run."""
    path = os.fspath(path)
    safetensors = require("safetensors", "cli")
    try:
        if path.endswith(".safetensors"):
            return require("safetensors.torch", "cli").load_file(path)
        weights = torch.load(path, map_location="cpu", weights_only=True)
    except (safetensors.SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError) as error:
        raise ValueError(f"{path} is damaged, or holds more than a state dict") from error
    if not isinstance(weights, dict):
        raise ValueError(f"{path} holds no state dict")
    return weights


def brief(error: RuntimeError) -> str:
    """The gist of a complaint of `load_state_dict`, which lists every key."""
    return str(error).partition("\n")[2].strip().partition("\n")[0][:200]
