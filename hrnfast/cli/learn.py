"""`hrnfast taxonomy learn`."""

import sys
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

if TYPE_CHECKING:
    import numpy as np

    from hrnfast.taxonomy import Taxonomy

DEEPEST_DRAWN = 24  # levels


def learn(
    labels: Annotated[Path, Argument(help="A label file or class folders, as for `train`.")],
    output: Annotated[
        Path, Option("--output", "-o", help="The taxonomy to write; two pictures go beside it.")
    ],
    method: Annotated[str, Option(help="spectral splits top down, greedy merges bottom up.")] = "spectral",
    levels: Annotated[
        int | None, Option(min=1, help="Cut the binary tree to this many levels, the classes included.")
    ] = None,
    backbone: Annotated[str | None, Option(help="The trunk that gives the features, as for `train`.")] = None,
    image_size: Annotated[int | None, Option(min=1)] = None,
    features: Annotated[
        Path | None, Option(help="A .npy file of precomputed features, one row for each row of labels.")
    ] = None,
) -> None:
    """Learn a tree that groups the classes which are mistaken for each other."""
    import numpy as np

    from hrnfast.taxonomy.learn import clustering, leave_one_out_confusion, tradeoff
    from hrnfast.taxonomy.lookup import SEPARATOR
    from hrnfast.taxonomy.output import refuse_overwriting
    from hrnfast.taxonomy.show import MOST_DRAWN, draw

    clustering.check_method(method)
    if output.suffix.lower() != ".json":
        raise ValueError(
            f"{output} must end in .json; `hrnfast taxonomy convert` writes other layouts from it"
        )
    drawing, plot = (output.with_suffix(f".{name}.png") for name in ("tree", "cost"))
    refuse_overwriting(output, labels)

    source, vectors, target = _read(labels, features, backbone, image_size)
    leaves, codes = np.unique(target, return_inverse=True)
    rank = source.ranks[-1] if source.ranks[0] != "level0" else "class"
    paths = [source.path(leaf) for leaf in leaves.tolist()]
    tree = clustering.cluster(leave_one_out_confusion(vectors, codes), method)
    # With their old paths as ids, the classes are still found by the labels that they came from.
    ids = [SEPARATOR.join(path) for path in paths] if source.depth > 1 else ()
    taxonomy = clustering.as_taxonomy(tree, _names(paths), levels, rank, ids)
    taxonomy.save(output)
    print(f"Wrote {output}: {len(leaves):,} classes from {len(codes):,} samples, depth {taxonomy.depth}")

    # A drawing too large to open shows the top levels only.
    sizes = taxonomy.depths.bincount().cumsum(0)
    depth = min(int((sizes <= MOST_DRAWN).sum()), DEEPEST_DRAWN)
    if depth:
        draw(taxonomy, drawing, depth=depth)
        print(f"Wrote {drawing}" + f": the top {depth} levels" * (depth < taxonomy.depth))

    if not (curves := tradeoff.held_out_curves(vectors, codes, method)):
        print("No plot of accuracy against cost: that needs two classes, and two samples of one of them")
        return
    tradeoff.save_plot(curves, plot)
    print(f"Wrote {plot}", *tradeoff.summary(curves), sep="\n")


def _read(
    labels: Path, features: Path | None, backbone: str | None, image_size: int | None
) -> tuple["Taxonomy", "np.ndarray", "np.ndarray"]:
    """The labels' own taxonomy, and the features and leaves of their training samples."""
    from hrnfast.training.examples import read_splits
    from hrnfast.training.features import image_features
    from hrnfast.training.recipes import BACKBONE

    examples = read_splits(labels, features=features)[0]
    if examples.multi_label:
        raise ValueError(f"{labels} gives some samples several labels; a tree is learned from one each")
    if coarse := int((~examples.fine).sum()):
        print(f"left out {coarse:,} samples whose label stops above the classes", file=sys.stderr)
        examples = examples.subset(examples.fine)
    vectors, target = examples.inputs, examples.target
    if examples.has_files:
        unreadable = set()

        def skip(path: object, error: Exception) -> None:
            print(f"skipped: {error}", file=sys.stderr)
            unreadable.add(path)

        vectors = image_features(examples.inputs, backbone or BACKBONE, image_size, skip)
        target = target[[path not in unreadable for path in examples.inputs]]
    # A class without a sample has no place in the tree, and a tree without it would refuse its labels.
    if missing := sorted(set(examples.taxonomy.leaves.tolist()) - set(target.tolist())):
        name = examples.taxonomy.full_name(missing[0])
        raise ValueError(f"{len(missing):,} classes have no readable training sample, first {name!r}")
    return examples.taxonomy, vectors.numpy(), target.numpy()


def _names(paths: list[tuple[str, ...]]) -> list[str]:
    """The leaves' names, or their paths where a name alone would stand for two."""
    uses = Counter(path[-1] for path in paths)
    return [" ".join(path) if uses[path[-1]] > 1 else path[-1] for path in paths]
