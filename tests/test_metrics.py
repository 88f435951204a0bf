import json

import numpy as np
import pytest
import torch
from pytest import approx
from sklearn import metrics as sklearn

from hrnfast import Taxonomy, decode, marginals
from hrnfast.metrics import AveragePrecision, LabelSetMetrics, TreeMetrics, best_per_rank, ranking, score
from hrnfast.metrics.membership import mask_of, nodes_of

RANKS = ("order", "family", "species")
SMALL = Taxonomy.from_paths(
    [("A", "x", "p"), ("A", "x", "q"), ("A", "y", "r"), ("B", "x", "s"), ("B", "x", "t"), ("C",)], RANKS
)
# Every name is unique, as hiclass needs.
EVEN = Taxonomy.from_paths([(f"o{i % 3}", f"f{i % 9}", f"s{i}") for i in range(40)], RANKS)


@pytest.fixture
def hiclass():
    return pytest.importorskip("hiclass.metrics")


def nodes(*paths):
    return torch.tensor([SMALL.index(tuple(path.split("/"))) if path else -1 for path in paths])


def mask(*rows):
    return torch.stack([torch.isin(torch.arange(len(SMALL)), nodes(*row)) for row in rows])


def judge(answers, labels):
    metrics = TreeMetrics(SMALL)
    metrics.update(nodes(*answers), nodes(*labels))
    return metrics.compute()


def closed(taxonomy, target):
    truth = torch.zeros(len(target), len(taxonomy), dtype=torch.bool)
    for row, labels in enumerate(target.view(len(target), -1).tolist()):
        for node in set(labels) - {-1}:
            truth[row, list(taxonomy.lineage(node))] = True
    return truth


def noisy(taxonomy=EVEN, rows=600):
    """Synthetic scores that favour the true path."""
    generator = torch.Generator().manual_seed(0)
    target = taxonomy.leaves[torch.randint(len(taxonomy.leaves), [rows], generator=generator)]
    return 2 * torch.randn(rows, len(taxonomy), generator=generator) + 3 * closed(taxonomy, target), target


def flat(figures, key=""):
    if not isinstance(figures, dict | list):
        return {key: figures}
    items = figures.items() if isinstance(figures, dict) else enumerate(figures)
    return {k: v for name, value in items for k, v in flat(value, f"{key}/{name}").items()}


def test_names_are_not_compared():
    figures = judge(["B/x"], ["A/x"])
    assert figures["hierarchical"] == {"precision": 0, "recall": 0, "f1": 0}
    assert figures["accuracy"] == {"order": 0, "family": 0, "species": None}


def test_stopping_early_costs_recall_alone():
    figures = judge(["A/x"], ["A/x/p"])
    assert figures["hierarchical"] == approx({"precision": 1, "recall": 2 / 3, "f1": 0.8})
    assert (figures["correct"], figures["exact_match"], figures["mistake_severity"]) == (1, 0, None)
    assert figures["accuracy"] == figures["answered"] == {"order": 1, "family": 1, "species": 0}
    assert figures["specificity"] == approx(1 - np.log(2) / np.log(6))


def test_going_below_a_coarse_label_costs_nothing():
    figures = judge(["A/x/p"], ["A/x"])
    assert figures["hierarchical"] == {"precision": 1, "recall": 1, "f1": 1}
    assert (figures["correct"], figures["exact_match"]) == (1, 1)
    assert figures["accuracy"]["species"] is None


def test_a_coarse_label_is_left_out_of_finer_ranks_even_when_the_answer_is_wrong():
    figures = judge(["B/x/s", "B/x/s"], ["A/x", "B/x/s"])
    assert figures["accuracy"] == {"order": 0.5, "family": 0.5, "species": 1}
    assert figures["support"] == {"order": 2, "family": 2, "species": 1}
    assert figures["precision"]["species"] == 1


def test_a_species_given_for_a_shallow_leaf_costs_precision():
    figures = judge(["B/x/s", "B/x/s"], ["C", "B/x/s"])
    assert [figures[key]["species"] for key in ("precision", "accuracy", "answered")] == [0.5, 1, 1]


def test_no_answer_is_not_wrong_and_not_specific():
    figures = judge([""], ["A/x/p"])
    assert (figures["correct"], figures["specificity"], figures["consistency"]) == (1, 0, 1)
    assert figures["hierarchical"] == {"precision": None, "recall": 0, "f1": 0}


@pytest.mark.parametrize(
    ("answer", "height"), [("A/x/q", 1), ("A/y/r", 2), ("A/y", 2), ("B/x/s", 3), ("C", 3)]
)
def test_severity_is_the_height_of_the_lowest_common_ancestor(answer, height):
    assert judge([answer, "C"], ["A/x/p", "C"])["mistake_severity"] == height


def test_macro_averages_say_what_they_left_out():
    figures = judge(["A/x/p", "A/y/r"], ["A/x/p", "A/x/q"])
    assert figures["recall"]["species"] == 0.5
    assert figures["left_out"]["species"]["count"] == 3
    assert figures["left_out"]["order"] == {"count": 2, "names": ["C", "B"]}


def test_a_rank_is_not_a_depth():
    taxonomy = Taxonomy.from_paths([("A", "", "p"), ("A", "x", "q")], RANKS)
    metrics = TreeMetrics(taxonomy)
    metrics.update(torch.tensor([0, 0]), torch.tensor([0, 1]))
    assert metrics.compute()["accuracy"] == {"order": 1, "family": 0, "species": 0.5}
    assert metrics.compute()["support"] == {"order": 2, "family": 1, "species": 2}


def test_per_level_answers_may_contradict_each_other():
    metrics = TreeMetrics(SMALL)
    rows = [("A", "A/x", "A/x/p"), ("B", "B/x", "B/x/s"), ("B", "A/x", "A/x/p"), ("A", "A/y", "A/x/p")]
    metrics.update(torch.stack([nodes(*row) for row in rows]), nodes(*["A/x/p"] * 4))
    figures = metrics.compute()
    assert figures["accuracy"] == {"order": 0.5, "family": 0.5, "species": 0.75}
    assert (figures["exact_match"], figures["consistency"]) == (0.25, 0.5)
    assert figures["hierarchical"]["precision"] == approx(9 / 14)


def test_per_level_answers_on_a_deep_tree_claim_each_ancestor_once():
    comb = Taxonomy.from_parents([*range(1000, 2000), *range(1001, 2000), -1])  # a leaf at each depth
    answers = torch.full([2048, comb.depth], -1)  # whose lineages alone would take 16 GB
    answers[:, comb.depths[[0, 5]]] = torch.tensor([0, 5])
    metrics = TreeMetrics(comb)
    metrics.update(answers, torch.full([2048], 5))
    assert metrics.compute()["hierarchical"]["precision"] == approx(996 / 1002)


def test_best_per_rank_stops_at_a_shallow_leaf():
    best = best_per_rank(mask(["C", "A/x", "A/x/p"], ["B", "A/y", "A/x/q"]).float(), SMALL)
    assert best.tolist() == [nodes("C", "", "").tolist(), nodes("B", "A/y", "A/x/q").tolist()]


def test_ranks_and_auprc_equal_scikit_learn():
    scores, target = noisy()
    figures, answers = score(scores, target, EVEN), decode(scores, EVEN).path
    labels = np.array([EVEN.lineage(node) for node in target.tolist()])
    for depth, rank in enumerate(RANKS):
        pair = labels[:, depth], answers[:, depth]
        expected = sklearn.precision_recall_fscore_support(*pair, average="macro", zero_division=0)[:3]
        assert [figures[name][rank] for name in ("precision", "recall", "f1")] == approx(expected)
        assert figures["accuracy"][rank] == approx(sklearn.accuracy_score(*pair))
    expected = sklearn.average_precision_score(closed(EVEN, target), marginals(scores, EVEN), average="micro")
    assert figures["auprc"] == approx(expected, abs=5e-5)


@pytest.mark.parametrize("threshold", [None, 0.8])
def test_hierarchical_figures_equal_hiclass(hiclass, threshold):
    scores, target = noisy()
    pair = [
        np.array([(*(EVEN.path(node) if node >= 0 else ()), "", "", "")[:3] for node in each.tolist()])
        for each in (target, decode(scores, EVEN, threshold=threshold).node)
    ]
    expected = {name: getattr(hiclass, name)(*pair) for name in ("precision", "recall", "f1")}
    assert score(scores, target, EVEN, threshold=threshold)["hierarchical"] == approx(expected)


def test_auprc_skips_the_nodes_below_a_coarse_label():
    scores, target = noisy()
    target[::2] = EVEN.parents[target[::2]]
    known = EVEN.parents != target[:, None]
    expected = sklearn.average_precision_score(closed(EVEN, target)[known], marginals(scores, EVEN)[known])
    assert score(scores, target, EVEN)["auprc"] == approx(expected, abs=5e-5)


def test_average_precision_resolves_both_ends_and_ties():
    scores = torch.tensor([1, 1, 1 - 1e-6, 1 - 2e-6, 0.5, 0.5, 2e-10, 1e-10, 0, -0.0])
    truth = torch.tensor([1, 0, 1, 0, 0, 1, 1, 0, 1, 0]).bool()
    pooled = AveragePrecision()
    pooled.update(scores, truth)
    assert pooled.compute() == approx(sklearn.average_precision_score(truth, scores.double()), abs=1e-12)


@pytest.mark.parametrize("ties", [False, True])
def test_map_holds_when_most_scores_no_longer_fit(monkeypatch, ties):
    monkeypatch.setattr(ranking, "MOST_LEADERS", 40 * 100)
    generator = torch.Generator().manual_seed(0)
    truth = torch.rand(3000, 40, generator=generator) < torch.linspace(0.005, 0.2, 40)
    unknown = (torch.rand(3000, 40, generator=generator) < 0.3) & ~truth
    scores = (torch.randn(truth.shape, generator=generator) + 2 * truth).sigmoid()
    scores = scores.round(decimals=1) if ties else scores
    mean = ranking.MeanAveragePrecision(40)
    for part in zip(*(each.split(64) for each in (scores.masked_fill(unknown, ranking.UNKNOWN), truth))):
        mean.update(*part)
        assert sum(map(len, mean._scores)) <= 200
    columns = zip(truth.T, scores.T, ~unknown.T)
    expected = np.mean([sklearn.average_precision_score(t[known], s[known]) for t, s, known in columns])
    # A bin holds about 2^-11 of the scores ahead of it, and a tie moves a score by half a bin.
    assert mean.compute() == approx(expected, abs=2**-12) == mean.compute()


def test_calibration_error_follows_its_definition():
    scores, target = noisy()
    prediction = decode(scores, EVEN)
    gap = (prediction.node == target).float() - prediction.confidence
    bins = np.digitize(prediction.confidence, np.linspace(0, 1, 16), right=True)
    expected = sum(abs(float(gap[bins == each].sum())) for each in set(bins)) / len(gap)
    figures = score(scores, target, EVEN)
    assert figures["ece"] == approx(expected, abs=1e-6) == figures["rank_ece"]["species"]


def test_coarse_labels_do_not_bias_the_calibration_error():
    scores = 2 * torch.randn(20_000, 40, generator=torch.Generator().manual_seed(0))
    target = torch.multinomial(scores.softmax(1), 1, generator=torch.Generator().manual_seed(1))[:, 0]
    target[2000:] = EVEN.parents[target[2000:]]
    assert score(scores, target, EVEN, "flat")["ece"] < 0.015
    assert score(scores, target, EVEN, "flat", temperature=0.5)["ece"] > 0.15


def test_the_curve_is_what_decoding_at_each_threshold_gives():
    scores, target = noisy(SMALL)
    target[::3] = SMALL.parents[target[::3]]
    curve = score(scores, target, SMALL)["specificity_curve"]
    for threshold, correct, specificity in zip(*curve.values()):
        figures = score(scores, target, SMALL, threshold=threshold)
        assert (correct, specificity) == approx((figures["correct"], figures["specificity"]))


def test_batches_and_ignored_rows_change_nothing():
    scores, target = noisy()
    target[1::4] = EVEN.parents[target[1::4]]
    expected = score(scores[5:], target[5:], EVEN)
    scores[0], target[:5] = torch.nan, -100
    metrics = TreeMetrics(EVEN)
    for part, labels in zip(*(each.split([3, 0, 1, 96, 500]) for each in (scores, target))):
        metrics.update(decode(part, EVEN), labels, marginals(part, EVEN))
    assert flat(metrics.compute()) == approx(flat(expected))


def test_the_forms_of_answer_mix_and_their_tensors_may_be_reused():
    scores, target = noisy(rows=1500)
    prediction, expected = decode(scores, EVEN), score(scores, target, EVEN)
    metrics = TreeMetrics(EVEN)
    for given in prediction.node, prediction.node, prediction.path, prediction:
        metrics.update(given, target)
    for tensor in *prediction, target:
        tensor.zero_()
    figures = metrics.compute()
    assert figures["count"] == 6000 and figures["ece"] == approx(expected["ece"])
    assert figures["accuracy"] == approx(expected["accuracy"])


@pytest.mark.parametrize("kind", [TreeMetrics, LabelSetMetrics])
def test_nothing_measured_is_null_in_json(kind):
    figures = json.loads(json.dumps(kind(SMALL).compute(), allow_nan=False))
    assert (figures["count"], figures["auprc"], figures["accuracy"]["order"]) == (0, None, None)


def test_bad_input_is_refused_and_leaves_the_sums_alone():
    scores, target = noisy(rows=4)
    metrics, prediction = TreeMetrics(EVEN), decode(scores, EVEN)
    for error, cause, arguments in [
        (IndexError, "holds -7", (prediction, target * 0 - 7)),
        (IndexError, "holds 52", (target * 0 + 52, target)),
        (TypeError, "node ids", (scores, target)),
        (ValueError, "prediction must be", (target[:3], target)),
        (ValueError, "columns of prediction", (prediction.path.flip(1), target)),
        (ValueError, "LabelSetMetrics", (target, target[:, None])),
        (ValueError, "probabilities", (prediction, target, scores)),
        (ValueError, "NaN", (decode(scores * torch.nan, EVEN), target)),
    ]:
        with pytest.raises(error, match=cause):
            metrics.update(*arguments)
    assert metrics.compute() == TreeMetrics(EVEN).compute()


def test_label_sets_equal_scikit_learn_and_hiclass(hiclass):
    generator = torch.Generator().manual_seed(0)
    target = torch.randint(40, [300, 3], generator=generator)
    target[::2, 2] = -1
    truth = closed(EVEN, target)
    scores = (torch.randn(truth.shape, generator=generator) + 3 * truth - 2).sigmoid()
    chosen = scores > 0.5
    metrics = LabelSetMetrics(EVEN)
    for part in zip(*(each.split(128) for each in (chosen, target, scores))):
        metrics.update(*part)
    figures = metrics.compute()

    for prefix, average in ("class", "macro"), ("overall", "micro"):
        p, r, *_ = sklearn.precision_recall_fscore_support(truth[:, :40], chosen[:, :40], average=average)
        ours = [figures[f"{prefix}_{name}"] for name in ("precision", "recall", "f1")]
        assert ours == approx([p, r, 2 * p * r / (p + r)])
    assert figures["map"] == approx(sklearn.average_precision_score(truth[:, :40], scores[:, :40]))
    assert figures["auprc"] == approx(
        sklearn.average_precision_score(truth, scores, average="micro"), abs=5e-5
    )
    species_match = sklearn.accuracy_score(truth[:, :40], chosen[:, :40])
    assert figures["accuracy"]["species"] == approx(species_match)
    paths = np.array([(*EVEN.path(node), "", "")[:3] for node in range(len(EVEN))])
    pair = [np.where(each[:, :, None], paths, "") for each in (truth, chosen)]
    assert figures["hierarchical"]["f1"] == approx(hiclass.f1(*pair))


@pytest.mark.parametrize(("complete", "precision", "exact"), [(False, 1, 1), (True, 0.5, 0)])
def test_a_coarse_label_in_a_set_hides_what_is_below_unless_labels_are_complete(complete, precision, exact):
    metrics = LabelSetMetrics(SMALL, complete)
    metrics.update(mask(["A", "A/x", "A/x/p", "C"]), nodes("A/x", "C")[None])
    assert (metrics.compute()["overall_precision"], metrics.compute()["exact_match"]) == (precision, exact)


def test_a_set_without_its_ancestors_is_inconsistent():
    metrics = LabelSetMetrics(SMALL)
    metrics.update(mask(["A/x/p"], ["C"], ["B"]), nodes("A/x/p", "C", ""))
    assert (metrics.compute()["count"], metrics.compute()["consistency"]) == (2, 0.5)


@pytest.mark.cuda
def test_the_gpu_gives_the_same_figures():
    scores, target = noisy()
    target[::2] = EVEN.parents[target[::2]]
    assert flat(score(scores.cuda(), target, EVEN)) == approx(flat(score(scores, target, EVEN)), abs=1e-4)
    both = [LabelSetMetrics(EVEN.to(device)) for device in ("cpu", "cuda")]
    for metrics in both:
        metrics.update(scores > 2, target, scores.sigmoid())
    assert flat(both[1].compute()) == approx(flat(both[0].compute()), abs=1e-4)


def test_masks_and_padded_nodes_are_inverses():
    nodes = torch.tensor([[0, 3], [-1, -1], [2, -1]])
    assert nodes_of(mask_of(nodes, 4)).equal(nodes)
    assert nodes_of(torch.zeros(2, 4, dtype=torch.bool)).tolist() == [[-1], [-1]]
