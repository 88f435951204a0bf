"""From image files to a network's input."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

SUFFIXES = {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp"}
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "TIFF", "BMP", "GIF", "PPM")  # not EPS, which would run Ghostscript
MOST_THREADS = 8

File = str | os.PathLike[str]
AnyFile = TypeVar("AnyFile", bound=File)
OnError = Callable[[Any, "UnreadableImage"], None]


class UnreadableImage(OSError):
    """A file that is missing, damaged or no image."""


@dataclass(frozen=True)
class LowResolution:
    """An image file that is to be read at a quarter of its width and height."""

    path: File

    def __fspath__(self) -> str:
        return os.fspath(self.path)


def read_image(path: File, at_least: int | None = None) -> Image.Image:
    """The picture as a viewer shows it: RGB, upright, with white behind what is transparent.

    ``at_least`` lets a large JPEG be decoded at a fraction of its size, down to that many pixels a side.
    """
    Image.init()
    try:
        with Image.open(os.fspath(path), formats=[name for name in FORMATS if name in Image.OPEN]) as image:
            if at_least:
                image.draft(None, (at_least, at_least))
            return _rgb(ImageOps.exif_transpose(image))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        cause = "not an image" if isinstance(error, Image.UnidentifiedImageError) else error
        raise UnreadableImage(
            f"cannot read {os.fspath(path)}: {getattr(error, 'strerror', None) or cause}"
        ) from error


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip at 255
        image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def find_images(paths: Iterable[File]) -> Iterator[Path]:
    """The given files, and the images anywhere in the given folders, in name order and hidden ones aside."""
    for path in map(Path, paths):
        if not path.is_dir():
            yield path
            continue
        for folder, folders, files in os.walk(path):
            folders[:] = sorted(name for name in folders if not name.startswith("."))
            for name in sorted(files):
                if not name.startswith(".") and Path(name).suffix.lower() in SUFFIXES:
                    yield Path(folder, name)


@dataclass(frozen=True)
class Preprocessing:
    """Squash to ``resize`` x ``resize``, crop the central ``size`` x ``size``, then (x / 255 - mean) / std.

    One ``mean`` instead of three means that images are read as grey.
    """

    size: int
    resize: int
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    interpolation: str = "bilinear"

    def __post_init__(self) -> None:
        if not 0 < self.size <= self.resize:
            raise ValueError(f"need 0 < size <= resize, got size {self.size} and resize {self.resize}")
        # JSON gives lists, which would compare unequal to the tuples that were saved.
        object.__setattr__(self, "mean", tuple(self.mean))
        object.__setattr__(self, "std", tuple(self.std))

    def read(self, path: File) -> Tensor:
        """The file's pixels, uint8 [channels, size, size]."""
        if isinstance(path, LowResolution):
            image = read_image(path)
            quarter = max(1, image.width // 4), max(1, image.height // 4)
            image = image.resize(quarter, Image.Resampling.NEAREST)
        else:
            image = read_image(path, at_least=2 * self.resize)
        image = image.resize((self.resize, self.resize), Image.Resampling[self.interpolation.upper()])
        pixels = np.atleast_3d(np.array(image.convert("L") if len(self.mean) == 1 else image))
        return self.crop(torch.from_numpy(pixels).permute(2, 0, 1))

    def crop(self, pixels: Tensor) -> Tensor:
        """The central ``size`` x ``size`` of square images [..., S, S]."""
        start = (pixels.shape[-1] - self.size) // 2
        return pixels[..., start : start + self.size, start : start + self.size]

    def normalize(self, pixels: Tensor) -> Tensor:
        """uint8 [B, channels, H, W] to the float32 input of the network."""
        mean, std = torch.tensor([self.mean, self.std], device=pixels.device)[:, :, None, None]
        return (pixels.float() / 255 - mean) / std


def read_batches(
    paths: Iterable[AnyFile], preprocessing: Preprocessing, batch_size: int, on_error: OnError | None = None
) -> Iterator[tuple[list[AnyFile], Tensor]]:
    """(paths, uint8 [b, channels, size, size]) in order, decoded by threads a batch ahead of the caller.

    A file that cannot be read goes to ``on_error(path, error)`` and is left out; with no ``on_error`` it
    raises `UnreadableImage`.
    """
    read: list[AnyFile] = []
    pixels: list[Tensor] = []
    for path, future in _ahead(preprocessing.read, paths, batch_size + MOST_THREADS):
        try:
            pixels.append(future.result())
        except UnreadableImage as error:
            if on_error is None:
                raise
            on_error(path, error)
            continue
        read.append(path)
        if len(read) == batch_size:
            yield read, _stack(pixels)
            read, pixels = [], []
    if read:
        yield read, _stack(pixels)


def _stack(pixels: list[Tensor]) -> Tensor:
    # Channels stay last in memory, as the decoder gave them and as convolutions run fastest.
    return torch.stack([image.permute(1, 2, 0) for image in pixels]).permute(0, 3, 1, 2)


def _ahead(
    read: Callable[[AnyFile], Tensor], paths: Iterable[AnyFile], lead: int
) -> Iterator[tuple[AnyFile, Future[Tensor]]]:
    pool = ThreadPoolExecutor(min(MOST_THREADS, os.cpu_count() or 1))
    pending: deque[tuple[AnyFile, Future[Tensor]]] = deque()
    try:
        for path in paths:
            pending.append((path, pool.submit(read, path)))
            if len(pending) > lead:
                yield pending.popleft()
        yield from pending
    finally:
        pool.shutdown(cancel_futures=True)
