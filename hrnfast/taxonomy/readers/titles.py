"""The top of a list of paths, where a lone name may be a title or a top-level leaf."""

import re
from collections.abc import Sequence
from itertools import pairwise, takewhile

from hrnfast.taxonomy.table import TITLE_ROWS

_TITLE = re.compile(
    r"\b(taxonomy|hierarchy|as of|version\W*\d+|\d{4}-\d\d-\d\d|\d\d?[./]\d\d?[./]\d{4})\b|:$"
    r"|^(exported|generated|updated|created)\b.*(\d| by | from )",
    re.IGNORECASE,
)
# A shop may have "Our Brands" or "Report Covers", so these decide nothing on their own.
_PERHAPS_TITLE = re.compile(
    r"^(our|my) |\b(categories|classes|labels|names|list|export|report|(19|20)\d\d)\b", re.IGNORECASE
)


def title_length(paths: Sequence[Sequence[str]], lines: Sequence[int]) -> int:
    """How many of the first paths are a title. Raises where neither wording nor spacing tells."""
    if not paths or len(paths[0]) > 1:
        return 0
    parents = {path[0] for path in paths if len(path) > 1}
    leading = paths[: min(TITLE_ROWS, len(paths) - 1)]
    lone = [path[0] for path in takewhile(lambda path: len(path) == 1 and path[0] not in parents, leading)]
    gaps = [below > line + 1 for line, below in pairwise(lines)]
    for at, name in enumerate(lone):
        if _TITLE.search(name):
            continue
        end = next((row for row in range(at, len(lone)) if gaps[row]), None)
        # Where empty rows part all the top-level groups, the first of them sets nothing apart.
        between = [
            gaps[row] for row in range((end or at) + 1, len(gaps)) if paths[row][0] != paths[row + 1][0]
        ]
        apart = end is not None and not (between and all(between))
        worded = _PERHAPS_TITLE.search(name)
        if apart and worded:
            continue
        longest = max(2, *(len(path[0].split()) for path in paths[at + 1 :]))
        if apart or worded or len(name.split()) > longest:
            raise ValueError(
                f"line {lines[at]}, {name!r}, may be a title or a top-level leaf. Put '# ' in front of a "
                "title; to keep a leaf, start the file with a comment such as '# taxa'"
            )
        return at
    return len(lone)
