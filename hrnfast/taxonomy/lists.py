"""Short files that name nodes: a model's classes, and clades to allow."""

import os
import re
from pathlib import Path
from typing import Any

from torch import Tensor

from hrnfast.taxonomy import columns
from hrnfast.taxonomy.draft import as_text
from hrnfast.taxonomy.label_rows import LabelRows, Text, read_cells
from hrnfast.taxonomy.readers.nested import load_json
from hrnfast.taxonomy.table import Table, blaming, read_rows
from hrnfast.taxonomy.tree import Taxonomy

_NUMBERED = re.compile(r"(\d+)[\s,;:.]+([^\t]+)")


def read_classes(path: str | os.PathLike[str], taxonomy: Taxonomy) -> Taxonomy:
    """`taxonomy.with_classes`, from one label a line, a table, or JSON that lists or numbers the labels."""
    with blaming(path := Path(path)):
        rows, shown = (
            _read_json(path) if path.suffix.lower() == ".json" else (_read_lines(path, taxonomy), [])
        )
        for labels, line in zip(rows.labels, rows.lines):
            if len(labels) != 1:
                raise ValueError(f"{rows.unit} {line} must name one class")
        nodes = [rows.match(labels[0], line, taxonomy) for labels, line in zip(rows.labels, rows.lines)]
    return taxonomy.with_display_names(dict(zip(nodes, shown))).with_classes(nodes)


def read_mask(path: str | os.PathLike[str], taxonomy: Taxonomy) -> Tensor:
    """`taxonomy.mask`, from one clade a line. One with "!" or "-" in front is dropped."""
    keep, drop = [], []
    with blaming(path := Path(path)):
        rows = _read_json(path)[0] if path.suffix.lower() == ".json" else _read_lines(path, taxonomy)
        for labels, line in zip(rows.labels, rows.lines):
            for label in labels:
                if isinstance(label, str) and label.startswith(("!", "-")) and not _is_node(label, taxonomy):
                    if label.startswith("- "):
                        raise ValueError(
                            f"{rows.unit} {line}: {label!r} may be a bullet or a clade to drop; "
                            f"write {label[2:]!r} to keep it, or {'!' + label[2:]!r} to drop it"
                        )
                    drop.append(rows.match(label[1:], line, taxonomy))
                else:
                    keep.append(rows.match(label, line, taxonomy))
        mask = taxonomy.mask(keep or None, drop=drop)
        if not mask.any():
            raise ValueError("this allows none of the model's classes")
    return mask


def _is_node(name: str, taxonomy: Taxonomy) -> bool:
    return bool(taxonomy.find_all(name))


def _read_lines(path: Path, taxonomy: Taxonomy) -> LabelRows:
    table = read_rows(path)
    header = table.find_header(taxonomy.ranks[-1:])
    if header is not None and not _is_node(table.rows[header][0], taxonomy):
        table = table.under_header(header)
        if (order := table.find((*columns.COLUMN, "index", "idx"))) is not None:
            table = _in_order(table, order)
        labels, ranks = read_cells(table, taxonomy, None)
        return LabelRows(labels, [], [], table.lines, ranks)

    table, rows = _without_numbers(read_rows(path, "\t"), taxonomy), LabelRows([], [], [], [])
    for (text, *_), line in zip(table.rows, table.lines):
        if not _is_node(text, taxonomy):
            if text.startswith("#"):
                continue
            # "n01440764 tench, Tinca tinca" and SpeciesNet's lines start with an id.
            start = text.replace(";", " ").split()[:1]
            if start and not start[0].isdecimal() and any(map(str.isdigit, start[0])) and " > " not in text:
                text = start[0] if _is_node(start[0], taxonomy) else text
        rows.labels.append([text])
        rows.lines.append(line)
    return rows


def _in_order(table: Table, order: int) -> Table:
    """The rows sorted by their column numbers, which pandas and spreadsheets may write as 3.0."""
    numbers = [re.sub(r"[.,]0+$", "", cell) for cell in table.column(order)]
    if table.keys[order] == "classid" and not any(map(str.isdecimal, numbers)):
        return table  # that heading is also used for ids such as n01440764
    for number, line in zip(numbers, table.lines):
        if not number.isdecimal():
            raise ValueError(f"line {line}: {table.header[order]} must be a column's number, not {number!r}")
    return table.take(sorted(range(len(numbers)), key=lambda at: int(numbers[at])))


def _without_numbers(table: Table, taxonomy: Taxonomy) -> Table:
    """The labels of a list that numbers them, as in "0 magpie". The numbers must not pass for source ids."""
    texts = ["\t".join(row) for row in table.rows]
    found = [match for text in texts if (match := _NUMBERED.fullmatch(text))]
    numbers = sorted(int(match[1]) for match in found)
    if numbers not in ([*range(len(texts))], [*range(1, len(texts) + 1)]):
        return table
    if any(_is_node(text, taxonomy) for text in texts) or not any(_is_node(m[2], taxonomy) for m in found):
        return table
    return _in_order(Table([(match[2], match[1]) for match in found], table.lines, ("label", "index")), 1)


def _read_json(path: Path) -> tuple[LabelRows, list[str]]:
    """The labels in column order, and the display names that Keras's layout gives beside them."""
    data: Any = load_json(path)
    shown = []
    if isinstance(data, dict):
        data = data.get("id2label", data)  # a Hugging Face config
        if all(isinstance(value, int) for value in data.values()):
            data = {str(column): name for name, column in data.items()}
        if set(data) != set(map(str, range(len(data)))):
            raise ValueError(f"the classes must be numbered from 0 to {len(data) - 1}, each number once")
        data = [data[str(column)] for column in range(len(data))]
        if all(isinstance(item, list) and len(item) == 2 for item in data):
            data, shown = [item[0] for item in data], [as_text(item[1]) for item in data]
    if not isinstance(data, list):
        raise ValueError("expected a list of labels, or an object that numbers them")
    labels: list[list[Text]] = [
        [tuple(map(as_text, item)) if isinstance(item, list) else as_text(item)] for item in data
    ]
    return LabelRows(labels, [], [], list(range(1, len(data) + 1)), unit="item"), shown
