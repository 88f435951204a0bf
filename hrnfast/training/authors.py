"""Models that were trained with the HRN authors' code (github.com/MonsterZhZh/HRN)."""

from __future__ import annotations

import pickle
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from hrnfast.images import File
from hrnfast.models.hrn import HRN
from hrnfast.models.trunks import brief, read_weights
from hrnfast.taxonomy.tree import Taxonomy
from hrnfast.training.recipes import paper_preprocessing

BACKBONE = "torchvision/resnet50"
STAGES = {"0": "conv1", "1": "bn1", "4": "layer1", "5": "layer2", "6": "layer3", "7": "layer4"}
# Their keys, and ours. Their levels count from 1, and each of their convolutions is a triple of our layers.
KEYS = {
    r"features\.([014567])": lambda stage: f"trunk.net.{STAGES[stage]}",
    r"conv_block(\d)\.(\d)\.conv": lambda level, at: f"blocks.{int(level) - 1}.conv.{3 * int(at)}",
    r"conv_block(\d)\.(\d)\.bn": lambda level, at: f"blocks.{int(level) - 1}.conv.{3 * int(at) + 1}",
    r"fc(\d)": lambda level: f"blocks.{int(level) - 1}.fc",
    r"classifier_\d_1\.0": lambda: "leaf_head",
    r"classifier_(\d)\.0": lambda level: f"heads.{int(level) - 1}",
}


def import_hrn(checkpoint: File | Mapping[str, Tensor], taxonomy: File | Taxonomy) -> HRN:
    """The authors' network as an `HRN` in eval mode, with their preprocessing.

    ``checkpoint`` is its state dict, or a file of that or of the whole pickled module; no code in the file is
    run. It has no names, so ``taxonomy`` must give each node's number within its level: in columns such as
    ``order_id`` beside the ranks, or by node ids that run from the top level down, as the authors' do.
    """
    if not isinstance(taxonomy, Taxonomy):
        taxonomy = Taxonomy.load(taxonomy)
    theirs = checkpoint if isinstance(checkpoint, Mapping) else _read(checkpoint)
    state = {_rename(key.removeprefix("module.")): value for key, value in theirs.items()}
    sizes = [len(state[key]) for key in sorted(state) if re.fullmatch(r"heads\.\d\.bias", key)]
    if sizes != (ours := taxonomy.depths.bincount().tolist()):
        raise ValueError(f"the checkpoint's levels have {sizes} nodes, and the taxonomy's have {ours}")
    row_of = _rows(taxonomy)
    model = HRN(taxonomy, BACKBONE, False, sigmoid=True, leaf_channel=True)
    state |= {key: state[key][row_of[nodes]] for key, nodes in model.node_rows().items() if key in state}
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        raise ValueError(f"the checkpoint is not that of the authors' HRN: {brief(error)}") from error
    model.preprocessing = paper_preprocessing()
    return model.eval()


def _rename(key: str) -> str:
    for pattern, ours in KEYS.items():
        if match := re.match(pattern + r"(?=\.)", key):
            return ours(*match.groups()) + key[match.end() :]  # type: ignore[operator]
    raise ValueError(f"the checkpoint is not that of the authors' HRN: it has an entry {key!r}")


def _rows(taxonomy: Taxonomy) -> Tensor:
    """Each node's row in the output layer of its level."""
    depths = taxonomy.depths.cpu()
    if bool((depths[taxonomy.classes.cpu()] != taxonomy.depth - 1).any()):
        raise ValueError("the authors' HRN has every class at the last level, and this taxonomy has not")
    if all(text.isdecimal() for text in taxonomy.source_ids):
        numbers = torch.tensor([int(text) for text in taxonomy.source_ids])
    elif bool((depths.diff() >= 0).all()):
        numbers = torch.arange(len(taxonomy))
    else:
        raise ValueError(
            "the taxonomy does not say which output is which node: give the authors' numbers in columns "
            "beside the ranks, such as order_id, family_id and species_id"
        )
    for depth in range(taxonomy.depth):
        level = numbers[depths == depth] - numbers[depths == depth].min()
        if not torch.equal(level.sort().values, torch.arange(len(level))):
            raise ValueError(f"the ids of the taxonomy's level {depth + 1} are not consecutive numbers")
        numbers[depths == depth] = level
    return numbers


class _Inert:
    """Stands in for every class that a pickled module names, and only keeps its attributes."""


def _read(path: File) -> Mapping[str, Tensor]:
    try:
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    except (ValueError, RuntimeError, pickle.UnpicklingError):  # not a zip file, so at most a state dict
        names = []
    if not names:
        return read_weights(path)
    try:
        with torch.serialization.safe_globals([(_Inert, name) for name in names]):
            return dict(_tensors(torch.load(path, map_location="cpu", weights_only=True)))
    except (pickle.UnpicklingError, AttributeError, TypeError) as error:
        raise ValueError(f"{path} holds neither a state dict nor a module") from error


def _tensors(module: Any, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    for name, tensor in {**module._parameters, **module._buffers}.items():
        if tensor is not None:
            yield prefix + name, tensor.detach()
    for name, child in module._modules.items():
        yield from _tensors(child, f"{prefix}{name}.")
