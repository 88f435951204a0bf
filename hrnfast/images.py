"""From image files to a network's input."""

from __future__ import annotations

import os
import struct
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from PIL import ExifTags, Image
from torch import Tensor

from hrnfast.taxonomy.columns import IMAGE_SUFFIXES

FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "TIFF", "BMP", "GIF", "PPM")  # not EPS, which would run Ghostscript
MOST_THREADS = 8
UPRIGHT = {  # what undoes each Exif orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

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
            return _rgb(_upright(image))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or error
        if isinstance(error, Image.UnidentifiedImageError):
            cause = f"not an image in one of the formats {', '.join(FORMATS)}"
        raise UnreadableImage(f"cannot read {os.fspath(path)}: {cause}") from error


def _upright(image: Image.Image) -> Image.Image:
    """`ImageOps.exif_transpose` would also write the tags anew, and fails on any that a camera mistyped."""
    image.load()  # a TIFF turns itself here
    try:
        turn = UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, struct.error):  # the tags are damaged, not the picture
        turn = None
    return image if turn is None else image.transpose(turn)


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F" or (image.mode == "I" and image.format != "PPM"):
        raise ValueError("its pixels are numbers with no fixed range: save it with 8 or 16 unsigned bits")
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip at 255
        image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def find_images(paths: Iterable[File]) -> Iterator[Path]:
    """The given files, and the images anywhere in the given folders, in name order and hidden ones aside."""
    for path in map(Path, paths):
        yield from _images_in(path, set()) if path.is_dir() else [path]


def _images_in(folder: Path, above: set[Path]) -> Iterator[Path]:
    """Links to folders are followed, unless they lead round in a circle."""
    if (real := folder.resolve()) in above:
        return
    _, folders, files = next(os.walk(folder), (folder, [], None))
    if files is None:  # it cannot be listed, and reading it will say why
        yield folder
        return
    for name in sorted(files):
        if not name.startswith(".") and Path(name).suffix.lower() in IMAGE_SUFFIXES:
            yield folder / name
    for name in sorted(folders):
        if not name.startswith("."):
            yield from _images_in(folder / name, above | {real})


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
