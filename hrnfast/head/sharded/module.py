"""`ShardedTreeHead`: the module that each rank holds."""

import hashlib
import math
from collections.abc import Callable
from functools import partial
from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor import Shard as Rows

from hrnfast.decoding import Prediction, TopK, check_decoding, checked_topk
from hrnfast.head.blocks import merged
from hrnfast.head.checks import check_features
from hrnfast.head.labels import Labels
from hrnfast.head.layout import inverse, layout_of
from hrnfast.head.module import TreeHead
from hrnfast.head.products import linear
from hrnfast.head.schedule import row_chunks
from hrnfast.head.sharded import answers
from hrnfast.head.sharded.masks import Masks
from hrnfast.head.sharded.shard import Shard
from hrnfast.head.sharded.wire import Wire
from hrnfast.head.smoothing import Smoothing
from hrnfast.head.totals import row_totals
from hrnfast.losses import check_options, checked_target, weight_beside
from hrnfast.ops.checks import checked_allow, layer_size, plan_of, wide
from hrnfast.taxonomy.tree import Taxonomy

VERSION = 1  # of the checkpoint: rows in depth-first order


class ShardedTreeHead(nn.Module):
    """A `TreeHead` of which each rank holds an equal share, as ``DTensor`` parameters.

    Every rank calls each method together, with its own rows, and gets what a `TreeHead` under
    ``DistributedDataParallel`` would give: its rows' result, and weight gradients averaged over the ranks.

    Args:
        mesh: a one-dimensional ``DeviceMesh``; by default all ranks, on GPUs if the backend is NCCL.
    """

    def __init__(
        self,
        in_features: int,
        taxonomy: Taxonomy,
        kind: str = "hrn",
        bias: bool = True,
        *,
        mesh: DeviceMesh | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_options(plan_of(taxonomy), kind, None, "mean", 0.0)
        if mesh is None:
            mesh = init_device_mesh(
                "cuda" if "nccl" in dist.get_backend() else "cpu", (dist.get_world_size(),)
            )
        self.taxonomy, self.kind, self.mesh, self.wire = taxonomy, kind, mesh, Wire(mesh.get_group())
        self.in_features, self.out_features = in_features, layer_size(taxonomy.plan, kind)
        device = torch.empty(0, device=mesh.device_type).device
        self.layout = layout_of(taxonomy.plan, device)
        self.shard = Shard(self.layout, kind, self.wire)
        layer = nn.Linear(in_features, len(self.shard.rows), bias, device, dtype)
        self.weight = self._parameter(layer.weight)
        self.bias = self._parameter(layer.bias) if bias else None

    @classmethod
    def from_head(cls, head: TreeHead, mesh: DeviceMesh | None = None) -> Self:
        """This rank's share of a head that every rank has loaded."""
        sharded = cls(
            head.in_features,
            head.taxonomy,
            head.kind,
            head.bias is not None,
            mesh=mesh,
            dtype=head.weight.dtype,
        )
        rows = sharded.shard.rows.to(head.weight.device)
        with torch.no_grad():
            for name, parameter in sharded.named_parameters():
                _local(parameter).copy_(getattr(head, name)[rows])
        return sharded

    @torch.no_grad()
    def to_head(self) -> TreeHead:
        """The whole head, on every rank."""
        head = TreeHead(self.in_features, self.taxonomy, self.kind, self.bias is not None, device="meta")
        counts = [len(run) for run in self.shard.order.chunk(self.wire.world)]
        for name, parameter in self.named_parameters():
            setattr(
                head,
                name,
                nn.Parameter(self.wire.gather(_local(parameter), counts)[inverse(self.shard.order)]),
            )
        return head

    @property
    def bytes_sent(self) -> int:
        """What this rank has sent to the others so far."""
        return self.wire.bytes_sent

    def loss(
        self,
        features: Tensor,
        target: Tensor,
        *,
        node_weight: Tensor | None = None,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> Tensor:
        """`linear_tree_loss` of this rank's rows. The options must be the same on every rank."""
        weight, bias = self._layer(features)
        check_options(self.taxonomy.plan, self.kind, node_weight, reduction, label_smoothing)
        if label_smoothing and self.kind != "conditional" and not self.layout.classes_are_leaves:
            raise ValueError(f'a sharded "{self.kind}" head can smooth labels only if its classes are leaves')
        target, counts, world = checked_target(target, features), self._counts(len(features)), self.wire.world
        node_weight = weight_beside(node_weight, weight)
        # Every rank reads all labels, so that a bad one raises everywhere and leaves nobody waiting.
        labels = Labels.read(self.wire.gather(target, counts), len(self.taxonomy), ignore_index, node_weight)
        if self.kind == "hrn":
            weight = torch.cat([self.shard.spine_rows(weight), weight])
            bias = None if bias is None else torch.cat([self.shard.spine_rows(bias), bias])

        held, smoothing = (self.layout, self.shard.columns, self.kind), None
        if label_smoothing:
            smoothing = Smoothing.of(label_smoothing, node_weight, *held, wide(weight.dtype))

        # Gradients shrink by `world` on their way to the weights, and grow back on their way to the features.
        features = self.wire.gather(features, counts, scale=world)
        totals = row_totals(features, weight, bias, labels.node, *held, smoothing)
        totals = totals[..., : 3 if smoothing else 2].where(labels.kept[:, None, None], 0)
        totals = self.wire.exchange(totals, counts, [len(target)] * world, scale=1 / world)
        own = labels._replace(target=target, node=labels.node.split(counts)[self.wire.rank])
        return own.loss(merged(totals.unflatten(0, (world, len(target)))), self.kind, reduction, smoothing)

    def decode(
        self,
        features: Tensor,
        threshold: float | None = None,
        temperature: float = 1.0,
        *,
        allow: Tensor | None = None,
    ) -> Prediction:
        """`TreeHead.decode` of this rank's rows."""
        check_decoding(threshold, temperature)
        answer = partial(answers.decode, shard=self.shard, layout=self.layout, threshold=threshold)
        return Prediction(*self._answer(features, allow, temperature, answer))

    def topk(
        self,
        features: Tensor,
        k: int,
        rank: str | int | None = None,
        temperature: float = 1.0,
        *,
        allow: Tensor | None = None,
    ) -> TopK:
        """`TreeHead.topk` of this rank's rows. ``rank`` is the taxonomy's."""
        check_decoding(None, temperature)
        k, position = checked_topk(self.taxonomy.plan, k, rank)
        answer = partial(answers.topk, shard=self.shard, layout=self.layout, k=k, rank=position)
        return TopK(*self._answer(features, allow, temperature, answer))

    def get_extra_state(self) -> Tensor:
        """The format's version, then a digest of what gives the rows their meaning."""
        digest = hashlib.sha256(f"{self.kind} {self.taxonomy.fingerprint}".encode()).digest()
        return torch.tensor([VERSION, *digest], dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        if state[0] > VERSION:
            raise ValueError(
                f"this checkpoint has version {int(state[0])}; upgrade hrnfast, which reads {VERSION}"
            )
        if not torch.equal(state.cpu(), self.get_extra_state()):
            raise ValueError("this checkpoint was saved for another taxonomy or another kind")

    def _parameter(self, rows: Tensor) -> nn.Parameter:
        shape = torch.Size([self.out_features, *rows.shape[1:]])
        return nn.Parameter(
            DTensor.from_local(rows.detach(), self.mesh, [Rows(0)], shape=shape, stride=rows.stride())
        )

    def _layer(self, features: Tensor) -> tuple[Tensor, Tensor | None]:
        weight = _local(self.weight)
        check_features(features, weight)
        return weight, None if self.bias is None else _local(self.bias)

    def _counts(self, count: int) -> list[int]:
        """Every rank's."""
        return self.wire.stack(torch.tensor(count, device=self.layout.plan.device)).tolist()

    @torch.no_grad()
    def _answer(
        self,
        features: Tensor,
        allow: Tensor | None,
        temperature: float,
        answer: Callable[[answers.Beliefs], tuple[Tensor, ...]],
    ) -> list[Tensor]:
        (weight, bias), shard, counts = self._layer(features), self.shard, self._counts(len(features))
        allow = checked_allow(allow, features, self.layout.plan)
        given = self._counts(-1 if allow is None else len(torch.atleast_2d(allow)))
        masks = Masks.exchange(allow, given, counts, shard, self.layout) if max(given) >= 0 else None
        if self.kind != "flat":
            above = shard.spine_rows(weight), None if bias is None else shard.spine_rows(bias)
        features, parts = self.wire.gather(features, counts), []
        for rows in row_chunks(len(features), -(-len(self.taxonomy) // self.wire.world), copies=12):
            x = features[rows]
            scores = x.new_full((len(x), shard.plan.size), -math.inf, dtype=wide(weight.dtype))
            scores[:, shard.row_nodes] = linear(x, weight, bias).to(scores.dtype)
            if self.kind != "flat":
                scores[:, : shard.height] = linear(x, *above)
            may_end = None if masks is None else masks.of(rows)
            parts.append(answer(answers.beliefs(scores.div_(temperature), shard, self.kind, may_end)))
        return [torch.cat(field).split(counts)[self.wire.rank] for field in zip(*parts)]

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, kind={self.kind!r}"


def _local(parameter: Tensor) -> Tensor:
    assert isinstance(parameter, DTensor)
    return parameter.to_local()
