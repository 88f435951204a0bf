"""`TreeHead`: an output layer that knows its loss and its decoder."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hrnfast.decoding import Prediction, TopK, check_decoding, checked_topk
from hrnfast.head import answers, library
from hrnfast.head.checks import check_layer, check_sparse
from hrnfast.head.loss import linear_tree_loss
from hrnfast.head.products import autocast_dtype
from hrnfast.head.search import MAX_BEAM
from hrnfast.ops.checks import checked_allow, layer_size
from hrnfast.ops.module import TreeModule
from hrnfast.taxonomy.tree import Taxonomy

LARGE = 10_000


def is_large(taxonomy: Taxonomy) -> bool:
    """Whether a batch's scores can be too big to hold."""
    return len(taxonomy) >= LARGE


class TreeHead(TreeModule):
    """A linear layer, with the parameters of ``nn.Linear``, whose loss and decoders never hold [B, N].

    ``head(features)`` gives the scores themselves. ``sparse`` is as in `linear_tree_loss`.
    """

    def __init__(
        self,
        in_features: int,
        taxonomy: Taxonomy,
        kind: str = "hrn",
        bias: bool = True,
        *,
        sparse: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(taxonomy)
        check_sparse(sparse, kind)
        self.kind, self.sparse = kind, sparse
        self.in_features, self.out_features = in_features, layer_size(taxonomy.plan, kind)
        layer = nn.Linear(in_features, self.out_features, bias, device, dtype)
        self.weight: Tensor = layer.weight
        self.bias: Tensor | None = layer.bias

    def forward(self, features: Tensor) -> Tensor:
        return F.linear(features, self.weight, self.bias)

    def loss(
        self,
        features: Tensor,
        target: Tensor,
        *,
        node_weight: Tensor | None = None,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> Tensor:
        """`linear_tree_loss` of this layer."""
        return linear_tree_loss(
            *(features, self.weight, self.bias, target, self.taxonomy, self.kind),
            node_weight=node_weight,
            ignore_index=ignore_index,
            reduction=reduction,
            label_smoothing=label_smoothing,
            sparse=self.sparse,
        )

    def decode(
        self,
        features: Tensor,
        threshold: float | None = None,
        allow: Tensor | None = None,
        temperature: float = 1.0,
    ) -> Prediction:
        """``hrnfast.decode(head(features), ...)``. A `"conditional"` head on the CPU gets there by search."""
        check_decoding(threshold, temperature)
        layer, plan = self._checked(features, allow), self.taxonomy.plan
        if library.is_compiled():
            options = temperature, threshold, plan.depth, autocast_dtype(features)
            return Prediction(*library.decode(*layer, plan.handle, self.kind, *options))
        return Prediction(*answers.decode(*layer, plan, self.kind, temperature, threshold))

    def topk(
        self,
        features: Tensor,
        k: int,
        rank: str | int | None = None,
        allow: Tensor | None = None,
        temperature: float = 1.0,
        beam: int | None = None,
    ) -> TopK:
        """``hrnfast.topk(head(features), ...)``. A `"conditional"` head on the CPU gets there by search.

        On a GPU such a head may be given a ``beam``, the number of nodes to keep at each depth. That can miss
        an answer, but the probabilities it returns are exact. The CPU's exact search needs no beam.
        """
        check_decoding(None, temperature)
        k, position = checked_topk(self.taxonomy.plan, k, rank)
        if beam is not None and not k <= beam <= MAX_BEAM:
            raise ValueError(f"beam must lie between k = {k} and {MAX_BEAM}, not {beam}")
        layer, plan = self._checked(features, allow), self.taxonomy.plan
        options = temperature, k, position, beam
        if library.is_compiled():
            return TopK(*library.topk(*layer, plan.handle, self.kind, *options, autocast_dtype(features)))
        return TopK(*answers.topk(*layer, plan, self.kind, *options))

    def _checked(
        self, features: Tensor, allow: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
        check_layer(features, self.weight, self.bias, self.taxonomy.plan, self.kind)
        allow = checked_allow(allow, features, self.taxonomy.plan)
        # Under `no_grad` instead, autocast would keep a weight without gradient for the next loss.
        bias = None if self.bias is None else self.bias.detach()
        return features.detach(), self.weight.detach(), bias, allow

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, kind={self.kind!r}"
