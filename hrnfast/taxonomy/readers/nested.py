"""JSON: a saved taxonomy, lists of paths, records that name their parent, or nested objects."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hrnfast.taxonomy import columns
from hrnfast.taxonomy.draft import Draft, as_text
from hrnfast.taxonomy.links import read_edges, read_records, set_ranks
from hrnfast.taxonomy.readers.headed import read_headed, read_lineages
from hrnfast.taxonomy.readers.options import Options
from hrnfast.taxonomy.readers.paths import SEVEN_RANKS, read_path_lines
from hrnfast.taxonomy.stored import FORMAT
from hrnfast.taxonomy.table import Table, open_text
from hrnfast.taxonomy.tree import Taxonomy

# Open Images also nests "Part" lists, but a wheel is no kind of car.
_CHILDREN = ("children", "subcategory", "subcategories", "categories", "nodes", "items", "taxa")


def load_json(path: Path) -> Any:
    with open_text(path) as stream:
        return json.load(stream)


def read_json(path: Path, options: Options) -> Draft | Taxonomy:
    data = load_json(path)
    if not data or not isinstance(data, dict | list):
        raise ValueError("the JSON holds no tree")
    if isinstance(data, dict) and data.get("format") == FORMAT:
        try:
            return Taxonomy.from_dict(data)
        except TypeError as error:
            raise ValueError(f"the saved taxonomy is damaged: {error}") from None
    if isinstance(data, list) and not all(isinstance(item, dict) for item in data):
        return _read_list(data, options)
    if isinstance(data, dict) and "categories" in data and _is_flat(data["categories"], options):
        return read_coco_categories(data["categories"], options)[0]
    # A root that holds its children by name needs no parent fields, even if it has them.
    nested = isinstance(data, dict) and _is_node(data) and isinstance(data.get("children"), list)
    if not nested and (records := list(_with_parents(data, options))):
        return read_headed(Table.from_records(records), options)
    if isinstance(data, list) and _is_flat(data, options):
        return read_headed(Table.from_records(data), options)
    if isinstance(data, dict) and not _member(data, (*columns.NAME, *columns.ID)):
        lists = [value for value in data.values() if isinstance(value, list)]
        if len(lists) != 1 or not all(isinstance(item, dict) and _is_node(item) for item in lists[0]):
            return _read_mapping(data, options)
        data = lists[0]  # an envelope around the top-level nodes
    return _read_nested(data if isinstance(data, list) else [data], options)


def read_coco_categories(categories: list[dict[str, Any]], options: Options) -> tuple[Draft, list[str]]:
    """The tree of a COCO file, with a class for each category in order of id, and those ids."""
    if all(isinstance(category.get("id"), int) for category in categories):
        categories = sorted(categories, key=lambda category: category["id"])
    table = Table.from_records(categories)
    ranks = [rank for rank in columns.LINNAEAN if rank in table.keys]
    if len(ranks) < 2:
        ranks = [rank for rank in ("supercategory", "name") if rank in table.keys]
    draft, ends = read_lineages(table, Options(ranks=options.ranks or ranks or None))
    draft.classes = ends
    names = table.column(at) if (at := table.find(columns.NAME)) is not None else [""] * len(categories)
    draft.hang_unranked(names, table.lines)
    shown = table.column(at) if (at := table.find(columns.DISPLAY)) is not None else names
    ids = [as_text(category.get("id")) for category in categories]
    draft.source_ids, draft.display_names = draft.spread(ends, ids), draft.spread(ends, shown)
    return draft, ids


def _read_list(items: list[Any], options: Options) -> Draft:
    numbers = range(1, len(items) + 1)
    if all(isinstance(item, str) for item in items):
        return read_path_lines(items, numbers, options.ranks, "item")
    for number, item in zip(numbers, items):
        if not isinstance(item, list) or not item:
            raise ValueError(f"item {number} is not a list of names")
    draft = Draft(ranks=options.ranks or (), unit="item")
    if all(isinstance(item[0], list) for item in items):  # BioCLIP: [[ranks], common name], in column order
        draft.ranks = draft.ranks or SEVEN_RANKS
        shown = [as_text(item[1]) if len(item) > 1 else "" for item in items]
        draft.classes = draft.add_paths((list(map(as_text, item[0])) for item in items), numbers)
        draft.hang_unranked(shown, numbers)
        draft.display_names = draft.spread(draft.classes, shown)
        return draft
    rows = [list(map(as_text, item)) for item in items]
    pairs = all(len(row) == 2 for row in rows)
    if pairs and options.format == "edges":
        return read_edges(rows, numbers, options.multiple_parents, "item")
    if pairs and options.format is None and {row[0] for row in rows} & {row[1] for row in rows}:
        raise ValueError("two readings fit these pairs: pass format='edges' or format='paths' (--format)")
    draft.add_paths(rows, numbers)
    return draft


def _member(item: dict[str, Any], words: tuple[str, ...]) -> str:
    """The text of the first of these members that is a plain value."""
    plain = {columns.key(name): value for name, value in item.items() if not isinstance(value, list | dict)}
    return next((text for word in words if (text := as_text(plain.get(word)))), "")


def _children(item: dict[str, Any]) -> list[Any]:
    lists = (
        value for name, value in item.items() if isinstance(value, list) and columns.key(name) in _CHILDREN
    )
    return [child for value in lists for child in value]


def _is_node(item: dict[str, Any]) -> bool:
    return bool(_member(item, (*columns.NAME, *columns.ID)))


def _names_parent(item: dict[str, Any], options: Options) -> bool:
    return any(
        (columns.is_parent(name) or name == options.parent) and not isinstance(value, list | dict)
        for name, value in item.items()
    )


def _is_flat(items: Any, options: Options) -> bool:
    return (
        isinstance(items, list)
        and bool(items)
        and all(
            isinstance(item, dict) and not _children(item) and not _names_parent(item, options)
            for item in items
        )
    )


def _with_parents(data: Any, options: Options) -> Iterator[dict[str, Any]]:
    """The records of every list in which some record names its parent, however deep the list lies."""
    if isinstance(data, list):
        records = [item for item in data if isinstance(item, dict)]
        linked = any(_names_parent(item, options) for item in records)
        for item in records:
            if linked:
                yield item
            yield from _with_parents(_children(item) if linked else item, options)
    elif isinstance(data, dict):
        for value in data.values():
            yield from _with_parents(value, options)


def _read_nested(roots: list[Any], options: Options) -> Draft:
    """Objects that hold their children. An id is an identity; a name alone is not."""
    rows: list[tuple[str, str, str, str, str, str]] = []
    stack = [(root, "") for root in reversed(roots)]
    while stack:
        item, parent = stack.pop()
        item = item if isinstance(item, dict) else {"name": item}
        source = _member(item, columns.ID)
        name = _member(item, columns.NAME) or source
        if not name:
            raise ValueError(f"object {len(rows) + 1} has no name or id, only {', '.join(item)}")
        own = source or f"object {len(rows)}"
        rows.append(
            (own, parent, name, source, _member(item, columns.RANK).lower(), _member(item, columns.DISPLAY))
        )
        stack += [(child, own) for child in reversed(_children(item))]
    ids, parents, names, sources, ranks, shown = zip(*rows)
    if len(rows) == 1:
        raise ValueError(f"{names[0]!r} has no children under any of the keys {', '.join(_CHILDREN)}")
    draft, nodes = read_records(
        ids, parents, range(1, len(rows) + 1), options.multiple_parents, "object", names
    )
    draft.source_ids, draft.display_names = draft.spread(nodes, sources), draft.spread(nodes, shown)
    set_ranks(draft, draft.spread(nodes, ranks))
    return draft


def _read_mapping(data: dict[str, Any], options: Options) -> Draft:
    """Names as keys: {"A": {"B": ["c", "d"]}}, or each parent with the list of its children."""
    if all(name.isdecimal() for name in data) and not any(isinstance(value, dict) for value in data.values()):
        raise ValueError(
            "this numbers a model's classes and holds no tree: use it with --classes or read_classes"
        )
    if all(
        isinstance(value, list) and all(isinstance(name, str) for name in value) for value in data.values()
    ):
        edges = [(parent, child) for parent, children in data.items() for child in children or [""]]
        if options.format != "paths" and any(child in data and child != parent for parent, child in edges):
            return read_edges(edges, range(1, len(edges) + 1), options.multiple_parents, "item")
    found = list(_key_paths(data, ()))
    draft = Draft(ranks=options.ranks or (), unit="item")
    draft.add_paths(found, range(len(found)))
    return draft


def _key_paths(below: Any, above: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    yield above
    if isinstance(below, dict):
        for name, value in below.items():
            yield from _key_paths(value, (*above, as_text(name)))
    elif isinstance(below, list):
        for item in below:
            yield from _key_paths(item if isinstance(item, dict | list) else {item: None}, above)
    elif as_text(below):
        raise ValueError(f"{above[-1]!r} holds the value {below!r}, where its children were expected")
