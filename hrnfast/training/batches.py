"""Samples as batches on the device. ``preprocessing`` is None for features."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from hrnfast.images import Preprocessing, read_batches
from hrnfast.training.examples import Examples


def raw_batches(
    examples: Examples,
    rows: Tensor,
    batch_size: int,
    preprocessing: Preprocessing | None,
    device: torch.device,
) -> Iterator[Tensor]:
    """The inputs at ``rows``: features as they are, or uint8 images that are resized but not yet cropped."""
    if examples.has_files:
        assert preprocessing is not None
        paths = (examples.inputs[row] for row in rows.tolist())
        for _, pixels in read_batches(paths, uncropped(preprocessing), batch_size):
            yield pixels.to(device)
        return
    rows = rows.to(examples.inputs.device)
    for start in range(0, len(rows), batch_size):
        batch = examples.inputs[rows[start : start + batch_size]].to(device)
        yield batch if preprocessing is None else _resized(batch, preprocessing)


def plain_batches(
    examples: Examples,
    rows: Tensor,
    batch_size: int,
    preprocessing: Preprocessing | None,
    device: torch.device,
) -> Iterator[Tensor]:
    """The inputs at ``rows`` as a model takes them, with no augmentation."""
    for batch in raw_batches(examples, rows, batch_size, preprocessing, device):
        yield batch.float() if preprocessing is None else preprocessing.normalize(preprocessing.crop(batch))


def uncropped(preprocessing: Preprocessing) -> Preprocessing:
    return replace(preprocessing, size=preprocessing.resize)


def _resized(pixels: Tensor, preprocessing: Preprocessing) -> Tensor:
    size = (preprocessing.resize, preprocessing.resize)
    if pixels.shape[2:] != size:
        pixels = F.interpolate(pixels.float(), size, mode=preprocessing.interpolation, antialias=True)
        pixels = pixels.round().clamp(0, 255).byte()
    return pixels.expand(-1, len(preprocessing.mean), -1, -1)


def augment(pixels: Tensor, luck: Tensor, size: int, shift: int, flip: bool) -> Tensor:
    """Pad by ``shift``, crop to ``size`` and mirror, as each image's ``luck`` [B, 3] in 0..1 says."""
    if shift:
        pixels = F.pad(pixels, (shift,) * 4)
    steps = torch.arange(size, device=pixels.device)
    corner = (luck[:, :2] * (pixels.shape[-1] - size + 1)).long()
    rows, columns = corner[:, :1] + steps, corner[:, 1:] + steps
    if flip:
        columns = torch.where(luck[:, 2:] < 0.5, columns.flip(1), columns)
    images = torch.arange(len(pixels), device=pixels.device)[:, None, None]
    return pixels.permute(0, 2, 3, 1)[images, rows[:, :, None], columns[:, None, :]].permute(0, 3, 1, 2)
