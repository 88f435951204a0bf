"""A trained model under a new release of its taxonomy."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from hrnfast import runs
from hrnfast.calibration import Calibration
from hrnfast.models.hrn import HRN
from hrnfast.models.method import Method
from hrnfast.taxonomy.changes import Changes, Renames, compare
from hrnfast.taxonomy.output import csv_writer
from hrnfast.taxonomy.tree import Taxonomy

CHANGES = "changes.csv"


def carry(model: Method, taxonomy: Taxonomy, renames: Renames = ()) -> tuple[Method, Changes]:
    """A copy of `model` for `taxonomy`, in which every node that stays, moved or not, keeps its weights.

    A new leaf starts as the mean of its siblings, so that it does not stand out before it is trained.
    Of the calibration, only the temperature is kept. See `compare` for `renames`.
    """
    if model.backbone is None or not (old_rows := model.node_rows()):
        raise ValueError(
            "only a model built from a backbone's name, with a row of weights a node, can be carried"
        )
    changes = compare(model.taxonomy, taxonomy, renames)
    if len(changes.added) == len(taxonomy):
        raise ValueError("the new taxonomy has no node in common with the model's; give renames (--renames)")
    source, options = torch.tensor(changes.source), dict(model.options)
    if isinstance(model, HRN) and not model.fused and model.tree_kind != "flat":
        options["level_of"] = _levels(model.level_of, source, taxonomy)
    elif not isinstance(model, HRN):
        _refuse_new_levels(changes)
    with torch.random.fork_rng(devices=[]):
        carried = type(model)(taxonomy, model.backbone, False, **options)
    if model.preprocessing is not None and carried.trunk is not None:
        carried.trunk.set_size(model.preprocessing.size)

    state = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
    for name, nodes in carried.node_rows().items():
        if name in old_rows:
            row_of = torch.full((len(model.taxonomy) + 1,), -1)  # the last entry serves the source -1
            row_of[old_rows[name]] = torch.arange(len(old_rows[name]))
            state[name] = _rows(state[name], row_of[source], nodes, taxonomy, flat=model.kind == "flat")
    try:
        carried.load_state_dict(state)
    except RuntimeError:
        raise ValueError("the new taxonomy needs a network of another shape, so train a new run") from None
    carried.preprocessing, carried.multi_label, carried.progress = model.preprocessing, model.multi_label, 1.0
    carried.calibration = replace(Calibration.from_dict(model.calibration), doubts=[]).to_dict()
    return carried.to(model.taxonomy.device).train(model.training), changes


def carry_run(run: Path, taxonomy: Taxonomy, output: Path, renames: Renames = ()) -> Changes:
    """`carry` from one run folder to a new one, which also gets the list of changes."""
    if output.exists() and any(output.iterdir()):
        raise FileExistsError(f"{output} is not empty: choose a new folder for the carried run")
    model, changes = carry(runs.load(run), taxonomy, renames)
    runs.save(model, output, training={"carried_from": changes.old.fingerprint})
    with csv_writer(output / CHANGES, changes.header) as write:
        write(changes.rows())
    return changes


def _levels(old_levels: Tensor, source: Tensor, taxonomy: Taxonomy) -> list[int]:
    """A kept node stays on the level whose features it was trained on. A new one joins a sibling's."""
    levels, parents = old_levels[source].where(source >= 0, -1).tolist(), taxonomy.parents.tolist()
    of_children = {parent: level for parent, level in zip(parents, levels) if level >= 0}
    last = int(old_levels.max())
    for node in taxonomy.depths.argsort(stable=True).tolist():
        if levels[node] < 0:
            parent = parents[node]
            levels[node] = of_children.get(parent, min(levels[parent] + 1, last) if parent >= 0 else 0)
    if len(set(levels)) <= last:
        raise ValueError("the new taxonomy leaves a whole level of the network empty, so train a new run")
    return levels


def _refuse_new_levels(changes: Changes) -> None:
    """The other networks tie an output layer to each level, where a row from another would mean nothing."""
    old, new = (tree.depths.tolist() for tree in (changes.old, changes.new))
    for node, source in enumerate(changes.source):
        if source >= 0 and old[source] != new[node]:
            raise ValueError(f"{changes.new.names[node]!r} changes its depth, which only an HRN can follow")


def _rows(old: Tensor, row_of: Tensor, nodes: Tensor, taxonomy: Taxonomy, flat: bool) -> Tensor:
    """One row for each of `nodes`. `row_of` holds each new node's row in `old`, or -1."""
    table, parents = old.reshape(len(old), -1), taxonomy.parents.cpu()
    kept = row_of[nodes] >= 0
    rows = table[row_of[nodes]].where(kept[:, None], 0)
    families, family = parents[nodes].unique(return_inverse=True)
    counts = torch.bincount(family[kept], minlength=len(families))[:, None]
    # Zero adds nothing to a path. In a flat model it means nothing, and the parent's row, if any, does.
    fallback = table.new_zeros(1, 1)
    if flat:
        inherited = row_of[families].where(families >= 0, -1)
        fallback = table[inherited].where(inherited[:, None] >= 0, table.mean(0))
    means = rows.new_zeros(len(families), table.shape[1]).index_add_(0, family, rows) / counts
    fresh = ~kept & (torch.isin(nodes, taxonomy.leaves.cpu()) | flat)
    rows[fresh] = means.where(counts > 0, fallback)[family[fresh]]
    return rows.reshape(len(nodes), *old.shape[1:])
