"""Routing, beam search and C-HMCNN's loss, written as their papers state them. Benchmarks race these too."""

import math

import torch
import torch.nn.functional as F

from hrnfast.models.methods.routing import squash


def route_by_sums(u, weights, rounds):
    """u [B, I, K] and one weight [I, J, E, K] for each level -> [B, all J, E]."""
    levels = []
    for weight in weights:
        votes = torch.einsum("ijek,bik->bije", weight, u)
        b = votes.new_zeros(votes.shape[:3])
        for left in reversed(range(rounds)):
            v = squash((b.softmax(2)[..., None] * votes).sum(1))
            if left:
                b = b + (votes * v[:, None]).sum(3)
        levels.append(v)
    return torch.cat(levels, 1)


def route_by_products(u, weights, rounds):
    """The same with the sums as batched matrix products."""
    levels = []
    for weight in weights:
        votes = torch.einsum("ijek,bik->bjie", weight, u).contiguous()
        b = votes.new_zeros(votes.shape[:3])
        for left in reversed(range(rounds)):
            v = squash((b.softmax(1)[:, :, None] @ votes)[:, :, 0])
            if left:
                b = b + (votes @ v[..., None])[..., 0]
        levels.append(v)
    return torch.cat(levels, 1)


@torch.no_grad()
def batched_beam_search(rnn, images, width, longest):
    """Each image's best (labels, log probability). Every path of every image has its own recurrent state."""
    batch, end, device = len(images), rnn.end, images.device
    state, context = (part.expand(batch, 1, -1) for part in rnn.start())
    labels, live = torch.zeros(batch, 1, 0, dtype=torch.long, device=device), images.new_zeros(batch, 1)
    best, best_labels = images.new_full((batch,), -math.inf), torch.full((batch, longest), -1, device=device)
    rows = torch.arange(batch, device=device)
    for step in range(longest + 1):
        logs = rnn.logits(context, images[:, None]).scatter(2, labels % end, -math.inf).log_softmax(2)
        if step == longest:
            logs[..., :end] = -math.inf
        live, pick = (live[..., None] + logs).flatten(1).topk(min(width, logs[0].numel()))
        source, label = pick // (end + 1), pick % (end + 1)
        labels, state = labels[rows[:, None], source], state[rows[:, None], source]
        ended, which = live.where(label == end, -math.inf).max(1)
        best_labels[:, :step] = torch.where(
            (ended > best)[:, None], labels[rows, which], best_labels[:, :step]
        )
        best, live = best.maximum(ended), live.where(label != end, -math.inf)
        if (live.amax(1) <= best).all():
            break
        labels = torch.cat([labels, label[..., None]], 2)
        state, context = rnn.advance(state, rnn.recurrent(state), label)
    return best_labels, best


def scatter_loss(taxonomy):
    """C-HMCNN's loss for (logits, closed targets), with one `scatter_reduce` for each level.

    Nodes are sorted by depth once, so that each step touches two levels only.
    """
    order = taxonomy.depths.argsort(stable=True)
    sizes = taxonomy.depths.bincount().tolist()
    place = torch.cat([torch.arange(size, device=order.device) for size in sizes])[order.argsort()]
    parents = place[taxonomy.parents[order]].split(sizes)

    def maximum(values):
        levels = list(values.split(sizes, 1))
        for depth in range(len(sizes) - 1, 0, -1):
            index = parents[depth].expand_as(levels[depth])
            levels[depth - 1] = levels[depth - 1].scatter_reduce(1, index, levels[depth], "amax")
        return torch.cat(levels, 1)

    def loss(logits, member):
        logits, member = logits.index_select(1, order), member.index_select(1, order)
        return F.softplus(torch.where(member, -maximum(logits.where(member, -1e30)), maximum(logits))).mean()

    return loss
