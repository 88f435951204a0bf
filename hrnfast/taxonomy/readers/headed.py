"""Tables with a header: rank columns, a column of paths, or a column that names the parent."""

from dataclasses import replace

from hrnfast.taxonomy import columns
from hrnfast.taxonomy.draft import Draft, as_whole, plain_ids
from hrnfast.taxonomy.links import read_edges, read_records, set_ranks
from hrnfast.taxonomy.lookup import SEPARATOR
from hrnfast.taxonomy.readers.options import Options
from hrnfast.taxonomy.readers.paths import mostly_arrows, split_paths
from hrnfast.taxonomy.table import Table

PARENT_OPTION = "name the column that holds the parent with parent= (--parent)"
_MOST_LINK_COLUMNS = 64  # every pair of columns is tried
# iNaturalist's numbers for ranks.
_RANK_LEVELS: dict[float, str] = {
    70: "kingdom", 60: "phylum", 57: "subphylum", 53: "superclass", 50: "class", 47: "subclass",
    45: "infraclass", 43: "superorder", 40: "order", 37: "suborder", 35: "infraorder", 33: "superfamily",
    30: "family", 27: "subfamily", 25: "tribe", 24: "subtribe", 20: "genus", 15: "subgenus",
    10: "species", 5: "subspecies",
}  # fmt: skip


def read_headed(table: Table, options: Options) -> Draft:
    if options.format is None and columns.declared_ranks(table):
        options = replace(options, format="ranks")
    parent = _parent_column(table, options)
    if parent is not None:
        return _read_links(table, parent, options)
    if options.format is None and options.ranks is None and _may_be_edges(table):
        raise ValueError(
            f"two readings fit: names stand under both {table.header[0]!r} and {table.header[1]!r}. "
            "Pass format='ranks' or format='edges' (--format)"
        )
    draft, ends = read_lineages(table, options)
    _add_columns(draft, table, ends)
    return draft


def read_lineages(table: Table, options: Options) -> tuple[Draft, list[int]]:
    """A table in which each row spells a whole path. Returns the node of each row as well."""
    draft = Draft(unit=table.unit)
    spelt = path_column(table) if options.format != "ranks" else None
    if spelt is None and options.format == "paths":
        spelt = table.find(columns.IMAGE) or 0
    if spelt is not None:
        draft.ranks = options.ranks or ()
        ends, ranks = draft.add_paths(split_paths(table.column(spelt)), table.lines), {}
    else:
        ranks = columns.rank_columns(table, options.ranks)
        draft.ranks = list(ranks)
        ends = draft.add_paths(table.select(ranks.values()), table.lines)

    # An id column belongs to the rank that it is named after, or else to the row.
    own = table.find((*columns.ID, "folder")) if table.find(columns.IMAGE) in (None, spelt) else None
    draft.source_ids = draft.spread(ends, plain_ids(table.column(own)) if own is not None else ())
    twins = (table.find([columns.key(rank) + "id"]) for rank in ranks)
    ids = {rank: plain_ids(table.column(at)) for rank, at in enumerate(twins) if at is not None}
    for row, node in enumerate(ends if ids else ()):
        while node >= 0:
            if draft.rank_of[node] in ids and not draft.source_ids[node]:
                draft.source_ids[node] = ids[draft.rank_of[node]][row]
            node = draft.parents[node]
    return draft, ends


def path_column(table: Table) -> int | None:
    """The column whose cells read "A > B > C", unless Linnaean columns spell the same out."""
    if sum(word in columns.LINNAEAN for word in table.keys) > 1:
        return None
    if len(table.header) == 1 and any(SEPARATOR in row[0] for row in table.rows):
        return 0
    sample = table.take(range(min(len(table.rows), 500)))
    return next((at for at in range(len(table.header)) if mostly_arrows(sample.column(at))), None)


def _parent_column(table: Table, options: Options) -> int | None:
    if options.parent is not None:
        return table.require(str(options.parent))
    if options.format in ("ranks", "paths") or (
        options.format is None
        and options.ranks
        and all(columns.key(rank) in table.keys for rank in options.ranks)
    ):
        return None
    found = [at for at, heading in enumerate(table.header) if columns.is_parent(heading)]
    if len(found) > 1:
        found = [at for at in found if table.keys[at].endswith("id")] or found
    if len(found) > 1:
        raise ValueError(
            f"{' and '.join(table.header[at] for at in found)} could each be the parent: {PARENT_OPTION}"
        )
    if found:
        return found[0]
    linked = "ancestry" in table.keys or (len(table.keys) == 2 and table.find(columns.CHILD) is not None)
    if linked and (named := table.find(columns.PARENT)) is not None:
        return named
    if options.format == "edges":
        return 0
    if options.format is not None or _refers_to_rows(table):
        raise ValueError(
            f"cannot tell how the columns {', '.join(table.header)} form a tree: {PARENT_OPTION}"
        )
    return None


def _may_be_edges(table: Table) -> bool:
    """Whether two columns such as category,subcategory link up into longer paths."""
    if len(table.keys) != 2 or any(word in columns.LINNAEAN for word in table.keys):
        return False
    namesakes = {coarse for coarse, fine in table.rows if coarse == fine}
    return bool(set(table.column(0)) & set(table.column(1)) - namesakes - {""})


def _refers_to_rows(table: Table) -> bool:
    """Whether some column looks like references to other rows, under a heading that does not say so."""
    telling = {*columns.LINNAEAN, *columns.OTHER_RANKS, *columns.IMAGE, "level1"}
    if telling.intersection(table.keys) or len(table.keys) > _MOST_LINK_COLUMNS:
        return False
    cells = [table.column(at) for at, word in enumerate(table.keys) if word and word not in columns.COLUMN]
    return any(
        2 * sum(cell in known and cell != own for cell, own in zip(other, ids) if cell) >= len(ids) > 1
        for ids in cells
        if len(known := set(ids)) == len(ids)
        for other in cells
        if other is not ids and ("" in other or not set(other) <= known)  # a top level must exist
    )


def _read_links(table: Table, parent: int, options: Options) -> Draft:
    own = _id_column(table, parent)
    is_id = table.keys[own] in columns.ID or options.format == "ids"
    if (accepted := table.find(["acceptednameusageid"])) is not None:  # synonyms are no nodes
        pairs = enumerate(table.select([accepted, own]))
        table = table.take(at for at, (cell, key) in pairs if as_whole(cell) in ("", as_whole(key)))
    ids = plain_ids(table.column(own)) if is_id else table.column(own)
    if table.keys[parent] == "ancestry":
        table, ids = _with_ancestors(table, ids, parent)
    # Where a parent is missing, pandas writes that column alone as floats.
    known = set(ids)
    above = [cell if cell in known else as_whole(cell) for cell in table.column(parent)]
    if options.format == "edges" or not (is_id or (len(table.keys) > 2 and set(above) - {""} <= known)):
        return read_edges(zip(above, ids), table.lines, options.multiple_parents, table.unit)

    name = table.find(columns.NAME)
    names = table.column(name) if name is not None else ()
    draft, nodes = read_records(ids, above, table.lines, options.multiple_parents, table.unit, names)
    if (source := table.find(["sourceid"])) is not None:
        draft.source_ids = draft.spread(nodes, plain_ids(table.column(source)))
    if table.keys == [*map(columns.key, columns.IDS_HEADER)]:  # from `save`: "Top" and "clade" are meant
        set_ranks(draft, draft.spread(nodes, table.column(table.require("rank"))), unranked=[""])
    elif (rank := table.find(columns.RANK)) is not None:
        set_ranks(draft, draft.spread(nodes, (cell.lower().rstrip(".") for cell in table.column(rank))))
    elif (rank := table.find(["ranklevel"])) is not None:
        set_ranks(draft, draft.spread(nodes, map(_rank_at_level, table.column(rank))))
    _add_columns(draft, table, nodes)
    return draft


def _rank_at_level(cell: str) -> str:
    if not cell:
        return ""
    try:
        level = float(cell.replace(",", "."))
    except ValueError:
        raise ValueError(f"rank_level must be a number, not {cell!r}") from None
    return _RANK_LEVELS.get(level, f"level {level:g}")


def _id_column(table: Table, parent: int) -> int:
    """The column that the parent column refers to."""
    twin = table.keys[parent].removeprefix("parent")
    named = (table.find([word]) for word in (twin, *columns.ID, *columns.CHILD, *columns.NAME) if word)
    others = [at for at, word in enumerate(table.keys) if at != parent and word]
    candidates = [at for at in named if at is not None and at != parent] or others
    if not candidates:
        raise ValueError(f"beside {table.header[parent]!r}, a column must name the node itself")
    if len(set(candidates)) == 1:
        return candidates[0]
    parents = {form for cell in set(table.column(parent)) - {""} for form in (cell, as_whole(cell))}
    return max(
        dict.fromkeys(candidates), key=lambda at: len(parents.intersection(plain_ids(table.column(at))))
    )


def _with_ancestors(table: Table, ids: list[str], ancestry: int) -> tuple[Table, list[str]]:
    """Cut each "1/2/3" down to the parent, and add a row for every ancestor that has none. With their ids."""
    known, cut, all_ids = set(ids), table.take(()), []
    for row, own, line in zip(table.rows, ids, table.lines):
        chain, cells = row[ancestry].split("/"), list(row)
        while True:
            parent = chain.pop() if chain else ""
            cells[ancestry] = parent = parent if parent in known else as_whole(parent)
            cut.rows.append(tuple(cells))
            cut.lines.append(line)
            all_ids.append(own)
            if not parent or parent in known:
                break
            known.add(parent)
            own, cells = parent, [""] * len(row)
    return cut, all_ids


def _add_columns(draft: Draft, table: Table, nodes: list[int]) -> None:
    """Keep the display names and the model's column order, where the table has them."""
    if (display := table.find(columns.DISPLAY)) is not None:
        draft.display_names = draft.spread(nodes, table.column(display))
    order = table.find(columns.COLUMN)
    if order is None or (table.keys[order] == "classid" and "class" in table.keys):
        return
    try:
        draft.classes = _class_order(table, order, nodes)
    except ValueError:
        if table.keys[order] != "classid":  # that heading is also used for ids that are no positions
            raise


def _class_order(table: Table, order: int, nodes: list[int]) -> list[int] | None:
    owners: dict[int, int] = {}
    heading = table.header[order]
    for cell, node, line in zip(table.column(order), nodes, table.lines):
        for number in cell.split():
            if node < 0 or not (number := as_whole(number)).isdecimal():
                raise ValueError(
                    f"{table.unit} {line}: {heading} must be a taxon's column number, not {cell!r}"
                )
            if owners.setdefault(int(number), node) != node:
                raise ValueError(f"{table.unit} {line}: {heading} {number} already belongs to another taxon")
    first = 0 if 0 in owners else 1
    if missing := set(range(first, first + len(owners))) - set(owners):
        raise ValueError(f"{heading} runs up to {max(owners)}, but no row has {min(missing)}")
    return [owners[number] for number in sorted(owners)] or None
