"""Grad-CAM (Selvaraju et al. 2017) for any node of the taxonomy."""

from __future__ import annotations

from contextlib import ExitStack
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hrnfast.ops import subtree_sum
from hrnfast.probabilities import log_marginals
from hrnfast.taxonomy.relations import Relations

if TYPE_CHECKING:
    from hrnfast.models.method import Method


class GradCam:
    """One forward pass over ``inputs`` [B, channels, H, W]: its ``scores``, and then any nodes' `heat`.

    A node is explained at the layer that ``model.cam_layers()`` names for its level.
    """

    @torch.inference_mode(False)
    def __init__(self, model: Method, inputs: Tensor) -> None:
        if inputs.dim() != 4 or isinstance(model.backbone, int):
            raise ValueError("Grad-CAM needs images [B, channels, H, W] and a model that reads them")
        if model.training:
            raise ValueError("Grad-CAM needs the model in eval mode: call model.eval() first")
        self._model, self._size, layers = model, inputs.shape[2:], model.cam_layers()
        outputs: dict[nn.Module, Tensor] = {}

        def keep(layer: nn.Module, _: object, output: Tensor) -> Tensor:
            # The graph starts here, so the trunk keeps none. The copy shields it from what follows in place.
            torch.set_grad_enabled(True)
            outputs[layer] = output if output.requires_grad else output.detach().requires_grad_()
            return outputs[layer].clone()

        with torch.no_grad(), ExitStack() as hooks:
            for layer in set(layers):
                hooks.enter_context(layer.register_forward_hook(keep))
            self._scores = model(inputs.clone())
        self._maps, self.scores = [outputs[layer] for layer in layers], self._scores.detach()

    @torch.inference_mode(False)
    @torch.enable_grad()
    def heat(self, nodes: Tensor) -> Tensor:
        """Where the evidence for ``nodes`` [B, K] lies: [B, K, H, W] in [0, 1]. Node -1 gives zeros."""
        model, device = self._model, self.scores.device
        tree = Relations(model.taxonomy)
        nodes = tree.checked(nodes, "nodes")
        if nodes.dim() != 2 or len(nodes) != len(self.scores):
            raise ValueError(f"nodes must be [{len(self.scores)}, K], got {list(nodes.shape)}")
        evidence = self._evidence(tree, nodes)
        levels = getattr(model, "level_of", model.taxonomy.depths).to(device)
        layer_of = levels[nodes].clamp_max(len(self._maps) - 1).masked_fill(nodes < 0, -1)

        heat = torch.zeros(*nodes.shape, *self._size, device=device)
        for column in range(nodes.shape[1]):
            for layer in set(layer_of[:, column].tolist()) - {-1}:
                rows, maps = layer_of[:, column] == layer, self._maps[layer]
                (gradient,) = torch.autograd.grad(evidence[rows, column].sum(), maps, retain_graph=True)
                weighted = gradient.mean((2, 3), keepdim=True) * maps.detach()
                coarse = weighted[rows].float().sum(1, keepdim=True).relu()
                heat[rows, column] = F.interpolate(coarse, self._size, mode="bilinear")[:, 0]
        return heat / heat.amax((2, 3), keepdim=True).clamp_min(torch.finfo(heat.dtype).tiny)

    def _evidence(self, tree: Relations, nodes: Tensor) -> Tensor:
        """[B, K]: the mean log probability of a node's classes, less that of its parent's classes.

        That is what sets the node apart from its relatives, for every kind and however sure the model is.
        A marginal would not do: its best class dominates it, and every level would get the same map.
        """
        taxonomy = self._model.taxonomy
        logs = log_marginals(self._scores, taxonomy, self._model.kind)
        counted = logs.isfinite() & torch.isin(
            torch.arange(len(taxonomy), device=logs.device), taxonomy.classes
        )
        lineage = F.pad(tree.lineages(nodes), (0, 1), value=-1)

        def sums(values: Tensor) -> Tensor:
            """Over the subtree of each node of the lineages, the root included."""
            table = torch.cat([subtree_sum(values, taxonomy.plan), values.sum(1, keepdim=True)], 1)
            return table[torch.arange(len(table), device=table.device)[:, None, None], lineage]

        counts = sums(counted.to(logs.dtype))
        means = sums(logs.where(counted, 0)) / counts.clamp_min(1)
        # An only child is set against the nearest ancestor that has other classes too.
        wider = (counts > counts[..., :1]).int().argmax(2, keepdim=True)
        return means[..., 0] - means.gather(2, wider)[..., 0]
