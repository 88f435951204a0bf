"""The evaluation as one HTML page that needs no other file."""

from __future__ import annotations

import base64
import io
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hrnfast._extras import require
from hrnfast.images import read_image
from hrnfast.report import charts, tables
from hrnfast.report.findings import Findings, Mistake

if TYPE_CHECKING:
    from hrnfast.taxonomy.tree import Taxonomy

THUMBNAIL = 200  # pixels
COMMONEST = 8  # confusions listed for each rank


def render(title: str, figures: tables.Figures, findings: Findings, taxonomy: Taxonomy) -> str:
    source = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    # Names and paths are the user's text, so everything is escaped.
    template = require("jinja2", "cli").Template(
        source, autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    confusions = {taxonomy.ranks[rank]: pairs for rank, pairs in findings.confusions.items() if pairs}
    reliability = figures.get("reliability", {})
    curves = {rank: curve for rank, curve in reliability.items() if curve["count"] and rank in confusions}
    return template.render(
        title=title,
        notes=tables.notes(figures),
        by_rank=tables.by_rank(figures),
        overall=tables.overall(figures),
        per_level="per_level" in figures,
        label_sets="map" in figures,
        reliability=curves and _svg(charts.reliability(curves)),
        specificity=figures.get("specificity_curve") and _svg(charts.specificity(figures)),
        confusions=[
            (rank, _svg(charts.confusion(pairs, taxonomy)), _commonest(pairs, taxonomy))
            for rank, pairs in confusions.items()
        ],
        mistakes=[_card(mistake, taxonomy) for mistake in findings.worst],
    )


def _commonest(pairs: Counter[tuple[int, int]], taxonomy: Taxonomy) -> list[list[str]]:
    wrong = Counter({pair: count for pair, count in pairs.items() if pair[1] not in (pair[0], -1)})
    return [[*map(taxonomy.full_name, pair), f"{count:,}"] for pair, count in wrong.most_common(COMMONEST)]


def _card(mistake: Mistake, taxonomy: Taxonomy) -> dict[str, Any]:
    sample = mistake.sample
    return {
        # Only the file's own name: the page gets passed on, and a full path tells of its author's machine.
        "name": sample.name if isinstance(sample, Path) else sample,
        "thumbnail": isinstance(sample, Path) and _thumbnail(sample),
        "labels": [taxonomy.path(node) for node in mistake.labels],
        "answers": [taxonomy.path(node) for node in mistake.answers],
        "confidence": f"{mistake.confidence:.0%}",
    }


def _thumbnail(path: Path) -> str:
    image = read_image(path, at_least=THUMBNAIL)
    image.thumbnail((THUMBNAIL, THUMBNAIL))
    image.info.clear()  # a photo's comments stay behind
    image.save(jpeg := io.BytesIO(), "JPEG", quality=80)
    return _data_url("image/jpeg", jpeg.getvalue())


def _svg(content: bytes) -> str:
    return _data_url("image/svg+xml", content)


def _data_url(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
