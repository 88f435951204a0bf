"""What users point `predict` and `export` at."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from hrnfast.images import File, find_images
from hrnfast.models.method import Method
from hrnfast.saved_scores import mapped
from hrnfast.taxonomy import columns
from hrnfast.taxonomy.label_rows import image_paths
from hrnfast.taxonomy.table import blaming, read_rows


def image_files(sources: File | Iterable[File]) -> Iterator[Path]:
    """The given images, those in the given folders, and those in the `path` column of the given tables."""
    for path in find_images([sources] if isinstance(sources, str | os.PathLike) else sources):
        if path.suffix.lower() in (".csv", ".tsv"):
            yield from _listed(path)
        else:
            yield path


def _listed(path: Path) -> list[Path]:
    with blaming(path):
        table = read_rows(path)
        table = table.under_header(table.find_header(["path"]) or 0)
        if (column := table.find(columns.IMAGE)) is None:
            raise ValueError("a table of images needs a `path` column")
    cells = dict.fromkeys(filter(None, table.column(column)))  # a label set repeats its path
    return image_paths(path, table, cells)


def feature_batches(path: Path, batch_size: int) -> Iterator[tuple[list[int], Tensor]]:
    """(row numbers, rows) of a .npy file of features."""
    for start in range(0, len(mapped(path)), batch_size):
        rows = np.array(mapped(path)[start : start + batch_size], np.float32)
        yield list(range(start, start + len(rows))), torch.from_numpy(rows)


def model_input(model: Method) -> Tensor:
    """One row of zeros, of the shape and dtype that a run takes."""
    if (reading := model.preprocessing) is not None:
        return torch.zeros(1, len(reading.mean), reading.size, reading.size, dtype=torch.uint8)
    if not isinstance(model.backbone, int):
        raise ValueError("the model does not say how it reads images: set model.preprocessing")
    return torch.zeros(1, model.width)
