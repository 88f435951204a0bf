"""Text files: find the header or, without one, tell the layout from the cells."""

import re
from itertools import takewhile
from pathlib import Path

from hrnfast.taxonomy import columns
from hrnfast.taxonomy.draft import Draft, plain_ids
from hrnfast.taxonomy.links import SeveralParents, read_edges, read_records
from hrnfast.taxonomy.readers.headed import PARENT_OPTION, read_headed
from hrnfast.taxonomy.readers.options import Options
from hrnfast.taxonomy.readers.paths import SEVEN_RANKS, inat_paths, mostly_arrows, read_path_lines
from hrnfast.taxonomy.readers.titles import title_length
from hrnfast.taxonomy.table import TITLE_ROWS, Table, open_text, read_rows

UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_NUMBER = re.compile(r"-?\d+(\.0)?")


def read_text(path: Path, options: Options) -> Draft:
    table = read_rows(path)
    numbered = str(options.parent).isdecimal()
    header = table.find_header([options.parent] if options.parent and not numbered else options.ranks or ())
    if header is not None and options.format != "children":
        if numbered:
            raise ValueError(f"the file has a header, so {PARENT_OPTION}")
        return read_headed(table.under_header(header), options)
    if options.format in (None, "paths") and mostly_arrows([" ".join(row) for row in table.rows[:500]]):
        return _read_lines(read_rows(path, "\t"), options)  # a comma in such a line is part of a name
    if options.format == "ranks":
        return read_headed(table.without_title().under_header(0), options)
    if options.format is None and options.parent is None and table.width >= 6:
        middle = table.rows[len(table.rows) // 2]
        if any(map(UUID.fullmatch, middle)):
            return _read_speciesnet(table.without_title(), middle)
    if any(len(row) > 1 for row in table.rows):
        return _read_bare(table, path, options)

    texts = table.column(0)
    if (
        options.format == "paths"
        or inat_paths(texts[-1:])
        or 2 * sum("/" in text for text in texts) >= len(texts)
    ):
        return _read_lines(table, options)
    words = Table([tuple(text.split()) for text in texts], table.lines)
    if options.format is None and (darknet := _darknet_rows(words)):
        return _read_darknet(darknet, path)
    if options.format != "children":  # pairs, perhaps below comments or a sentence
        titles = takewhile(lambda row: len(row) > 2 or row[0].startswith("#"), words.rows[:-1][:TITLE_ROWS])
        words = words.below(len(list(titles)))
    if options.format is None and (words.width != 2 or any(len(row) != 2 for row in words.rows[:200])):
        raise ValueError(
            "this is a list of names with no tree in it. Use it as a model's classes (with_classes, "
            "--classes), or pass format='paths' (--format paths) for a taxonomy of one level"
        )
    header = words.find_header()
    return (
        _read_bare(words, path, options)
        if header is None
        else read_headed(words.under_header(header), options)
    )


def _read_lines(table: Table, options: Options) -> Draft:
    # A spreadsheet pads its one column with the delimiter.
    table.rows = [("\t".join(row).strip(",;"),) for row in table.rows]
    table = table.take(at for at, row in enumerate(table.rows) if row[0])
    table, titled = _without_comments(table)
    return read_path_lines(table.column(0), table.lines, options.ranks, "line", titled)


def _without_comments(table: Table) -> tuple[Table, bool]:
    """The other rows, and whether they may start with a title: what follows a comment is data."""
    top = next((at for at, row in enumerate(table.rows) if not row[0].startswith("#")), len(table.rows))
    rest = table.take(at for at in range(top, len(table.rows)) if not table.rows[at][0].startswith("# "))
    if not rest.rows:
        raise ValueError("the file holds only comments")
    return rest, top == 0


def _read_bare(whole: Table, path: Path, options: Options) -> Draft:
    """Rows of cells under no header that we know."""
    table, layout = whole.without_title(), options.format
    rows, widest = table.rows, max(map(len, table.rows))
    if layout is None and (darknet := _darknet_rows(whole)):
        return _read_darknet(darknet, path)
    if (
        layout is None
        and options.parent is None
        and columns.names_ranks(rows[0])
        and not table.recurs(rows[0][0])
    ):
        return read_headed(table.under_header(0), options)
    if layout == "ids" or (options.parent is not None and widest > 2):
        return _read_numbered(table, widest, options)
    if layout == "edges" or (layout is None and table.width <= 2 and widest == 2):
        return _read_pairs(table, options)
    if layout is None and all(len(row) == widest and _NUMBER.fullmatch(row[0]) for row in rows):
        raise ValueError(f"the rows start with numbers and have no header: {PARENT_OPTION}, counting from 1")
    if layout is None and not options.ranks and columns.run_upward(table):
        raise ValueError(
            "the columns seem to run from fine to coarse. Add a header and, unless it has the Linnaean "
            f"ranks, {columns.RANKS_OPTION}. If the rows do start at the top, "
            "pass format='paths' (--format paths)"
        )
    if layout is None and not rows[0][0]:  # the heading of pandas's index
        return read_headed(table.under_header(0), options)

    heads = [row[0] for row in dict.fromkeys(rows)]
    members = {name for row in rows for name in row[1:] if name != row[0]}
    if layout == "children" or (layout is None and len(set(heads)) == len(heads) and members & set(heads)):
        edges = [(row[0], name) for row in rows for name in row[1:] or [""]]
        lines = [line for row, line in zip(rows, table.lines) for _ in row[1:] or [""]]
        return read_edges(edges, lines, options.multiple_parents, "line")
    inner = {row[1] for row in rows if len(row) > 1 and row[1] != row[0]} & set(heads)
    if layout is None and not options.ranks and 2 * len(inner) >= len(set(heads)):
        raise ValueError(
            f"two readings fit: {min(inner)!r} stands in both of the first two columns, so the rows may be "
            "edges with a note each. If so, add a header such as parent,child,note; if they are paths, "
            "pass format='paths' (--format paths)"
        )
    if layout == "paths" or options.ranks or table.recurs(rows[0][0]) or len(rows[0]) < widest:
        table, titled = _without_comments(whole)  # here a lone name may be a top-level leaf
        table = table.below(title_length(table.rows, table.lines) if titled else 0)
        draft = Draft(ranks=options.ranks or ())
        draft.add_paths(table.rows, table.lines)
        return draft
    if not columns.stands_out(table):
        raise ValueError(
            f"two readings fit: line {table.lines[0]} may be a header over the ranks, or the first path. "
            "Pass format='ranks' or format='paths' (--format)"
        )
    return read_headed(table.under_header(0), options)


def _read_pairs(table: Table, options: Options) -> Draft:
    if options.parent is not None and str(options.parent) not in ("1", "2"):
        raise ValueError(f"there is no column {options.parent!r}; without a header, parent is 1 or 2")
    for row, line in zip(table.rows, table.lines):
        if len(row) > 2:
            raise ValueError(f"line {line} has {len(row)} cells, but an edge has two")
    pairs = [(row[0], row[1] if len(row) > 1 else "") for row in table.rows]
    flipped = [(child, parent) for parent, child in pairs] if options.parent is not None else []
    if options.format is None and options.parent is None and not any(map(table.recurs, table.rows[0])):
        raise ValueError(
            f"two readings fit: line {table.lines[0]} may be a header over two ranks, or the first of a list "
            "of parent,child edges. Pass format='ranks' or format='edges' (--format). "
            f"If it is a header over edges, {PARENT_OPTION}"
        )
    try:
        return read_edges(
            flipped if str(options.parent) == "2" else pairs, table.lines, options.multiple_parents, "line"
        )
    except SeveralParents as error:
        hints = [str(error)]
        if options.parent is None and len(dict(pairs)) == len(set(pairs)):
            hints.append("If the parent stands second, pass parent='2' (--parent 2)")
        if options.format is None and not dict(pairs).keys() & {child for _, child in pairs}:
            hints.append("If the columns are two ranks, pass format='paths' (--format paths)")
        raise ValueError(". ".join(hints)) from None


def _read_numbered(table: Table, width: int, options: Options) -> Draft:
    """Id, parent and name without a header: the id is the first column that is not the parent."""
    parent = int(options.parent) - 1 if str(options.parent).isdecimal() else -1  # type: ignore[arg-type]
    if not 0 <= parent < width:
        raise ValueError(f"there is no header: {PARENT_OPTION}, counting from 1")
    header = ["id", "name", *(f"cell{at}" for at in range(width))][: width - 1]
    header.insert(parent, "parent_id")
    return read_headed(table.with_header(header), Options(multiple_parents=options.multiple_parents))


def _read_speciesnet(table: Table, sample: tuple[str, ...]) -> Draft:
    """uuid;class;order;family;genus;epithet;common name, or all in reverse. One line a model column."""
    header = ["id", *SEVEN_RANKS[2:], "common name"]
    if not UUID.fullmatch(sample[0]):
        table.rows = [row[::-1] for row in table.rows]
    for row, line in zip(table.rows, table.lines):
        if len(row) > len(header) or any(map(UUID.fullmatch, row[1:])):
            raise ValueError(
                f"line {line} has {len(row)} cells that do not read as SpeciesNet's {';'.join(header)}. "
                "Put them in that order, or add a header that names them"
            )
    table = table.with_header(header).distinct()  # two columns for one taxon have two ids
    draft = Draft(ranks=SEVEN_RANKS[2:])
    draft.classes = draft.add_paths(table.select(range(1, 6)), table.lines)
    draft.hang_unranked(table.column(6), table.lines)
    draft.source_ids, draft.display_names = (draft.spread(draft.classes, table.column(at)) for at in (0, 6))
    return draft


def _darknet_rows(table: Table) -> Table | None:
    """The rows from the first top-level one on, if each is a name and a number."""
    for at, row in enumerate(table.rows[:4]):
        if len(row) == 2 and _NUMBER.fullmatch(row[1]):
            numbered = all(len(row) == 2 and _NUMBER.fullmatch(row[1]) for row in table.rows[at:])
            if numbered and float(row[1]) == -1 and not _NUMBER.fullmatch(row[0]):
                return table.below(at).distinct()
            break
    return None


def _read_darknet(table: Table, path: Path) -> Draft:
    """A name and its parent's position. Every node is a model column."""
    ids = [str(at) for at in range(len(table.rows))]
    draft, nodes = read_records(ids, plain_ids(table.column(1)), table.lines, None, "line", table.column(0))
    draft.classes, draft.source_ids = nodes, []
    if (beside := path.with_suffix(".names")).exists():
        with open_text(beside) as stream:
            draft.display_names = [name for line in stream if (name := line.strip())]
        if len(draft.display_names) != len(nodes):
            raise ValueError(f"{beside.name} has {len(draft.display_names)} names for {len(nodes)} nodes")
    return draft
