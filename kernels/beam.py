"""Beam search down a `"conditional"` head: one program a row, one launch a batch."""

import torch
import triton
import triton.language as tl
from hrnfast.kernels.launch import Tiling, launch
from torch import Tensor


def tiling(width: int) -> Tiling:
    """A program scores `columns` siblings at a time, `depth` features a step."""
    return Tiling(1, columns=128, depth=min(128, triton.next_power_of_2(width)), warps=8, stages=1)


@triton.jit
def _merge(kept, kept_nodes, offered, offered_nodes, floor):
    """Swaps the best offers above `floor` for the worst of `kept`, for as long as that gains."""
    best = tl.max(offered, 0)
    while best > tl.maximum(tl.min(kept, 0), floor):
        node = tl.min(tl.where(offered == best, offered_nodes, 2**31 - 1), 0)
        worst = tl.arange(0, kept.shape[0]) == tl.argmin(kept, 0)
        kept, kept_nodes = tl.where(worst, best, kept), tl.where(worst, node, kept_nodes)
        offered = tl.where(offered_nodes == node, float("-inf"), offered)
        best = tl.max(offered, 0)
    return kept, kept_nodes


@triton.jit
def _scores(x, weight, bias, node, live, WIDTH, DEPTH):
    rows = weight + node.to(tl.int64)[:, None] * WIDTH
    products = tl.zeros((node.shape[0], DEPTH), tl.float32)
    for done in range(0, WIDTH, DEPTH):
        k = done + tl.arange(0, DEPTH)[None, :]
        w = tl.load(rows + k, live[:, None] & (k < WIDTH), 0.0)
        products += w.to(tl.float32) * tl.load(x + k, k < WIDTH, 0.0).to(tl.float32)
    scores = tl.sum(products, 1)
    if bias is not None:
        scores += tl.load(bias + node, live, 0.0).to(tl.float32)
    return tl.where(live, scores, float("-inf"))


@triton.jit(do_not_specialize=["root", "beam", "k"])
def beam_kernel(
    x, weight, bias, offsets, children, answers, nodes, logs, root, beam, k, scale,
    WIDTH: tl.constexpr, SLOTS: tl.constexpr,
    ROWS: tl.constexpr, SIBLINGS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Keeps the `beam` most probable open nodes of each depth, and the `k` best answers so far."""
    row = tl.program_id(0).to(tl.int64)
    x += row * WIDTH
    slot = tl.arange(0, SLOTS)
    nobody = tl.full((SLOTS,), -1, tl.int32)
    # A slot past the limit holds +inf, so it is never the worst and never filled.
    no_open = tl.where(slot < beam, float("-inf"), float("inf"))
    no_answer = tl.where(slot < k, float("-inf"), float("inf"))
    found, found_nodes = no_answer, nobody
    level, level_nodes = tl.where(slot == 0, 0.0, float("-inf")), nobody + 1 + root
    check = 0.0  # turns NaN if any score does

    while tl.max(level, 0) > tl.min(found, 0):
        below, below_nodes = no_open, nobody
        while tl.max(level, 0) > tl.min(found, 0):
            log_parent, chosen = tl.max(level, 0), slot == tl.argmax(level, 0)
            parent = tl.sum(tl.where(chosen, level_nodes, 0), 0)
            level = tl.where(chosen, float("-inf"), level)

            # The group's best are picked by raw score while its normaliser is still being summed.
            opened, opened_nodes, ended, ended_nodes = no_open, nobody, no_answer, nobody
            peak, total = float("-inf"), 0.0
            first, last = tl.load(offsets + parent), tl.load(offsets + parent + 1)
            while first < last:
                at = first + tl.arange(0, SIBLINGS)
                live = at < last
                node = tl.load(children + at, live, -1)
                scores = _scores(x, weight, bias, node, live, WIDTH, DEPTH) * scale
                top = tl.maximum(peak, tl.max(scores, 0))
                shift = tl.where(top == float("-inf"), 0.0, top)
                total = total * tl.exp(peak - shift) + tl.sum(tl.exp(scores - shift), 0)
                peak = top
                role = tl.load(answers + node, live, 0)
                offers = tl.where(role & 1 != 0, scores, float("-inf"))
                ended, ended_nodes = _merge(ended, ended_nodes, offers, node, float("-inf"))
                offers = tl.where(role & 2 != 0, scores, float("-inf"))
                opened, opened_nodes = _merge(opened, opened_nodes, offers, node, float("-inf"))
                first += SIBLINGS

            check += total * 0.0
            if total > 0:
                change = log_parent - peak - tl.log(total)
                ends = tl.where(slot < k, ended + change, float("-inf"))
                found, found_nodes = _merge(found, found_nodes, ends, ended_nodes, float("-inf"))
                opens = tl.where(slot < beam, opened + change, float("-inf"))
                floor = tl.min(found, 0)
                below, below_nodes = _merge(below, below_nodes, opens, opened_nodes, floor)
        level, level_nodes = tl.where(slot < beam, below, float("-inf")), below_nodes

    tl.store(nodes + row * k + slot, tl.where(check == 0, found_nodes, -1).to(tl.int64), slot < k)
    tl.store(logs + row * k + slot, found + check, slot < k)


def beam_search(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    offsets: Tensor,
    children: Tensor,
    answers: Tensor,
    k: int,
    beam: int,
    temperature: float,
) -> tuple[Tensor, Tensor]:
    """Up to `k` answers a row, unordered, and their log-marginals; padded with -1 and -inf.

    The children of v are `children[offsets[v]:offsets[v + 1]]`, and the top-level nodes those of N.
    `answers` [N] is 1 for a node that may be returned, plus 2 if such a node lies below it.
    """
    rows, width = x.shape
    nodes = x.new_empty(rows, k, dtype=torch.int64)
    logs = x.new_empty(rows, k, dtype=torch.float32)
    tensors = x, weight, bias, offsets, children, answers, nodes, logs
    sizes = weight.shape[0], beam, k, 1 / temperature, width, triton.next_power_of_2(max(k, beam, 2))
    launch(beam_kernel, (rows,), tiling(width), *tensors, *sizes)
    return nodes, logs
