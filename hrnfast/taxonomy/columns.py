"""What a column holds, judged by its heading and, where that says nothing, by its cells."""

from __future__ import annotations

import re
from collections.abc import Sequence, Sized
from itertools import pairwise
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hrnfast.taxonomy.table import Table


def _words(text: str) -> tuple[str, ...]:
    return tuple(text.split())


# Headings as `key` spells them. Within a group, the earlier one is preferred.
LINNAEAN = _words("""domain superkingdom kingdom subkingdom phylum subphylum superclass class subclass
    infraclass superorder order suborder infraorder parvorder superfamily family subfamily tribe subtribe
    genus subgenus species subspecies variety form""")
OTHER_RANKS = _words("""supercategory category subcategory department division group subgroup type subtype
    manufacturer make brand model variant product coarse medium fine breed""")
ID = _words("id taxonid taxid nodeid categoryid labelname wnid uuid gid code key")
NAME = _words("name canonicalname scientificname taxonname categoryname title label labels taxon")
PARENT = _words("parent ancestry hypernym from source")
CHILD = _words("child childid childname node hyponym to target")
RANK = _words("rank taxonrank")
DISPLAY = _words("displayname commonname vernacularname preferredcommonname common")
COLUMN = _words("leafclassid column classindex classidx labelindex classid")
IMAGE = _words("path filepath filename file imagepath image img photo")
SPLIT = _words("split subset set partition")
NOTES = _words("""index idx note notes comment comments description url date datetime time timestamp location
    lat latitude lon lng longitude country width height count score confidence license author photographer
    observer remark remarks fold imagedirname""")

_KNOWN = {
    *LINNAEAN,
    *OTHER_RANKS,
    *ID,
    *NAME,
    *PARENT,
    *CHILD,
    *RANK,
    *DISPLAY,
    *COLUMN,
    *IMAGE,
    *SPLIT,
    "index",
}
_NOT_RANKS = {*ID, *DISPLAY, *COLUMN, *IMAGE, *SPLIT, *NOTES, ""}
_LEVEL = re.compile(r"(level|category)\d+")
# Too common as names to find a header by, but they confirm one.
_PERHAPS_LEVEL = re.compile(r"top|mid|middle|low|bottom|leaf|kind|item|(l|lvl|cat|tier|rank)\d+")
# The ranks of other languages. Some are English names too, so one alone says nothing.
_FOREIGN_RANK = re.compile(
    r"(unter|über|ober|haupt|sous|sub|sotto|onder)?(reich|stamm|klasse|ordnung|familie|gattung|art|règne"
    r"|embranchement|classe|ordre|famille|genre|espèce|reino|filo|clase|orden|ordem|fam[ií]lia|g[éê]nero"
    r"|esp[eé]cie|regno|ordine|famiglia|genere|specie|rijk|orde|geslacht|soort|artikel|produ[ik]t|produc?to)"
    r"|\w*(gruppe|groupe|grupo|gruppo|groep|kategorie|cat[eé]gor[ií][ae])|[界门門纲綱目科属屬种種]|[大中小][类類]"
)
_ALIASES = {"specificepithet": "species", "speciesepithet": "species", "infraspecificepithet": "subspecies"}
IMAGE_SUFFIXES = _words(".jpg .jpeg .jfif .png .bmp .gif .tif .tiff .webp .ppm .pgm .avif .heic .heif")
RANK_MARK = "rank:"  # in front of a heading, it says that the column is a rank
_MARKED = re.compile(rf"{RANK_MARK}\s*(.+)", re.IGNORECASE)
IDS_HEADER = _words("id parent_id name rank column source_id display_name")
_ANSWER = _words("node name rank confidence lineage")
_CONFIDENCE = re.compile(r"(?!top\d+_)(.+)_confidence", re.IGNORECASE)
RANKS_OPTION = "name the rank columns, coarse to fine, with ranks=[...] (--ranks a,b,c)"


def key(heading: str) -> str:
    """A heading without its letter case, spaces and punctuation."""
    bare = re.sub(r"[\W_]+", "", heading.casefold())
    return "" if re.fullmatch(r"unnamed\d+", bare) else _ALIASES.get(bare, bare)


def is_heading(cell: str) -> bool:
    word = key(cell)
    known = word in _KNOWN or word.removesuffix("id") in _KNOWN or bool(_LEVEL.fullmatch(word))
    return known or is_parent(cell) or bool(_MARKED.fullmatch(cell))


def names_ranks(row: Sequence[str]) -> bool:
    """Whether two cells are words for ranks that alone would make no header."""
    words = map(key, row)
    return sum(bool(_PERHAPS_LEVEL.fullmatch(word) or _FOREIGN_RANK.fullmatch(word)) for word in words) > 1


def stands_out(table: Table) -> bool:
    """Whether the first row differs from the others as a header does: by a known word or its letter case."""
    first, *others = table.rows
    return any(is_heading(cell) or _PERHAPS_LEVEL.fullmatch(key(cell)) for cell in first) or any(
        cased("".join(first)) and not any(cased("".join(row)) for row in others)
        for cased in (str.islower, str.isupper)
    )


def run_upward(table: Table) -> bool:
    """Whether, from left to right, the columns merge into fewer names more often than they divide."""
    votes = 0
    for left in range(min(table.width, len(LINNAEAN)) - 1):
        pairs = {pair for row in table.rows if len(pair := row[left : left + 2]) == 2 and all(pair)}
        before, after = ({pair[side] for pair in pairs} for side in (0, 1))
        votes += (len(after) < len(before) and _mostly_one(pairs, before)) - (len(after) > len(before))
    return votes > 0


def lists_labels(row: Sequence[str]) -> bool:
    """Whether this is the header of a file with no column but its labels."""
    return len(row) == 1 and key(row[0]) in ("label", "labels")


def is_parent(heading: str) -> bool:
    word = key(heading)
    rest = word.removeprefix("parent")
    return rest != word and (rest in ("", *_KNOWN) or rest.endswith("id") or not heading[:7].isalpha())


def image_column(table: Table) -> int | None:
    files = (at for at, cell in enumerate(table.rows[0]) if cell.lower().endswith(IMAGE_SUFFIXES))
    named = table.find(IMAGE)
    return next(files, None) if named is None else named


def holds_answers(table: Table) -> bool:
    """Whether `predict` or `decode` wrote this table."""
    return {*_ANSWER} <= {*table.keys}


def declared_ranks(table: Table) -> dict[str, int]:
    """The rank columns that the header itself points out: by the mark, or by an answer's confidences."""
    header = list(enumerate(table.header))
    if not holds_answers(table):
        return {rank[1]: at for at, cell in header if (rank := _MARKED.fullmatch(cell))}
    return {rank[1].lower(): at - 1 for at, cell in header if (rank := _CONFIDENCE.fullmatch(cell))}


def rank_columns(table: Table, ranks: Sequence[str] | None = None) -> dict[str, int]:
    """The position of each rank's column, coarse to fine. Raises where the header leaves a doubt."""
    keys = table.keys
    if ranks is not None:
        return {rank: table.require(rank) for rank in ranks}
    if declared := declared_ranks(table):
        return declared
    image = image_column(table)
    found = [
        at
        for at, word in enumerate(keys)
        if word not in _NOT_RANKS and not re.search(r"([\W_](?i:id)|[a-z]I[dD])$", table.header[at])
        if not (word.endswith("id") and word[:-2] in keys) and at != image
    ]
    linnaean = [at for at in found if keys[at] in LINNAEAN]
    if "species" in keys:
        # Beside a species column, these repeat what the ranks already say.
        found = [at for at in found if keys[at] not in (*NAME, *RANK, "supercategory")]
        # Whatever follows the species and does not divide it is no rank.
        last = keys.index("species")
        found = [at for at in found if at <= last or at in linnaean or _nests(table, last, at)]
    if not found:
        raise ValueError(f"no column of {', '.join(table.header)} looks like a rank: {RANKS_OPTION}")
    if len({keys[at] for at in found}) < len(found):
        raise ValueError(f"the header {', '.join(table.header)} names a rank twice")

    if found == linnaean:
        usual = sorted(found, key=lambda at: LINNAEAN.index(keys[at]))
        # "class" may also mean the finest label, so the cells decide between the two orders.
        found = found if usual == found else min(usual, found, key=lambda order: _nodes(table, order))
    for coarse, fine in pairwise(found):
        if coarse in linnaean and fine in linnaean:
            continue
        if keys[coarse] == "species" or not _nests(table, coarse, fine):
            raise ValueError(
                f"cannot tell whether column {table.header[fine]!r} is a rank below "
                f"{table.header[coarse]!r}: {RANKS_OPTION}"
            )
    return {keys[at] if at in linnaean else table.header[at].lower(): at for at in found}


def _nodes(table: Table, order: list[int]) -> int:
    paths = set(table.select(order))
    return len({path[: at + 1] for path in paths for at, name in enumerate(path) if name})


def _nests(table: Table, coarse: int, fine: int) -> bool:
    """Whether `fine` holds names that mostly stand under one `coarse` name each."""
    pairs = {pair for pair in table.select([coarse, fine]) if all(pair)}
    names = {name for _, name in pairs}
    measured = bool(names) and all(re.fullmatch(r"-?\d+[.,]\d{2,}", name) for name in names)
    return not measured and _mostly_one(pairs, names)


def _mostly_one(pairs: Sized, names: Sized) -> bool:
    return len(pairs) <= 1.5 * len(names) + 2
