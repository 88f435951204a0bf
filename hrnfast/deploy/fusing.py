"""A faster copy of a network for inference in PyTorch: folded batch norms, fused steps, channels last.

An HRN's per-level convolutions stay apart: merging them saves nothing on a CPU, and little on a GPU.
"""

import copy
import operator
from typing import Any, TypeVar

import torch
from torch import Tensor, fx, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from hrnfast.models.method import Method

Module = TypeVar("Module", bound=nn.Module)


def frozen_twin(module: Module, replacements: dict[int, nn.Module] | None = None) -> Module:
    """A copy in eval mode that shares the weights' memory, until it is converted or moved.

    ``replacements`` maps the ``id`` of a part to what takes its place.
    """
    shared = {
        id(weight): nn.Parameter(weight.detach(), requires_grad=False) for weight in module.parameters()
    }
    return copy.deepcopy(module, {**shared, **(replacements or {})}).eval()


def streamlined(model: Method, dtype: torch.dtype) -> Method:
    """A copy whose trunk and stacks of convolutions work in ``dtype``, float16 being for CUDA alone.

    The rest stays float32.
    """
    joined = (part for part in model.modules() if type(part).__name__ == "BatchNormAct2d")
    twin = frozen_twin(model, {id(part): _norm_then_activation(part) for part in joined})

    def visit(owner: nn.Module) -> None:
        for name, part in owner.named_children():
            stack = isinstance(part, nn.Sequential) and any(isinstance(m, nn.Conv2d) for m in part.modules())
            if part is twin.trunk or stack:
                setattr(owner, name, Body(part, dtype))
            else:
                visit(part)

    visit(twin)
    return twin


def _norm_then_activation(joined: Any) -> nn.Module:
    """Most of timm's families join the two in one layer, whose batch norm a tracer would not show."""
    joined = copy.deepcopy(joined).requires_grad_(False)
    norm = nn.BatchNorm2d(joined.num_features, joined.eps, track_running_stats=joined.track_running_stats)
    for name in ("weight", "bias", "running_mean", "running_var"):
        setattr(norm, name, getattr(joined, name))
    return nn.Sequential(norm, joined.act)


class Body(nn.Module):
    """A convolutional part of a network, which takes and gives float32 whatever it works in."""

    def __init__(self, part: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        on_cpu = next(part.parameters()).is_cpu
        fuse = torch.backends.mkldnn.is_available() if on_cpu else dtype == torch.float16
        self.dtype, self.part = dtype, rewritten(part, fuse).to(dtype)
        for layer in self.part.modules():
            if isinstance(layer, nn.Conv2d | ConvReLU):
                layer.weight.data = layer.weight.contiguous(memory_format=torch.channels_last)

    def forward(self, maps: Tensor) -> Tensor:
        return self.part(maps.to(self.dtype, memory_format=torch.channels_last)).float()


class ConvReLU(nn.Module):
    """relu(conv(x) + shortcut) as one cuDNN or oneDNN kernel, which saves three passes over the maps."""

    def __init__(self, conv: nn.Conv2d, bias: Tensor) -> None:
        super().__init__()
        self.weight, self.bias = conv.weight, nn.Parameter(bias, requires_grad=False)
        self.geometry: Any = conv.stride, conv.padding, conv.dilation, conv.groups
        self.packed: Tensor | None = None  # oneDNN would otherwise lay out the weights anew in every call

    def forward(self, maps: Tensor, shortcut: Tensor | None = None) -> Tensor:
        if maps.is_cpu:
            return self._on_cpu(maps, shortcut)
        if shortcut is None:
            return torch.cudnn_convolution_relu(maps, self.weight, self.bias, *self.geometry)
        return torch.cudnn_convolution_add_relu(maps, self.weight, shortcut, 1.0, self.bias, *self.geometry)

    def _on_cpu(self, maps: Tensor, shortcut: Tensor | None) -> Tensor:
        stride, padding, *rest = self.geometry
        geometry, onednn = (padding, stride, *rest), torch.ops.mkldnn
        if self.packed is None:
            self.packed = onednn._reorder_convolution_weight(self.weight, *geometry, maps.shape)
        layer = self.packed, self.bias, *geometry
        if shortcut is None:
            return onednn._convolution_pointwise(maps, *layer, "relu", [], "")
        if 1 in shortcut.shape[2:]:  # torch 2.11's fused sum fails on maps that are 1 x 1
            return onednn._convolution_pointwise(maps, *layer, "none", [], "").add_(shortcut).relu_()
        return onednn._convolution_pointwise.binary(maps, shortcut, *layer, "add", 1.0, "relu", [], "")


def rewritten(part: nn.Module, fuse: bool) -> nn.Module:
    """``part`` with its batch norms folded into their convolutions and, with ``fuse``, its ReLUs too."""
    try:
        traced = fx.symbolic_trace(part)
    except (ValueError, TypeError, RuntimeError):  # it branches on shapes, as transformers do
        return part
    for node in list(traced.graph.nodes):
        step = _module(node)
        if type(step) in (nn.Identity, nn.Dropout):
            node.replace_all_uses_with(node.all_input_nodes[0])
            traced.graph.erase_node(node)
        elif type(step) is nn.BatchNorm2d and step.track_running_stats:
            source = node.all_input_nodes[0]
            if conv := _sole_conv(source):
                _replace(node, fuse_conv_bn_eval(conv, step), source.all_input_nodes, [source])
        elif fuse and type(step) is nn.ReLU:
            _fuse_relu(node)
    traced.delete_all_unused_submodules()
    traced.recompile()
    return traced


def _fuse_relu(node: fx.Node) -> None:
    source = node.all_input_nodes[0]
    added = source.target is operator.add and len(source.users) == 1 and len(source.all_input_nodes) == 2
    main, *shortcut = source.all_input_nodes if added else [source]
    conv = _sole_conv(main)
    if conv is None or conv.bias is None or conv.padding_mode != "zeros" or isinstance(conv.padding, str):
        return
    if conv.groups > 1 and conv.weight.is_cuda:  # cuDNN gains nothing by fusing these
        return
    bias = conv.bias.data
    if shortcut and (side := _sole_conv(shortcut[0])) and side.bias is not None:
        # By itself, the bias of a projected shortcut would cost a pass over the widest maps.
        bias, side = bias + side.bias, copy.deepcopy(side)
        side.bias = None
        _replace(shortcut[0], side, shortcut[0].all_input_nodes, [])
    _replace(node, ConvReLU(conv, bias), main.all_input_nodes + shortcut, [source, main] if added else [main])


def _module(node: Any) -> nn.Module | None:
    return node.graph.owning_module.get_submodule(node.target) if node.op == "call_module" else None


def _sole_conv(node: fx.Node) -> nn.Conv2d | None:
    """The node's plain convolution, if only one other node reads its result."""
    conv = _module(node)
    return conv if type(conv) is nn.Conv2d and len(node.users) == 1 else None


def _replace(node: Any, module: nn.Module, inputs: list[fx.Node], absorbed: list[fx.Node]) -> None:
    node.target, node.args, node.kwargs = f"fused_{node.name}", tuple(inputs), {}
    node.graph.owning_module.add_submodule(node.target, module)
    for old in absorbed:
        node.graph.erase_node(old)
