"""`hrnfast train`"""

import contextlib
import json
import os
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from hrnfast.cli.taxonomy import Format, MultipleParents, Parent, Ranks, reading

Labels = Annotated[Path, Argument(help="A label file, or a folder of class folders.")]
TaxonomyFile = Annotated[Path | None, Option(help="The tree, if the labels do not spell all of it out.")]
Features = Annotated[Path | None, Option(help="Train on this .npy file, a row for each row of the labels.")]
Backbone = Annotated[
    str | None, Option(help="A timm name, or torchvision/NAME.", show_default="resnet50.tv_in1k")
]
Pretrained = Annotated[bool, Option(help="Start from the backbone's published weights.")]
Weights = Annotated[Path | None, Option(help="The backbone's weights, instead of a download.")]
ImageSize = Annotated[int | None, Option(help="Pixels a side.", show_default="the backbone's")]
Relabel = Annotated[float, Option(help="Relabel this share of each training class to its parent.")]
Device = Annotated[str | None, Option(show_default="a GPU if there is one")]
Progress = Annotated[bool, Option(help="Show progress bars.")]


def train(
    labels: Labels,
    output: Annotated[Path, Option("--output", "-o", help="The run folder to write.")],
    taxonomy: TaxonomyFile = None,
    features: Features = None,
    model: Annotated[str, Option(help="hrn, flat, or one of the field's other networks.")] = "hrn",
    model_options: Annotated[
        list[str] | None, Option("--set", help="NAME=VALUE, an argument of the model. Repeatable.")
    ] = None,
    recipe: Annotated[str, Option(help="default, or paper for the published method.")] = "default",
    backbone: Backbone = None,
    pretrained: Pretrained = True,
    weights: Weights = None,
    init: Annotated[Path | None, Option(help="Train the model of this run further.")] = None,
    image_size: ImageSize = None,
    freeze: Annotated[bool, Option("--freeze", help="Leave the backbone as it is: much faster.")] = False,
    refine: Annotated[bool, Option(help="Guess a class for each coarse label.")] = True,
    relabel: Relabel = 0.0,
    low_resolution: Annotated[
        bool, Option("--low-resolution", help="Also shrink the relabelled images to a quarter.")
    ] = False,
    epochs: int | None = None,
    batch_size: Annotated[int | None, Option(help="Of all processes together.")] = None,
    lr: Annotated[float | None, Option(help="The learning rate.")] = None,
    weight_decay: float | None = None,
    seed: int = 0,
    validation: Annotated[
        str | None, Option(help="A label file, or the share of the labels, never to train on.")
    ] = None,
    calibrate: Annotated[bool, Option(help="Fit a temperature on held-out samples.")] = True,
    device: Device = None,
    precision: Annotated[str, Option(help="auto, fp32, bf16 or fp16.")] = "auto",
    progress: Progress = True,
    resume: Annotated[bool, Option("--resume", help="Continue this run if it was interrupted.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a run in the output folder.")] = False,
    checkpoint_every: Annotated[float, Option(help="Seconds between checkpoints.")] = 60.0,
    ranks: Ranks = None,
    format: Format = None,
    parent: Parent = None,
    multiple_parents: MultipleParents = None,
) -> None:
    """Train a model on labels at any rank, and calibrate it."""
    settings = keywords(locals())
    settings["model_options"] = parse_settings(model_options or [])
    with contextlib.suppress(TypeError, ValueError):
        settings["validation"] = float(settings["validation"])

    from hrnfast import runs, training

    training.train(**settings)
    if os.environ.get("RANK", "0") != "0":
        return
    record = runs.describe(output)["training"]
    length = f"{record['epochs']} epoch{'s' * (record['epochs'] != 1)}"
    typer.echo(f"Trained on {record['samples']:,} samples for {length}, and wrote {output}")
    if held_out := record.get("held_out"):
        figures = (
            f"{rank} {accuracy:.1%} of {held_out['support'][rank]:,}"
            for rank, accuracy in held_out["accuracy"].items()
            if accuracy is not None
        )
        typer.echo(f"Held-out accuracy: {', '.join(figures)}")


def keywords(arguments: dict[str, Any]) -> dict[str, Any]:
    """A command's arguments as the library takes them: the taxonomy read, and weights as ``pretrained``."""
    settings = dict(arguments)
    settings["pretrained"] = settings.pop("weights") or settings["pretrained"]
    format, ranks, *links = (settings.pop(name) for name in ("format", "ranks", "parent", "multiple_parents"))
    if settings["taxonomy"] is not None:
        settings["taxonomy"] = reading(settings["taxonomy"], format, ranks, *links).taxonomy
    elif format or any(links):
        raise ValueError("--format, --parent and --multiple-parents describe --taxonomy: give that too")
    elif ranks:  # of the label file
        settings["ranks"] = [rank.strip() for rank in ranks.split(",")]
    return settings


def parse_settings(settings: list[str]) -> dict[str, Any]:
    """NAME=VALUE pairs. A value is JSON, or else text."""
    parsed: dict[str, Any] = {}
    for setting in settings:
        name, equals, text = setting.partition("=")
        if not equals:
            raise ValueError(f"--set takes NAME=VALUE, got {setting!r}")
        try:
            # "False" as text would count as true.
            value = json.loads(text.lower() if text.lower() in ("true", "false") else text)
        except ValueError:
            value = text
        parsed[name.replace("-", "_")] = value
    return parsed
