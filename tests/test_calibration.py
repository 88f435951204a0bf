import json

import pytest
import torch
from pytest import approx

from hrnfast import Decoder, Taxonomy, decode, marginals
from hrnfast.calibration import Calibration, Doubts, calibrate
from hrnfast.metrics import score

TREE = Taxonomy.from_paths([(f"o{i % 2}", f"f{i % 6}", f"s{i}") for i in range(24)])


def sample(rows, kind="flat", seed=0):
    """Synthetic scores, and leaves drawn from exactly the distribution that they state."""
    generator = torch.Generator().manual_seed(seed)
    scores = 2.5 * torch.randn(rows, 24 if kind == "flat" else len(TREE), generator=generator)
    if kind == "hrn":
        scores[:, :24] += 20  # so that paths end at leaves
    return scores, torch.multinomial(marginals(scores, TREE, kind)[:, :24], 1, generator=generator)[:, 0]


def correct(scores, target, calibration, accuracy):
    temperature, threshold = calibration.settings(accuracy)
    prediction = decode(scores / temperature, TREE, "flat", threshold)
    truth = torch.stack([target, TREE.parents[target], TREE.parents[TREE.parents[target]], target * 0 - 1])
    return float((prediction.node == truth).any(0).float().mean())


@pytest.mark.parametrize("kind", ["hrn", "flat", "conditional"])
@pytest.mark.parametrize("sharpening", [0.25, 3])
def test_the_temperature_undoes_a_scale(kind, sharpening):
    scores, target = sample(3000, kind)
    assert calibrate(scores * sharpening, target, TREE, kind).temperature == approx(sharpening, rel=0.06)


def test_the_decoder_takes_the_temperature_and_then_a_threshold():
    (scores, target), (new_scores, new_target) = sample(4000), sample(4000, seed=1)
    decoder = Decoder(TREE, "flat")
    decoder.calibrate((3 * scores).half(), target)
    assert decoder.threshold is None
    assert score(3 * new_scores, new_target, TREE, "flat", decoder.temperature)["ece"] < 0.03
    decoder.calibrate(3 * scores, target, accuracy=0.9)
    figures = score(3 * new_scores, new_target, TREE, "flat", decoder.temperature, decoder.threshold)
    assert figures["correct"] == approx(0.9, abs=0.02)


@pytest.mark.parametrize(("rows", "coarse"), [(19, 0), (160, 0), (400, 0.9)])
def test_the_accuracy_holds_on_average_over_splits(rows, coarse):
    scores, target = sample(6000)
    generator, reached = torch.Generator().manual_seed(0), []
    for _ in range(100):
        held_out, test = torch.randperm(6000, generator=generator).tensor_split([rows])
        labels = target[held_out]
        labels[: int(coarse * rows)] = TREE.parents[labels[: int(coarse * rows)]]
        calibration = calibrate(3 * scores[held_out], labels, TREE, "flat")
        reached.append(correct(3 * scores[test], target[test], calibration, 0.9))
    reached = torch.tensor(reached)
    margin = 3 * reached.std() / 10
    assert 0.9 - margin < reached.mean() < 0.93 + margin


def test_coarse_rows_that_are_harder_than_the_leaf_rows_raise_the_threshold():
    scores, target = sample(3000)
    mixed = target.clone()
    mixed[2500:] = TREE.parents[target[2500:].roll(1)]
    temperature, threshold = calibrate(scores, mixed, TREE, "flat").settings(0.9)
    assert score(scores, mixed, TREE, "flat", temperature, threshold)["correct"] > 0.89


def test_the_temperature_serves_the_leaves_when_most_labels_are_coarse():
    scores, target = sample(6000, "conditional")
    scores[:, :24] *= 3
    alone = calibrate(scores[:600], target[:600], TREE, "conditional").temperature
    target[600:] = TREE.parents[target[600:]]
    assert calibrate(scores, target, TREE, "conditional").temperature == approx(alone, rel=0.05)


def test_unseen_leaves_bring_confidence_down_to_the_accuracy_and_no_further():
    scores, target = sample(3000)
    scores[:, 0] = -40
    target[:600] = 0
    temperature = calibrate(scores, target, TREE, "flat", unseen=target == 0).temperature
    plain = calibrate(scores, target, TREE, "flat").temperature
    errors = [score(scores, target, TREE, "flat", each)["ece"] for each in (temperature, 1.0, plain)]
    assert errors[0] < errors[1] - 0.02 and errors[0] < errors[2] / 2


@pytest.mark.parametrize("rows", [19, 20, 100, 5001])
def test_the_threshold_is_the_conformal_quantile_or_just_above(rows):
    exact = -(-(rows + 1) * 95 // 100) / (rows + 1)
    threshold = Doubts.of(torch.arange(1, rows + 1) / (rows + 1)).threshold(0.95)
    assert exact < threshold < exact + (0.0021 if rows > 500 else 2e-5)


def test_what_cannot_be_promised_is_refused():
    scores, target = sample(200)
    with pytest.raises(ValueError, match=r"needs 19 .* has 18"):
        calibrate(scores[:18], target[:18], TREE, "flat").settings(0.95)
    with pytest.raises(ValueError, match=r"down to a leaf.* has 0"):
        calibrate(scores, TREE.parents[target], TREE, "flat").settings(0.95)
    with pytest.raises(ValueError, match="full confidence"):
        calibrate(1e4 * scores[:90], target[:90], TREE, "flat").settings(0.95)
    with pytest.raises(ValueError, match="this was not"):
        Calibration.from_dict({}).settings(0.95)
    with pytest.raises(ValueError, match="between 0 and 1"):
        calibrate(scores, target, TREE, "flat").settings(95)


def test_odd_rows():
    scores, target = sample(300)
    scores[:, :3] = -torch.inf  # some labels are now impossible
    possible = target >= 3
    expected = calibrate(scores[possible], target[possible], TREE, "flat").temperature
    assert calibrate(scores, target, TREE, "flat").temperature == approx(expected, rel=0.01)
    assert calibrate(scores[:0], target[:0], TREE, "flat").temperature == 1
    assert calibrate(scores[:5], scores[:5].argmax(1), TREE, "flat").temperature > 0.05
    scores[7, 5] = torch.nan
    with pytest.raises(ValueError, match="row 7"):
        calibrate(scores, target, TREE, "flat")
    target[7] = -100
    assert calibrate(scores, target, TREE, "flat").temperature == approx(expected, rel=0.05)


def test_a_calibration_survives_json_and_a_newer_one_is_refused():
    calibration = calibrate(*sample(300), TREE, "flat")
    saved = json.loads(json.dumps(calibration.to_dict()))
    assert Calibration.from_dict(saved) == calibration
    with pytest.raises(ValueError, match="version 2"):
        Calibration.from_dict(saved | {"version": 2})


@pytest.mark.cuda
def test_the_gpu_gives_the_same_calibration():
    scores, target = sample(500)
    expected = calibrate(scores, target, TREE, "flat").settings(0.9)
    assert calibrate(scores.cuda(), target, TREE, "flat").settings(0.9) == approx(expected, rel=0.01)
