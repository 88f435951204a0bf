"""`TreeHead`: an output layer that knows its loss and its decoder."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hrnfast.decoding import Prediction, TopK, check_decoding, checked_topk, decode, topk
from hrnfast.head.checks import check_layer, check_sparse
from hrnfast.head.chunks import chunked_answers
from hrnfast.head.layout import CLASSES, LEAVES, layout_of
from hrnfast.head.loss import linear_tree_loss
from hrnfast.head.products import is_traced
from hrnfast.head.search import MAX_BEAM, SEARCHES, Found, beam_topk, best_first
from hrnfast.ops.checks import checked_allow, layer_size
from hrnfast.ops.module import TreeModule
from hrnfast.taxonomy.tree import Taxonomy

LARGE = 10_000
PROBE = 8  # rows that are searched before the rest of a batch is


def is_large(taxonomy: Taxonomy) -> bool:
    """Whether a batch's scores are big enough for the fused loss to be worth its fourth product."""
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
        allow = self._checked(features, allow)
        rank = CLASSES if threshold is None else LEAVES
        if found := self._search(features, allow, rank, 1, threshold, temperature):
            return Prediction(found.node[:, 0], found.prob[:, 0], found.path, found.path_prob)

        def answer(scores: Tensor, allow: Tensor | None) -> Prediction:
            return decode(scores, self.taxonomy, self.kind, threshold, allow, temperature)

        return Prediction(*chunked_answers(features, self.weight, self.bias, allow, answer))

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
        allow = self._checked(features, allow)
        if beam is not None:
            if not self._searchable(allow, position):
                raise ValueError('a beam needs kind="conditional", classes that are leaves and no allow mask')
            if not k <= beam <= MAX_BEAM:
                raise ValueError(f"beam must lie between k = {k} and {MAX_BEAM}, not {beam}")
            if features.is_cuda and features.dtype != torch.float64:
                layout = layout_of(self.taxonomy, features.device)
                return TopK(
                    *beam_topk(features, self.weight, self.bias, layout, position, k, beam, temperature)
                )
        if found := self._search(features, allow, position, k, None, temperature):
            return TopK(found.node, found.prob)

        def answer(scores: Tensor, allow: Tensor | None) -> TopK:
            return topk(scores, self.taxonomy, k, self.kind, rank, allow, temperature)

        return TopK(*chunked_answers(features, self.weight, self.bias, allow, answer))

    def _checked(self, features: Tensor, allow: Tensor | None) -> Tensor | None:
        check_layer(features, self.weight, self.bias, self.taxonomy.plan, self.kind)
        return checked_allow(allow, features, self.taxonomy.plan)

    def _searchable(self, allow: Tensor | None, rank: int) -> bool:
        """A mask renormalises over the whole tree, and an inner class's marginal is not its chance to end."""
        if self.kind != "conditional" or allow is not None:
            return False
        return rank != CLASSES or layout_of(self.taxonomy, self.weight.device).classes_are_leaves

    def _search(
        self,
        features: Tensor,
        allow: Tensor | None,
        rank: int,
        k: int,
        threshold: float | None,
        temperature: float,
    ) -> Found | None:
        """None where scoring every node is the only way, or the faster one."""
        if (
            is_traced()
            or not features.is_cpu
            or self.weight.dtype not in SEARCHES
            or not self._searchable(allow, rank)
        ):
            return None
        arguments = (
            self.weight,
            self.bias,
            layout_of(self.taxonomy, features.device),
            rank,
            k,
            threshold,
            temperature,
        )
        first = best_first(features[:PROBE], *arguments)
        if len(features) <= PROBE:
            return first
        # Across a batch, a matrix product scores a node about ten times faster than the search does.
        if first.scored.sum() > PROBE * self.out_features // 10:
            return None
        return Found(*map(torch.cat, zip(first, best_first(features[PROBE:], *arguments))))

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, kind={self.kind!r}"
