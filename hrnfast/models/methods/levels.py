"""A taxonomy as the methods with one output layer for each depth see it."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hrnfast.taxonomy.relations import Relations
from hrnfast.taxonomy.tree import Taxonomy


def lineages(target: Tensor, taxonomy: Taxonomy) -> Tensor:
    """[B, K, D]: from each label of `target`, [B] or [B, K], up to the top, then -1. Negative is no label."""
    return Relations(taxonomy).lineages(target[..., None].flatten(1).clamp_min(-1))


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
