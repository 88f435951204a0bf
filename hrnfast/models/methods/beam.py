"""Beam search over label sequences for a whole batch of images."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hrnfast.head.products import linear
from hrnfast.models.methods.label_rnn import LabelRNN


class Paths(NamedTuple):
    """Each image's best paths, the most probable first."""

    labels: Tensor  # [B, keep, longest], in the order emitted, padded with -1
    log_prob: Tensor  # [B, keep]; -inf where the search found fewer


class _Rules(NamedTuple):
    shortest: int
    longest: int
    parents: Tensor | None

    def next_logs(self, logits: Tensor, emitted: Tensor) -> Tensor:
        """Log probabilities [R, N + 1] of the label after `emitted` [R, step]; -inf where it may not come."""
        step, end = emitted.shape[1], logits.shape[1] - 1
        logs = logits.scatter_(1, emitted, -math.inf).log_softmax(1)
        if step == self.longest:
            logs[:, :end] = -math.inf
        elif self.parents is not None:
            # Column 0 stands for parent -1, and is always open.
            opened = torch.zeros_like(logs, dtype=torch.bool).scatter_(1, F.pad(emitted + 1, (1, 0)), True)
            logs[:, :end].masked_fill_(~opened.index_select(1, self.parents + 1), -math.inf)
        if step < self.shortest:
            logs[:, end] = -math.inf
        return logs


@torch.no_grad()
def beam_search(
    rnn: LabelRNN,
    images: Tensor,
    width: int,
    keep: int,
    shortest: int,
    longest: int,
    parents: Tensor | None = None,
) -> Paths:
    """The `keep` most probable paths of `shortest` to `longest` labels for projected `images` [B, E].

    A step extends each live path by its `width` best labels and keeps the `width` best of them all. A path
    that emits END becomes a candidate, and an image is done once its live paths are less probable than all
    its `keep` candidates. With `parents` [N], a label may only follow its parent.

    The recurrence never sees the image, so on a CPU it runs once for each distinct prefix in the batch, and
    its product with the state once for all the extensions of a prefix.
    """
    search = _search_one if images.is_cpu and len(images) == 1 else _search_many
    paths = search(rnn, images, width, keep, _Rules(shortest, longest, parents))
    torch.clear_autocast_cache()  # its weights have no gradient, and the next loss would use them
    return paths


def _search_one(rnn: LabelRNN, image: Tensor, width: int, keep: int, rules: _Rules) -> Paths:
    """Lists keep the books of a few paths faster than the thirty tensor calls of a batch's step."""
    live: list[list[int]] = [[]]
    found: list[tuple[float, list[int]]] = [(-math.inf, [])] * keep
    log_prob, (state, context) = image.new_zeros(1, 1), rnn.start()
    while True:
        logs = rules.next_logs(rnn.logits(context, image), torch.tensor(live, dtype=torch.int64))
        best, picks = logs.add_(log_prob).view(-1).topk(min(width, logs.numel()))
        steps = [(value, *divmod(pick, rnn.end + 1)) for value, pick in zip(best.tolist(), picks.tolist())]
        found += [(value, live[row]) for value, row, label in steps if label == rnn.end]
        found = sorted(found, key=lambda candidate: -candidate[0])[:keep]
        steps = [step for step in steps if step[2] != rnn.end and step[0] > found[-1][0]]
        if not steps:
            paths = [[*path, *[-1] * (rules.longest - len(path))] for _, path in found]
            return Paths(torch.tensor([paths], dtype=torch.int64), image.new_tensor([[p for p, _ in found]]))
        values, rows, labels = zip(*steps)
        live = [[*live[row], label] for row, label in zip(rows, labels)]
        log_prob, stems = image.new_tensor(values)[:, None], sorted(set(rows))
        stem, label = torch.tensor([[stems.index(row) for row in rows], labels]).unbind()
        state, context = _extend(rnn, state.index_select(0, torch.tensor(stems)), stem, label)


def _search_many(rnn: LabelRNN, images: Tensor, width: int, keep: int, rules: _Rules) -> Paths:
    batch, end, device, longest = len(images), rnn.end, images.device, rules.longest
    fan = min(width, end + 1)
    found = Paths(
        torch.full((batch, keep, longest), -1, device=device), images.new_full((batch, keep), -math.inf)
    )
    # One row for each live path: its image, its place in that image's beam, and the number of its prefix.
    image = torch.arange(batch, device=device)
    place, prefix = torch.zeros_like(image), torch.zeros_like(image)
    labels, log_prob = image.new_full((batch, longest), -1), images.new_zeros(batch)
    state, context = rnn.start()

    for step in range(longest + 1):
        logs = rules.next_logs(rnn.logits(context[prefix], images[image]), labels[:, :step])
        gains, extensions = logs.topk(fan, sorted=False)
        table = images.new_full((batch, width, fan), -math.inf)
        table[image, place] = log_prob[:, None] + gains
        rows = image.new_zeros(batch, width).index_put_(
            (image, place), torch.arange(len(image), device=device)
        )
        best, pick = table.flatten(1).topk(width)
        source = rows.gather(1, pick // fan)
        label = extensions[source, pick % fan]

        ended = (label == end) & (best > -math.inf)
        found = _merge(found, Paths(labels[source], best.where(ended, -math.inf)))
        image, place = ((label != end) & (best > found.log_prob[:, -1:])).nonzero(as_tuple=True)
        if not len(image):
            break
        source, label, log_prob = source[image, place], label[image, place], best[image, place]
        labels = labels[source]
        labels[:, step] = label
        prefix = prefix[source]
        if images.is_cpu:
            distinct, prefix = (prefix * end + label).unique(return_inverse=True)
            stems, stem_of = (distinct // end).unique_consecutive(return_inverse=True)
            state, context = _extend(rnn, state[stems], stem_of, distinct % end)
        else:  # a GPU would spend longer waiting for `unique` than computing the repeats
            state, context = rnn.advance(state[prefix], rnn.recurrent(state)[prefix], label)
            prefix = torch.arange(len(label), device=device)
    return found


def _extend(rnn: LabelRNN, states: Tensor, stem: Tensor, label: Tensor) -> tuple[Tensor, Tensor]:
    """`LabelRNN.advance` from `states[stem]`, with products that suit a few rows on a CPU."""
    drive = linear(rnn.embedding.index_select(0, label), rnn.input.weight, rnn.input.bias)
    drive += linear(states, rnn.recurrent.weight).index_select(0, stem)
    return rnn.cell(states.index_select(0, stem), drive)


def _merge(old: Paths, new: Paths) -> Paths:
    log_prob, pick = torch.cat([old.log_prob, new.log_prob], 1).topk(old.log_prob.shape[1])
    labels = torch.cat([old.labels, new.labels], 1).take_along_dim(pick[..., None], 1)
    return Paths(labels.masked_fill_(log_prob[..., None] == -math.inf, -1), log_prob)
