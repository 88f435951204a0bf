import math

import pytest
import torch

from hrnfast import Taxonomy, carry, marginals
from hrnfast.metrics.membership import membership
from hrnfast.models import method_class
from hrnfast.models.methods import METHODS, per_node
from hrnfast.models.methods.b_cnn import level_weights
from hrnfast.models.methods.c_hmcnn import max_constraint_loss
from hrnfast.models.methods.levels import Levels
from hrnfast.models.methods.per_node import Impute
from hrnfast.training.options import Options
from hrnfast.training.recipes import schedule_for
from tests.methods import direct

# 8 > 6 > (0, 1), 8 > 2, 9 > 7 > (3, 4), and 5 on its own: leaves at every depth.
RAGGED = Taxonomy.from_parents([6, 6, 8, 7, 7, -1, 8, 9, -1, -1])
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
SMALL = {"ml-capsnet": {"channels": [8, 8]}, "b-cnn": {"channels": [8, 8]}, "capsnet": {"channels": 8}}


def small(name, taxonomy=RAGGED):
    """A tiny network, and six inputs for it."""
    torch.manual_seed(0)
    if name in SMALL:
        return method_class(name)(taxonomy, (1, 19, 19), **SMALL[name]), torch.rand(6, 1, 19, 19)
    return method_class(name)(taxonomy, 5, hidden=12), torch.randn(6, 5)


def nodes_of(mask):
    return [row.nonzero()[:, 0].tolist() for row in mask]


def test_membership_knows_what_coarse_labels_leave_open():
    target = torch.tensor([[0, -1], [8, -1], [0, 7], [8, 0], [-100, -1]])
    member, settled = membership(target, RAGGED)
    assert nodes_of(member) == [[0, 6, 8], [8], [0, 6, 7, 8, 9], [0, 6, 8], []]
    assert nodes_of(~settled) == [[], [0, 1, 2, 6], [3, 4], [], list(range(10))]
    assert membership(target, RAGGED, complete=True)[1].all()


def test_level_losses_stop_at_a_coarse_label_and_go_on_below_a_leaf():
    levels, logits = Levels(RAGGED), torch.zeros(1, 10)
    # 3 nodes at the top; then 3 and "ended"; then 4 and "ended".
    for label, choices in (0, [3, 4, 5]), (5, [3, 4, 5]), (6, [3, 4, 1]), (9, [3, 1, 1]), (-100, [1, 1, 1]):
        losses = levels.cross_entropies(logits, *membership(torch.tensor([label]), RAGGED))
        assert losses.exp().tolist() == pytest.approx(choices)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("complete", [False, True])
@pytest.mark.parametrize("many", [0, math.inf])
def test_max_constraint_loss_equals_its_formula(monkeypatch, many, complete, device):
    monkeypatch.setattr(per_node, "MANY_SCORES", many)
    torch.manual_seed(0)
    logits = (3 * torch.randn(50, 10)).double().requires_grad_()
    target = torch.randint(-1, 10, (50, 3))
    member, settled = membership(target, RAGGED, complete)
    h, total = logits.sigmoid(), 0
    for node in range(10):
        below = [other for other in range(10) if node in RAGGED.lineage(other)]
        present, absent = (h * member)[:, below].amax(1), 1 - h[:, below].amax(1)
        total -= torch.where(member[:, node], present, absent).log()[settled[:, node]].sum()
    ours = max_constraint_loss(logits.to(device), target.to(device), RAGGED.to(device), complete).cpu()
    torch.testing.assert_close(ours, total / 500)
    torch.testing.assert_close(*(torch.autograd.grad(loss, logits) for loss in (ours, total / 500)))
    if complete:
        torch.testing.assert_close(direct.scatter_loss(RAGGED)(logits, member), total / 500)


@pytest.mark.parametrize("many", [0, math.inf])
def test_max_constraint_loss_survives_saturation(monkeypatch, many):
    monkeypatch.setattr(per_node, "MANY_SCORES", many)
    logits = torch.tensor([[-500.0, 500.0]], requires_grad=True)
    loss = max_constraint_loss(logits, torch.tensor([0]), Taxonomy.from_parents([-1, -1]))
    assert loss == 500
    assert torch.autograd.grad(loss, logits)[0].tolist() == [[-0.5, 0.5]]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", METHODS)
def test_every_parameter_learns_under_autocast_with_labels_at_any_depth(name, device):
    model, inputs = small(name)
    model, inputs = model.to(device), inputs.to(device)
    with torch.autocast(device, torch.bfloat16):
        loss = model.loss(inputs, torch.tensor([0, 5, 2, 7, 8, -100], device=device))
        assert model.eval()(inputs).isfinite().all()
    loss.backward()
    for key, parameter in model.named_parameters():
        assert parameter.grad.isfinite().all() and parameter.grad.any(), key


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize("taxonomy", [RAGGED, Taxonomy.from_parents([-1] * 3)], ids=["ragged", "flat"])
def test_rows_are_independent_and_a_rebuilt_network_agrees(name, taxonomy):
    model, inputs = small(name, taxonomy)
    model.prepare(inputs, torch.tensor([0, 1, 2, 2, 2, 1]))
    assert model.loss(inputs, torch.tensor([0, 1, 2, 2, 2, 1])) > 0
    scores = model.eval()(inputs)
    assert scores.shape == (6, len(taxonomy.classes))
    assert model(inputs[:0]).shape == (0, len(taxonomy.classes))
    outputs = model.node_scores(inputs)
    assert outputs.shape == (6, len(taxonomy)) and 0 <= outputs.min() <= outputs.max() <= 1 + 1e-6
    copy = type(model)(taxonomy, model.backbone, False, **model.options).eval()
    copy.load_state_dict(model.state_dict())
    torch.testing.assert_close(copy(inputs[2:3]), scores[2:3], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["hmcn", "chang"])
def test_scores_are_the_independent_outputs_given_one_whole_path(name):
    model, inputs = small(name)
    p = model.eval().node_scores(inputs)
    joint = torch.ones(6, 6)
    for leaf in range(6):
        path = list(RAGGED.lineage(leaf))
        joint[:, leaf] = p[:, path].prod(1)
        if name == "hmcn":
            joint[:, leaf] *= (1 - p[:, [node for node in range(10) if node not in path]]).prod(1)
        for depth in range(len(path), 3 if name == "chang" else 0):
            joint[:, leaf] *= 1 - p[:, RAGGED.depths == depth].sum(1)
    torch.testing.assert_close(marginals(model(inputs), RAGGED, "flat")[:, :6], joint / joint.sum(1, True))


def test_a_label_set_drops_nodes_whose_parent_was_not_predicted(monkeypatch):
    model, inputs = small("hmc-lmlp")
    logits = torch.tensor([[1.0, -1, 1, 1, -1, -1, 1, 1, 1, -1]])
    monkeypatch.setattr(model, "logits", lambda _: logits)
    assert nodes_of(model.label_set(inputs)[0]) == [[0, 2, 6, 8]]


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize("frozen", [False, True])
def test_a_small_data_set_gets_enough_steps(name, frozen):
    """Fine-tuned for 40 steps on 126 COCO images, C-HMCNN answered "person" and nothing else."""
    schedule = schedule_for(small(name)[0], Options(), 126, frozen, 1)
    assert schedule.epochs * (126 // schedule.batch_size) >= 500


@pytest.mark.parametrize("many", [0, math.inf])
def test_hmcn_penalises_a_child_above_its_parent(monkeypatch, many):
    monkeypatch.setattr(per_node, "MANY_SCORES", many)
    model, inputs = small("hmcn", Taxonomy.from_parents([2, 2, -1]))
    p = torch.tensor([0.9, 0.2, 0.4])
    monkeypatch.setattr(model, "both_logits", lambda _: p.logit().expand(2, 1, 3))
    expected = (-2 * math.log(0.9 * 0.8 * 0.4) + 0.1 * 0.5**2) / 3
    assert model.loss(inputs, torch.tensor([0])).item() == pytest.approx(expected)
    coarse = (-2 * math.log(0.4) + 0.1 * 0.5**2) / 3
    assert model.loss(inputs, torch.tensor([2])).item() == pytest.approx(coarse)


def test_changs_coarse_levels_train_their_own_part_only():
    model, inputs = small("chang")
    model.loss(inputs, torch.tensor([8, 9, 8, 9, 8, 9])).backward()
    assert model.body[1].weight.grad.any(1).tolist() == [True] * 4 + [False] * 8


def test_hmc_lmlps_levels_do_not_train_each_other():
    model, inputs = small("hmc-lmlp")
    model.logits(inputs)[:, 0].sum().backward()
    assert [bool(level[0].weight.grad.any()) for level in model.perceptrons] == [False, False, True]


def test_b_cnns_weights_follow_the_published_schedule():
    changes = [e for e in range(1, 60) if level_weights(e / 60, 3) != level_weights((e - 1) / 60, 3)]
    assert changes == [9, 19, 29]
    assert [level_weights(e / 60, 3)[2] for e in (0, *changes)] == [0.01, 0.1, 0.7, 1]
    for depth in 1, 2, 7, 40:
        assert [sum(level_weights(e / 60, depth)) for e in range(60)] == pytest.approx([1] * 60)
        assert level_weights(0.5, depth)[-1] == 1


def test_standardising_fills_gaps_and_survives_constant_columns():
    features = torch.tensor([[1, 7, math.nan], [math.nan, 7, math.nan], [3, 7, math.nan]])
    standardise = Impute(3)
    standardise.fit(features)
    torch.testing.assert_close(
        standardise(features), 1.5**0.5 * torch.tensor([[-1.0, 0, 0], [0, 0, 0], [1, 0, 0]])
    )


@pytest.mark.parametrize("name", ["c-hmcnn", "hmcn", "chang", "b-cnn"])
def test_kept_nodes_keep_their_outputs_in_a_new_taxonomy(name):
    old = Taxonomy.from_paths([("a", "x"), ("a", "y"), ("b", "z")])
    new = Taxonomy.from_paths([("b", "w"), ("b", "z"), ("a", "y"), ("a", "x")])
    model, inputs = small(name, old)
    carried, _ = carry(model.eval(), new)
    torch.testing.assert_close(carried.logits(inputs)[:, [3, 2, 1, 5, 4]], model.logits(inputs))


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [
        ("hmcn", "hidden", -1),
        ("cnn-rnn", "beam", 0),
        ("cnn-rnn", "gates", "tanh"),
        ("b-cnn", "channels", 64),
        ("ml-capsnet", "channels", [3]),
        ("capsnet", "rounds", 0),
    ],
)
def test_a_bad_option_is_named(name, option, value):
    with pytest.raises(ValueError, match=option):
        method_class(name)(RAGGED, (1, 18, 18) if name in SMALL else 5, **{option: value})
