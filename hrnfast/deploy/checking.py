"""Holding an exported graph against PyTorch."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hrnfast.decoding import Prediction
from hrnfast.deploy.pipeline import Pipeline
from hrnfast.deploy.session import SCORES, Session, expose
from hrnfast.probabilities import marginals
from hrnfast.taxonomy.relations import Relations
from hrnfast.taxonomy.tree import Taxonomy

if TYPE_CHECKING:  # it needs onnx, which is an extra
    from hrnfast.deploy.graph import Graph

BATCH_SIZES = (1, 3)
ROUNDING = 2e-4  # of a probability, in a float32 decoder
# Of the scores, as a share of their norm. Sound exports of a ResNet-50 stay several times below these.
SCORE_ERROR = {"float32": 1e-3, "float16": 0.05, "int8": 0.35}


class ExportMismatch(ValueError):
    """The graph does not compute what the module does."""


def check(graph: Graph, pipeline: Pipeline, inputs: Sequence[Tensor], precision: str) -> Session:
    """Run the graph on the first and the last rows of ``inputs``, and raise where it departs from PyTorch.

    Its scores are held against the network's, and its answers against the decoder's on those same scores.
    So a rounding error of the network is never taken for a fault of the decoder, and never hides one.
    """
    few, many = BATCH_SIZES
    batches = [tensor[:few] for tensor in inputs], [tensor[-many:] for tensor in inputs]
    try:
        session = Session(expose(graph.serialized(), [] if pipeline.bare else [SCORES]))
        results = [session(*batch) for batch in batches]
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        if isinstance(error, ImportError):
            raise
        raise ExportMismatch(f"ONNX Runtime cannot run the exported graph: {error}") from error
    for batch, outputs in zip(batches, results):
        expected, *mask = pipeline(*batch)
        scores = outputs.get(SCORES, expected)
        distance = _distance(scores, expected)
        if not distance <= SCORE_ERROR[precision]:
            advice = "" if precision == "float32" else "; this network needs a higher precision"
            raise ExportMismatch(f"the {precision} graph's scores are {distance:.1%} off PyTorch's{advice}")
        _check_answers(outputs, pipeline, scores.double(), *mask)
    return session


def _distance(scores: Tensor, expected: Tensor) -> float:
    if scores.shape != expected.shape:
        return float("inf")
    same = scores.isclose(expected, rtol=0, atol=0, equal_nan=True)  # also where both are -inf
    return float(
        (scores - expected).masked_fill(same, 0).norm() / expected.nan_to_num(0, 0, 0).norm().clamp(min=1)
    )


def _close(ours: Tensor, theirs: Tensor | float) -> Tensor:
    return ours.double().isclose(torch.as_tensor(theirs).double(), rtol=0, atol=ROUNDING, equal_nan=True)


def _check_answers(
    outputs: dict[str, Tensor], pipeline: Pipeline, scores: Tensor, allow: Tensor | None = None
) -> None:
    decoder, expected = pipeline.decoder, dict(zip(pipeline.outputs, pipeline.answer(scores, allow)))
    # The added column serves node -1.
    mass = F.pad(marginals(scores / decoder.temperature, decoder.taxonomy, decoder.kind, allow), (0, 1))
    rows = torch.arange(len(scores))[:, None]

    def tied(ours: Tensor, theirs: Tensor) -> Tensor:
        return (ours != theirs) & mass[rows, ours].isclose(mass[rows, theirs], rtol=ROUNDING, atol=1e-30)

    for name, theirs in expected.items():
        ours = outputs[name]
        if ours.shape != theirs.shape:
            raise ExportMismatch(f"the graph's {name} has shape {[*ours.shape]}, not {[*theirs.shape]}")
        agrees = _close(ours, theirs) if theirs.is_floating_point() else ours == theirs
        # Within rounding of a tie or of the threshold, either answer is right.
        if name == "top_node":
            agrees |= tied(ours, theirs)
        elif name != "top_prob":
            node, wanted = outputs["node"][:, None], expected["node"][:, None]
            undecided = tied(node, wanted)[:, 0]
            if decoder.threshold:
                undecided |= (node != wanted)[:, 0] & _close(mass, decoder.threshold).any(1)
            agrees[undecided] = True
        if not agrees.all():
            raise ExportMismatch(
                f"the graph's {name} is {ours[~agrees][0]:g} where PyTorch gives {theirs[~agrees][0]:g}"
            )


def answers(session: Session, batches: Iterable[Sequence[Tensor]]) -> list[Prediction]:
    results = (session(*batch) for batch in batches)
    return [Prediction(*(result[name] for name in Prediction._fields)) for result in results]


def agreement(reduced: list[Prediction], exact: list[Prediction], taxonomy: Taxonomy) -> dict[str, Any]:
    """How often two graphs give the same node, overall and at each rank, and how far confidences move."""
    ours, theirs = (Prediction(*map(torch.cat, zip(*side))) for side in (reduced, exact))
    by_rank = Relations(taxonomy).by_rank

    def mean(values: Tensor) -> Any:
        return values.double().mean(0).round(decimals=4).tolist()

    return {
        "images": len(ours.node),
        "node": mean(ours.node == theirs.node),
        "ranks": dict(zip(taxonomy.ranks, mean(by_rank(ours.path) == by_rank(theirs.path)))),
        "confidence_change": mean((ours.confidence - theirs.confidence).abs()),
    }
