"""Classify into a taxonomy at the cost of a flat softmax."""

from importlib import import_module
from typing import Any

__version__ = "0.2.0"

# Names load on first use, so that `hrnfast --help` needs no torch.
_MODULES = {
    "Taxonomy": "taxonomy.tree",
    "tree_loss": "losses",
    "TreeLoss": "losses",
    "marginals": "probabilities",
    "log_marginals": "probabilities",
    "decode": "decoding",
    "topk": "decoding",
    "Decoder": "decoding",
    "Prediction": "decoding",
    "TopK": "decoding",
    "linear_tree_loss": "head",
    "TreeHead": "head",
    "RowAdam": "head",
    "learn_taxonomy": "taxonomy.learn",
    "TreeClassifier": "taxonomy.learn",
    "RelaxedClassifier": "taxonomy.learn",
    "HRN": "models.hrn",
    "TreeMetrics": "metrics",
    "LabelSetMetrics": "metrics",
    "evaluate": "report.evaluation",
    "load": "runs",
    "train": "training",
    "compare": "training.compare",
    "export_onnx": "deploy",
    "Predictor": "deploy",
    "read_labels": "taxonomy.labels",
    "FlatClassifier": "models.flat",
    "carry": "training.carry",
    "ShardedTreeHead": "head.sharded",
    "import_hrn": "training.authors",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name in ("metrics", "ops"):
        return import_module(f"hrnfast.{name}")
    if name not in _MODULES:
        raise AttributeError(f"module 'hrnfast' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"hrnfast.{_MODULES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_MODULES})
