"""The field's other networks, each a `Method` that the one trainer fits. Names load lazily."""

from importlib import import_module
from typing import Any

METHODS = {
    "hmc-lmlp": f"{__name__}.hmc_lmlp:HMCLMLP",
    "hmcn": f"{__name__}.hmcn:HMCN",
    "chang": f"{__name__}.chang:Chang",
    "c-hmcnn": f"{__name__}.c_hmcnn:CHMCNN",
    "ml-capsnet": f"{__name__}.ml_capsnet:MLCapsNet",
    "capsnet": f"{__name__}.capsnet:CapsNet",
    "b-cnn": f"{__name__}.b_cnn:BCNN",
    "cnn-rnn": f"{__name__}.cnn_rnn:CNNRNN",
}


def __getattr__(name: str) -> Any:
    for place in METHODS.values():
        module, _, attribute = place.partition(":")
        if attribute == name:
            return getattr(import_module(module), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
