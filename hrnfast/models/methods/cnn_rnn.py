"""CNN-RNN (Wang et al. 2016): a sample's labels as a sequence, the most frequent first."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hrnfast.metrics.membership import mask_of
from hrnfast.models.method import Backbone, Schedule
from hrnfast.models.methods.beam import Paths, beam_search
from hrnfast.models.methods.label_rnn import LabelRNN
from hrnfast.models.methods.levels import lineages
from hrnfast.models.methods.per_node import ADAM, LabelSets, check_sizes, logit
from hrnfast.ops import subtree_max
from hrnfast.taxonomy.tree import Taxonomy

COUNTED_SCORES = 1 << 22  # rows times nodes that `prepare` holds at once


class CNNRNN(LabelSets):
    """Predicts each label from the image and the labels before it, and finds the best set by beam search.

    With `closed`, ancestors are labels too and a label may only follow its parent, so every path is a set
    closed under ancestors. Without it, the labels are learnt as given and ancestors are added afterwards.
    A coarse label is learnt as it stands.

    The paper's ReLU gates are unbounded, so they are an option and sigmoids the default. The ReLU in the
    joint embedding, a learnt start symbol, never repeating a label, the beam width and the schedule are our
    choices; dropout 0.5 and weight decay 1e-4 could not be checked against the paper.
    """

    name = "cnn-rnn"
    traceable = False  # the search has no fixed graph
    order: Tensor
    longest: Tensor

    def __init__(
        self,
        taxonomy: Taxonomy,
        backbone: Backbone = "resnet50",
        pretrained: bool = True,
        embedding: int = 64,
        hidden: int = 512,
        dropout: float = 0.5,
        gates: str = "sigmoid",
        beam: int = 5,
        closed: bool = True,
    ) -> None:
        sizes = {"embedding": embedding, "hidden": hidden, "beam": beam}
        check_sizes(**sizes)
        super().__init__(taxonomy, backbone, pretrained, **sizes, dropout=dropout, gates=gates, closed=closed)
        self.beam, self.closed = beam, closed
        self.project = nn.Sequential(nn.Dropout(dropout), nn.Linear(self.width, embedding))
        self.rnn = LabelRNN(len(taxonomy), embedding, hidden, gates, dropout)
        self.register_buffer("order", taxonomy.depths.argsort(stable=True))
        self.register_buffer("longest", torch.tensor(min(len(taxonomy), 10 * taxonomy.depth)))

    def _emitted(self, target: Tensor) -> Tensor:
        paths = lineages(target, self.taxonomy)
        return mask_of(paths if self.closed else paths[..., 0], self.rnn.end)

    def prepare(self, features: Tensor | None, target: Tensor) -> None:
        """Order the labels by falling frequency, parents first among equals, and note the largest set."""
        super().prepare(features, target)
        counts = torch.zeros_like(self.order)
        self.longest.zero_()
        for rows in target.to(counts.device).split(max(1, COUNTED_SCORES // len(counts))):
            emitted = self._emitted(rows)
            counts += emitted.sum(0)
            self.longest.clamp_(min=emitted.sum(1).max())
        self.order.copy_((self.taxonomy.depths - counts * self.taxonomy.depth).argsort(stable=True))

    def _image(self, features: Tensor) -> Tensor:
        return self.project(self.standardise(features)).to(self.rnn.embedding.dtype)

    def _places(self, chosen: Tensor) -> Tensor:
        """[B, T + 1]: where each row's `chosen` nodes stand in `order`, rising, then N for END."""
        end = self.rnn.end
        places = torch.arange(end, device=chosen.device).where(chosen.index_select(1, self.order), end)
        steps = max(chosen.sum(1).tolist(), default=0)
        return F.pad(places.topk(steps, largest=False).values, (0, 1), value=end)

    def _order_with_end(self) -> Tensor:
        return F.pad(self.order, (0, 1), value=self.rnn.end)

    def loss(self, features: Tensor, target: Tensor) -> Tensor:
        end = self.rnn.end
        labels = self._order_with_end()[self._places(self._emitted(target))]
        logits = self.rnn.logits(self.rnn.contexts(labels[:, :-1]), self._image(features)[:, None])
        steps = torch.arange(labels.shape[1], device=labels.device)
        emitted_at = labels.new_full((len(labels), end + 1), len(steps))
        emitted_at.scatter_(1, labels, steps.where(labels != end, len(steps)))
        logs = logits.masked_fill(emitted_at[:, None] < steps[:, None], -math.inf).log_softmax(2)
        length = (labels != end).sum(1, keepdim=True)
        counted = (steps <= length) & (length > 0)
        return -logs.gather(2, labels[..., None])[..., 0].where(counted, 0).sum(1).mean()

    def search(self, features: Tensor, keep: int = 1, shortest: int = 0) -> Paths:
        """The `keep` best paths. For the paper's top-k protocol, set `shortest=k` and read k labels."""
        if not 0 <= shortest <= self.rnn.end or keep < 1:
            raise ValueError(f"keep must be at least 1, and shortest from 0 to {self.rnn.end}")
        parents = self.taxonomy.parents if self.closed else None
        longest = max(shortest, int(self.longest))
        return beam_search(
            self.rnn, self._image(features), max(self.beam, keep), keep, shortest, longest, parents
        )

    def label_set(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """bool [B, N], the best path's nodes with their ancestors; and each node's probability."""
        paths, plan = self.search(features, self.beam), self.taxonomy.plan
        chosen = mask_of(lineages(paths.labels[:, 0], self.taxonomy), self.rnn.end)
        return chosen, subtree_max(self._chances(features, paths), plan)

    def _chances(self, features: Tensor, paths: Paths) -> Tensor:
        """[B, N]. The paper scores paths only. Once a path has passed the more frequent labels, a label is
        in the set if it comes next, of all that may still come. We average that chance over the paths."""
        end, order, image = self.rnn.end, self._order_with_end(), self._image(features)[:, None]
        sets, set_of = paths.labels.flatten(0, 1).sort(1).values.unique(dim=0, return_inverse=True)
        set_of, places = set_of.view_as(paths.log_prob), self._places(mask_of(sets, end))[:, :-1]
        contexts = self.rnn.contexts(order[places])
        passed = F.pad(places, (1, 0), value=-1)[set_of]
        # Backwards from END, a running sum holds all that may still come.
        every_place = torch.arange(end, -1, -1, device=order.device)
        candidates, chance = self.rnn.embedding[order[every_place]], image.new_zeros(())
        for step in range(contexts.shape[1]):
            p = self.rnn.logits(contexts[set_of, step], image, candidates).softmax(2)
            chance = torch.where(
                every_place > passed[..., step, None], p / p.cumsum(2).clamp_min(1e-15), chance
            )
        chance = (paths.log_prob.softmax(1)[..., None] * chance).sum(1)
        return chance.index_select(1, end - self.order.argsort()).clamp_max(1)

    def logits(self, features: Tensor) -> Tensor:
        return logit(self.label_set(features)[1])

    def neighbours(self, nodes: Sequence[int], count: int = 4) -> tuple[Tensor, Tensor]:
        """The nearest other labels in the embedding: cosine similarities and ids, [len(nodes), count]."""
        rows = F.normalize(self.rnn.embedding.detach()[:-1])
        own = torch.as_tensor(nodes, device=rows.device)
        return (rows[own] @ rows.T).scatter_(1, own[:, None], -math.inf).topk(min(count, len(rows) - 1))

    def schedule(self, frozen: bool) -> Schedule:
        return replace(ADAM, optimizer=partial(torch.optim.RMSprop, alpha=0.9, weight_decay=1e-4))
