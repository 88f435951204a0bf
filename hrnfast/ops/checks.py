"""Argument checks shared by the losses and decoders. The kernels trust what passes here."""

import torch
from torch import Tensor

from hrnfast.taxonomy.plan import Plan

KINDS = ("hrn", "flat", "conditional")
FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


def plan_of(taxonomy: object) -> Plan:
    plan = getattr(taxonomy, "plan", None)
    if not isinstance(plan, Plan):
        raise TypeError(f"expected a Taxonomy, not {type(taxonomy).__name__}")
    return plan


def check_kind(kind: str) -> None:
    if kind not in KINDS:
        raise ValueError(f"kind must be one of {KINDS}, not {kind!r}")


def wide(dtype: torch.dtype) -> torch.dtype:
    """The type of the arithmetic, and of losses and probabilities."""
    return dtype if dtype is torch.float64 else torch.float32


def layer_size(plan: Plan, kind: str) -> int:
    """How many scores a row has."""
    check_kind(kind)
    return plan.width if kind == "flat" else plan.size


def check_floats(values: Tensor, name: str) -> None:
    if not isinstance(values, Tensor) or values.dtype not in FLOATS:
        found = values.dtype if isinstance(values, Tensor) else type(values).__name__
        raise TypeError(f"{name} must be a floating-point tensor, not {found}")


def check_scores(scores: Tensor, plan: Plan, kind: str) -> None:
    width = layer_size(plan, kind)
    check_floats(scores, "scores")
    shape = scores.shape
    if len(shape) != 2 or shape[1] != width:
        hint = ""
        if len(shape) == 2 and shape[1] == plan.width:
            hint = '; for one score per class pass kind="flat"'
        elif len(shape) == 2 and shape[1] == plan.size:
            hint = '; for one score per node pass kind="hrn" or "conditional"'
        raise ValueError(f'kind="{kind}" needs scores of shape [B, {width}], not {list(shape)}{hint}')


def checked_allow(allow: Tensor | None, scores: Tensor, plan: Plan) -> Tensor | None:
    """The mask on the device of the scores."""
    if allow is None:
        return None
    if not isinstance(allow, Tensor) or allow.dtype != torch.bool:
        raise TypeError("allow must be a bool tensor over the classes; taxonomy.mask(names) builds one")
    rows = scores.shape[0]
    if (
        not 1 <= allow.dim() <= 2
        or allow.shape[-1] != plan.width
        or (allow.dim() == 2 and allow.shape[0] != rows)
    ):
        raise ValueError(
            f"allow must have shape [{plan.width}] or [{rows}, {plan.width}], not {list(allow.shape)}"
        )
    return allow.to(scores.device)
