"""`python -m bench.traffic`: the bytes that each rank of a sharded head sends in one training step.

Two CPU processes with 128 rows each, at width 32, on synthetic trees with ten children a node.
"""

import json
import tempfile

import torch
import torch.distributed as dist

from bench.conftest import RESULTS
from hrnfast import ShardedTreeHead, Taxonomy

WORLD, ROWS, WIDTH = 2, 128, 32


def step_bytes(tax, kind):
    head = ShardedTreeHead(WIDTH, tax, kind)
    head.loss(torch.randn(ROWS, WIDTH, requires_grad=True), torch.randint(len(tax), (ROWS,))).backward()
    return head.wire.stack(torch.tensor(head.bytes_sent)).tolist()


def measure(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=WORLD, rank=rank)
    table = {}
    for nodes in (10**power for power in range(3, 8)):
        tax = Taxonomy.from_parents(torch.arange(nodes) // 10 - 1)
        table[nodes] = {kind: step_bytes(tax, kind) for kind in ("hrn", "conditional")}
        if rank == 0:
            print(nodes, table[nodes], flush=True)
    if rank == 0:
        (RESULTS / "traffic.json").write_text(json.dumps(table) + "\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(measure, (folder,), WORLD)
