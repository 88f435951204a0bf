"""``hrnfast evaluate``."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from hrnfast.cli.predict import Accuracy, Threshold


def evaluate(
    run: Annotated[Path, typer.Argument(help="A run folder, or an exported bundle.")],
    labels: Annotated[Path, typer.Argument(help="A label file or class folders, as for `train`.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print every figure as JSON.")] = False,
    report: Annotated[Path | None, typer.Option(help="Write a self-contained HTML page here.")] = None,
    threshold: Threshold = None,
    accuracy: Accuracy = None,
    split: Annotated[
        str | None,
        typer.Option(help="Rows to take from a `split` column, or `all`. By default test, else val."),
    ] = None,
    features: Annotated[
        Path | None, typer.Option(help="A .npy file of precomputed features, one row for each row of labels.")
    ] = None,
    batch_size: Annotated[
        int | None, typer.Option(min=1, help="By default it follows the image size.")
    ] = None,
    device: Annotated[str | None, typer.Option(help="By default a GPU if there is one.")] = None,
    half: Annotated[bool, typer.Option(help="Run a run's convolutions in float16 on a GPU.")] = True,
) -> None:
    """Measure a model against labels at any mix of ranks."""
    from hrnfast.deploy import Predictor
    from hrnfast.report import evaluation, tables

    predictor = Predictor(
        run, device=device, threshold=threshold, accuracy=accuracy, batch_size=batch_size, half=half
    )
    figures = evaluation.evaluate(
        predictor,
        labels,
        split=split,
        features=features,
        report=report,
        on_error=lambda _, error: print(f"skipped: {error}", file=sys.stderr),
        progress=True,
    )
    if as_json:
        print(json.dumps(figures))
        return
    for rows in tables.by_rank(figures), tables.overall(figures):
        print(tables.aligned(rows))
    print(*tables.notes(figures), sep="\n")
    if report:
        print(f"Wrote {report}")
