"""From a file or folder to a `Draft`. Each layout is brought to paths, edges or id-and-parent records."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hrnfast.taxonomy.builtin import BUILTIN, builtin
from hrnfast.taxonomy.draft import Draft, as_text
from hrnfast.taxonomy.forest import Ids
from hrnfast.taxonomy.readers.arff import read_arff_header
from hrnfast.taxonomy.readers.headed import read_headed
from hrnfast.taxonomy.readers.ncbi import read_ncbi
from hrnfast.taxonomy.readers.nested import read_json
from hrnfast.taxonomy.readers.options import Options
from hrnfast.taxonomy.readers.paths import read_folders
from hrnfast.taxonomy.readers.text import read_text
from hrnfast.taxonomy.table import Table, blaming
from hrnfast.taxonomy.tree import Taxonomy

__all__ = ["Options", "Source", "read_frame", "read_taxonomy"]


class Source(NamedTuple):
    """A taxonomy with what `taxonomy check` needs to know of its file."""

    taxonomy: Taxonomy
    lines: Ids  # where each node first stands; 0 if the source has no lines
    several_parents: list[str]


def read_taxonomy(source: str | os.PathLike[str], options: Options) -> Source:
    path = Path(source)
    with blaming(path):
        read = builtin(str(path)) if str(path) in BUILTIN and not path.is_file() else _read(path, options)
        if isinstance(read, Taxonomy):
            return Source(read, np.zeros(len(read), np.int64), [])
        read.ranks = read.ranks or options.ranks or ()
        taxonomy, new = Taxonomy.from_draft(read)
    lines = np.zeros(len(taxonomy), np.int64)
    if read.unit == "line":
        lines[new[:-1]] = read.lines
    return Source(taxonomy, lines, read.several_parents)


def read_frame(frame: Any, options: Options) -> Draft:
    cells = frame.astype(object).where(frame.notna(), None).to_numpy().tolist()
    rows = [tuple(map(as_text, row)) for row in cells]
    table = Table(rows, list(range(len(rows))), [str(heading).strip() for heading in frame.columns], "row")
    return read_headed(table.take(at for at, row in enumerate(rows) if any(row)), options)


def _read(path: Path, options: Options) -> Draft | Taxonomy:
    if path.is_dir():
        return read_ncbi(path / "nodes.dmp") if (path / "nodes.dmp").exists() else read_folders(path)
    match path.suffix.lower():
        case ".dmp":
            return read_ncbi(path.with_name("nodes.dmp") if path.name == "names.dmp" else path)
        case ".json":
            return read_json(path, options)
        case ".arff":
            return read_arff_header(path, options.multiple_parents)
        case ".xlsx" | ".xls" | ".ods" | ".parquet":
            raise ValueError("save this table as CSV, or read it with pandas and use Taxonomy.from_frame")
    return read_text(path, options)
