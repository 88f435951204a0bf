"""Argument checks for functions that take an output layer in place of its scores."""

import torch
from torch import Tensor

from hrnfast.ops.checks import check_floats, layer_size
from hrnfast.taxonomy.plan import Plan


def check_features(features: Tensor, weight: Tensor) -> None:
    check_floats(features, "features")
    if features.dim() != 2 or features.shape[1] != weight.shape[1]:
        raise ValueError(f"features must have shape [B, {weight.shape[1]}], not {list(features.shape)}")
    if features.device != weight.device:
        raise ValueError(f"features are on {features.device}, but the weight is on {weight.device}")
    if features.dtype != weight.dtype and not torch.is_autocast_enabled(features.device.type):
        raise TypeError(f"features are {features.dtype}, but the weight is {weight.dtype}")


def check_layer(features: Tensor, weight: Tensor, bias: Tensor | None, plan: Plan, kind: str) -> None:
    size = layer_size(plan, kind)
    if not isinstance(weight, Tensor) or not isinstance(bias, Tensor | None):
        raise TypeError("weight must be a tensor, and bias a tensor or None")
    if weight.dim() != 2 or weight.shape[0] != size or not weight.shape[1]:
        hint = (
            '; for one row per class pass kind="flat"' if weight.shape[:1] == (plan.width,) != (size,) else ""
        )
        raise ValueError(f'kind="{kind}" needs a weight of shape [{size}, F], not {list(weight.shape)}{hint}')
    if bias is not None and (bias.shape != (size,) or bias.device != weight.device):
        raise ValueError(
            f"bias must have shape [{size}] on {weight.device}, not {list(bias.shape)} on {bias.device}"
        )
    check_features(features, weight)


def check_sparse(sparse: bool, kind: str) -> None:
    if sparse and kind != "conditional":
        raise ValueError(
            f'sparse gradients need kind="conditional": with "{kind}" every weight has a gradient'
        )


def refuse_second_derivative() -> None:
    """For a backward pass. ``once_differentiable`` would let ``autograd.grad`` drop the term in silence."""
    if torch.is_grad_enabled():
        raise RuntimeError(
            "the fused loss has no second derivative: with create_graph=True, use "
            "tree_loss(F.linear(features, weight, bias), ...), which holds the scores"
        )
