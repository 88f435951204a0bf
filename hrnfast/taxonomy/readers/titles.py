"""The top of a list of paths, where a lone name may be a title or a top-level leaf."""

import re
from collections.abc import Sequence
from itertools import pairwise, takewhile

from hrnfast.taxonomy.table import TITLE, TITLE_ROWS

# A shop may have "Our Brands" or "Report Covers", so these only raise the doubt.
_PERHAPS_TITLE = re.compile(
    r"^(our|my) |\b(categories|classes|labels|names|list|export|report|(19|20)\d\d)\b", re.IGNORECASE
)


def title_length(paths: Sequence[Sequence[str]], lines: Sequence[int]) -> int:
    """How many of the first paths are a title. Raises where a lone name might be one."""
    if not paths or len(paths[0]) > 1:
        return 0
    parents = {path[0] for path in paths if len(path) > 1}
    leading = paths[: min(TITLE_ROWS, len(paths) - 1)]
    lone = [path[0] for path in takewhile(lambda path: len(path) == 1 and path[0] not in parents, leading)]
    gaps = [below > line + 1 for line, below in pairwise(lines)]
    for at, name in enumerate(lone):
        end = next((row for row in range(at, len(lone)) if gaps[row]), None)
        # A heading may stand right above the line that dates it.
        if TITLE.search(name) or (at == 0 and end == 1 and TITLE.search(lone[1])):
            continue
        # Where empty rows part all the top-level groups, the first of them sets nothing apart.
        between = [
            gaps[row] for row in range((end or at) + 1, len(gaps)) if paths[row][0] != paths[row + 1][0]
        ]
        apart = end is not None and not (between and all(between))
        longest = max(2, *(len(path[0].split()) for path in paths[at + 1 :]))
        if apart or _PERHAPS_TITLE.search(name) or len(name.split()) > longest:
            raise ValueError(
                f"line {lines[at]}, {name!r}, may be a title or a top-level leaf. Put '# ' in front of a "
                "title; to keep a leaf, start the file with a comment such as '# taxa'"
            )
        return at
    return len(lone)
