"""Decoding from features: by search where a layer allows it, else by scoring a few whole rows at a time."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from hrnfast.head.layout import CLASSES, LEAVES, Layout, layout_of
from hrnfast.head.products import is_traced, linear
from hrnfast.head.schedule import row_chunks
from hrnfast.head.search import beam_topk, best_first
from hrnfast.ops.backends import backend_for
from hrnfast.taxonomy.plan import Plan

Answer = tuple[Tensor, ...]


def decode(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    allow: Tensor | None,
    plan: Plan,
    kind: str,
    temperature: float,
    threshold: float | None,
) -> Answer:
    rank = CLASSES if threshold is None else LEAVES
    layout = _searchable(weight, allow, plan, kind, rank)
    if layout and (found := best_first(features, weight, bias, layout, rank, 1, threshold, temperature)):
        return found.node[:, 0], found.prob[:, 0], found.path, found.path_prob

    def answer(scores: Tensor, allow: Tensor | None) -> Answer:
        return backend_for(scores).decode(scores, plan, kind, allow, threshold or 0.0, temperature)

    return _by_rows(features, weight, bias, allow, answer)


def topk(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    allow: Tensor | None,
    plan: Plan,
    kind: str,
    temperature: float,
    k: int,
    rank: int,
    beam: int | None,
) -> Answer:
    if layout := _searchable(weight, allow, plan, kind, rank):
        if beam is not None and features.is_cuda and features.dtype != torch.float64:
            return beam_topk(features, weight, bias, layout, rank, k, beam, temperature)
        if found := best_first(features, weight, bias, layout, rank, k, None, temperature):
            return found.node, found.prob
    elif beam is not None and not is_traced():
        raise ValueError('a beam needs kind="conditional", classes that are leaves and no allow mask')

    def answer(scores: Tensor, allow: Tensor | None) -> Answer:
        return backend_for(scores).topk(scores, plan, kind, allow, k, rank, temperature)

    return _by_rows(features, weight, bias, allow, answer)


def _searchable(weight: Tensor, allow: Tensor | None, plan: Plan, kind: str, rank: int) -> Layout | None:
    """A mask renormalises over the whole tree, and an inner class's marginal is not its chance to end."""
    if kind != "conditional" or allow is not None or is_traced():
        return None
    layout = layout_of(plan, weight.device)
    return layout if rank != CLASSES or layout.classes_are_leaves else None


def _by_rows(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    allow: Tensor | None,
    answer: Callable[[Tensor, Tensor | None], Answer],
) -> Answer:
    if is_traced():  # the graph must serve any number of rows
        return answer(F.linear(features, weight, bias), allow)
    parts = [
        answer(
            linear(features[run], weight, bias), allow if allow is None or allow.dim() == 1 else allow[run]
        )
        for run in row_chunks(len(features), len(weight), copies=1)
    ]
    return parts[0] if len(parts) == 1 else tuple(map(torch.cat, zip(*parts)))
