"""`hrnfast taxonomy`: look at, check, convert and change taxonomy files."""

import itertools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option, Typer

from hrnfast.cli.learn import learn

if TYPE_CHECKING:
    from hrnfast.taxonomy.readers import Source

app = Typer(
    help="Check, show, convert or learn a taxonomy, or carry a run to a new one.", no_args_is_help=True
)

_PANEL = "For an ambiguous taxonomy file"
File = Annotated[Path, Argument(help="A taxonomy file or folder.")]
Ranks = Annotated[str | None, Option(help="The rank columns, coarse to fine: a,b,c.", rich_help_panel=_PANEL)]
Format = Annotated[str | None, Option(help="ranks, edges, ids, paths or children.", rich_help_panel=_PANEL)]
Parent = Annotated[
    str | None, Option(help="The parent's column: its name or number.", rich_help_panel=_PANEL)
]
MultipleParents = Annotated[
    str | None, Option(help="The parent to keep: first, deepest or shallowest.", rich_help_panel=_PANEL)
]
Renames = Annotated[Path | None, Option(help="A CSV file of old,new names or paths.")]


def reading(
    file: Path, format: str | None, ranks: str | None, parent: str | None, policy: str | None
) -> "Source":
    from hrnfast.taxonomy.readers import Options, read_taxonomy

    named = [rank.strip() for rank in ranks.split(",")] if ranks else None
    return read_taxonomy(file, Options(format, named, parent, policy))


@app.command()
def check(
    file: File,
    labels: Annotated[Path | None, Option(help="Also find this label file's labels in the tree.")] = None,
    limit: Annotated[int, Option(min=1, help="Findings to print of each kind.")] = 50,
    ranks: Ranks = None,
    format: Format = None,
    parent: Parent = None,
    multiple_parents: MultipleParents = None,
) -> None:
    """Report names under two parents, near-duplicate spellings, rank gaps and missing labels.

    Exits with 1 if there are any.
    """
    from hrnfast.taxonomy.check import Check, missing_labels

    source = reading(file, format, ranks, parent, multiple_parents or "first")
    tree, checks = source.taxonomy, Check(source)
    print(
        f"{file}: {len(tree):,} nodes, {len(tree.leaves):,} leaves, "
        f"{len(tree.classes):,} classes, depth {tree.depth}"
    )
    if tree.ranks[0] != "level0":
        print(f"ranks: {', '.join(tree.ranks)}")
    found = _report("Names under two parents", checks.several_parents(), limit)
    found += _report("Near-duplicate spellings", checks.near_duplicates(), limit)
    found += _report("Rank gaps", checks.rank_gaps(), limit)
    if labels is not None:
        found += _report(
            f"Labels of {labels} that are missing from the tree", missing_labels(labels, tree, limit), limit
        )
    print(f"\n{found:,} finding{'s' * (found != 1)}")
    raise Exit(1 if found else 0)


def _report(title: str, findings: Iterator[str], limit: int) -> int:
    shown = list(itertools.islice(findings, limit))
    hidden = sum(1 for _ in findings)
    if shown:
        print(f"\n{title}:", *shown, *[f"and {hidden:,} more (--limit)"] * bool(hidden), sep="\n  ")
    return len(shown) + hidden


@app.command()
def show(
    file: File,
    root: Annotated[str | None, Argument(help="A name or 'A > B' path; else the whole tree.")] = None,
    depth: Annotated[int | None, Option(min=1, help="Levels to show.")] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="Draw into this .png, .svg or .pdf.")
    ] = None,
    ranks: Ranks = None,
    format: Format = None,
    parent: Parent = None,
    multiple_parents: MultipleParents = None,
) -> None:
    """Print or draw a subtree."""
    from hrnfast.taxonomy.show import draw, outline

    tree = reading(file, format, ranks, parent, multiple_parents).taxonomy
    if output is None:
        sys.stdout.writelines(f"{line}\n" for line in outline(tree, root, depth))
    else:
        draw(tree, output, root, depth)


@app.command()
def convert(
    file: File,
    target: Annotated[Path | None, Argument(help="The file to write: .json, .csv, .tsv or .txt.")] = None,
    output: Annotated[Path | None, Option("--output", "-o", help="The same as TARGET.")] = None,
    to: Annotated[str | None, Option(help="json, ids, ranks, edges or paths; else by the extension.")] = None,
    classes: Annotated[Path | None, Option(help="Store this order of a model's columns too.")] = None,
    ranks: Ranks = None,
    format: Format = None,
    parent: Parent = None,
    multiple_parents: MultipleParents = None,
) -> None:
    """Write a taxonomy in another layout. JSON keeps everything, and reads back with no option."""
    from hrnfast.taxonomy.lists import read_classes
    from hrnfast.taxonomy.output import refuse_overwriting

    if (target := target or output) is None:
        raise ValueError("name the file to write: hrnfast taxonomy convert FILE -o taxa.json")
    refuse_overwriting(target, file, classes)
    tree = reading(file, format, ranks, parent, multiple_parents).taxonomy
    (tree if classes is None else read_classes(classes, tree)).save(target, to)
    print(f"wrote {len(tree):,} nodes to {target}")


@app.command()
def diff(
    old: File,
    new: File,
    renames: Renames = None,
    ranks: Ranks = None,
    format: Format = None,
    parent: Parent = None,
    multiple_parents: MultipleParents = None,
) -> None:
    """List the new, moved, renamed and removed nodes of a release, as CSV."""
    from hrnfast.taxonomy.changes import compare
    from hrnfast.taxonomy.output import csv_writer

    before, after = (reading(file, format, ranks, parent, multiple_parents).taxonomy for file in (old, new))
    changes = compare(before, after, renames or ())
    with csv_writer(None, changes.header) as write:
        write(changes.rows())
    print(changes, file=sys.stderr)


@app.command()
def carry(
    run: Annotated[Path, Argument(help="A trained run.")],
    new: File,
    output: Annotated[Path, Option("--output", "-o", help="The folder of the new run.")],
    renames: Renames = None,
    ranks: Ranks = None,
    format: Format = None,
    parent: Parent = None,
    multiple_parents: MultipleParents = None,
) -> None:
    """Move a trained run to a new release of its taxonomy. Nodes that stay keep their weights."""
    from hrnfast.training.carry import CHANGES, carry_run

    tree = reading(new, format, ranks, parent, multiple_parents).taxonomy
    print(f"{carry_run(run, tree, output, renames or ())}; listed in {output / CHANGES}")


app.command()(learn)
