"""The answers behind the rows of `hrnfast predict`: a path for each image, or one for each label of its set."""

import torch
from torch import Tensor

from hrnfast.decoding import Prediction, TopK
from hrnfast.deploy.predictor import Predictor
from hrnfast.ops import subtree_sum
from hrnfast.saved_scores import answer
from hrnfast.taxonomy.relations import Relations
from hrnfast.taxonomy.tree import Taxonomy


class Answerer:
    """``answerer(inputs)`` gives the input that each answer belongs to, the answers, and any top-k lists."""

    def __init__(self, predictor: Predictor, rank: str | None, top: int, allow: Tensor | None) -> None:
        self.predictor, self.rank, self.top, self.allow = predictor, rank, top, allow
        self.sets = predictor.model is not None and predictor.model.multi_label
        if self.sets and (rank or top or allow is not None or predictor.decoder.threshold):
            raise ValueError("this run predicts sets of labels, which take no threshold, rank, top or allow")

    @torch.no_grad()
    def __call__(self, inputs: Tensor) -> tuple[list[int], Prediction, TopK | None]:
        predictor, decoder = self.predictor, self.predictor.decoder
        if self.sets:
            chosen, prob = predictor.model.label_set(predictor.features(inputs))  # type: ignore[union-attr, operator]
            return *_finest(chosen.cpu(), prob.cpu(), predictor.taxonomy), None
        scores = predictor.scores(inputs).cpu() / decoder.temperature
        found = answer(
            scores, predictor.taxonomy, decoder.kind, decoder.threshold, self.rank, self.top, self.allow
        )
        return list(range(len(inputs))), *found


def _finest(chosen: Tensor, prob: Tensor, taxonomy: Taxonomy) -> tuple[list[int], Prediction]:
    """An answer for each chosen node that has none below it, and node -1 for an empty set."""
    finest = chosen & (subtree_sum(chosen.float(), taxonomy.plan) == 1)
    owners, node = torch.cat([~chosen.any(1, keepdim=True), finest], 1).nonzero().unbind(1)
    node = node - 1
    upward = Relations(taxonomy).lineages(node)
    steps = (upward >= 0).sum(1, keepdim=True) - 1 - torch.arange(taxonomy.depth)
    path = upward.gather(1, steps % taxonomy.depth)
    along = prob[owners[:, None], path].where(path >= 0, 0)
    return owners.tolist(), Prediction(node, prob[owners, node].where(node >= 0, 0), path, along)
