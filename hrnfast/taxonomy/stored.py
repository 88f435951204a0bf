"""The versioned JSON layout in which a taxonomy is saved, alone or inside a run."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hrnfast.taxonomy.tree import Taxonomy

FORMAT, VERSION = "hrnfast-taxonomy", 1
_FIELDS = ("parents", "names", "ranks", "rank_of", "classes", "source_ids", "display_names")


def pack(taxonomy: Taxonomy) -> dict[str, Any]:
    stored: dict[str, Any] = {"format": FORMAT, "version": VERSION}
    stored |= {name: list(getattr(taxonomy, name)) for name in ("ranks", "names")}
    stored |= {name: getattr(taxonomy, name).tolist() for name in ("parents", "rank_of", "classes")}
    if any(taxonomy.source_ids):
        stored["source_ids"] = list(taxonomy.source_ids)
    if taxonomy.display_names != taxonomy.names:
        stored["display_names"] = list(taxonomy.display_names)
    return stored


def unpack(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The constructor's arguments."""
    version = stored.get("version")
    if stored.get("format") != FORMAT or not isinstance(version, int) or "parents" not in stored:
        raise ValueError("this is not a taxonomy as hrnfast saves one: format, version or parents is missing")
    if version > VERSION:
        raise ValueError(f"the taxonomy has format version {version}, newer than {VERSION}: upgrade hrnfast")
    return {name: stored[name] for name in _FIELDS if name in stored}
