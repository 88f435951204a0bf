"""Decoding a `"conditional"` head from its features, reading only the weights along the way."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from hrnfast import _extension
from hrnfast.head.layout import Layout

SEARCHES = {torch.float32: "search_float32", torch.float64: "search_float64"}
MAX_BEAM = 256  # the beam lives in registers
FREE = 1000  # nodes that are scored in the time that a call takes anyway


class Found(NamedTuple):
    node: Tensor  # [B, k], best first, padded with -1
    prob: Tensor  # [B, k]
    path: Tensor  # [B, D] to the best node
    path_prob: Tensor  # [B, D]
    scored: Tensor  # [B]: how many nodes' weights were read


def best_first(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    layout: Layout,
    rank: int,
    k: int = 1,
    threshold: float | None = None,
    temperature: float = 1.0,
) -> Found | None:
    """Exact search. None off the CPU, in half precision, or as soon as scoring every node looks faster.

    `rank` is as for `Layout.answers`, and LEAVES with a threshold.
    """
    if not weight.is_cpu or weight.dtype not in SEARCHES:
        return None
    (rows, width), depth, dtype = features.shape, layout.plan.depth, weight.dtype
    node, path, scored = (
        torch.full((rows, k), -1),
        torch.full((rows, depth), -1),
        torch.empty(rows, dtype=torch.int64),
    )
    logs, path_logs = (torch.full((rows, n), -math.inf, dtype=torch.float64) for n in (k, depth))
    layer = [None if part is None else part.to(dtype).contiguous() for part in (features, weight, bias)]
    tables = layout.families.offsets, layout.families.children, layout.answers(rank)
    addresses = (
        0 if t is None else t.data_ptr() for t in (*layer, *tables, node, logs, path, path_logs, scored)
    )
    search = getattr(_extension.require(), SEARCHES[dtype])
    # Across a batch, a matrix product scores a node about ten times faster than the search does.
    budget = FREE + len(weight) // 4, len(weight) // 10
    if not search(*addresses, rows, len(weight), width, depth, k, threshold or 0.0, temperature, *budget):
        return None
    return Found(node, logs.exp_().to(dtype), path, path_logs.exp_().to(dtype), scored)


def beam_topk(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    layout: Layout,
    rank: int,
    k: int,
    beam: int,
    temperature: float,
) -> tuple[Tensor, Tensor]:
    """Nodes and probabilities [B, k] from a search that keeps `beam` nodes of each depth, on a GPU."""
    from hrnfast.kernels.beam import beam_search

    layer = features.contiguous(), weight.contiguous(), None if bias is None else bias.contiguous()
    tables = layout.families.offsets, layout.families.children, layout.answers(rank)
    with torch.cuda.device_of(features):
        node, logs = beam_search(*layer, *tables, k, beam, temperature)
    node, by_id = node.sort(1)
    logs, by_value = logs.gather(1, by_id).sort(dim=1, descending=True, stable=True)
    return node.gather(1, by_value), logs.exp()
