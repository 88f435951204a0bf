"""Reading what the user gives to `train`, and refusing it early if it cannot be used."""

import os
from collections.abc import Sequence
from typing import Any

from hrnfast.images import File
from hrnfast.models.method import Method
from hrnfast.taxonomy.tree import Taxonomy
from hrnfast.training.examples import Examples, read_splits


def read_samples(
    labels: File | Examples,
    taxonomy: File | Taxonomy | None,
    features: Any,
    validation: float | File | Examples | None,
    model: Method | None,
    ranks: Sequence[str] | None = None,
) -> tuple[Examples, Examples | float | None]:
    """The training samples, and the validation samples or the share to set aside."""
    if taxonomy is not None and not isinstance(taxonomy, Taxonomy):
        taxonomy = Taxonomy.load(taxonomy)
    if isinstance(labels, Examples):
        if taxonomy is not None or features is not None or ranks is not None:
            raise ValueError("Examples bring their own taxonomy, ranks and features")
        examples, marked = labels, None
    else:
        taxonomy = taxonomy or (model.taxonomy if model else None)
        examples, marked = read_splits(labels, taxonomy, features, ranks)
    if validation is None:
        return examples, marked
    if isinstance(validation, int | float):
        if not 0 <= validation <= 0.5:
            raise ValueError(f"validation is a share between 0 and 0.5, or a label file; got {validation}")
        return examples, float(validation)
    if isinstance(validation, Examples):
        return examples, validation
    if examples.has_features:
        raise ValueError("with precomputed features, mark the validation rows `val` in a `split` column")
    return examples, Examples.read(validation, examples.taxonomy)


def check_samples(model: Method, examples: Examples, held: Examples | float | None) -> None:
    for part in (examples, held) if isinstance(held, Examples) else (examples,):
        if part.taxonomy.fingerprint != model.taxonomy.fingerprint:
            raise ValueError("the model and its samples have different taxonomies")
        if part.multi_label and not model.label_sets:
            raise ValueError(
                f"some samples have several labels, and model {model.name!r} takes one a sample: "
                "use c-hmcnn, hmcn, hmc-lmlp or cnn-rnn"
            )
        if part.has_features != examples.has_features:
            raise ValueError("training and validation samples must both be images, or both features")
        if part.inputs.shape[1] != model.width if part.has_features else model.preprocessing is None:
            raise ValueError(f"the model takes features of width {model.width}")
        if part.has_features:
            # The methods for label sets, which come from tabular data, fill in missing values.
            broken = (part.inputs.isinf() if model.label_sets else ~part.inputs.isfinite()).any(1).nonzero()
            if len(broken):
                raise ValueError(f"the features of sample {int(broken[0])} hold NaN or infinity")
    if isinstance(held, Examples) and examples.has_files and held.has_files:
        trained = {os.path.realpath(path) for path in examples.inputs}
        if both := [path for path in held.inputs if os.path.realpath(path) in trained]:
            raise ValueError(f"{len(both)} validation images are also training images, first {both[0]}")
