"""A taxonomy as a file, in each layout that `load` reads back."""

import json
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from hrnfast.taxonomy.columns import IDS_HEADER, RANK_MARK
from hrnfast.taxonomy.lookup import SEPARATOR
from hrnfast.taxonomy.output import csv_writer, replacing
from hrnfast.taxonomy.tree import Taxonomy

_BY_SUFFIX = {".json": "json", ".csv": "ids", ".tsv": "ids", ".txt": "paths"}
Rows = tuple[Sequence[str], Iterable[Sequence[object]]]


def write_taxonomy(taxonomy: Taxonomy, path: str | os.PathLike[str], format: str | None) -> None:
    suffix = Path(path).suffix.lower()
    format = format or _BY_SUFFIX.get(suffix)
    if format not in ("json", *_TABLES) or (format == "json") != (suffix == ".json"):
        raise ValueError(
            f"cannot write {path}: use .json, or .csv, .tsv or .txt with a format out of {', '.join(_TABLES)}"
        )
    if format == "json":
        with replacing(path) as temporary:
            temporary.write_text(json.dumps(taxonomy.to_dict(), ensure_ascii=False) + "\n", encoding="utf-8")
        return
    header, rows = _TABLES[format](taxonomy)
    if format in ("ranks", "paths"):  # their readers judge a file by its words
        rows = list(rows)
        headers = [header, [RANK_MARK + rank for rank in header]] if format == "ranks" else [header]
        header = next((own for own in headers if _reads_back(taxonomy, (own, rows), format, suffix)), ())
        if not header:
            raise ValueError(f"these names would not read back from {format}: use the format 'ids' or JSON")
    with csv_writer(path, header) as write:
        write(rows)


def _reads_back(taxonomy: Taxonomy, table: Rows, format: str, suffix: str) -> bool:
    def content(tree: Taxonomy) -> tuple[list[tuple[str, ...]], list[str]]:
        ranks = [rank.lower() for rank in tree.ranks if format == "ranks"]
        return [tree.path(leaf) for leaf in tree.leaves.tolist()], ranks

    with TemporaryDirectory() as folder:
        with csv_writer(trial := Path(folder, f"trial{suffix}"), table[0]) as write:
            write(table[1])
        try:
            return content(Taxonomy.load(trial)) == content(taxonomy)
        except ValueError:
            return False


def _ids(taxonomy: Taxonomy) -> Rows:
    columns = defaultdict(list)
    for column, node in enumerate(taxonomy.classes.tolist()):
        columns[node].append(str(column))
    ranks = (*taxonomy.ranks, "")
    return IDS_HEADER, (
        (
            node,
            parent if parent >= 0 else "",
            name,
            ranks[rank],
            " ".join(columns.get(node, ())),
            source,
            shown,
        )
        for node, (parent, name, rank, source, shown) in enumerate(
            zip(
                taxonomy.parents.tolist(),
                taxonomy.names,
                taxonomy.rank_of.tolist(),
                taxonomy.source_ids,
                taxonomy.display_names,
            )
        )
    )


def _ranks(taxonomy: Taxonomy) -> Rows:
    _require_distinct(zip(taxonomy.parents.tolist(), taxonomy.names), "under one parent", "ranks")
    rank_of = taxonomy.rank_of.tolist()

    def row(leaf: int) -> list[str]:
        cells, above = [""] * len(taxonomy.ranks), -1
        for node in taxonomy.lineage(leaf):
            if rank_of[node] <= above:
                raise ValueError(
                    f"{taxonomy.names[node]!r} fits no rank column: use the format 'ids' or JSON"
                )
            above = rank_of[node]
            cells[above] = taxonomy.names[node]
        return cells

    return taxonomy.ranks, map(row, taxonomy.leaves.tolist())


def _edges(taxonomy: Taxonomy) -> Rows:
    _require_distinct(((0, name) for name in taxonomy.names), "in the tree", "edges")
    names = (*taxonomy.names, "")
    return ("parent", "child"), zip((names[parent] for parent in taxonomy.parents.tolist()), names)


def _paths(taxonomy: Taxonomy) -> Rows:
    _require_distinct(zip(taxonomy.parents.tolist(), taxonomy.names), "under one parent", "paths")
    return ("category",), ([SEPARATOR.join(taxonomy.path(leaf))] for leaf in taxonomy.leaves.tolist())


def _require_distinct(keys: Iterable[tuple[int, str]], where: str, format: str) -> None:
    (_, name), count = Counter(keys).most_common(1)[0]
    if count > 1:
        raise ValueError(f"{name!r} stands twice {where}, which {format!r} would merge: use 'ids' or JSON")


_TABLES = {"ids": _ids, "ranks": _ranks, "edges": _edges, "paths": _paths}
