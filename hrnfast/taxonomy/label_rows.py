"""A label file's rows with their labels still as text."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from hrnfast.taxonomy import columns
from hrnfast.taxonomy.draft import as_text
from hrnfast.taxonomy.lookup import SEPARATOR
from hrnfast.taxonomy.readers.headed import path_column
from hrnfast.taxonomy.readers.nested import load_json, read_coco_categories
from hrnfast.taxonomy.readers.options import Options
from hrnfast.taxonomy.readers.paths import SEVEN_RANKS, inat_paths, walk_folders
from hrnfast.taxonomy.table import TITLE_ROWS, Table, read_rows
from hrnfast.taxonomy.tree import Taxonomy

Text = str | tuple[str, ...]  # a bare name, or a path with "" for a missing rank


@dataclass
class LabelRows:
    labels: list[list[Text]]
    paths: list[Path]
    splits: list[str]
    lines: list[int]
    ranks: Sequence[str] = ()  # what the cells of a path stand for
    unit: str = "line"
    tree: Taxonomy | None = None  # one that the file itself declares

    def first_lines(self) -> dict[Text, int]:
        first: dict[Text, int] = {}
        for labels, line in zip(self.labels, self.lines):
            for label in labels:
                first.setdefault(label, line)
        return first

    def rank_of(self, label: Text) -> str | None:
        named = [] if isinstance(label, str) else [rank for rank, name in zip(self.ranks, label) if name]
        return named[-1] if named else None

    def match(self, label: Text, line: int, taxonomy: Taxonomy) -> int:
        try:
            return taxonomy.match(label, self.rank_of(label))
        except ValueError as error:
            raise ValueError(f"{self.unit} {line}: {error}") from None


def read_label_rows(path: Path, taxonomy: Taxonomy | None, ranks: Sequence[str] | None) -> LabelRows:
    if path.is_dir():
        return _read_folders(path, ranks)
    if path.suffix.lower() == ".json":
        return _read_coco(path, ranks)
    table = read_rows(path)
    header = table.find_header(ranks or ())
    if header is None and not any(cell.lower().endswith(columns.IMAGE_SUFFIXES) for cell in table.rows[-1]):
        header = next(
            (at for at, row in enumerate(table.rows[:TITLE_ROWS]) if columns.lists_labels(row)), None
        )
    table = table.without_title().under_header(0) if header is None else table.under_header(header)
    if any(heading.lower().endswith(columns.IMAGE_SUFFIXES) for heading in table.header):
        raise ValueError("the file needs a header, such as path,order,family,species")
    labels, ranks = read_cells(table, taxonomy, ranks)
    split = table.find(columns.SPLIT)
    splits = [cell.lower() for cell in table.column(split)] if split is not None else [""] * len(labels)
    paths = []
    if (image := columns.image_column(table)) is not None:
        for cell, line, own in zip(table.column(image), table.lines, labels):
            if own and not cell:
                raise ValueError(f"line {line} has a label but no {table.header[image]}")
        paths = image_paths(path, table, table.column(image))
    return LabelRows(labels, paths, splits, table.lines, ranks)


def image_paths(file: Path, table: Table, cells: Iterable[str]) -> list[Path]:
    """Paths start at the table's folder. Those that `predict` wrote may start at the working one instead."""
    names = [cell.replace("\\", "/") for cell in cells]
    elsewhere = columns.holds_answers(table) and not any((file.parent / name).is_file() for name in names)
    return [Path(name) if elsewhere else file.parent / name for name in names]


def read_cells(
    table: Table, taxonomy: Taxonomy | None, ranks: Sequence[str] | None
) -> tuple[list[list[Text]], Sequence[str]]:
    """Each row's labels, and the ranks if they come from rank columns."""
    if ranks is None and (declared := columns.declared_ranks(table)):
        labels: list[Text] = list(table.select(declared.values()))
        if taxonomy is not None and columns.holds_answers(table):  # a node with no rank has no column
            answers = table.select(map(table.require, ("rank", "lineage")))
            labels = [own if rank else lineage or own for own, (rank, lineage) in zip(labels, answers)]
        return [[label] if any(label) else [] for label in labels], list(declared)
    if ranks is None and taxonomy is not None and columns.key(taxonomy.ranks[-1]) in table.keys:
        ranks = [rank for rank in taxonomy.ranks if columns.key(rank) in table.keys]
        if len(ranks) == 1 and any(SEPARATOR in own for own in taxonomy.source_ids):
            return _learned_classes(table, table.require(ranks[0]), taxonomy), ()
    single = path_column(table) if ranks is None else None
    if single is None:
        found = columns.rank_columns(table, ranks)
        single = next(iter(found.values()))
        if len(found) > 1 or table.keys[single] not in (*columns.NAME, "class", "category"):
            return [[path] if any(path) else [] for path in table.select(found.values())], list(found)
    several = table.keys[single] == "labels"
    cells = table.column(single)
    parsed: dict[str, list[Text]] = {}
    for cell in set(cells):
        names = filter(None, map(str.strip, cell.split(";") if several else [cell]))
        parsed[cell] = [
            tuple(map(str.strip, name.split(SEPARATOR))) if SEPARATOR in name else name for name in names
        ]
    return [parsed[cell] for cell in cells], ()


def _learned_classes(table: Table, finest: int, taxonomy: Taxonomy) -> list[list[Text]]:
    """A learned tree lacks the ranks that told namesakes apart, so it knows those by their old paths."""
    names = table.column(finest)
    unknown = {name for name in set(names) if name and not taxonomy.find_all(name)}
    paths = table.select(columns.rank_columns(table).values() if unknown else [finest])
    return [[path if name in unknown else name] if name else [] for name, path in zip(names, paths)]


def _read_folders(root: Path, ranks: Sequence[str] | None) -> LabelRows:
    rows = LabelRows([], [], [], [], ranks or (), "image")
    folders = [entry for entry in walk_folders(root) if entry[3]]
    names = sorted({"/".join(parts) for _, parts, _, _ in folders if parts})
    spelt = dict(zip(names, inat_paths(names) or ()))
    rows.ranks = SEVEN_RANKS if spelt else rows.ranks
    for split, parts, folder, files in sorted(folders, key=lambda entry: entry[1]):
        label: Text = tuple(spelt.get("/".join(parts), parts))
        label = label[0] if len(label) == 1 else label
        for name in files:
            if name.lower().endswith(columns.IMAGE_SUFFIXES):
                rows.labels.append([label] if label else [])
                rows.paths.append(folder / name)
                rows.splits.append(split)
    rows.lines = list(range(1, len(rows.labels) + 1))
    return rows


def _read_coco(path: Path, ranks: Sequence[str] | None) -> LabelRows:
    data = load_json(path)
    try:
        draft, ids = read_coco_categories(data["categories"], Options(ranks=ranks))
        tree = Taxonomy.from_draft(draft)[0]
        label_of = {own: tree.path(node) for own, node in zip(ids, tree.classes.tolist())}
        labels: dict[str, list[Text]] = defaultdict(list)
        for annotation in data["annotations"]:
            if (category := as_text(annotation["category_id"])) not in label_of:
                raise ValueError(f"an annotation has the unknown category_id {category}")
            labels[as_text(annotation["image_id"])].append(label_of[category])
        images = [
            (labels[as_text(image["id"])], path.parent / image["file_name"]) for image in data["images"]
        ]
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"a COCO file needs images, annotations and categories, but: {error!r}") from None
    numbers = list(range(1, len(images) + 1))
    found, files = [own for own, _ in images], [file for _, file in images]
    return LabelRows(found, files, [""] * len(images), numbers, (), "image", tree)
