"""The manifest beside an exported graph: what a service needs to feed it and to name its answers."""

import hashlib
import json
from pathlib import Path
from typing import Any

from hrnfast.runs import DESCRIPTION, read_versioned
from hrnfast.taxonomy.tree import Taxonomy

VERSION = 1
MANIFEST, GRAPH, ENGINE = "manifest.json", "model.onnx", "model.plan"
TREE = ("ranks", "names", "display_names", "source_ids", "parents", "rank_of", "classes")
FIELDS = (
    "fingerprint",
    "kind",
    "threshold",
    "temperature",
    "calibration",
    "preprocessing",
    "inputs",
    "files",
)

Manifest = dict[str, Any]


def tree_fields(taxonomy: Taxonomy) -> Manifest:
    stored = taxonomy.to_dict()
    return {"fingerprint": taxonomy.fingerprint} | {key: stored[key] for key in TREE if key in stored}


def taxonomy_of(manifest: Manifest) -> Taxonomy:
    taxonomy = Taxonomy.from_parents(**{key: manifest[key] for key in TREE if key in manifest})
    if taxonomy.fingerprint != manifest["fingerprint"]:
        raise ValueError(f"the taxonomy in {MANIFEST} is not the one that the graph was exported with")
    return taxonomy


def signature(content: bytes) -> dict[str, Any]:
    return {"bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}


def write_manifest(path: Path, manifest: Manifest) -> None:
    # A field a line, with the tree's long lists last.
    fields = sorted(({"version": VERSION} | manifest).items(), key=lambda field: field[0] in TREE)
    lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in fields)
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


def is_bundle(folder: Path) -> bool:
    parts = (folder / name for name in (MANIFEST, GRAPH, ENGINE))
    return any(map(Path.exists, parts)) and not (folder / DESCRIPTION).exists()


def read_manifest(bundle: Path) -> Manifest:
    return read_versioned(_present(bundle / MANIFEST), VERSION, (*FIELDS, *TREE[:2]))


def read_verified(bundle: Path, name: str, manifest: Manifest) -> bytes:
    """A file of the bundle, if it is the very one that was exported and the others have their sizes."""
    for other, expected in manifest["files"].items():
        if (size := _present(bundle / other).stat().st_size) != expected["bytes"]:
            raise ValueError(
                f"{bundle / other} is truncated or replaced: it has {size:,} bytes and was exported with "
                f"{expected['bytes']:,}"
            )
    content = (bundle / name).read_bytes()
    if signature(content) != manifest["files"][name]:
        raise ValueError(f"{bundle / name} is damaged: its checksum is not the one in {MANIFEST}")
    return content


def _present(path: Path) -> Path:
    if not path.is_file():
        raise FileNotFoundError(f"the bundle is incomplete: {path} is missing")
    return path
