"""Networks that classify into a taxonomy. Each is a `Method`, found by its name."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

from hrnfast.models import methods

if TYPE_CHECKING:
    from hrnfast.models.method import Method

METHODS = {"hrn": f"{__name__}.hrn:HRN", "flat": f"{__name__}.hrn:Flat", **methods.METHODS}


def method_class(name: str) -> type[Method]:
    if name not in METHODS:
        raise ValueError(f"there is no model {name!r}; choose from {', '.join(METHODS)}")
    module, _, attribute = METHODS[name].partition(":")
    return getattr(import_module(module), attribute)
