"""Short files that name nodes: a model's classes, and clades to allow."""

import os
import re
from pathlib import Path
from typing import Any

from torch import Tensor

from hrnfast.taxonomy import columns
from hrnfast.taxonomy.draft import as_text, as_whole
from hrnfast.taxonomy.label_rows import LabelRows, Text, read_cells
from hrnfast.taxonomy.readers.nested import load_json
from hrnfast.taxonomy.readers.text import UUID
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
    return (taxonomy.with_display_names(dict(zip(nodes, shown))) if shown else taxonomy).with_classes(nodes)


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
            table = _in_order(table.distinct(), order)
        labels, ranks = read_cells(table, taxonomy, None)
        return LabelRows(labels, [], [], table.lines, ranks)

    if any(len(row) > 1 for row in table.rows):  # with no header, a comma is part of a name
        table = read_rows(path, "\t")
    table, rows = _without_numbers(table, taxonomy), LabelRows([], [], [], [])
    for (text, *_), line in zip(table.rows, table.lines):
        if _is_node(text, taxonomy):
            rows.labels.append([text])
        elif text.startswith("#") or not (text := text.rstrip(",;")):  # a spreadsheet pads with these
            continue
        else:
            rows.labels.append([_label_in(text, taxonomy)])
        rows.lines.append(line)
    return rows


def _label_in(text: str, taxonomy: Taxonomy) -> Text:
    """What names the class in a line that starts with an id: "n01440764 tench", or one of SpeciesNet's."""
    own = text.replace(";", " ").partition(" ")[0]
    if not own.isdecimal() and any(map(str.isdigit, own)) and " > " not in text and _is_node(own, taxonomy):
        return own
    if UUID.fullmatch(own) and (names := text.split(";")[1:]):  # a taxon's second column has an id of its own
        return tuple(names[:5]) if any(names[:5]) else names[-1]
    return text


def _in_order(table: Table, order: int) -> Table:
    """The rows sorted by their column numbers, which pandas and spreadsheets may write as 3.0."""
    numbers = [as_whole(cell) for cell in table.column(order)]
    if table.keys[order] == "classid" and not any(map(str.isdecimal, numbers)):
        return table  # that heading is also used for ids such as n01440764
    for number, line in zip(numbers, table.lines):
        if not number.isdecimal():
            raise ValueError(f"line {line}: {table.header[order]} must be a column's number, not {number!r}")
    places = list(map(int, numbers))
    if places != sorted(set(places)) and not _is_numbering(places):
        raise ValueError(
            f"{table.header[order]} has gaps or repeats, so it may not be the column's number: number the "
            "rows from 0, or remove that column to take them in the order of the file"
        )
    return table.take(sorted(range(len(places)), key=places.__getitem__))


def _is_numbering(numbers: list[int]) -> bool:
    return sorted(numbers) in ([*range(len(numbers))], [*range(1, len(numbers) + 1)])


def _without_numbers(table: Table, taxonomy: Taxonomy) -> Table:
    """The labels of a list that numbers them, as in "0 magpie". The numbers must not pass for source ids."""
    texts = ["\t".join(row) for row in table.rows]
    found = [match for text in texts if (match := _NUMBERED.fullmatch(text))]
    if len(found) < len(texts) or not _is_numbering([int(match[1]) for match in found]):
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
        count = len(data)
        if all(isinstance(value, int) for value in data.values()):
            data = {str(column): name for name, column in data.items()}
        if set(data) != set(map(str, range(count))):
            raise ValueError(f"the classes must be numbered from 0 to {count - 1}, each number once")
        data = [data[str(column)] for column in range(len(data))]
        if all(isinstance(item, list) and len(item) == 2 for item in data):
            data, shown = [item[0] for item in data], [as_text(item[1]) for item in data]
    if not isinstance(data, list):
        raise ValueError("expected a list of labels, or an object that numbers them")
    labels: list[list[Text]] = [
        [tuple(map(as_text, item)) if isinstance(item, list) else as_text(item)] for item in data
    ]
    return LabelRows(labels, [], [], list(range(1, len(data) + 1)), unit="item"), shown
