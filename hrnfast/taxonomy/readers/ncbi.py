"""NCBI's taxonomy dump: nodes.dmp, and names.dmp beside it."""

import sys
from pathlib import Path

from hrnfast.taxonomy.draft import Draft
from hrnfast.taxonomy.links import read_records, set_ranks
from hrnfast.taxonomy.table import open_text

_SEPARATOR = "\t|\t"


def read_ncbi(path: Path) -> Draft:
    draft = _read_nodes(path)
    scientific, common = _read_names(path.with_name("names.dmp"))
    draft.names = [scientific.get(own, own) for own in draft.source_ids]
    draft.display_names = [common.get(own, "") for own in draft.source_ids]
    return draft


def _read_nodes(path: Path) -> Draft:
    """Line by line and three fields of each: as a table, the dump would take gigabytes."""
    ids, parents, ranks, lines = [], [], [], []
    with open_text(path) as stream:
        for line, text in enumerate(stream, 1):
            fields = text.split("|", 3)
            if len(fields) >= 3:
                own, parent = fields[0].strip(), sys.intern(fields[1].strip())
                ids.append(own)
                parents.append("" if parent == own == "1" else parent)  # the root is its own parent
                ranks.append(sys.intern(fields[2].strip()))
                lines.append(line)
            elif text.strip():
                raise ValueError(f"line {line} does not read 'id | parent | rank'")
    draft, nodes = read_records(ids, parents, lines, None, "line")
    set_ranks(draft, draft.spread(nodes, ranks))
    return draft


def _read_names(path: Path) -> tuple[dict[str, str], dict[str, str]]:
    scientific: dict[str, str] = {}
    common: dict[str, str] = {}
    if path.exists():
        with open_text(path) as stream:
            for text in stream:
                if "\tscientific name\t" in text:
                    own, name, _ = text.split(_SEPARATOR, 2)
                    scientific[own] = name
                elif "common name\t" in text:
                    own, name, rest = text.split(_SEPARATOR, 2)
                    if own not in common or "genbank common name" in rest:
                        common[own] = name
    return scientific, common
