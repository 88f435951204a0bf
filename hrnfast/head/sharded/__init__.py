"""A head whose weights are split, by subtrees, over the ranks of ``torch.distributed``."""

from hrnfast.head.sharded.module import ShardedTreeHead

__all__ = ["ShardedTreeHead"]
