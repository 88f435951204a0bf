import pytest
import torch

import hrnfast
from hrnfast import HRN, Taxonomy, runs
from hrnfast.models import method_class
from hrnfast.taxonomy.changes import compare


def tree(text, **more):
    return Taxonomy.from_paths([path.split("/") for path in text.split()], **more)


OLD = tree("A/B/c A/B/d A/E/f A/E/gone X/Y/z")
NEW = tree("X/Y/z X/Y/E/f A/Bee/d A/Bee/c A/Bee/fresh")


def test_changes_are_listed(command, write, tmp_path):
    expected = [
        ("new", "", "A > Bee > fresh"),
        ("moved", "A > E", "X > Y > E"),
        ("renamed", "A > B", "A > Bee"),
        ("removed", "A > E > gone", ""),
    ]
    assert list(compare(OLD, NEW, {"B": "Bee"}).rows()) == expected
    OLD.save(tmp_path / "old.json"), NEW.save(tmp_path / "new.json")
    for renames in "A > B,Bee\n", "Renames\nNew;Old\nBee;B\n":
        result = command(
            "taxonomy", "diff", tmp_path / "old.json", tmp_path / "new.json", "--renames", write(renames)
        )
        assert result.out.splitlines()[1:] == [",".join(row) for row in expected]
    with pytest.raises(ValueError, match="line 2: 'Be' is not in the taxonomy"):
        compare(OLD, NEW, write("old,new\nB,Be\n"))


def test_a_shared_name_is_no_evidence_of_a_move():
    assert compare(tree("A/parts B/parts"), tree("B/parts C/parts")).source == [1, -1, 3, -1]
    ranks = ["genus", "species"]
    assert compare(tree("Exus/alba", ranks=ranks), tree("Whyus/alba", ranks=ranks)).source == [-1, -1]


def test_merges_and_swaps():
    assert compare(tree("a b"), tree("b"), {"a": "b"}).source == [1]
    assert compare(tree("a b"), tree("a b"), {"a": "b", "b": "a"}).source == [1, 0]


def test_source_ids_count_only_while_they_are_stable():
    old = Taxonomy.from_parents([-1, -1], ["a", "b"], source_ids=["1", "2"])
    assert compare(old, Taxonomy.from_parents([-1, -1], ["a", "c"], source_ids=["1", "2"])).renamed == [1]
    shifted = Taxonomy.from_parents([-1, -1, -1], ["d", "c", "a"], source_ids=["1", "2", "3"])
    assert compare(old, shifted).source == [-1, -1, 0]


@pytest.mark.parametrize("options", [{}, {"kind": "conditional"}, {"kind": "flat"}, {"prototypes": True}])
def test_kept_nodes_keep_their_scores(options):
    torch.manual_seed(0)
    model, features = HRN(OLD, 8, **options).eval(), torch.randn(20, 8)
    for parameter in model.parameters():
        parameter.data.normal_()
    carried, changes = hrnfast.carry(model, NEW, {"B": "Bee"})
    before, after = model(features), carried(features)
    kept = [node for node in range(after.shape[1]) if changes.source[node] >= 0]
    torch.testing.assert_close(
        after[:, kept], before[:, [changes.source[node] for node in kept]], atol=1e-3, rtol=1e-5
    )
    state, fresh, siblings = carried.state_dict(), NEW.index("fresh"), [NEW.index("c"), NEW.index("d")]
    rows = [
        dict(zip(nodes.tolist(), state[name]))
        for name, nodes in carried.node_rows().items()
        if fresh in nodes
    ]
    assert rows
    for row in rows:
        torch.testing.assert_close(row[fresh], sum(row[node] for node in siblings) / 2)


def test_another_method_is_carried_while_depths_stay():
    model, features = method_class("hmcn")(OLD, 8).eval(), torch.randn(3, 8)
    carried, changes = hrnfast.carry(model, tree("X/Y/z X/E/f A/B/d A/B/c"))
    torch.testing.assert_close(carried.node_scores(features), model.node_scores(features)[:, changes.source])
    with pytest.raises(ValueError, match="'f' changes its depth"):
        hrnfast.carry(model, NEW)


@pytest.mark.parametrize(("new", "message"), [("p/q", "no node in common"), ("A/B A/E", "whole level")])
def test_what_cannot_be_carried_is_refused(new, message):
    with pytest.raises(ValueError, match=message):
        hrnfast.carry(HRN(OLD, 8), tree(new))


def test_a_run_is_carried_to_swapped_lines_by_identity(command, write, tmp_path):
    model, features = HRN(Taxonomy.load(write("genus,species\nG,a\nG,b\nH,c\n")), 8).eval(), torch.randn(4, 8)
    runs.save(model, tmp_path / "old")
    swapped = write("genus,species\nH,c\nG,b\nG,a\n")
    assert command("taxonomy", "carry", tmp_path / "old", swapped, "-o", tmp_path / "new").code == 0
    carried = hrnfast.load(tmp_path / "new")
    torch.testing.assert_close(carried(features), model(features)[:, [2, 1, 0, 4, 3]])
    assert (tmp_path / "new" / "changes.csv").read_text() == "change,old,new\n"
    assert (
        "is not empty" in command("taxonomy", "carry", tmp_path / "old", swapped, "-o", tmp_path / "old").err
    )
    carried.taxonomy.save(tmp_path / "old" / "taxonomy.json")
    with pytest.raises(ValueError, match="not the taxonomy that this run was trained with"):
        hrnfast.load(tmp_path / "old")


def test_googles_two_releases(data):
    old, new = (
        Taxonomy.load(data / "taxonomies" / f"google_{name}.txt") for name in ("2013", "2021_with_ids")
    )
    model, features = HRN(old, 8, level_width=8).eval(), torch.randn(2, 8)
    carried, changes = hrnfast.carry(model, new)
    old_paths = {old.path(node): node for node in range(len(old))}
    for node, source in enumerate(changes.source):
        assert old_paths.get(new.path(node), source) == source
    assert len(old) - len(changes.removed) == len(new) - len(changes.added) and changes.moved
    source = torch.tensor(changes.source)
    torch.testing.assert_close(carried(features)[:, source >= 0], model(features)[:, source[source >= 0]])
