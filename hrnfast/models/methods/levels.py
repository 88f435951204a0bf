"""A taxonomy as the methods with one output layer for each depth see it."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hrnfast.ops import path_sum, subtree_sum
from hrnfast.taxonomy.relations import Relations
from hrnfast.taxonomy.tree import Taxonomy


def mask_of(nodes: Tensor, count: int) -> Tensor:
    """bool [B, count]: true at each row's `nodes` [B, ...]. -1 is padding."""
    mask = torch.zeros(len(nodes), count + 1, dtype=torch.bool, device=nodes.device)
    return mask.scatter_(1, nodes.flatten(1) + 1, True)[:, 1:]


def lineages(target: Tensor, taxonomy: Taxonomy) -> Tensor:
    """[B, K, D]: from each label of `target`, [B] or [B, K], up to the top, then -1. Negative is no label."""
    return Relations(taxonomy).lineages(target[..., None].flatten(1).clamp_min(-1))


def membership(target: Tensor, taxonomy: Taxonomy, complete: bool = False) -> tuple[Tensor, Tensor]:
    """Two bool [B, N]: whether a row belongs to each node, and whether its labels settle that.

    What lies below a coarse label is unsettled, and so is all of a row with no label, unless the labels are
    `complete`: then whatever is not labelled is absent.
    """
    labels = target[..., None].flatten(1)
    labelled = (any_label := labels.amax(1, keepdim=True)) >= 0
    labels = labels.where(labels >= 0, any_label.clamp_min(0))
    marks = torch.zeros(len(labels), len(taxonomy), device=labels.device)
    below = subtree_sum(marks.scatter_(1, labels, labelled.float().expand_as(labels)), taxonomy.plan)
    member = below.bool()
    if complete:
        return member, torch.ones_like(member)
    finest = marks.scatter_(1, labels, (below.gather(1, labels) == 1).float())
    return member, (member | ~path_sum(finest, taxonomy.plan).bool()) & labelled


def rows_of(layer: str, nodes: Tensor) -> dict[str, Tensor]:
    """`Method.node_rows` of one linear layer."""
    return {f"{layer}.weight": nodes, f"{layer}.bias": nodes}


class Levels(nn.Module):
    """Moves between [B, N] tensors in node order and one tensor for each depth, coarse to fine."""

    order: Tensor
    position: Tensor

    def __init__(self, taxonomy: Taxonomy) -> None:
        super().__init__()
        depths = taxonomy.depths
        self.sizes: list[int] = depths.bincount().tolist()
        # Deeper levels need an answer for the paths that have ended above them.
        self.shallowest_leaf = int(depths[taxonomy.leaves].min())
        self.register_buffer("order", depths.argsort(stable=True), persistent=False)
        self.register_buffer("position", self.order.argsort(), persistent=False)

    def split(self, values: Tensor) -> Sequence[Tensor]:
        return values.index_select(1, self.order).split(self.sizes, 1)

    def join(self, levels: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(levels), 1).index_select(1, self.position)

    def rows(self, layer: str) -> dict[str, Tensor]:
        """`Method.node_rows` of the output layers, whose names are `layer` with a depth for its {}."""
        nodes = self.order.cpu().split(self.sizes)
        return {
            key: ids
            for depth, ids in enumerate(nodes)
            for key, ids in rows_of(layer.format(depth), ids).items()
        }

    def log_softmax(self, logits: Tensor) -> list[Tensor]:
        """Within each level. Below a leaf, a last column with logit 0 stands for "the path has ended"."""
        return [
            F.pad(level, (0, int(depth > self.shallowest_leaf))).log_softmax(1)
            for depth, level in enumerate(self.split(logits.float()))
        ]

    def softmax(self, logits: Tensor) -> Tensor:
        return self.join([level[:, :size] for level, size in zip(self.log_softmax(logits), self.sizes)]).exp()

    def cross_entropies(self, logits: Tensor, member: Tensor, settled: Tensor) -> Tensor:
        """[D]: each level's cross-entropy over the batch. Levels below a coarse label add nothing."""
        losses = []
        for logs, truth, known in zip(self.log_softmax(logits), self.split(member), self.split(settled)):
            column = torch.where(truth.any(1), truth.byte().argmax(1), logs.shape[1] - 1)
            losses.append(-logs.gather(1, column[:, None])[:, 0].where(known.all(1), 0).mean())
        return torch.stack(losses)
