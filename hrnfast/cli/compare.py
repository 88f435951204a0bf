"""`hrnfast compare`"""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from hrnfast.cli.taxonomy import Format, MultipleParents, Parent, Ranks, reading


def compare(
    labels: Annotated[Path, Argument(help="A label file, or a folder of class folders.")],
    models: Annotated[
        list[str] | None,
        Option(
            "--model", "--models", help="Repeat it, or list names with commas.", show_default="all that suit"
        ),
    ] = None,
    test: Annotated[
        Path | None, Option(help="Labels to judge on.", show_default="the split test or val, or else a fifth")
    ] = None,
    taxonomy: Annotated[
        Path | None, Option(help="The tree, if the labels do not spell all of it out.")
    ] = None,
    features: Annotated[
        Path | None, Option(help="A .npy file with a row for each row of the labels.")
    ] = None,
    backbone: Annotated[
        str | None, Option(help="A timm name, or torchvision/NAME.", show_default="resnet50.tv_in1k")
    ] = None,
    pretrained: Annotated[bool, Option(help="Use the backbone's published weights.")] = True,
    weights: Annotated[Path | None, Option(help="The backbone's weights, instead of a download.")] = None,
    image_size: Annotated[int | None, Option(help="Pixels a side.", show_default="the backbone's")] = None,
    relabel: Annotated[float, Option(help="Relabel this share of each training class to its parent.")] = 0.0,
    epochs: Annotated[int | None, Option(show_default="each method's own")] = None,
    seed: int = 0,
    device: Annotated[str | None, Option(show_default="a GPU if there is one")] = None,
    progress: Annotated[bool, Option(help="Show progress bars.")] = True,
    as_json: Annotated[bool, Option("--json", help="Print every figure as JSON.")] = False,
    ranks: Ranks = None,
    format: Format = None,
    parent: Parent = None,
    multiple_parents: MultipleParents = None,
) -> None:
    """Train several methods and a flat baseline on the same frozen features, and print one table."""
    settings = dict(locals())
    del settings["as_json"]
    hints = [settings.pop(name) for name in ("format", "ranks", "parent", "multiple_parents")]
    if taxonomy is not None:
        settings["taxonomy"] = reading(taxonomy, *hints).taxonomy
    elif any(hints):
        raise ValueError(
            "--ranks, --format, --parent and --multiple-parents describe --taxonomy: give that too"
        )
    names = [name.strip() for listed in models or [] for name in listed.split(",")]
    settings.update(models=names, pretrained=settings.pop("weights") or pretrained)

    from hrnfast.report import tables
    from hrnfast.training.compare import compare as run

    results = run(**settings)
    if as_json:
        print(json.dumps(results))
        return
    print(tables.aligned(tables.by_model(results)))
    print(f"Judged on {results['flat']['count']:,} samples that no model was trained on.")
