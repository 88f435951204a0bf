"""Which image belongs to which nodes: label tables, COCO files and class folders."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import Tensor

from hrnfast.taxonomy.draft import Draft
from hrnfast.taxonomy.label_rows import LabelRows, read_label_rows
from hrnfast.taxonomy.table import blaming
from hrnfast.taxonomy.tree import Taxonomy


@dataclass(frozen=True)
class Labels:
    """n samples, each with one node or a set of them. Every list has one entry a sample."""

    taxonomy: Taxonomy
    nodes: list[tuple[int, ...]] = field(repr=False)  # of a node and its ancestor, only the node
    paths: list[Path] = field(repr=False)  # empty if the file names no images
    splits: list[str] = field(repr=False)  # lower case; "" for none
    lines: list[int] = field(repr=False)
    rows: list[int] = field(repr=False)  # positions among the file's data rows, to pick out features
    row_count: int
    unlabelled: int = 0  # rows that were left out because every rank was blank

    def __len__(self) -> int:
        return len(self.nodes)

    @property
    def multi_label(self) -> bool:
        return any(len(nodes) > 1 for nodes in self.nodes)

    @property
    def target(self) -> Tensor:
        """Node ids [n], where each sample has one label."""
        for nodes, line in zip(self.nodes, self.lines):
            if len(nodes) > 1:
                names = " and ".join(repr(self.taxonomy.names[node]) for node in nodes)
                raise ValueError(
                    f"the sample on line {line} has several labels, {names}, where one is needed"
                )
        return self.padded()[:, 0]

    def padded(self) -> Tensor:
        """Node ids [n, K], padded with -1."""
        width = max(map(len, self.nodes), default=1)
        rows = [nodes + (-1,) * (width - len(nodes)) for nodes in self.nodes]
        return torch.tensor(rows, dtype=torch.int64).reshape(len(self), width)

    def multi_hot(self) -> Tensor:
        """bool [n, N]: each sample's labels and their ancestors."""
        parents = torch.cat([self.taxonomy.parents.cpu(), torch.tensor([-1])])
        hot, nodes = torch.zeros(len(self), len(parents), dtype=torch.bool), self.padded()
        for _ in range(self.taxonomy.depth):
            hot[torch.arange(len(self))[:, None], nodes] = True  # -1 lands in the spare last column
            nodes = parents[nodes]
        return hot[:, :-1].contiguous()

    def select(self, samples: Iterable[int]) -> "Labels":
        chosen = [int(sample) for sample in samples]
        lists = {name: values for name, values in vars(self).items() if isinstance(values, list) and values}
        return replace(self, **{name: [values[at] for at in chosen] for name, values in lists.items()})  # type: ignore[arg-type]


def read_labels(
    path: str | os.PathLike[str], taxonomy: Taxonomy | None = None, *, ranks: Sequence[str] | None = None
) -> Labels:
    """Read a label table, a COCO file or a folder of class folders.

    A table has a `path` column, relative to the file, and either one column a rank or a `label`
    column (`labels` for names with ";" between them). Several rows for one path are a label set.
    Without `taxonomy`, the labels themselves make the tree. `ranks` names the rank columns where the
    header leaves a doubt.
    """
    path = Path(path)
    with blaming(path):
        return resolve(read_label_rows(path, taxonomy, ranks), taxonomy)


def resolve(rows: LabelRows, taxonomy: Taxonomy | None) -> Labels:
    """Turn names into nodes, and merge the rows of each image."""
    first = rows.first_lines()
    if not first:
        raise ValueError("no row has a label")
    if taxonomy is None and rows.tree is None:
        draft = Draft(ranks=rows.ranks, unit=rows.unit)
        paths = ((label,) if isinstance(label, str) else label for label in first)
        ends = draft.add_paths(paths, first.values())
        taxonomy, new = Taxonomy.from_draft(draft)
        node_of = dict(zip(first, new[ends].tolist()))
    else:
        taxonomy = taxonomy or rows.tree
        assert taxonomy is not None
        node_of = {label: rows.match(label, line, taxonomy) for label, line in first.items()}

    samples: dict[object, int] = {}  # each image's first row
    found: dict[int, tuple[int, ...]] = {}
    for row, labels in enumerate(rows.labels):
        if not labels:
            continue
        nodes = tuple(node_of[label] for label in labels)
        start = samples.setdefault(rows.paths[row] if rows.paths else row, row)
        if rows.splits[row] != rows.splits[start]:
            raise ValueError(
                f"{rows.paths[row]} is in split {rows.splits[start]!r} on {rows.unit} {rows.lines[start]} "
                f"and in {rows.splits[row]!r} on {rows.unit} {rows.lines[row]}"
            )
        found[start] = found.get(start, ()) + nodes
    return Labels(
        taxonomy,
        nodes=[nodes if len(nodes) == 1 else _most_specific(nodes, taxonomy) for nodes in found.values()],
        paths=[rows.paths[row] for row in found] if rows.paths else [],
        splits=[rows.splits[row] for row in found],
        lines=[rows.lines[row] for row in found],
        rows=list(found),
        row_count=len(rows.labels),
        unlabelled=sum(not labels for labels in rows.labels),
    )


def _most_specific(nodes: tuple[int, ...], taxonomy: Taxonomy) -> tuple[int, ...]:
    ancestors = {above for node in nodes for above in taxonomy.lineage(node)[:-1]}
    return tuple(node for node in dict.fromkeys(nodes) if node not in ancestors)
