"""`hrnfast decode`: saved model outputs to answers in a taxonomy."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from hrnfast.cli.taxonomy import Format, MultipleParents, Parent, Ranks, reading


def decode(
    scores: Annotated[Path, Argument(help="A .npy file of logits or probabilities, one row a sample.")],
    taxonomy: Annotated[Path, Option(help="The taxonomy file.")],
    classes: Annotated[
        Path | None, Option(help="The label of each column, if not in the taxonomy's order.")
    ] = None,
    threshold: Annotated[float | None, Option(help="Stop at the last node that is this probable.")] = None,
    rank: Annotated[str | None, Option(help="Answer at this rank.")] = None,
    top: Annotated[int, Option(min=0, help="Also list this many best classes, or nodes of --rank.")] = 0,
    allow: Annotated[Path | None, Option(help="Clades to keep, one a line; !name drops one.")] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="The CSV file; else standard output.")
    ] = None,
    probabilities: Annotated[
        bool | None, Option("--probabilities/--logits", help="What the numbers are; else judged from them.")
    ] = None,
    kind: Annotated[str, Option(help="flat, or hrn or conditional for one score a node.")] = "flat",
    ranks: Ranks = None,
    format: Format = None,
    parent: Parent = None,
    multiple_parents: MultipleParents = None,
) -> None:
    """Turn a model's saved outputs into coherent answers at every rank."""
    from hrnfast.saved_scores import SavedScores, answer
    from hrnfast.taxonomy.answers import Answers
    from hrnfast.taxonomy.lists import read_classes, read_mask
    from hrnfast.taxonomy.output import csv_writer, refuse_overwriting

    refuse_overwriting(output, scores, taxonomy, classes, allow)
    saved = SavedScores(scores, probabilities)
    tree = reading(taxonomy, format, ranks, parent, multiple_parents).taxonomy
    if classes is not None:
        if kind != "flat":
            raise ValueError("--classes names the columns of a flat model, so it needs --kind flat")
        tree = read_classes(classes, tree)
    saved.check_fit(tree, kind)
    mask = None if allow is None else read_mask(allow, tree)
    if saved.remark:
        print(f"note: {saved.remark}", file=sys.stderr)

    top = min(top, len(tree))
    answers, done, broken = Answers(tree, top), 0, 0
    with csv_writer(output, ["row", *answers.header]) as write:
        for logits in saved.batches(tree.depth):
            prediction, best = answer(logits, tree, kind, threshold, rank, top, mask)
            write([row, *cells] for row, cells in enumerate(answers.rows(*prediction, best), done))
            done += len(logits)
            broken += int(prediction.confidence.isnan().sum())
    if broken:
        print(f"note: {broken:,} of {done:,} rows hold NaN or infinity and have no answer", file=sys.stderr)
    if output is not None:
        print(f"wrote {done:,} rows to {output}", file=sys.stderr)
