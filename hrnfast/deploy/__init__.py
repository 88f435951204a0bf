"""From a trained run to production: exported graphs, TensorRT engines and `Predictor`."""

from hrnfast.deploy.bundle import export_bundle
from hrnfast.deploy.engine import Engine, build_engine
from hrnfast.deploy.export import export_onnx
from hrnfast.deploy.predictor import Predictor

__all__ = ["Engine", "Predictor", "build_engine", "export_bundle", "export_onnx"]
