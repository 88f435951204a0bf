"""The compiled extension, and what to say when it is missing."""

import warnings
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType

import torch  # noqa: F401  (the extension borrows its thread pool)


def require() -> ModuleType:
    """Return ``hrnfast._C``, or raise an ImportError that gives the cause and the cure."""
    try:
        return import_module("hrnfast._C")
    except ImportError as error:
        package = Path(__file__).parent
        cure = (
            f"Python imported the source folder {package}; run `pip install -e .` or start it elsewhere"
            if (package.parent / "csrc").is_dir()
            else "reinstall hrnfast with a C++ compiler present"
        )
        raise ImportError(f"hrnfast's compiled extension did not load ({error}): {cure}") from error


@cache
def optional() -> ModuleType | None:
    """The extension or, after one warning, None."""
    try:
        return require()
    except ImportError as error:
        warnings.warn(f"{error}. Until then it runs on plain torch, several times slower.", stacklevel=1)
        return None
