"""Our metrics beside scikit-learn's and hiclass's, on synthetic scores over real trees.

Ours accumulate batch by batch, set-up and `compute` included, and give every figure. The peers get whole
arrays in their own layout, prepared outside the timing, and compute only the figures that they have.
"""

import tracemalloc

import numpy as np
import pytest
import torch
from hiclass import metrics as hiclass
from sklearn import metrics as sklearn

from bench.trees import tree
from hrnfast import HRN, decode, marginals, read_labels, runs
from hrnfast.images import Preprocessing
from hrnfast.metrics import LabelSetMetrics, TreeMetrics
from hrnfast.taxonomy.relations import Relations
from tests.conftest import command  # noqa: F401

BATCH = 256


def sample(taxonomy, rows, labels=1):
    """Scores, the labels' paths [rows, labels, D] from the leaf upward, and those as a mask."""
    torch.manual_seed(0)
    leaves = taxonomy.leaves[torch.randint(len(taxonomy.leaves), [rows, labels])]
    paths = Relations(taxonomy).lineages(leaves)
    truth = LabelSetMetrics(taxonomy).as_mask(paths.flatten(1)).contiguous()
    return torch.randn(truth.shape) + 3 * truth, paths, truth


def accumulate(metrics, batches):
    for batch in batches:
        metrics.update(*batch)
    return metrics.compute()


def peak_megabytes(call):
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return round(peak / 1e6)


@pytest.mark.parametrize(("name", "rows"), [("cub", 3000), ("inat21", 50_000), ("imagenet21k", 20_000)])
def test_figures_of_answers(race, name, rows):
    taxonomy, relations = tree(name), Relations(tree(name))
    torch.manual_seed(0)
    target, other = taxonomy.leaves[torch.randint(len(taxonomy.leaves), [2, rows])]
    answer = target.where(torch.rand(rows) < 0.7, other)
    batches = list(zip(answer.split(BATCH), target.split(BATCH)))
    labels, answers = (relations.by_rank(relations.lineages(nodes)).numpy() for nodes in (target, answer))
    names = [np.where(nodes >= 0, nodes.astype("U6"), "") for nodes in (labels, answers)]

    def per_rank():
        for label, given in zip(labels.T, answers.T):
            if (known := label >= 0).any():
                pair = label[known], given[known]
                sklearn.accuracy_score(*pair)
                sklearn.precision_recall_fscore_support(*pair, average="macro", zero_division=0)

    def ours():
        return accumulate(TreeMetrics(taxonomy), batches)

    assert ours()["hierarchical"]["f1"] == pytest.approx(hiclass.f1(*names))
    race(ours, {"scikit-learn, per rank": per_rank, "hiclass, F1": lambda: hiclass.f1(*names)}, rounds=3)


@pytest.mark.parametrize(("name", "rows"), [("cub", 3000), ("inat21", 512)])
def test_figures_of_marginals(race, name, rows):
    taxonomy = tree(name)
    scores, paths, truth = sample(taxonomy, rows)
    parts = zip(scores.split(BATCH), paths[:, 0, 0].split(BATCH))
    batches = [(decode(part, taxonomy), target, marginals(part, taxonomy)) for part, target in parts]
    whole = truth.numpy().ravel(), marginals(scores, taxonomy).numpy().ravel()

    def ours():
        return accumulate(TreeMetrics(taxonomy), batches)["auprc"]

    def peer():
        return sklearn.average_precision_score(*whole)

    notes = {"auprc_error": float(f"{abs(ours() - peer()):.1e}"), "peer_mb": peak_megabytes(peer)}
    race(ours, {"scikit-learn, AU(PRC)": peer}, rounds=3, **notes)


@pytest.mark.parametrize(("name", "rows"), [("cub", 3000), ("imagenet21k", 256)])
def test_figures_of_sets(race, name, rows):
    taxonomy = tree(name)
    scores, paths, truth = sample(taxonomy, rows, labels=3)
    scores = (scores - 2).sigmoid()
    batches = list(zip((scores > 0.5).split(BATCH), paths[..., 0].split(BATCH), scores.split(BATCH)))
    labelled = taxonomy.leaves[truth[:, taxonomy.leaves].any(0)]
    leaf_truth, leaf_scores = truth[:, labelled].numpy(), scores[:, labelled].numpy()

    def ours():
        return accumulate(LabelSetMetrics(taxonomy), batches)["map"]

    def peer():
        sklearn.precision_recall_fscore_support(leaf_truth, leaf_scores > 0.5, zero_division=0)
        sklearn.average_precision_score(truth.numpy().ravel(), scores.numpy().ravel())
        return sklearn.average_precision_score(leaf_truth, leaf_scores)

    race(ours, {"scikit-learn": peer}, rounds=3, map_error=float(f"{abs(ours() - peer()):.1e}"))


@pytest.mark.parametrize(("name", "option"), [("predict", "--explain"), ("evaluate", "--report")])
def test_pictures(race, command, data, tmp_path, name, option):  # noqa: F811
    """The whole command on 128 of CUB's images, with an untrained ResNet-50 at 160 px."""
    header, *rows = (data / "cub/test.csv").read_text().splitlines()
    (tmp_path / "images").symlink_to(data / "cub/images")
    (labels := tmp_path / "labels.csv").write_text("\n".join([header, *rows[::23][:128]]))
    model = HRN(read_labels(data / "cub/test.csv").taxonomy, "resnet50", False, blocks="lean")
    model.preprocessing = Preprocessing(160, 160)
    runs.save(model, tmp_path / "run")

    def run(*options):
        assert command(name, tmp_path / "run", labels, *options).code == 0

    race(lambda: run(option, tmp_path / "out.html"), {"plain": run}, rounds=2)
