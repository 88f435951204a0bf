"""The run folder: a trained model with everything that it needs to predict."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from hrnfast._extras import require
from hrnfast.images import File, Preprocessing
from hrnfast.models import method_class
from hrnfast.models.method import Method
from hrnfast.models.trunks import brief, read_weights
from hrnfast.taxonomy.output import replacing
from hrnfast.taxonomy.tree import Taxonomy

VERSION = 1
DESCRIPTION, TAXONOMY, WEIGHTS = "run.json", "taxonomy.json", "model.safetensors"
UNFINISHED = "training-in-progress"  # the trainer's folder within a run, until it ends
FIELDS = ("model", "backbone", "options", "multi_label", "fingerprint", "preprocessing", "calibration")


def save(model: Method, folder: File, training: dict[str, Any] | None = None) -> None:
    """Write ``model`` into ``folder``, in place of any run there. ``training`` is kept as a record."""
    if model.backbone is None:
        raise ValueError("a run names its backbone: build the model from a name instead of a module")
    folder = Path(folder)
    description = {
        "version": VERSION,
        "model": model.name,
        "backbone": model.backbone,
        "options": model.options,
        "kind": model.kind,
        "multi_label": model.multi_label,
        "fingerprint": model.taxonomy.fingerprint,
        "preprocessing": model.preprocessing and asdict(model.preprocessing),
        "training": training,
        "calibration": model.calibration,
    }
    text = json.dumps(description, indent=1)
    weights = {key: value.cpu().contiguous() for key, value in model.state_dict().items()}
    with replacing(folder / DESCRIPTION) as new_description:
        new_description.write_text(text + "\n", encoding="utf-8")
        with replacing(folder / WEIGHTS) as new_weights, replacing(folder / TAXONOMY) as new_taxonomy:
            require("safetensors.torch", "cli").save_file(weights, new_weights)
            new_weights.chmod(new_description.stat().st_mode)  # safetensors makes its file private
            new_taxonomy.write_text(json.dumps(model.taxonomy.to_dict()), encoding="utf-8")
            # Without its description a folder is no run, so old and new files are never loaded together.
            (folder / DESCRIPTION).unlink(missing_ok=True)


def describe(folder: File) -> dict[str, Any]:
    """The contents of a run's run.json."""
    path = Path(folder) / DESCRIPTION
    if not path.is_file():
        if (Path(folder) / UNFINISHED).is_dir():
            raise ValueError(f"training in {folder} has not finished; if it stopped, repeat it with --resume")
        raise FileNotFoundError(f"{folder} is no run folder: it has no {DESCRIPTION}")
    return read_versioned(path, VERSION, FIELDS)


def read_versioned(path: Path, version: int, fields: Iterable[str]) -> dict[str, Any]:
    """The JSON object in ``path``, which must be of this format ``version`` and have these ``fields``."""
    try:
        content = json.loads(path.read_bytes())
        found = content["version"]
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged: {error}") from error
    if found != version:
        raise ValueError(f"{path} has format version {found}; this hrnfast reads {version}: upgrade it")
    if missing := [field for field in fields if field not in content]:
        raise ValueError(f"{path} is damaged: it lacks {', '.join(missing)}")
    return content


def load(folder: File, device: str | torch.device = "cpu") -> Method:
    """A run's model in eval mode, with its ``taxonomy``, ``preprocessing`` and ``decoder()``."""
    folder, description = Path(folder), describe(folder)
    taxonomy = Taxonomy.load(folder / TAXONOMY)
    if taxonomy.fingerprint != description["fingerprint"]:
        raise ValueError(f"{folder / TAXONOMY} is not the taxonomy that this run was trained with")
    weights = read_weights(folder / WEIGHTS)
    with torch.random.fork_rng(devices=[]):  # its random initial weights are not the caller's business
        cls = method_class(description["model"])
        model = cls(taxonomy, description["backbone"], False, **description["options"])
    if description["preprocessing"]:
        model.preprocessing = Preprocessing(**description["preprocessing"])
        if model.trunk is not None:
            model.trunk.set_size(model.preprocessing.size)
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise ValueError(f"{folder / WEIGHTS} does not fit the run's model: {brief(error)}") from error
    model.calibration, model.multi_label = description["calibration"], description["multi_label"]
    model.progress = 1.0
    return model.to(device).eval()
