"""One trainer for every model."""

from hrnfast.training.examples import Examples
from hrnfast.training.options import Options
from hrnfast.training.trainer import train

__all__ = ["Examples", "Options", "train"]
