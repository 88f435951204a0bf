"""The tree in the header of a hierarchical ARFF file."""

import re
from pathlib import Path

from hrnfast.taxonomy.draft import Draft
from hrnfast.taxonomy.links import read_edges
from hrnfast.taxonomy.table import open_text

_HIERARCHY = re.compile(r"\s*@attribute\s.*?\shierarchical\s+(.+)", re.IGNORECASE)


def read_arff_header(path: Path, multiple_parents: str | None) -> Draft:
    """Full paths (01,01/02) or parent/child edges from "root". A node's source id is its full path."""
    with open_text(path) as stream:
        for line, text in enumerate(stream, 1):
            if found := _HIERARCHY.match(text):
                entries = [entry.strip() for entry in found[1].split(",")]
                paths, lines = [entry.split("/") for entry in entries], [line] * len(entries)
                if all(len(path) == 2 for path in paths):
                    return read_edges(paths, lines, multiple_parents, "line")
                draft = Draft()
                draft.source_ids = draft.spread(draft.add_paths(paths, lines), entries)
                return draft
    raise ValueError("no attribute is of the type 'hierarchical'")
