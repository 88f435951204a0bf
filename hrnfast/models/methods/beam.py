"""Beam search over label sequences for a whole batch of images."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

if TYPE_CHECKING:
    from hrnfast.models.methods.label_rnn import LabelRNN


class Paths(NamedTuple):
    """Each image's best paths, the most probable first."""

    labels: Tensor  # [B, keep, longest], in the order emitted, padded with -1
    log_prob: Tensor  # [B, keep]; -inf where the search found fewer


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
    batch, end, device = len(images), rnn.end, images.device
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
        logs = (
            rnn.logits(context[prefix], images[image]).scatter_(1, labels[:, :step], -math.inf).log_softmax(1)
        )
        if step == longest:
            logs[:, :end] = -math.inf
        elif parents is not None:
            # Parent -1 reads the last column, which is always open.
            opened = torch.zeros_like(logs, dtype=torch.bool).scatter_(1, labels[:, :step], True)
            opened[:, end] = True
            logs[:, :end].masked_fill_(~opened[:, parents], -math.inf)
        if step < shortest:
            logs[:, end] = -math.inf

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
            distinct, extended = (prefix * end + label).unique(return_inverse=True)
            stems, stem_of = (distinct // end).unique_consecutive(return_inverse=True)
            state = state[stems]
            state, context = rnn.advance(state[stem_of], rnn.recurrent(state)[stem_of], distinct % end)
            prefix = extended
        else:  # a GPU would spend longer waiting for `unique` than computing the repeats
            state, context = rnn.advance(state[prefix], rnn.recurrent(state)[prefix], label)
            prefix = torch.arange(len(label), device=device)
    return found


def _merge(old: Paths, new: Paths) -> Paths:
    log_prob, pick = torch.cat([old.log_prob, new.log_prob], 1).topk(old.log_prob.shape[1])
    labels = torch.cat([old.labels, new.labels], 1).take_along_dim(pick[..., None], 1)
    return Paths(labels.masked_fill_(log_prob[..., None] == -math.inf, -1), log_prob)
