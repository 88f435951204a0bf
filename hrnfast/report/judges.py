"""How a batch of a Predictor's outputs reaches the metrics: as one path a sample, or as a set."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from hrnfast.decoding import Prediction
from hrnfast.metrics import LabelSetMetrics, TreeMetrics, best_per_rank
from hrnfast.metrics.membership import nodes_of
from hrnfast.probabilities import marginals
from hrnfast.report.findings import Findings

if TYPE_CHECKING:
    from hrnfast.deploy import Predictor

PER_LEVEL = ("accuracy", "precision", "recall", "f1", "hierarchical", "exact_match", "consistency")


class Judge:
    def __init__(self, predictor: Predictor, findings: Findings | None) -> None:
        self.predictor, self.findings = predictor, findings
        self.model, self.decoder = predictor.model, predictor.decoder
        self.taxonomy = predictor.taxonomy.to(predictor.device)

    def decode(self, scores: Tensor) -> tuple[Prediction, Tensor]:
        """The answers that `predict` gives, and the calibrated marginals."""
        tempered, allow = scores / self.decoder.temperature, self.predictor.allow
        return self.decoder(scores, allow), marginals(tempered, self.taxonomy, self.decoder.kind, allow)

    def settings(self) -> dict[str, float | None]:
        return {"temperature": self.decoder.temperature, "threshold": self.decoder.threshold}


class PathJudge(Judge):
    """Judges the decoded path and, where a method has outputs of its own, each rank's best of those."""

    def __init__(self, predictor: Predictor, findings: Findings | None) -> None:
        super().__init__(predictor, findings)
        self.metrics = TreeMetrics(self.taxonomy)
        own_outputs = self.model is not None and self.model.has_own_outputs
        self.per_level = TreeMetrics(self.taxonomy) if own_outputs else None

    def update(self, inputs: Tensor, labels: Tensor, names: Sequence[Path | str]) -> None:
        target = labels[:, 0]
        if self.model is None or self.per_level is None:
            scores = self.predictor.scores(inputs)
        else:
            features = self.predictor.features(inputs)
            scores, outputs = self.model.score(features), self.model.node_scores(features)
            self.per_level.update(best_per_rank(outputs, self.taxonomy), target, outputs)
        prediction, probabilities = self.decode(scores)
        self.metrics.update(prediction, target, probabilities)
        if self.findings:
            severity = self.metrics.severity(prediction.node, target)
            self.findings.count_confusions(prediction.node.cpu(), target.cpu())
            self.findings.keep_worst(names, severity, prediction.confidence, labels, prediction.path)

    def compute(self) -> dict[str, Any]:
        figures = self.metrics.compute() | self.settings()
        if self.per_level:
            own = self.per_level.compute()
            # The papers rank their methods' own outputs.
            figures |= {"auprc": own["auprc"], "per_level": {key: own[key] for key in PER_LEVEL}}
        return figures


class SetJudge(Judge):
    """Judges a model's label sets. A single path is a set too."""

    def __init__(self, predictor: Predictor, findings: Findings | None) -> None:
        super().__init__(predictor, findings)
        self.metrics = LabelSetMetrics(self.taxonomy)
        self.decodes = self.model is None or not self.model.multi_label
        if not self.decodes and (self.decoder.threshold or predictor.allow is not None):
            raise ValueError("this run predicts sets of labels, which take no threshold or allow")

    def update(self, inputs: Tensor, labels: Tensor, names: Sequence[Path | str]) -> None:
        if self.model is None or self.decodes:
            prediction, scores = self.decode(self.predictor.scores(inputs))
            chosen = self.metrics.as_mask(prediction.path)
        else:
            chosen, scores = self.model.label_set(self.predictor.features(inputs))  # type: ignore[operator]
        differences = self.metrics.update(chosen, labels, scores)
        if self.findings:
            self.findings.keep_worst(names, differences, scores.amax(1), labels, nodes_of(chosen))

    def compute(self) -> dict[str, Any]:
        return self.metrics.compute() | (self.settings() if self.decodes else dict.fromkeys(self.settings()))
