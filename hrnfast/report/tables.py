"""An evaluation as rows of text, for the terminal and the page alike."""

from collections.abc import Mapping
from typing import Any

Figures = Mapping[str, Any]

RANK_COLUMNS = {
    "support": "labelled",
    "accuracy": "accuracy",
    "answered": "answered",
    "precision": "precision",
    "recall": "recall",
    "f1": "F1",
    "rank_ece": "ECE",
}
OVERALL = {
    "correct": "answers that are right",
    "specificity": "specificity",
    "exact_match": "exact match",
    "consistency": "consistency",
    "hierarchical_precision": "hierarchical precision",
    "hierarchical_recall": "hierarchical recall",
    "hierarchical_f1": "hierarchical F1",
    "mistake_severity": "mistake severity",
    "auprc": "AU(PRC)",
    "ece": "calibration error (ECE)",
    "class_precision": "C-P",
    "class_recall": "C-R",
    "class_f1": "C-F1",
    "overall_precision": "O-P",
    "overall_recall": "O-R",
    "overall_f1": "O-F1",
    "map": "mAP",
}
SET_COLUMNS = [key for key in OVERALL if key.startswith(("class_", "overall_", "map"))]


def _text(value: float | None) -> str:
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.3f}"


def aligned(rows: list[list[str]]) -> str:
    """Plain columns: a figure is never cut to fit the terminal, and a name is never read as markup."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    padded = ([name.ljust(widths[0]), *map(str.rjust, values, widths[1:])] for name, *values in rows)
    return "".join("  ".join(row) + "\n" for row in padded)


def by_rank(figures: Figures) -> list[list[str]]:
    """A header, and a row for each rank that has a label."""
    columns = {title: figures[key] for key, title in RANK_COLUMNS.items() if key in figures}
    if "per_level" in figures:
        columns["per-level accuracy"] = figures["per_level"]["accuracy"]
    ranks = [rank for rank, support in figures["support"].items() if support]
    return [
        ["rank", *columns],
        *([rank, *(_text(each[rank]) for each in columns.values())] for rank in ranks),
    ]


def overall(figures: Figures) -> list[list[str]]:
    """A header, and a row for each figure that covers the whole tree."""
    sources = {"value": figures} | ({"per-level": figures["per_level"]} if "per_level" in figures else {})
    flat = [
        {**source, **{f"hierarchical_{name}": value for name, value in source["hierarchical"].items()}}
        for source in sources.values()
    ]
    rows = [
        [title, *(_text(each.get(key)) for each in flat)] for key, title in OVERALL.items() if key in flat[0]
    ]
    return [["figure", *sources], *rows]


def by_model(results: Mapping[str, Figures]) -> list[list[str]]:
    """A header, and a row for each model of a comparison."""
    first = next(iter(results.values()))
    ranks = [] if "map" in first else [rank for rank, support in first["support"].items() if support]
    keys = [*(SET_COLUMNS if "map" in first else ()), "exact_match", "auprc"]
    rows = [["model", *ranks, *(OVERALL[key] for key in keys), "seconds"]]
    for name, figures in results.items():
        values = [*(figures["accuracy"][rank] for rank in ranks), *(figures[key] for key in keys)]
        rows.append([name, *map(_text, values), f"{figures['seconds']:.1f}"])
    return rows


def notes(figures: Figures) -> list[str]:
    """What the figures were measured on, and what they leave out."""
    split = f" of the {figures['split']} split" if figures["split"] else ""
    lines = [f"{figures['count']:,} samples{split}{', judged as label sets' if 'map' in figures else ''}."]
    if figures["temperature"] is not None:
        threshold = "none" if figures["threshold"] is None else f"{figures['threshold']:.3f}"
        lines[0] += f" Temperature {figures['temperature']:.3f}, threshold {threshold}."
    for key, what in (
        ("unreadable", "Images that could not be read"),
        ("unlabelled", "Unlabelled rows of the file"),
    ):
        if figures[key]:
            lines.append(f"{what}, left out: {figures[key]:,}.")
    for rank, absent in figures["left_out"].items():
        if absent["count"] and figures["support"][rank]:
            names = ", ".join(absent["names"][:3]) + (", ..." if absent["count"] > 3 else "")
            lines.append(f"The means at rank {rank} leave out {absent['count']:,} with no sample: {names}")
    return lines
