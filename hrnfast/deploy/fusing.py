"""A faster copy of a network for inference in PyTorch: folded batch norms, fused steps, channels last."""

import copy
import operator

import torch
from torch import Tensor, fx, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from hrnfast.models.method import Method

HALF_CHANNELS = 8  # cuDNN's fused float16 kernels take channels in multiples of this


def streamlined(model: Method, dtype: torch.dtype) -> Method:
    """A copy whose trunk and stacks of convolutions work in ``dtype``. The rest stays float32."""
    twin = copy.deepcopy(model)

    def visit(owner: nn.Module) -> None:
        for name, part in owner.named_children():
            stack = isinstance(part, nn.Sequential) and any(isinstance(m, nn.Conv2d) for m in part.modules())
            if part is twin.trunk or stack:
                setattr(owner, name, Body(part, dtype))
            else:
                visit(part)

    visit(twin)
    return twin.eval().requires_grad_(False)


class Body(nn.Module):
    """A convolutional part of a network, which takes and gives float32 whatever it works in."""

    def __init__(self, part: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype
        self.part = _rewritten(part, fuse=dtype == torch.float16).to(dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, maps: Tensor) -> Tensor:
        return self.part(maps.to(self.dtype, memory_format=torch.channels_last)).float()


class ConvReLU(nn.Module):
    """relu(conv(x) + shortcut) as one cuDNN kernel, which saves up to three passes over the maps."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.weight, self.bias = conv.weight, conv.bias
        self.geometry = conv.stride, conv.padding, conv.dilation, conv.groups

    def forward(self, maps: Tensor, shortcut: Tensor | None = None) -> Tensor:
        if shortcut is None:
            return torch.cudnn_convolution_relu(maps, self.weight, self.bias, *self.geometry)
        return torch.cudnn_convolution_add_relu(maps, self.weight, shortcut, 1.0, self.bias, *self.geometry)


def _rewritten(part: nn.Module, fuse: bool) -> nn.Module:
    try:
        traced = fx.symbolic_trace(part)
    except (fx.proxy.TraceError, TypeError, RuntimeError):  # it branches on shapes, as transformers do
        return part
    graph = traced.graph

    def module(node: object) -> nn.Module | None:
        called = isinstance(node, fx.Node) and node.op == "call_module"
        return traced.get_submodule(node.target) if called else None  # type: ignore[attr-defined]

    def sole_conv(node: object) -> nn.Conv2d | None:
        conv = module(node)
        return conv if type(conv) is nn.Conv2d and len(node.users) == 1 else None  # type: ignore[attr-defined]

    def replace(node: fx.Node, new: nn.Module, *inputs: fx.Node) -> None:
        name = f"fused_{node.name}"
        traced.add_submodule(name, new)
        node.op, node.target, node.args, node.kwargs = "call_module", name, inputs, {}

    for node in list(graph.nodes):
        step, source = module(node), node.args[0] if node.args else None
        if type(step) in (nn.Identity, nn.Dropout):
            node.replace_all_uses_with(source)
            graph.erase_node(node)
        elif type(step) is nn.BatchNorm2d and step.track_running_stats and (conv := sole_conv(source)):
            replace(node, fuse_conv_bn_eval(conv, step), *source.args)
            graph.erase_node(source)
        elif fuse and type(step) is nn.ReLU:
            added = source.target in (operator.add, operator.iadd) and len(source.users) == 1
            terms = source.args if added else (source,)
            if (conv := sole_conv(terms[0])) and _fusable(conv):
                replace(node, ConvReLU(conv), *terms[0].args, *terms[1:])
                for dead in dict.fromkeys([source, terms[0]]):
                    graph.erase_node(dead)
    traced.delete_all_unused_submodules()
    traced.recompile()
    return traced


def _fusable(conv: nn.Conv2d) -> bool:
    plain = conv.groups == 1 and conv.padding_mode == "zeros" and not isinstance(conv.padding, str)
    return (
        plain
        and conv.bias is not None
        and conv.in_channels % HALF_CHANNELS == conv.out_channels % HALF_CHANNELS == 0
    )
