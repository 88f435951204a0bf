"""The hierarchical residual network of Chen, Wang, Liu and Qian (CVPR 2022), for any tree."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hrnfast.head import TreeHead, is_large
from hrnfast.images import File
from hrnfast.losses import tree_loss
from hrnfast.models.blocks import ConvBlock, Standardize, compress
from hrnfast.models.method import Backbone, Method, Schedule, masked_mean, warm_cosine
from hrnfast.probabilities import log_marginals
from hrnfast.taxonomy.tree import Taxonomy

# What is kept of the network's scores at a class that has a prototype, and at other nodes.
SHARE_BESIDE, SHARE_ABOVE = 0.5, 0.75
PROTOTYPE_CAP = 6.0


class HRN(Method):
    """z_l = block_l(trunk(x)), h_l = ReLU(z_1 + ... + z_l), and the nodes of level l are scored from h_l.

    A level is a rank, or a depth where some nodes have no rank. A tree of more than ``levels`` levels shares
    them out evenly. A large tree has one level, whose `TreeHead` trains without a [B, N] tensor.

    Args:
        blocks: "conv", the paper's convolutions on the trunk's maps, or "lean", one linear layer on pooled
            features. The default is "conv" if there is a trunk.
        kind: how the scores are read.
        level_of: each node's level, if it is not to follow from the tree.
        level_width: the width of z. The default is 512, or 256 for lean blocks on a small tree.
        residual, relu: turn off the sum or the ReLU of h_l.
        sigmoid: pass the scores through a sigmoid before the loss, as the paper does. The marginals of such
            scores mean little, so the model then gives its classes' logits [B, C], of kind "flat".
        leaf_channel: the paper's second output layer, trained by cross-entropy on samples with a class.
        prototypes: make room for a nearest-prototype classifier beside lean blocks (see `blend`).
    """

    name = "hrn"
    order: Tensor
    class_of: Tensor

    def __init__(
        self,
        taxonomy: Taxonomy,
        backbone: Backbone = "resnet50",
        pretrained: bool | File = True,
        *,
        blocks: str | None = None,
        kind: str = "hrn",
        levels: int = 8,
        level_of: Sequence[int] | None = None,
        level_width: int | None = None,
        residual: bool = True,
        relu: bool = True,
        sigmoid: bool = False,
        leaf_channel: bool = False,
        prototypes: bool = False,
    ) -> None:
        has_trunk = isinstance(backbone, str | nn.Module)
        blocks = blocks or ("conv" if has_trunk else "lean")
        if blocks not in ("conv", "lean") or kind not in ("hrn", "flat", "conditional") or levels < 1:
            raise ValueError(
                "blocks must be 'conv' or 'lean', kind 'hrn', 'flat' or 'conditional', and levels over 0; "
                f"got {blocks!r}, {kind!r} and {levels}"
            )
        if blocks == "conv" and (prototypes or not has_trunk):
            raise ValueError("blocks='conv' needs a trunk and takes no prototypes: use blocks='lean'")
        if sigmoid and (kind != "hrn" or prototypes):
            raise ValueError("sigmoid=True needs kind='hrn' and takes no prototypes")
        self.fused = is_large(taxonomy) and not sigmoid and not any(level_of or ())
        level_width = level_width or (256 if blocks == "lean" and not self.fused else 512)
        super().__init__(
            taxonomy,
            backbone,
            pretrained,
            blocks=blocks,
            kind=kind,
            levels=levels,
            level_of=level_of,
            level_width=level_width,
            residual=residual,
            relu=relu,
            sigmoid=sigmoid,
            leaf_channel=leaf_channel,
            prototypes=prototypes,
        )
        self.tree_kind, self.kind = kind, "flat" if sigmoid else kind
        self.residual, self.relu, self.sigmoid = residual, relu, sigmoid
        self.reads = "maps" if blocks == "conv" else "features"

        classes = taxonomy.classes.cpu()
        single = self.fused or kind == "flat"
        self.level_of = assign_levels(taxonomy, 1 if single else levels)
        if level_of is not None and not single:
            self.level_of = torch.tensor(level_of)
            if len(level_of) != len(taxonomy) or min(level_of) < 0 or not self.level_of.bincount().all():
                raise ValueError("level_of needs a level for each node, and a node for each level")
        self.level_nodes = [classes]  # the nodes of each output layer's rows
        if kind != "flat":
            self.level_nodes = [*self.level_of.argsort(stable=True).split(self.level_of.bincount().tolist())]
        class_of = torch.full((len(taxonomy),), -100).index_put_((classes,), torch.arange(len(classes)))
        self.register_buffer("class_of", class_of, persistent=False)
        self.register_buffer("order", torch.cat(self.level_nodes).argsort(), persistent=False)

        block = ConvBlock if blocks == "conv" else nn.Linear
        self.standardize = Standardize(self.width) if blocks == "lean" else None
        self.blocks = nn.ModuleList(block(self.width, level_width) for _ in self.level_nodes)
        self.heads = nn.ModuleList(
            TreeHead(level_width, taxonomy, kind) if self.fused else nn.Linear(level_width, len(nodes))
            for nodes in self.level_nodes
        )
        self.leaf_head = nn.Linear(level_width, len(classes)) if leaf_channel else None
        self.prototypes = None
        if prototypes:
            self.prototypes = nn.Linear(self.width, len(self.order)).requires_grad_(False)
            for tensor in self.prototypes.parameters():
                tensor.zero_()

    def hidden(self, features: Tensor) -> list[Tensor]:
        """h_l for each level."""
        if self.reads == "maps" and features.dim() != 4:
            raise ValueError("an HRN with blocks='conv' reads images, not pooled features")
        if self.standardize is not None:
            features = self.standardize(features)
        z = [block(features) for block in self.blocks]
        if self.residual:
            z = list(accumulate(z))
        return [F.relu(part) for part in z] if self.relu else z

    def tree_logits(self, hidden: list[Tensor]) -> Tensor:
        logits = [head(part) for head, part in zip(self.heads, hidden)]
        return logits[0] if len(logits) == 1 else torch.cat(logits, 1).index_select(1, self.order)

    def score(self, features: Tensor) -> Tensor:
        hidden = self.hidden(features)
        if self.sigmoid and self.leaf_head is not None:
            return self.leaf_head(hidden[-1])
        logits = self.tree_logits(hidden)
        if self.sigmoid:
            return logits.index_select(1, self.taxonomy.classes)
        if self.prototypes is None:
            return logits
        # A very close match is no surer than a close one; unbounded, it would spoil the confidences.
        return logits + PROTOTYPE_CAP * torch.tanh(self.prototypes(compress(features)) / PROTOTYPE_CAP)

    def loss(self, features: Tensor, target: Tensor) -> Tensor:
        hidden = self.hidden(features)
        loss = self._tree_loss(hidden, target)
        if self.leaf_head is None:
            return loss
        column = torch.where(target >= 0, self.class_of[target.clamp_min(0)], -100)
        losses = F.cross_entropy(self.leaf_head(hidden[-1]), column, reduction="none")
        return loss + masked_mean(losses, column >= 0)

    def _tree_loss(self, hidden: list[Tensor], target: Tensor) -> Tensor:
        if self.tree_kind == "flat" and not self.taxonomy.plan.classes_first:
            # `tree_loss` refuses this, lest a column be taken for a node id. Here targets are node ids.
            return F.nll_loss(log_marginals(self.tree_logits(hidden), self.taxonomy, "flat"), target)
        if isinstance(head := self.heads[0], TreeHead):
            return head.loss(hidden[0], target)
        logits = self.tree_logits(hidden)
        scores = logits.float().sigmoid() if self.sigmoid else logits
        return tree_loss(scores, target, self.taxonomy, self.tree_kind)

    def node_scores(self, features: Tensor) -> Tensor:
        if not self.sigmoid:
            return super().node_scores(features)
        hidden = self.hidden(features)
        scores = self.tree_logits(hidden).float().sigmoid()
        if self.leaf_head is None:
            return scores
        return scores.index_copy(1, self.taxonomy.classes, self.leaf_head(hidden[-1]).float().softmax(1))

    @torch.no_grad()
    def blend(self, nodes: Tensor, weight: Tensor, bias: Tensor) -> None:
        """After training, let a linear classifier on `compress` of the features join in at ``nodes``."""
        assert self.prototypes is not None
        rows = self.class_of[nodes] if self.kind == "flat" else nodes
        self.prototypes.weight[rows], self.prototypes.bias[rows] = weight, bias
        self._scale_heads(nodes, 1)

    @torch.no_grad()
    def unblend(self) -> None:
        """Undo `blend`, so that training can go on where it ended."""
        assert self.prototypes is not None
        if len(rows := self.prototypes.weight.any(1).nonzero()[:, 0]):
            self._scale_heads(self.taxonomy.classes[rows] if self.kind == "flat" else rows, -1)
        for tensor in self.prototypes.parameters():
            tensor.zero_()

    def _scale_heads(self, beside: Tensor, power: int) -> None:
        for head, scored in zip(self.heads, self.level_nodes):
            share = torch.where(torch.isin(scored.to(beside.device), beside), SHARE_BESIDE, SHARE_ABOVE)
            head.get_parameter("weight").mul_(share[:, None] ** power)
            head.get_parameter("bias").mul_(share**power)

    def prepare(self, features: Tensor | None, target: Tensor) -> None:
        if self.standardize is not None and features is not None:
            self.standardize.fit(features)

    def schedule(self, frozen: bool) -> Schedule:
        if frozen and self.reads == "features":
            return Schedule(10, 128, 2e-3, decay=warm_cosine, min_steps=300, total_decay=2.0)
        adamw = partial(torch.optim.AdamW, weight_decay=0.05, fused=True)
        return Schedule(20, 32, 1e-3, adamw, warm_cosine, min_steps=300)

    def node_rows(self) -> dict[str, Tensor]:
        classes = self.taxonomy.classes.cpu()
        layers = {f"heads.{level}": nodes for level, nodes in enumerate(self.level_nodes)}
        if self.leaf_head is not None:
            layers["leaf_head"] = classes
        if self.prototypes is not None:
            layers["prototypes"] = classes if self.kind == "flat" else torch.arange(len(self.taxonomy))
        return {f"{layer}.{part}": nodes for layer, nodes in layers.items() for part in ("weight", "bias")}

    @property
    def has_own_outputs(self) -> bool:
        return self.sigmoid

    def cam_layers(self) -> list[nn.Module]:
        if self.reads == "features":
            return super().cam_layers()
        return [block.get_submodule("conv") for block in self.blocks]


class Flat(HRN):
    """The baseline: a softmax over the classes, which learns from a coarse label by its marginal."""

    name = "flat"

    def __init__(
        self,
        taxonomy: Taxonomy,
        backbone: Backbone = "resnet50",
        pretrained: bool | File = True,
        **options: Any,
    ) -> None:
        # As wide as the three lean blocks of a typical HRN together.
        defaults: dict[str, Any] = {"blocks": "lean", "kind": "flat", "level_width": 768}
        super().__init__(taxonomy, backbone, pretrained, **defaults | options)


def assign_levels(taxonomy: Taxonomy, most: int) -> Tensor:
    """Each node's level, [N]. The levels are 0, 1, ..., at most ``most`` of them and none empty."""
    steps = taxonomy.rank_of if bool((taxonomy.rank_of >= 0).all()) else taxonomy.depths
    used, level = steps.cpu().unique(return_inverse=True)
    return level * min(most, len(used)) // len(used)
