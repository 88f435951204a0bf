import copy
import pickle
import random

import pytest
import torch

import hrnfast
from hrnfast import Taxonomy
from hrnfast.taxonomy import draft, forest, links, table
from hrnfast.taxonomy.output import csv_writer
from hrnfast.taxonomy.relations import Relations
from tests.taxonomy.samples import paths_of, random_paths

BIRDS = [("Aves", "Corvidae", "Pica"), ("Aves", "Corvidae", "Corvus"), ("Aves", "Paridae"), ("blank",)]


def test_from_parents_keeps_the_ids():
    parents = torch.tensor([2, 2, -1])
    tax = Taxonomy.from_parents(parents)
    parents[0] = 1  # the caller's tensor is the caller's
    assert (tax.parents.tolist(), tax.leaves.tolist(), tax.classes.tolist()) == ([2, 2, -1], [0, 1], [0, 1])
    assert (tax.names, tax.depths.tolist(), tax.ranks) == (("0", "1", "2"), [1, 1, 0], ("level0", "level1"))


def test_leaves_come_first_in_order_of_appearance():
    tax = Taxonomy.from_paths([("Aves",), *BIRDS, BIRDS[0]])
    assert tax.names == ("Pica", "Corvus", "Paridae", "blank", "Aves", "Corvidae")
    assert tax.parents.tolist() == [5, 5, 4, -1, -1, 4]
    tax = Taxonomy.from_edges([("Corvidae", "Pica"), ("Aves", "Paridae"), ("Aves", "Corvidae")])
    assert (tax.names, tax.parents.tolist()) == (("Pica", "Paridae", "Corvidae", "Aves"), [2, 3, 3, -1])


def test_a_name_is_no_identity():
    tax = Taxonomy.from_paths([("Plantae", "Morus"), ("Animalia", "Morus")])
    assert tax.index(("Animalia", "Morus")) == tax.index("Animalia > Morus") == 1
    with pytest.raises(ValueError, match="Plantae > Morus; Animalia > Morus"):
        tax.index("Morus")
    with pytest.raises(ValueError, match="nearest to 'Planta': 'Plantae'"):
        tax.index("Planta")
    with pytest.raises(IndexError):
        tax.path(-1)


@pytest.mark.parametrize("blank", ["", " ", None, float("nan")])
def test_a_blank_rank_adds_no_node(blank):
    tax = Taxonomy.from_paths([("A", blank, "F1"), ("B", blank, "F2")], ranks=["class", "order", "family"])
    assert paths_of(tax) == ["A", "A > F1", "B", "B > F2"]
    assert (tax.rank_of.tolist(), tax.depths.tolist()) == ([2, 2, 0, 0], [1, 1, 0, 0])


def test_match_allows_skipped_ranks_but_no_wrong_ones():
    tax = Taxonomy.from_paths(BIRDS)
    assert tax.match(("Aves", "Pica")) == 0
    for find, path in (tax.index, ("Aves", "Pica")), (tax.match, ("Paridae", "Pica")):
        with pytest.raises(ValueError, match="it has Aves > Corvidae > Pica"):
            find(path)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Taxonomy.from_parents([]), ValueError, "at least one node"),
        (lambda: Taxonomy.from_parents([0]), ValueError, "own parent"),
        (lambda: Taxonomy.from_parents([-1, 2, 3, 1, 1], list("abcde")), ValueError, "cycle: .*'b'"),
        (lambda: Taxonomy.from_parents([-1, 7]), ValueError, "unknown parent 7"),
        (lambda: Taxonomy.from_parents([-2]), ValueError, "unknown parent -2"),
        (lambda: Taxonomy.from_parents([-1.0, 0.5]), TypeError, "integers"),
        (lambda: Taxonomy.from_parents([[-1]]), ValueError, "one-dimensional"),
        (lambda: Taxonomy.from_parents([-1], ["a", "b"]), ValueError, "2 entries for 1 nodes"),
        (lambda: Taxonomy.from_paths(["Aves"]), TypeError, "not the one string"),
        (lambda: Taxonomy.from_paths(BIRDS, ranks=["a", "b"]), ValueError, "path 1 has 3 names"),
        (lambda: Taxonomy.from_edges([("a", "b", "c")]), ValueError, "pair"),
        (lambda: Taxonomy.from_edges([("a", "b")], multiple_parents="last"), ValueError, "first, deepest"),
        (lambda: Taxonomy.from_paths(BIRDS).with_classes([]), ValueError, "at least one class"),
        (lambda: Taxonomy.from_paths(BIRDS).with_classes({"Pica"}), TypeError, "column order"),
        (lambda: Taxonomy.from_paths(BIRDS).with_classes([99]), IndexError, "out of range"),
    ],
)
def test_bad_input_is_named(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_depth_limit():
    assert (
        forest.checked_depths(torch.arange(-1, forest.MAX_DEPTH - 1).numpy(), str).max()
        == forest.MAX_DEPTH - 1
    )
    with pytest.raises(ValueError, match="10,000 levels"):
        Taxonomy.from_parents(range(-1, forest.MAX_DEPTH))
    with pytest.raises(ValueError, match="10,000 levels"):
        Taxonomy.from_paths([["x"] * 10**6])


def test_size_limits_stop_the_reading(monkeypatch, tmp_path):
    for module in forest, draft, links:
        monkeypatch.setattr(module, "MAX_NODES", 10)
    for make in Taxonomy.from_paths, Taxonomy.from_edges:
        rows = iter([("root", str(number)) for number in range(100)])
        with pytest.raises(ValueError, match="limit of 10 nodes"):
            make(rows)
        assert len(list(rows)) == 90
    with (tmp_path / "huge.csv").open("wb") as sparse:
        sparse.truncate(table.MAX_FILE_BYTES + 1)
    with pytest.raises(ValueError, match="limit of 2 GiB"):
        Taxonomy.load(tmp_path / "huge.csv")


@pytest.mark.parametrize(("policy", "parent"), [("first", "b"), ("deepest", "c"), ("shallowest", "a")])
def test_policies_for_several_parents(policy, parent):
    edges = [("b", "x"), ("c", "x"), ("a", "x"), ("a", "b"), ("b", "c")]
    tax = Taxonomy.from_edges(edges, multiple_parents=policy)
    assert tax.path(tax.index("x"))[-2] == parent
    with pytest.raises(ValueError, match="cycle"):
        Taxonomy.from_edges([*edges, ("x", "b")], multiple_parents=policy)


def test_with_classes_renumbers_the_same_tree():
    old = Taxonomy.from_paths(BIRDS)
    tax = old.with_classes(["Corvidae", ("Aves", "Paridae"), 0])
    assert (tax.names[:3], tax.classes.tolist()) == (("Corvidae", "Paridae", "Pica"), [0, 1, 2])
    assert paths_of(tax) == paths_of(old)
    assert old.with_classes(old.classes) == old != tax


def test_two_columns_for_one_taxon_and_one_for_a_genus():
    tax = Taxonomy.from_paths(BIRDS).with_classes(["Pica", "Corvidae", "Pica", "blank"])
    assert [tax.names[node] for node in tax.classes] == ["Pica", "Corvidae", "Pica", "blank"]
    shares = hrnfast.marginals(torch.tensor([[0.3, 0.25, 0.3, 0.15]]).log(), tax, "flat")[0]
    expected = {"Pica": 0.6, "Corvus": 0, "Corvidae": 0.85, "Paridae": 0, "Aves": 0.85, "blank": 0.15}
    assert dict(zip(tax.names, shares.tolist())) == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(5))
def test_mask_equals_a_test_of_each_path(seed):
    rng = random.Random(seed)
    tax = Taxonomy.from_paths(random_paths(rng))
    tax = tax.with_classes(rng.choices(tax.names, k=30))
    keep, drop = set(rng.sample(tax.names, 6)), set(rng.sample(tax.names, 2))
    paths = [set(tax.path(node)) for node in tax.classes]
    assert tax.mask(keep, drop=drop).tolist() == [bool(path & keep and not path & drop) for path in paths]
    assert tax.mask(drop=drop).tolist() == [not path & drop for path in paths]
    assert tax.mask(tax.names[0]).tolist() == [tax.names[0] in path for path in paths]
    assert tax.mask(tax.path(0)).equal(tax.mask([0])) and not tax.mask([]).any()


@pytest.mark.parametrize("depth", [3, 17, 32, 100])
def test_lineages_equal_a_walk_up_from_each_node(depth):
    tax = Taxonomy.from_parents([*range(-1, depth - 1), *range(-1, depth - 1)])
    walks = [[], *(tax.lineage(node)[::-1] for node in range(len(tax)))]
    found = Relations(tax).lineages(torch.arange(-1, len(tax))[None])
    assert found.tolist() == [[walk + [-1] * (depth - len(walk)) for walk in walks]]


def test_a_file_name_that_is_not_utf8_is_written_as_it_is(tmp_path):
    with csv_writer(tmp_path / "out.csv", ["path"]) as write:
        write([["caf\udce9.jpg"]])
    assert (tmp_path / "out.csv").read_bytes() == b"path\ncaf\xe9.jpg\n"


def test_it_is_immutable_and_survives_copying():
    tax = Taxonomy.from_paths(BIRDS)
    with pytest.raises(AttributeError, match="immutable"):
        tax.names = ()
    scores = torch.randn(2, len(tax))
    tax.index("Pica")
    for twin in pickle.loads(pickle.dumps(tax)), copy.deepcopy(tax):
        assert twin == tax and hash(twin) == hash(tax) and twin.index("Corvus") == 1
        assert torch.equal(hrnfast.marginals(scores, twin), hrnfast.marginals(scores, tax))
    moved = tax.to("meta")
    assert (moved.classes.device.type, moved.plan.device.type, tax.device.type) == ("meta", "meta", "cpu")


def test_fullgraph_takes_a_taxonomy_made_in_inference_mode():
    with torch.inference_mode():
        taxonomies = Taxonomy.from_paths(BIRDS), Taxonomy.from_parents([-1, 0, 0, 1, 1, 2])
    loss = torch.compile(hrnfast.tree_loss, fullgraph=True, backend="aot_eager")
    scores, target = torch.randn(2, 6, requires_grad=True), torch.tensor([0, 5])
    for tax in taxonomies:
        gradients = [
            torch.autograd.grad(call(scores, target, tax), scores) for call in (loss, hrnfast.tree_loss)
        ]
        torch.testing.assert_close(*gradients)


def test_swapping_two_lines_changes_the_fingerprint():
    swapped = [BIRDS[1], BIRDS[0], *BIRDS[2:]]
    first, again, other = (Taxonomy.from_paths(paths).fingerprint for paths in (BIRDS, BIRDS, swapped))
    assert first == again != other


def test_json_keeps_everything_and_refuses_a_newer_version(tmp_path, write):
    more = {
        "ranks": ["genus", "species"],
        "rank_of": [1, -1, 0],
        "classes": [2, 0, 0],
        "source_ids": ["7", "", ""],
    }
    tax = Taxonomy.from_parents([2, 2, -1], ["é", "é", "007"], display_names=["x", "", ""], **more)
    tax.save(tmp_path / "taxa.json")
    loaded = Taxonomy.load(tmp_path / "taxa.json")
    assert loaded == tax and (loaded.classes.tolist(), loaded.display_names) == ([2, 0, 0], ("x", "é", "007"))
    with pytest.raises(ValueError, match="version 2, newer"):
        Taxonomy.load(write(tax.to_dict() | {"version": 2}, "newer.json"))


@pytest.mark.parametrize("format", ["ids", "ranks", "edges", "paths"])
@pytest.mark.parametrize("seed", range(5))
def test_tables_read_back(tmp_path, format, seed):
    tax = Taxonomy.from_paths(random_paths(random.Random(seed)))
    tax = tax.with_classes([3, len(tax) - 1, 3, 0]) if format == "ids" else tax
    tax.save(tmp_path / "taxa.csv", format)
    loaded = Taxonomy.load(tmp_path / "taxa.csv")
    assert paths_of(loaded) == paths_of(tax)
    assert [loaded.path(node) for node in loaded.classes] == [tax.path(node) for node in tax.classes]
    assert format != "ids" or loaded == tax


def test_a_layout_that_would_lose_nodes_is_refused_and_the_old_file_stays(write):
    path = write("old")
    with pytest.raises(ValueError, match="'Morus' stands twice"):
        Taxonomy.from_paths([("Plantae", "Morus"), ("Animalia", "Morus")]).save(path, "edges")
    with pytest.raises(ValueError, match="fits no rank column"):
        Taxonomy.from_parents([-1, 0], ranks=["genus"], rank_of=[0, -1]).save(path, "ranks")
    assert path.read_text() == "old" and list(path.parent.iterdir()) == [path]
