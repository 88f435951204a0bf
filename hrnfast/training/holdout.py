"""Which samples are kept from training, to calibrate and to validate."""

import torch
from torch import Tensor

from hrnfast.training.examples import Examples
from hrnfast.training.runtime import mix

FOLDS = 5
ENOUGH = 450  # held-out samples with a leaf label, after which no further fold is trained
MOST_ROWS, MOST_SCORES = 5000, 1 << 27


def most_rows(examples: Examples) -> int:
    """How many samples' scores are worth keeping, and fit in memory."""
    return max(1, min(MOST_ROWS, MOST_SCORES // len(examples.taxonomy)))


def deal(examples: Examples, seed: int) -> Tensor:
    """The samples that may be held out, shuffled within each label and with a label's samples together.

    A label's only sample is not among them, since its class would be lost to training.
    """
    target = examples.target[:, 0] if examples.multi_label else examples.target
    rows = torch.randperm(len(target), generator=torch.Generator().manual_seed(mix(seed)))
    rows = rows[target[rows].argsort(stable=True)]
    return rows[target.bincount()[target[rows]] > 1]


def stand_ins(examples: Examples, seed: int) -> Tensor:
    """Samples that are their leaf's only one. Held out, they stand for the leaves that have no label.

    Those leaves get about as many new samples as these do (Good and Turing), or fewer if they are fewer.
    """
    counts, fine = examples.target.bincount(minlength=len(examples.taxonomy)), examples.fine
    rows = (fine & (counts[examples.target] == 1)).nonzero()[:, 0]
    missing = min(len(rows), int((counts[examples.taxonomy.leaves.cpu()] == 0).sum()))
    # So many that they are the same share of the held-out leaf labels as `missing` is of all.
    wanted = missing * (int(fine.sum()) - len(rows)) // max(1, int(fine.sum()) - missing)
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(mix(seed)))[:wanted]]


def take(rows: Tensor, share: float) -> Tensor:
    """``share`` of ``rows``, evenly spaced, so that each label gives its part."""
    return rows[(torch.arange(len(rows) + 1).double() * share + 1e-9).floor().diff() > 0]


def split(examples: Examples, held: Tensor) -> tuple[Examples, Examples]:
    """The rest, and the samples at ``held``."""
    return examples.subset(~torch.isin(torch.arange(len(examples)), held)), examples.subset(held)


def folds(examples: Examples, seed: int) -> list[Tensor]:
    """Disjoint sets of samples to hold out in turn: as many as it takes to see enough leaf labels."""
    rows, fine = torch.cat([deal(examples, seed), stand_ins(examples, seed)]), examples.fine
    chosen: list[Tensor] = []
    for fold in range(min(FOLDS, len(rows))):
        chosen.append(limit(examples, rows[fold::FOLDS]))
        seen = torch.cat(chosen)
        if len(seen) >= most_rows(examples) or int(fine[seen].sum()) >= min(ENOUGH, int(fine[rows].sum())):
            break
    return chosen


def limit(examples: Examples, rows: Tensor) -> Tensor:
    """At most `most_rows` of ``rows``. Those with a leaf label, which tell the most, get the most places."""
    most = most_rows(examples)
    if len(rows) <= most:
        return rows
    is_fine = examples.fine[rows]
    fine, coarse = rows[is_fine], rows[~is_fine]
    fine = take(fine, min(1, (most - min(len(coarse), most // 4)) / max(1, len(fine))))
    return torch.cat([fine, take(coarse, min(1, (most - len(fine)) / max(1, len(coarse))))])
