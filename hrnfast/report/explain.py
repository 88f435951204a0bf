"""Grad-CAM drawn over the image, a panel for each node."""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from hrnfast._extras import require
from hrnfast.images import File
from hrnfast.report.gradcam import GradCam

if TYPE_CHECKING:
    from hrnfast.models.method import Method

PANEL, GAP, LINE = 224, 8, 18  # pixels
COLUMNS = 5


class Explanation:
    """One forward pass over ``pixels`` (uint8 [B, channels, S, S]): its ``scores``, and then the pictures."""

    def __init__(self, model: Method, pixels: Tensor) -> None:
        if model.preprocessing is None:
            raise ValueError("Grad-CAM needs images, and this model was trained on precomputed features")
        self._taxonomy, self._pixels = model.taxonomy, pixels
        self._cam = GradCam(model, model.preprocessing.normalize(pixels.to(model.taxonomy.device)))
        self.scores = self._cam.scores

    def save(self, answers: Sequence[Mapping[int, float]], paths: Sequence[File]) -> None:
        """For each image, a picture of it and of the Grad-CAM of each {node: confidence} of its answer."""
        if not len(answers) == len(paths) == len(self._pixels):
            raise ValueError(f"give an answer and a path for each of the {len(self._pixels)} images")
        nodes = [torch.tensor(list(answer), dtype=torch.int64) for answer in answers]
        heat = self._cam.heat(pad_sequence(nodes, batch_first=True, padding_value=-1)).cpu()
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            list(pool.map(self._draw, self._pixels, heat, answers, paths))

    def _draw(self, pixels: Tensor, heats: Tensor, answer: Mapping[int, float], path: File) -> None:
        taxonomy = self._taxonomy
        panels = [(_as_image(pixels), "image", "" if answer else "no answer")]
        for (node, confidence), heat in zip(answer.items(), heats):
            rank = (*taxonomy.ranks, "")[int(taxonomy.rank_of[node])]
            panels.append((overlay(pixels, heat), f"{rank} {confidence:.1%}", taxonomy.full_name(node)))
        # In a photo, a search for repeats takes most of a PNG's time and saves little.
        _sheet(panels).save(Path(path), compress_type=zlib.Z_HUFFMAN_ONLY)


def overlay(pixels: Tensor, heat: Tensor) -> Image.Image:
    """``pixels`` (uint8 [3, H, W]) tinted by ``heat`` [h, w], which may have any size and scale."""
    image = _as_image(pixels)
    heat = heat.detach().float().cpu().clamp_min(0)
    levels = Image.fromarray((255 * heat / heat.max().clamp_min(1e-30)).byte().numpy())
    tint = levels.resize(image.size, Image.Resampling.BILINEAR)
    tint.putpalette(_palette())
    return Image.blend(image, tint.convert("RGB"), 0.5)


def _as_image(pixels: Tensor) -> Image.Image:
    return Image.fromarray(pixels.cpu().expand(3, -1, -1).permute(1, 2, 0).numpy())


def _sheet(panels: list[tuple[Image.Image, str, str]]) -> Image.Image:
    """The panels in rows, each above its two lines of caption."""
    across, down = PANEL + GAP, PANEL + 2 * LINE + GAP
    rows = -(-len(panels) // COLUMNS)
    sheet = Image.new("RGB", (GAP + across * min(len(panels), COLUMNS), GAP + down * rows), "white")
    draw, font = ImageDraw.Draw(sheet), _font()
    for index, (image, *caption) in enumerate(panels):
        left, top = GAP + across * (index % COLUMNS), GAP + down * (index // COLUMNS)
        sheet.paste(image.resize((PANEL, PANEL), Image.Resampling.BILINEAR), (left, top))
        for line, (text, colour) in enumerate(zip(caption, ("#555", "black"))):
            text = " ".join(text[:80].split())
            while font.getlength(text) > PANEL:
                text = text[:-2] + "…"
            draw.text((left, top + PANEL + 3 + LINE * line), text, colour, font)
    return sheet


@cache
def _palette() -> bytes:
    return require("matplotlib", "cli").colormaps["turbo"](np.arange(256), bytes=True)[:, :3].tobytes()


@cache
def _font() -> ImageFont.FreeTypeFont:
    """matplotlib's font, which unlike Pillow's has accents, Greek and Cyrillic."""
    return ImageFont.truetype(
        Path(require("matplotlib", "cli").get_data_path(), "fonts/ttf/DejaVuSans.ttf"), 13
    )
