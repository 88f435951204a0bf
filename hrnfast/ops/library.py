"""The launchers as ``torch.ops.hrnfast.*``, which is how compilers and tracers see them."""

from collections.abc import Callable
from typing import Any

import torch

from hrnfast.ops import launchers
from hrnfast.ops.launchers import choice_outputs, decode_outputs, dense_output, loss_outputs

_library = torch.library.Library("hrnfast", "DEF")


def _define(schema: str, fake: Callable[..., Any]) -> Any:
    name = _library.define(schema, tags=torch.Tag.pt2_compliant_tag)
    for device in "CPU", "CUDA":
        _library.impl(name, getattr(launchers, name), device)
    _library.impl(name, fake, "Meta")
    return getattr(torch.ops.hrnfast, name).default


# The tree is a SymInt so that one compiled graph can serve many taxonomies.
dense = _define(
    "dense(Tensor scores, SymInt tree, int op, int kind, SymInt width, Tensor? allow=None, "
    "Tensor? upstream=None, Tensor? saved=None) -> Tensor",
    lambda scores, tree, op, kind, width, *rest: dense_output(scores, op, width),
)
loss = _define(
    "loss(Tensor scores, Tensor target, Tensor? weight, SymInt tree, int kind, SymInt ignore_index, "
    "int reduction, float smoothing, bool with_gradient, Tensor? upstream=None) -> (Tensor, Tensor)",
    lambda scores, target, weight, tree, kind, ignore_index, reduction, smoothing, with_gradient, *rest: (
        loss_outputs(scores, reduction, with_gradient)
    ),
)
decode = _define(
    "decode(Tensor scores, SymInt tree, int kind, Tensor? allow, float temperature, float threshold, "
    "SymInt depth) -> (Tensor, Tensor, Tensor, Tensor)",
    lambda scores, tree, kind, allow, temperature, threshold, depth: decode_outputs(scores, depth),
)
topk = _define(
    "topk(Tensor scores, SymInt tree, int kind, Tensor? allow, float temperature, SymInt k, SymInt rank) "
    "-> (Tensor, Tensor)",
    lambda scores, tree, kind, allow, temperature, k, rank: choice_outputs(scores, scores.shape[0], k),
)
