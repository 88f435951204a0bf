"""The rows of `hrnfast predict`: a path for each image, or one for each label of its set."""

import torch
from torch import Tensor

from hrnfast.decoding import Prediction, TopK
from hrnfast.deploy.predictor import Predictor
from hrnfast.ops import subtree_sum
from hrnfast.saved_scores import answer, paths_to
from hrnfast.taxonomy.tree import Taxonomy

# The input that each answer belongs to, the answers, and any top-k lists.
Answered = tuple[list[int], Prediction, TopK | None]


class Answerer:
    def __init__(self, predictor: Predictor, rank: str | None, top: int, allow: Tensor | None) -> None:
        self.predictor, self.rank, self.top, self.allow = predictor, rank, top, allow
        self.sets = predictor.model is not None and predictor.model.multi_label
        if self.sets and (rank or top or allow is not None or predictor.decoder.threshold):
            raise ValueError("this run predicts sets of labels, which take no threshold, rank, top or allow")

    @torch.no_grad()
    def __call__(self, inputs: Tensor, scores: Tensor | None = None) -> Answered:
        """``scores`` save the network's work, if the caller has them."""
        predictor, decoder = self.predictor, self.predictor.decoder
        if self.sets:
            chosen, prob = predictor.model.label_set(predictor.features(inputs))  # type: ignore[union-attr, operator]
            return *_finest(chosen.cpu(), prob.cpu(), predictor.taxonomy), None
        scores = (predictor.scores(inputs) if scores is None else scores).cpu() / decoder.temperature
        found = answer(
            scores, predictor.taxonomy, decoder.kind, decoder.threshold, self.rank, self.top, self.allow
        )
        return list(range(len(inputs))), *found


def _finest(chosen: Tensor, prob: Tensor, taxonomy: Taxonomy) -> tuple[list[int], Prediction]:
    """An answer for each chosen node that has none below it, and node -1 for an empty set."""
    finest = chosen & (subtree_sum(chosen.float(), taxonomy.plan) == 1)
    owners, node = torch.cat([~chosen.any(1, keepdim=True), finest], 1).nonzero().unbind(1)
    node = node - 1
    path = paths_to(node, taxonomy)
    along = prob[owners[:, None], path].where(path >= 0, 0)
    return owners.tolist(), Prediction(node, prob[owners, node].where(node >= 0, 0), path, along)
