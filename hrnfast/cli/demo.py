"""`hrnfast demo`"""

from typing import Annotated

import typer

COARSE_SHARE, THRESHOLD = 0.9, 0.9
SHADES = " .:*#"
SHOWN = 3  # answers of each sort
COLUMN = 18


def demo(seed: Annotated[int, typer.Option(help="Of the split and the training.")] = 0) -> None:
    """Train on handwritten digits, most of them labelled only with a group, and show the answers."""
    import torch

    from hrnfast._extras import require
    from hrnfast.taxonomy.builtin import builtin
    from hrnfast.training import Examples, train

    digits, taxonomy = require("sklearn.datasets", "cli").load_digits(), builtin("mnist")
    examples = Examples(taxonomy, digits.target, digits.data)
    order = torch.randperm(len(examples), generator=torch.Generator().manual_seed(seed))
    test, known = examples.subset(order[:450]), examples.subset(order[450:]).relabel(COARSE_SHARE)
    typer.echo(
        f"Training an HRN on {len(known):,} of scikit-learn's 8 x 8 digits. {int(known.fine.sum())} are "
        'labelled with the digit,\nand the rest only with a group of two, such as "4-or-9".\n'
    )
    model = train(known, seed=seed)

    with torch.no_grad():
        scores = model(test.inputs)
    forced, careful = model.decoder()(scores), model.decoder(THRESHOLD)(scores)
    on_path = (careful.node == test.target) | (careful.node == taxonomy.parents[test.target])
    right = (forced.node == test.target).float().mean()
    typer.echo(f"\nMade to name a digit, it gets {right:.1%} of {len(test)} new images right.")
    typer.echo(f"Left to stop where its confidence would fall below {THRESHOLD:.0%}, it answers")
    depth = (careful.path >= 0).sum(1)
    for level, sort in ((2, "with a digit"), (1, "with a group")):
        rows = (depth == level).nonzero()[:, 0]
        typer.echo(f"\n{sort} for {len(rows)} images, {int(on_path[rows].sum())} of them rightly:")
        panels = [
            [
                *draw(test.inputs[row].view(8, 8).tolist()),
                f"says {taxonomy.names[careful.node[row]]} {careful.confidence[row]:.0%}",
                f"is   {taxonomy.names[test.target[row]]}",
            ]
            for row in rows[:SHOWN].tolist()
        ]
        for line in zip(*panels):
            typer.echo("    " + "    ".join(text.ljust(COLUMN) for text in line).rstrip())
    typer.echo(f"\nand not at all for {int((depth == 0).sum())}.")


def draw(pixels: list[list[float]]) -> list[str]:
    """Rows of values from 0 to 16 as text."""
    return ["".join(2 * SHADES[round(value / 4)] for value in row) for row in pixels]
