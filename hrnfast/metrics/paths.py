"""Metrics for samples that have one label each, at any depth."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from hrnfast.decoding import Prediction, decode
from hrnfast.metrics.confidence import Reliability, SpecificityCurve, specificities
from hrnfast.metrics.counts import macro_by_rank, pooled, ratio
from hrnfast.metrics.membership import mask_of, nodes_of
from hrnfast.metrics.ranking import AveragePrecision
from hrnfast.ops import subtree_max
from hrnfast.ops.checks import wide
from hrnfast.probabilities import marginals
from hrnfast.taxonomy.relations import Relations

if TYPE_CHECKING:
    from hrnfast.taxonomy.tree import Taxonomy

CHUNK_SCORES = 1 << 20
# Answers are counted this many at a time: for one batch, the calls cost more than the work.
WAITING_ROWS = 2048


class TreeMetrics:
    """Accumulates every figure for one answer a sample, in memory that depends on the taxonomy alone.

    Nodes are compared, never names. What lies below a coarse label is unknown, so it counts neither for
    nor against an answer. The sums live on the taxonomy's device.
    """

    def __init__(self, taxonomy: Taxonomy) -> None:
        self.taxonomy = taxonomy
        self._tree = tree = Relations(taxonomy)
        self._specificity = specificities(tree)
        deepest = subtree_max(taxonomy.depths[None].float(), taxonomy.plan)[0].long()
        self._heights = torch.cat([deepest, deepest.max()[None]]) - tree.depths
        self._totals: Counter[str] = Counter()
        # Each node's hits, answers and labels, and its labels that got an answer. Column 0 takes the padding.
        self._counts = torch.zeros(4, len(taxonomy) + 1, dtype=torch.int64, device=taxonomy.device)
        # One column for each rank, and a last one for the answer itself.
        self._reliability = Reliability(tree.ranks + 1, taxonomy.device)
        self._ranking = AveragePrecision(taxonomy.device)
        self._curve = SpecificityCurve(tree, self._specificity)
        self._waiting: list[Tensor] = []

    @torch.no_grad()
    def update(
        self, prediction: Prediction | Tensor, target: Tensor, marginals: Tensor | None = None
    ) -> None:
        """Add a batch.

        Args:
            prediction: what ``decode`` returns; or node ids [B]; or a node for each rank [B, R], which
                need not form a path. -1 is no answer. Only a Prediction has calibration figures.
            target: node ids [B]. A row with -100 or -1 is left out.
            marginals: [B, N] probabilities, for AU(PRC) and, with a Prediction, the specificity curve.
        """
        tree = self._tree
        target = tree.checked(target, "target")
        decoded = prediction if isinstance(prediction, Prediction) else None
        given = tree.checked(
            prediction.path if isinstance(prediction, Prediction) else prediction, "prediction"
        )
        prob = None if decoded is None else decoded.prob.to(target.device)
        marginals = None if marginals is None else marginals.to(target.device)
        self._check(given, target, marginals, decoded)
        if not (kept := target >= 0).all():
            given, target = given[kept], target[kept]
            prob, marginals = (None if values is None else values[kept] for values in (prob, marginals))

        if marginals is not None:  # first, since it may refuse them
            self._rank_nodes(marginals, target)
            if prob is not None:
                self._curve.update(marginals, target)
        batch = [given, target] if prob is None else [given, target, prob.clone()]
        if [*map(Tensor.dim, batch)] == [*map(Tensor.dim, self._waiting)]:
            # Joined at once, since many small tensors that outlive their batches would fragment the heap.
            batch = [torch.cat(pair) for pair in zip(self._waiting, batch)]
        else:
            self._count_waiting()
        self._waiting = batch
        if len(batch[0]) >= WAITING_ROWS:
            self._count_waiting()

    def severity(self, answer: Tensor, target: Tensor) -> Tensor:
        """[B]: the height above the leaves at which a wrong answer's path meets the label's; 0 if right."""
        tree = self._tree
        truth = tree.lineages(target)
        shared = truth.where(tree.contains(truth, answer[:, None]), -1)
        return self._heights[shared].amin(1) * tree.contradicts(answer, target)

    def _check(
        self, given: Tensor, target: Tensor, marginals: Tensor | None, decoded: Prediction | None
    ) -> None:
        if target.dim() != 1:
            raise ValueError(f"target must be [B], got {list(target.shape)}; label sets need LabelSetMetrics")
        rows, width = len(target), self._tree.ranks if decoded is None else self._tree.depth
        if given.shape not in [(rows,), (rows, width)]:
            raise ValueError(f"prediction must be [{rows}] or [{rows}, {width}], got {list(given.shape)}")
        if decoded is None and given.dim() == 2:
            columns = torch.arange(width, device=given.device)
            if ((self._tree.rank_of[given] != columns) & (given >= 0)).any():
                raise ValueError(f"the columns of prediction must hold nodes of {self.taxonomy.ranks}")
        if marginals is not None and marginals.shape != (rows, self._tree.size):
            raise ValueError(f"marginals must be [{rows}, {self._tree.size}], got {list(marginals.shape)}")
        # Such a row has no answer, and would pass for a cautious one.
        if decoded is not None and (decoded.confidence.isnan().to(target.device) & (target >= 0)).any():
            raise ValueError("a prediction has confidence NaN: its scores held NaN or +inf")

    def _count_waiting(self) -> None:
        if not self._waiting:
            return
        tree, (given, target, *prob) = self._tree, self._waiting
        self._waiting = []
        if given.dim() == 1:
            claims = tree.lineages(given)
            answer, answered_ranks = given, tree.by_rank(claims)
        else:
            claims = self._with_ancestors(given)
            answer = given.gather(1, tree.depths[given].argmax(1, keepdim=True))[:, 0]
            answered_ranks = tree.by_rank(given) if prob else given
        true_ranks = tree.by_rank(tree.lineages(target))
        # A leaf's label is complete: an answer at a rank that it lacks is known to be wrong.
        judged = answered_ranks.where((true_ranks >= 0) | tree.is_leaf[target, None], -1)
        self._count_ranks(judged, true_ranks)
        self._count_paths(claims, answer, target)
        if prob:
            self._count_confidences(given, prob[0], answer, target, judged, true_ranks)

    def _with_ancestors(self, nodes: Tensor) -> Tensor:
        """Each row's nodes and all their ancestors, once each, among -1s."""
        tree = self._tree
        above = torch.nn.functional.pad(nodes[:, :-1], (1, 0), value=-1)
        if ((tree.parents[nodes] == above) | (nodes < 0)).all():
            return nodes  # whole paths already
        if tree.ranks * tree.depth > tree.size:  # a deep tree has fewer nodes than the lineages would hold
            return nodes_of(subtree_max(mask_of(nodes, tree.size).float(), self.taxonomy.plan) > 0)
        closed = tree.lineages(nodes).flatten(1).sort(1).values
        closed[:, 1:].masked_fill_(closed[:, 1:] == closed[:, :-1], -1)
        return closed

    def _count_ranks(self, answers: Tensor, labels: Tensor) -> None:
        hits, answered = labels.where(answers == labels, -1), labels.where(answers >= 0, -1)
        nodes = torch.stack([hits, answers, labels, answered]).flatten(1) + 1
        self._counts.scatter_add_(1, nodes, nodes.new_ones(1).expand_as(nodes))

    def _count_paths(self, claims: Tensor, answer: Tensor, target: Tensor) -> None:
        tree = self._tree
        named = claims >= 0
        hits = (tree.contains(claims, target[:, None]) & named).sum(1)
        wrong = tree.contradicts(claims, target[:, None]).sum(1)
        labels = tree.depths[target] + 1
        severity = self.severity(answer, target)
        sums = {
            "count": target >= 0,
            "hits": hits,
            "claims": hits + wrong,
            "labels": labels,
            "exact": (hits == labels) & (wrong == 0),
            "consistent": named.sum(1) == tree.depths[answer] + 1,
            "correct": wrong == 0,
            "mistakes": severity > 0,
            "severity": severity,
            "specificity": self._specificity[answer],
        }
        self._totals.update(dict(zip(sums, torch.stack([*sums.values()]).sum(1).tolist())))

    def _count_confidences(
        self, path: Tensor, prob: Tensor, answer: Tensor, target: Tensor, answers: Tensor, labels: Tensor
    ) -> None:
        tree = self._tree
        # Under a coarse label the path is judged at the label's depth, whether it is right or wrong there.
        # Dropping only the answers that cannot be judged would keep the mistakes and lose the successes.
        depth = tree.depths[answer]
        depth = depth.where(tree.is_leaf[target], depth.minimum(tree.depths[target])).clamp_min(0)[:, None]
        judged = path.gather(1, depth)
        self._reliability.update(
            confidence=torch.cat([tree.by_rank(path, prob), prob.gather(1, depth)], 1),
            right=torch.cat([answers == labels, ~tree.contradicts(judged, target[:, None])], 1),
            counted=torch.cat([answers >= 0, judged >= 0], 1),
        )

    def _rank_nodes(self, marginals: Tensor, target: Tensor) -> None:
        tree, truth, unknown = self._tree, self._tree.lineages(target), None
        if not tree.is_leaf[target].all():
            position = tree.enter[:-1]
            unknown = (tree.enter[target, None] < position) & (position < tree.leave[target, None])
        rows, steps = (truth >= 0).nonzero(as_tuple=True)
        self._ranking.update(marginals, (rows, truth[rows, steps]), unknown)

    def compute(self) -> dict[str, Any]:
        """The figures so far, as plain JSON. docs/metrics.md defines each."""
        self._count_waiting()
        totals, ranks, counts = self._totals, self.taxonomy.ranks, self._counts[:, 1:]
        by_rank = counts.new_zeros(4, len(ranks) + 1).index_add_(1, self.taxonomy.rank_of + 1, counts)
        hits, _, labels, answered = by_rank[:, 1:].tolist()
        return {
            "count": int(totals["count"]),
            "accuracy": dict(zip(ranks, map(ratio, hits, labels))),
            "support": dict(zip(ranks, labels)),
            "answered": dict(zip(ranks, map(ratio, answered, labels))),
            **macro_by_rank(counts[:3], self.taxonomy),
            "auprc": self._ranking.compute(),
            "hierarchical": pooled(totals["hits"], totals["claims"], totals["labels"]),
            "exact_match": ratio(totals["exact"], totals["count"]),
            "consistency": ratio(totals["consistent"], totals["count"]),
            "correct": ratio(totals["correct"], totals["count"]),
            "specificity": ratio(totals["specificity"], totals["count"]),
            "mistake_severity": ratio(totals["severity"], totals["mistakes"]),
            "ece": self._reliability.error(-1),
            "rank_ece": {rank: self._reliability.error(column) for column, rank in enumerate(ranks)},
            "reliability": {rank: self._reliability.curve(column) for column, rank in enumerate(ranks)},
            "specificity_curve": self._curve.compute(),
        }


def best_per_rank(node_scores: Tensor, taxonomy: Taxonomy) -> Tensor:
    """[B, R]: each rank's highest of ``node_scores`` [B, N], as per-level classifiers answer.

    The result need not be a path. In a ragged tree, a row's first leaf settles which ranks it has.
    """
    tree = Relations(taxonomy.to(node_scores.device))
    best = tree.parents.new_full([len(node_scores), tree.ranks], -1)
    last = tree.parents.new_full([len(node_scores)], -1)
    for rank in range(tree.ranks):
        if len(nodes := torch.where(tree.rank_of == rank)[0]):
            best[:, rank] = nodes[node_scores[:, nodes].argmax(1)]
            last = last.where(tree.is_leaf[last], best[:, rank])
    return best.where(tree.by_rank(tree.lineages(last)) >= 0, -1)


@torch.no_grad()
def score(
    scores: Tensor,
    target: Tensor,
    taxonomy: Taxonomy,
    kind: str = "hrn",
    temperature: float = 1.0,
    threshold: float | None = None,
) -> dict[str, Any]:
    """Decode raw ``scores`` and return all of TreeMetrics' figures against ``target``."""
    if len(scores) != len(target):
        raise ValueError(f"got {len(scores)} rows of scores and {len(target)} targets")
    taxonomy = taxonomy.to(scores.device)
    metrics = TreeMetrics(taxonomy)
    rows = max(1, CHUNK_SCORES // len(taxonomy))
    for part, labels in zip(scores.split(rows), target.split(rows)):
        part = part.to(wide(part.dtype)) / temperature
        metrics.update(decode(part, taxonomy, kind, threshold), labels, marginals(part, taxonomy, kind))
    return metrics.compute()
