"""Running a model over a data set without training it."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from hrnfast.images import File, OnError, Preprocessing, UnreadableImage, read_batches
from hrnfast.models.method import Method
from hrnfast.models.trunks import make_trunk
from hrnfast.training.batches import plain_batches, raw_batches, uncropped
from hrnfast.training.examples import Examples
from hrnfast.training.folder import Folder
from hrnfast.training.options import Options
from hrnfast.training.recipes import preprocessing_for
from hrnfast.training.runtime import Runtime

log = logging.getLogger("hrnfast")
PART = 8192  # samples; an interruption loses at most this many features
IN_MEMORY = 2 << 30  # bytes of decoded images


def batch_size_for(preprocessing: Preprocessing | None, device: torch.device) -> int:
    """For inference. On a CPU, a batch whose activations stay in the cache is faster than a larger one."""
    pixels = 16 * 160**2 if device.type == "cpu" else 128 * 224**2
    return 1024 if preprocessing is None else max(1, min(1024, pixels // preprocessing.size**2))


@torch.no_grad()
def infer(
    model: Method, function: Callable[[Tensor], Tensor], examples: Examples, runtime: Runtime
) -> Tensor:
    """``function`` of every sample's input, on the CPU. The processes share the work."""
    model.eval()
    preprocessing = None if examples.has_features else model.preprocessing
    rows = torch.arange(len(examples)).tensor_split(runtime.processes)[runtime.rank]
    size = batch_size_for(preprocessing, runtime.device)
    with runtime.autocast(preprocessing is not None):
        batches = plain_batches(examples, rows, size, preprocessing, runtime.device)
        outputs = [function(batch).float().cpu() for batch in batches]
    return torch.cat([*chain(*runtime.gather(outputs))])


def embed_examples(
    model: Method, examples: Examples, runtime: Runtime | None = None, folder: Folder | None = None
) -> Examples:
    """``examples`` with the trunk's features for inputs. Unreadable images are reported and left out."""
    if examples.has_features:
        return examples
    runtime = runtime or Runtime()
    folder = folder or Folder(None, Options(), runtime)
    preprocessing = model.preprocessing
    assert preprocessing is not None
    model.to(runtime.device, memory_format=torch.channels_last).eval()  # type: ignore[call-overload]

    @torch.no_grad()
    def embed(pixels: Tensor) -> Tensor:
        with runtime.autocast():
            features = model.embed(preprocessing.normalize(preprocessing.crop(pixels.to(runtime.device))))
        return features.to("cpu", torch.float32 if features.dim() == 2 else torch.bfloat16)

    def compute(rows: Tensor) -> dict[str, Any]:
        mine = rows.tensor_split(runtime.processes)[runtime.rank]
        title = f"Features {int(rows[0]) // PART + 1}/{-(-len(examples) // PART)}"
        shares = runtime.gather(_read(examples, mine, preprocessing, embed, runtime, title))
        return {key: [*chain(*(share[key] for share in shares))] for key in shares[0]}

    name = f"features-{examples.digest()[:16]}"
    parts = [
        folder.cached(f"{name}-{number}", partial(compute, rows))
        for number, rows in enumerate(torch.arange(len(examples)).split(PART))
    ]
    kept = _without(examples, [row for part in parts for row in part["unreadable"]])
    return Examples(kept.taxonomy, kept.target, torch.cat([x for part in parts for x in part["outputs"]]))


def decode_examples(examples: Examples, preprocessing: Preprocessing, runtime: Runtime) -> Examples:
    """``examples`` without the unreadable images, and with the others in memory if they fit."""
    if not examples.has_files:
        return examples
    fits = len(examples) * len(preprocessing.mean) * preprocessing.resize**2 <= IN_MEMORY
    keep = (lambda pixels: pixels) if fits else (lambda pixels: torch.empty(0))
    read = _read(examples, torch.arange(len(examples)), preprocessing, keep, runtime, "Reading images")
    kept = _without(examples, read["unreadable"])
    return Examples(kept.taxonomy, kept.target, torch.cat(read["outputs"])) if fits else kept


def image_features(
    paths: Iterable[File], backbone: str, image_size: int | None = None, on_error: OnError | None = None
) -> Tensor:
    """A pretrained trunk's pooled features [images read, width]."""
    runtime = Runtime()
    trunk = make_trunk(backbone, True)
    preprocessing = preprocessing_for(trunk, image_size)
    trunk.to(runtime.device, memory_format=torch.channels_last).eval()  # type: ignore[call-overload]
    paths, size = list(paths), batch_size_for(preprocessing, runtime.device)
    batches = runtime.track(
        read_batches(paths, preprocessing, size, on_error), "Features", len(paths) // size
    )
    with torch.no_grad(), runtime.autocast():
        maps = (trunk(preprocessing.normalize(pixels.to(runtime.device))) for _, pixels in batches)
        return torch.cat([torch.empty(0, trunk.width), *(part.float().mean((2, 3)).cpu() for part in maps)])


def _read(
    examples: Examples,
    rows: Tensor,
    preprocessing: Preprocessing,
    function: Callable[[Tensor], Tensor],
    runtime: Runtime,
    title: str,
) -> dict[str, list[Any]]:
    """``function`` of each batch of uncropped pixels, and the rows that could not be read."""
    size = batch_size_for(preprocessing, runtime.device)
    unreadable: set[File] = set()

    def report(path: File, error: UnreadableImage) -> None:
        log.warning("%s; left out", error)
        unreadable.add(path)

    batches: Iterator[Tensor]
    if examples.has_files:
        paths = [examples.inputs[row] for row in rows.tolist()]
        batches = (pixels for _, pixels in read_batches(paths, uncropped(preprocessing), size, report))
    else:
        paths, batches = [], raw_batches(examples, rows, size, preprocessing, runtime.device)
    outputs = [function(pixels) for pixels in runtime.track(batches, title, -(-len(rows) // size))]
    lost = [row for row, path in zip(rows.tolist(), paths) if path in unreadable]
    return {"outputs": outputs, "unreadable": lost}


def _without(examples: Examples, unreadable: list[int]) -> Examples:
    if 2 * len(unreadable) > len(examples):
        raise ValueError(f"{len(unreadable)} of the {len(examples)} images cannot be read")
    if not unreadable:
        return examples
    return examples.subset(~torch.isin(torch.arange(len(examples)), torch.tensor(unreadable)))
