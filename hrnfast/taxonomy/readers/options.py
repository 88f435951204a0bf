"""The options that settle an ambiguous file."""

from collections.abc import Sequence
from dataclasses import dataclass

FORMATS = ("ranks", "edges", "ids", "paths", "children")


@dataclass(frozen=True)
class Options:
    """See `Taxonomy.load`."""

    format: str | None = None
    ranks: Sequence[str] | None = None
    parent: str | None = None
    multiple_parents: str | None = None

    def __post_init__(self) -> None:
        if self.format not in (None, *FORMATS):
            raise ValueError(f"format is one of {', '.join(FORMATS)}, not {self.format!r}")
        if isinstance(self.ranks, str):
            raise TypeError(f"ranks must be a list of names, not the one string {self.ranks!r}")
