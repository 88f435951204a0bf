"""`hrnfast compare`"""

import json
from pathlib import Path
from typing import Annotated

from typer import Option

from hrnfast.cli.taxonomy import Format, MultipleParents, Parent, Ranks
from hrnfast.cli.train import (
    Backbone,
    Device,
    Features,
    ImageSize,
    Labels,
    Pretrained,
    Progress,
    Relabel,
    TaxonomyFile,
    Weights,
    keywords,
)


def compare(
    labels: Labels,
    models: Annotated[
        list[str] | None,
        Option(
            "--model", "--models", help="Repeat it, or list names with commas.", show_default="all that suit"
        ),
    ] = None,
    test: Annotated[
        Path | None, Option(help="Labels to judge on.", show_default="the split test or val, or else a fifth")
    ] = None,
    taxonomy: TaxonomyFile = None,
    features: Features = None,
    backbone: Backbone = None,
    pretrained: Pretrained = True,
    weights: Weights = None,
    image_size: ImageSize = None,
    relabel: Relabel = 0.0,
    epochs: Annotated[int | None, Option(show_default="each method's own")] = None,
    seed: int = 0,
    device: Device = None,
    progress: Progress = True,
    as_json: Annotated[bool, Option("--json", help="Print every figure as JSON.")] = False,
    ranks: Ranks = None,
    format: Format = None,
    parent: Parent = None,
    multiple_parents: MultipleParents = None,
) -> None:
    """Train several methods and a flat baseline on the same frozen features, and print one table."""
    settings = keywords(locals())
    del settings["as_json"]
    settings["models"] = [name.strip() for listed in models or [] for name in listed.split(",")]

    from hrnfast.report import tables
    from hrnfast.training.compare import compare as run

    results = run(**settings)
    if as_json:
        print(json.dumps(results))
        return
    print(tables.aligned(tables.by_model(results)))
    print(f"Judged on {results['flat']['count']:,} samples that no model was trained on.")
