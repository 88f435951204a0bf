"""Sharded heads in 2 and 3 processes against one head in one."""

import math
import multiprocessing
import os
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from hrnfast import ShardedTreeHead, Taxonomy, marginals
from tests.head.layers import assert_near, random_head
from tests.ops.samples import KINDS, close, random_tree

TIMEOUT = 120  # seconds; a hang would take this long


def join_group(rank, world, store, work, arguments):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=10 * TIMEOUT), world, rank)
    work(rank, world, *arguments)
    dist.barrier()
    dist.destroy_process_group()


def run_ranks(folder, world, work, *arguments):
    """Each rank's exit code, or None for one that hung. Nothing stops a rank because another failed."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "torch.distributed.checkpoint.state_dict", __name__])
    store = folder / f"{work.__name__}-{world}"
    ranks = [
        context.Process(target=join_group, args=(rank, world, store, work, arguments))
        for rank in range(world)
    ]
    for process in ranks:
        process.start()
    deadline = time.monotonic() + TIMEOUT
    for process in ranks:
        process.join(max(deadline - time.monotonic(), 0))
    codes = [process.exitcode for process in ranks]
    for process in ranks:
        process.kill()
    return codes


def trees():
    yield from (random_tree(seed, size, for_loss=True) for seed, size in ((2, 200), (3, 90), (4, 150)))
    yield Taxonomy.from_parents([20] * 20 + [-1])  # one family on every rank


def compare(rank, world):
    for seed, tax in enumerate(trees()):
        for kind in KINDS:
            whole, features, target = random_head(tax, kind, 9, seed=seed, removed=0.05 * seed, bias=seed > 0)
            target[1] = -100
            features.data[1] = math.nan
            rows = torch.arange(9).split([4, 5] if world == 2 else [2, 7, 0])
            head = ShardedTreeHead.from_head(whole)
            assert len(head.weight.to_local()) <= -(-whole.out_features // world)
            compare_loss(head, whole, features, target, rows, rank, 0.0)
            if kind == "conditional" or head.layout.classes_are_leaves:
                compare_loss(head, whole, features, target, rows, rank, 0.2)
            else:
                with pytest.raises(ValueError, match="classes are leaves"):
                    head.loss(features, target, label_smoothing=0.2)
            mine = features[rows[rank]]
            allow = torch.rand(9, len(tax.classes)) < 0.6
            for mask in None, (allow[rows[rank]], allow[0], None)[(rank + seed) % 3]:
                compare_answers(head, whole, mine, mask)
    with pytest.raises(IndexError, match="target 99"):  # on every rank, though only one was given it
        head.loss(features[:1], torch.tensor([99 if rank else 0]))


def compare_answers(head, whole, features, allow):
    for threshold in (None, 0.05, 0.6):
        answers = (layer.decode(features, threshold, temperature=0.5, allow=allow) for layer in (head, whole))
        for ours, theirs in zip(*answers):
            close(ours, theirs)
    for level in (None, 1):
        for ours, theirs in zip(*(layer.topk(features, 30, level, allow=allow) for layer in (head, whole))):
            close(ours, theirs)


def compare_loss(head, whole, features, target, rows, rank, smoothing):
    head.zero_grad()
    options = {"node_weight": torch.linspace(0.5, 2, len(whole.taxonomy)), "label_smoothing": smoothing}
    if smoothing:  # a removed class would make every loss infinite
        options["node_weight"] *= marginals(whole(features[:1]), whole.taxonomy, whole.kind)[0] > 0
    expected = [whole.loss(features[part], target[part], **options) for part in rows]
    grad_features, *gradients = torch.autograd.grad(sum(expected), [features, *whole.parameters()])
    mine = features.detach()[rows[rank]].requires_grad_()
    loss = head.loss(mine, target[rows[rank]], **options)
    loss.backward()
    assert_near(loss, expected[rank], 1e-10)
    assert_near(mine.grad, grad_features[rows[rank]], 1e-10)
    for parameter, gradient in zip(head.parameters(), gradients, strict=True):
        assert_near(parameter.grad.to_local(), gradient[head.shard.rows] / len(rows), 1e-10)


@pytest.mark.parametrize("world", [2, 3])
def test_loss_gradients_and_answers_match_one_process(world, tmp_path):
    assert run_ranks(tmp_path, world, compare) == [0] * world


def train(head, optimizer, features, target):
    optimizer.zero_grad()
    head.loss(features, target).backward()
    optimizer.step()


def save(rank, world, folder):
    whole, features, target = random_head(random_tree(2, 100), "hrn", 6)
    head = ShardedTreeHead.from_head(whole)
    optimizer = torch.optim.Adam(head.parameters(), lr=0.1)
    train(head, optimizer, features.chunk(world)[rank], target.chunk(world)[rank])
    checkpoint.save(dict(zip(("head", "adam"), get_state_dict(head, optimizer))), checkpoint_id=folder)


def resume(rank, world, folder):
    whole, features, target = random_head(random_tree(2, 100), "hrn", 6)
    head = ShardedTreeHead(5, whole.taxonomy, dtype=torch.float64)
    optimizer = torch.optim.Adam(head.parameters())
    state = dict(zip(("head", "adam"), get_state_dict(head, optimizer)))
    checkpoint.load(state, checkpoint_id=folder)
    set_state_dict(head, optimizer, model_state_dict=state["head"], optim_state_dict=state["adam"])
    train(head, optimizer, features.chunk(world)[rank], target.chunk(world)[rank])

    optimizer = torch.optim.Adam(whole.parameters(), lr=0.1)
    for _ in range(2):
        train(whole, optimizer, features, target)
    torch.testing.assert_close(head.to_head().state_dict(), whole.state_dict())

    with pytest.raises(ValueError, match="another taxonomy"):
        ShardedTreeHead(5, random_tree(4, 100)).load_state_dict(state["head"])
    state["head"]["_extra_state"][0] += 1
    with pytest.raises(ValueError, match="upgrade"):
        head.load_state_dict(state["head"])


def test_training_resumes_at_another_world_size(tmp_path):
    assert run_ranks(tmp_path, 2, save, tmp_path / "saved") == [0, 0]
    assert run_ranks(tmp_path, 3, resume, tmp_path / "saved") == [0, 0, 0]


def die(rank, world):
    whole, features, target = random_head(random_tree(2, 100), "hrn", 2)
    head = ShardedTreeHead.from_head(whole)
    loss = head.loss(features, target)
    if rank == 1:
        os._exit(9)
    loss.backward()


def test_a_dead_rank_ends_the_others_with_an_error(tmp_path):
    assert run_ranks(tmp_path, 3, die) == [1, 9, 1]


def count_bytes(rank, world):
    sent = []
    for size in (100, 10_000):
        head = ShardedTreeHead(8, Taxonomy.from_parents([size] * size + [-1]))
        head.loss(torch.randn(4, 8, requires_grad=True), torch.arange(4)).backward()
        sent.append(head.bytes_sent)
    assert 2 * 4 * 8 * 4 < sent[0] == sent[1] < 500


def test_traffic_does_not_grow_with_the_tree(tmp_path):
    assert run_ranks(tmp_path, 2, count_bytes) == [0, 0]


@pytest.mark.cuda
def test_one_gpu_under_nccl(tmp_path):
    dist.init_process_group("nccl", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        for kind in KINDS:
            tax = random_tree(2, 300, for_loss=True)
            whole, features, target = random_head(tax, kind, 9, 32, dtype=torch.float32, device="cuda")
            answers = []
            for head in (whole, ShardedTreeHead.from_head(whole)):
                loss = head.loss(features, target)
                answers.append((loss, torch.autograd.grad(loss, features), head.decode(features, 0.3)))
            torch.testing.assert_close(*answers)
    finally:
        dist.destroy_process_group()
