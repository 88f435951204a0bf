"""`hrnfast import`"""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option


def import_(
    checkpoint: Annotated[Path, Argument(help="A state dict, or the module that their training saves.")],
    taxonomy: Annotated[Path, Option(help="Rank columns, with the authors' numbers in RANK_id columns.")],
    output: Annotated[Path, Option("--output", "-o", help="The run folder to write.")],
) -> None:
    """Make a run of a model that was trained with the HRN authors' code."""
    if output.exists() and any(output.iterdir()):
        raise FileExistsError(f"{output} holds other files: choose an empty or a new folder")

    from hrnfast import runs
    from hrnfast.training.authors import import_hrn

    runs.save(import_hrn(checkpoint, taxonomy), output)
    typer.echo(f"Wrote {output}")
