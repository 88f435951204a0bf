"""The shape of a learned classifier: nested sets of classes, as a binary tree or a DAG."""

from typing import NamedTuple

import numpy as np


class Hierarchy(NamedTuple):
    """V nodes, of which the M inner ones come first. Node 0 holds every class; parents precede children."""

    children: np.ndarray  # int32 [M, 2]
    spans: np.ndarray  # int32 [V, 2]: the start and stop of each node's classes in `members`
    members: np.ndarray  # int32

    def classes(self, node: int) -> np.ndarray:
        start, stop = self.spans[node]
        return self.members[start:stop]

    def sides(self, node: int) -> tuple[np.ndarray, np.ndarray]:
        """The classes that only the left child holds, and those that only the right one does."""
        left, right = (self.classes(child) for child in self.children[node])
        return np.setdiff1d(left, right, assume_unique=True), np.setdiff1d(right, left, assume_unique=True)

    def check(self, class_count: int) -> None:
        """Refuse arrays that would lead the compiled traversal outside them."""
        inner = len(self.children)
        start, stop = self.spans.T
        if not (
            self.children.shape == (inner, 2)
            and len(self.spans) > inner
            and ((np.arange(inner)[:, None] < self.children) & (self.children < len(self.spans))).all()
            and ((start >= 0) & (start < stop) & (stop <= len(self.members))).all()
            and ((self.members >= 0) & (self.members < class_count)).all()
        ):
            raise ValueError("the hierarchy refers to nodes or classes that do not exist")

    @classmethod
    def from_merges(cls, merges: np.ndarray) -> "Hierarchy":
        """The tree in which row i of ``merges`` [C - 1, 2] joins two clusters into cluster C + i.

        Clusters below C are single classes, as in a scipy linkage.
        """
        inner = len(merges)
        count = inner + 1
        children = np.where(merges < count, inner + merges, 2 * inner - merges)[::-1].astype(np.int32)
        sizes = np.ones(inner + count, np.int32)
        starts = np.zeros_like(sizes)
        for node in reversed(range(inner)):
            sizes[node] = sizes[children[node]].sum()
        for node, (left, right) in enumerate(children):
            starts[left], starts[right] = starts[node], starts[node] + sizes[left]
        members = np.argsort(starts[inner:]).astype(np.int32)
        return cls(np.ascontiguousarray(children), np.stack([starts, starts + sizes], axis=1), members)
