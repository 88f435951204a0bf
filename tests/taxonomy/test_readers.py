import os
import random
import uuid

import pandas as pd
import pytest
import torch

import hrnfast
from hrnfast import Taxonomy
from hrnfast.taxonomy.lists import read_classes
from tests.taxonomy.samples import paths_of, random_paths, saved

SMALL = ["A", "A > B", "A > B > c", "A > B > d", "A > e"]
RECORDS = [(5, None, "A"), (6, 5, "B"), (7, 6, "c"), (8, 6, "d"), (9, 5, "e")]
NESTED = {"name": "A", "children": [{"name": "B", "children": [{"name": "c"}, "d"]}, {"name": "e"}]}
SEVEN = ("kingdom", "phylum", "class", "order", "family", "genus", "species")


@pytest.mark.parametrize(
    "content",
    [
        "order,family,genus\nA,B,c\nA,B,d\nA,e,\n",
        "Genus,Family,Order\nc,B,A\nd,B,A\n,e,A\n",
        ",top,middle,bottom,notes\n0,A,B,c,x\n1,A,B,d,x\n2,A,e,,x\n",
        "sep=;\norder;family;genus\nA;B;c\nA;B;d\nA;e",
        "A,B\nB,c\nB,d\nA,e\n",
        "A B\nB c\nB d\nA e\n",
        "Our tree, by parent\n\nA B\nB c\nB d\nA e\n",
        "Name:,Rank:,Parent:\nA,x,\nB,y,A\nc,z,B\nd,z,B\ne,y,A\n",
        "Child,Parent\nA,\nB,A\nc,B\nd,B\ne,A\n",
        "A\tB\te\nB\tc\td\n",
        "A,B,c\nA,B,d\nA,e\n",
        "A/B/c\nA/B/d\nA/e\n",
        "Our taxonomy\n\nA\nA > B > c\nA > B > d\nA > e\n",
        "Our shop:\n# version 1\nA > B > c\nA > B > d\nA > e\n",
        "Our shop\n51 - A > B > c\n52 - A > B > d\n3 - A > e\n",
        "# version 1\n7 - A\n50 - A > B\n51 - A > B > c\n52 - A > B > d\n3 - A > e\n",
        "# one\n# two\n\ngid://s/T/a     : A\ngid://s/T/a-1-1 : A > B > c\n"
        "gid://s/T/a-1-2 : A > B > d\ngid://s/T/a-2 : A > e",
        "id,category\n1,A > B > c\n2,A > B > d\n3,A > e\n",
        "name,id,parent_id\nc,7,6.0\nA,5,\nB,6,5\nd,8,6\ne,9,5\n",
        "Our tree, May 2024\n\nA,B\nB,c\nB,d\nA,e\n",
        "A B\n\nB c\nB d\nA e\n",
        "Our tree\nA -1\n\nB 0\nB 0\ne 0\nc 1\nd 1\n",
        "A -1\nB 0\ne 0\nc 1\nd 1\n",
        "taxonID\tparentNameUsageID\tacceptedNameUsageID\tscientificName\n"
        "1\t\t\tA\n2\t1\t2\tB\n3\t2\t\tc\n4\t2\t\td\n5\t1\t\te\n6\t\t5\told e",
        NESTED,
        [NESTED],
        {"version": 3, "tree": [NESTED]},
        {"A": {"B": ["c", "d"], "e": {}}},
        {"A": ["B", "e"], "B": ["c", "d"]},
        [["A", "B", "c"], ["A", "B", "d"], ["A", "e"]],
        ["A > B > c", "A > B > d", "A > e"],
        {
            "groups": [
                {"name": "A", "categories": [dict(zip(("id", "parent_id", "name"), r)) for r in RECORDS]}
            ]
        },
    ],
)
def test_layouts_of_one_tree(write, content):
    assert paths_of(Taxonomy.load(write(content, "t.txt" if isinstance(content, str) else "t.json"))) == SMALL


@pytest.mark.parametrize("layout", ["ranks", "edges", "bare edges", "ids"])
@pytest.mark.parametrize("seed", range(40))
def test_a_file_as_people_save_it_equals_the_clean_tree(write, layout, seed):
    rng = random.Random(seed)
    paths, ranks = random_paths(rng), ("order", "family", "genus", "species")
    expected = Taxonomy.from_paths(paths, ranks)
    names, parents = expected.names, expected.parents.tolist()
    edges = [(names[parent], name) for name, parent in zip(names, parents) if parent >= 0]
    records = [
        (f"{v}", f"{p}" if p >= 0 else "", names[v], ranks[expected.rank_of[v]])
        for v, p in enumerate(parents)
    ]
    rows = {
        "ranks": [ranks, *((*path, "", "")[:4] for path in paths)],
        "edges": [("parent", "child"), *edges],
        "bare edges": edges,
        "ids": [("id", "parent_id", "name", "rank"), *records],
    }[layout]
    tax = Taxonomy.load(write(saved(rows, rng, header=layout != "bare edges")))
    assert paths_of(tax) == paths_of(expected)
    assert [tax.path(node) for node in tax.classes] == paths
    assert "edges" in layout or (tax.ranks == ranks and tax.rank_of.equal(expected.rank_of))


def test_one_epithet_in_two_genera(write):
    tax = Taxonomy.load(write("genus,species\nG1,rufipes\nG2,rufipes\n"))
    assert (len(tax.leaves), tax.index("G2 rufipes"), tax.full_name(0)) == (2, 1, "G1 rufipes")


def test_a_missing_rank_keeps_the_ranks_below_it(write):
    tax = Taxonomy.load(
        write("kingdom,phylum,class,order,family\nAnimalia,Chordata,,Cypriniformes,Cyprinidae\n")
    )
    order = tax.index(("Animalia", "Chordata", "Cypriniformes"))
    assert (len(tax), tax.ranks[tax.rank_of[order]]) == (4, "order")


def test_names_stay_text(write):
    tax = Taxonomy.load(write("family,genus\nNA,None\nNA,007\nNA,=SUM(A1)\nNA,<b>x</b>\n"))
    assert tax.names == ("None", "007", "=SUM(A1)", "<b>x</b>", "NA")


@pytest.mark.parametrize(
    ("content", "nodes"),
    [
        ("Gifts\nPhoto\nPhoto > Lens\nToys > Kite\n", 5),
        ("Shop,Toys\nProduct,Photo\nShop,Product\n", 4),
        ("top,middle,low\nA,B,c\nA,Product,Photo\n", 5),
        ("a\nb,c,d\nb,c,e\n", 5),
    ],
)
def test_no_taxon_is_lost_as_a_title_or_a_header(write, content, nodes):
    assert len(Taxonomy.load(write(content))) == nodes


@pytest.mark.parametrize("separator", [" > ", "/", ","])
@pytest.mark.parametrize("title", ["Shop taxonomy", "What we sell:", "Our list\nExported 2024-05-01\n"])
def test_a_title_directly_above_paths_is_no_node(write, title, separator):
    content = f"{title}\nA.B.c\nA.B.d\nA.e\n".replace(".", separator)
    assert paths_of(Taxonomy.load(write(content))) == SMALL


@pytest.mark.parametrize(
    "content",
    [
        "Gift Cards\n\nToys > Kite\nToys > Ball\n\nFood > Tea\n",
        "Our taxonomy\n\nGift Cards\nToys > Kite\n# new\nToys > Ball\nFood > Tea\n",
    ],
)
def test_a_first_leaf_that_is_spaced_like_the_rest_is_kept(write, content):
    assert Taxonomy.load(write(content)).names == ("Gift Cards", "Kite", "Ball", "Tea", "Toys", "Food")


@pytest.mark.parametrize("separator", [" > ", "/", ","])
@pytest.mark.parametrize(
    "top", ["Gifts\n\n", "Gifts\n# more\n", "Our Brands\n", "Our Brands\n\n", "Birds of north Kent\n"]
)
def test_a_line_that_may_be_a_title_or_a_leaf_is_never_guessed(write, tmp_path, top, separator):
    content, name = f"{top}A.B.c\nA.B.d\nA.e\n".replace(".", separator), top.splitlines()[0]
    with pytest.raises(ValueError, match=f"line 1, '{name}', may be a title or a top-level leaf"):
        Taxonomy.load(write(content))
    assert paths_of(Taxonomy.load(write(f"# {content}"))) == SMALL
    kept = Taxonomy.load(write(f"# taxa\n{content}"))
    assert paths_of(kept) == [*SMALL, name]
    kept.save(tmp_path / "saved.txt")
    assert Taxonomy.load(tmp_path / "saved.txt") == kept


def test_commas_and_dashes_in_paths_are_part_of_the_names(write):
    tax = Taxonomy.load(write("Food, Drink - Fresh > Tea\nFood, Drink - Fresh > Nuts, Seeds\n"))
    assert tax.names == ("Tea", "Nuts, Seeds", "Food, Drink - Fresh")
    tax = Taxonomy.load(write("Sale - Men > Hats\nSale - Men > Ties\nSale - Women > Hats\n"))
    assert len(tax) == 5 and tax.path(0) == ("Sale - Men", "Hats")


@pytest.mark.parametrize(
    ("content", "message", "cure", "nodes"),
    [
        ("aisle,box\nA,x\nA,y\n", "format='ranks' or format='edges'", {"format": "ranks"}, 3),
        ("A,x\nB,y\nB,z\n", "format='ranks' or format='edges'", {"format": "edges"}, 5),
        ("category,subcategory\nA,B\nB,c\n", "format='ranks' or format='edges'", {"format": "edges"}, 3),
        ("over,under\nA,B\nB,c\n", "parent=", {"parent": "over"}, 3),
        ("x,A\ny,A\nA,R\n", "parent='2'", {"parent": "2"}, 4),
        ("genus,species,folder\nG,s,001\n", "'folder'.*ranks=", {"ranks": ["genus", "species"]}, 2),
        ("id,mother,name\n1,,A\n2,1,B\n3,1,C\n", "parent=", {"parent": "mother"}, 3),
        ("1,,A\n2,1,B\n3,1,C\n", "parent=", {"parent": "2"}, 3),
        ("name,parent a,parent b\nA,,\nB,A,\n", "parent=", {"parent": "parent a"}, 2),
        ("R,A,ok\nR,B,ok\nA,x,ok\n", "edges with a note", {"format": "paths"}, 8),
        ("Our Brands,Acme\n\nA,x\nA,y\n", "line 1 may be a header", {"format": "edges"}, 5),
        ("n1 n2\n\nn3 n4\nn3 n5\n", "line 1 may be a header", {"format": "edges"}, 5),
        ("Food,Tea,Green\nToys,Kites,Box\nToys,Kites,Delta\n", "or the first path", {"format": "paths"}, 7),
        ("Aisle,Shelf,Box\nA,B,c\nA,B,d\n", "or the first path", {"format": "ranks"}, 4),
        ("c,B,A\nd,B,A\nf,E,A\n", "from fine to coarse", {"format": "paths"}, 9),
        ("cat\ndog\ngreat tit\ngreat auk\n", "no tree in it", {"format": "paths"}, 4),
        ("cat\ndog\n", "no tree in it", {"format": "paths"}, 2),
        (
            "R,A\nR,B\nA,x\nB,x\n",
            r"'x' has several parents, 'A' \(line 3\) and 'B' \(line 4\).*multiple_parents=",
            {"multiple_parents": "first"},
            4,
        ),
    ],
)
def test_an_ambiguous_file_names_the_option_that_settles_it(write, content, message, cure, nodes):
    with pytest.raises(ValueError, match=message):
        Taxonomy.load(write(content))
    assert len(Taxonomy.load(write(content), **cure)) == nodes


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("parent,child\nR,x\na,b\nb,a\n", r"cycle.*'a' \(line 4\)"),
        ("parent,child\nR,x\nx,x\n", r"'x' \(line 3\) is its own parent"),
        ("id,parent_id,name\n1,,A\n2,2,B\n", r"'B' \(line 3\) is its own parent"),
        ("id,parent_id,name\n1,,A\n2,9,B\n", r"'B' \(line 3\) has the unknown parent id '9'"),
        ("id,parent_id,name\n1,,A\n1,,B\n", r"'A' \(line 2\) and 'B' \(line 3\) share the id"),
        ("id,parent_id,leaf_class_id\n1,,\n2,1,0\n3,1,2\n", "no row has 1"),
        ("order,family\nA,B,C\nA,D\n", "line 2 has 3 cells"),
        ('order,family\nA,"B\nA,C\nA,D\n', "line 2 opens a quote"),
        ("".join(f"{uuid.UUID(int=n)};m;o;f;g;s{n};common;ok\n" for n in range(3)), "line 1 has 8 cells"),
        ("".join(f"m;o;f;{uuid.UUID(int=n)};g;s{n};common\n" for n in range(3)), "as SpeciesNet's id;class"),
        ({"format": "hrnfast-taxonomy", "version": 1, "parents": [None]}, "damaged: parents must be"),
        ("order,family\n", "no rows below the header"),
        ("\n,,\n", "empty"),
        ("o\0r\0", "not UTF-8"),
        ({"0": ["n01", "tench"]}, "holds no tree"),
        ({"A": {"B": 3}}, "'B' holds the value 3"),
    ],
)
def test_a_broken_file_is_refused_with_its_name_and_the_cause(write, content, message):
    with pytest.raises(ValueError, match=rf"(?s)broken\.\w+: .*{message}"):
        Taxonomy.load(write(content, "broken.csv" if isinstance(content, str) else "broken.json"))


def test_json_nested_too_deep_is_refused(write):
    with pytest.raises(ValueError, match="limit of depth"):
        Taxonomy.load(write("[" * 100_000 + "]" * 100_000, "deep.json"))


def test_speciesnet_lines_are_columns(write):
    cells = ["m;o;f;exus;albus;white ex", "m;o;f;;;f family", ";;;;;blank", "m;o;f;exus;albus;pale ex"]
    lines = [f"{uuid.UUID(int=number)};{line}\n" for number, line in enumerate(cells)]
    tax = Taxonomy.load(write("".join([*lines, lines[0]]), "labels.txt"))
    assert read_classes(write("".join(lines), "classes.txt"), tax) == tax
    assert [tax.full_name(node) for node in tax.classes] == ["exus albus", "f", "blank", "exus albus"]
    assert (tax.rank_of[:3].tolist(), tax.display_names[0]) == ([4, 2, -1], "white ex")
    assert tax.index(str(uuid.UUID(int=1))) == 1


@pytest.mark.parametrize("first", ["m;o;f;exus;albus;white ex", ";;;;;blank", "m;o;f;exus;niger;"])
def test_speciesnet_lines_in_reverse_are_the_same_columns(write, first):
    cells = [first, "m;o;f;exus;minor;", "m;o;f;;;f family", "m;o;g;whyus;minor;small why"]
    rows = [[str(uuid.UUID(int=number)), *line.split(";")] for number, line in enumerate(cells)]
    forward, backward = ("".join(";".join(row[::step]) + "\n" for row in rows) for step in (1, -1))
    assert Taxonomy.load(write(backward)) == Taxonomy.load(write(forward))


@pytest.mark.parametrize("point", [".0", ",0", ".00"])
@pytest.mark.parametrize(
    "layout",
    [
        "id;parent_id;name\n10#;;A\n20#;10#;B\n1004#;20#;c\n",
        "id;parent_id;name\n10#;;A\n20#;10;B\n1004#;20;c\n",
        "taxon_id;ancestry;name\n10#;;A\n20#;10#;B\n1004#;10/20;c\n",
        "id;category\n10#;A\n20#;A > B\n1004#;A > B > c\n",
        "10# - A\n20# - A > B\n1004# - A > B > c\n",
        "order;order_id;family;family_id;genus;genus_id\nA;10#;B;20#;c;1004#\n",
    ],
)
def test_ids_saved_as_floats_are_the_same_ids(write, layout, point):
    tax = Taxonomy.load(write(layout.replace("#", point)))
    assert (tax.path(0), tax.source_ids) == (("A", "B", "c"), ("1004", "10", "20"))
    assert tax.index("1004") == tax.index("1004.0") == 0


def test_outline_numbers_and_names_keep_their_point(write):
    tax = Taxonomy.load(write("id,parent_id,name\n1.0,,A\n1.1,1.0,2.0\n1.10,1.0,2\n"))
    assert (tax.source_ids, tax.names) == (("1.1", "1.10", "1.0"), ("2.0", "2", "A"))
    assert [tax.index(name) for name in ("2.0", "2", "1")] == [0, 1, 2]


@pytest.mark.parametrize("depth", [2, 3, 1_000])
@pytest.mark.parametrize("format", ["ids", "ranks"])
def test_unnamed_levels_read_back(tmp_path, depth, format):
    tax = Taxonomy.from_paths([[f"n{level}" for level in range(depth)]])
    tax.save(tmp_path / "taxa.csv", format)
    loaded = Taxonomy.load(tmp_path / "taxa.csv")
    assert (loaded.ranks, loaded.path(0)) == (tax.ranks, tax.path(0))


ROUND_TRIP = [("#1 sellers", "Tea", "Green"), ("Toys", "Kites", "Other"), ("Toys", "Balls", "Other")]


@pytest.mark.parametrize("format", ["ids", "ranks"])
@pytest.mark.parametrize("width", [1, 2, 3])
@pytest.mark.parametrize(
    "ranks",
    [
        "Top Mid Leaf",
        "Ordnung Familie Art",
        "Aisle Shelf Box",
        "section name code",
        "country region location",
        "set parent child",
        "species clade individual",
    ],
)
def test_any_rank_names_read_back(tmp_path, ranks, width, format):
    tax = Taxonomy.from_paths([path[:width] for path in ROUND_TRIP], ranks.split()[-width:])
    tax.save(tmp_path / "taxa.csv", format)
    loaded = Taxonomy.load(tmp_path / "taxa.csv")
    assert paths_of(loaded) == paths_of(tax)
    spelt = str if format == "ids" else str.lower
    assert [*map(spelt, loaded.ranks)] == [*map(spelt, tax.ranks)]


def test_only_a_header_that_would_be_misread_is_marked(tmp_path):
    for ranks, header in ("order,family,species",) * 2, ("a,name,code", "rank:a,rank:name,rank:code"):
        Taxonomy.from_paths(ROUND_TRIP, ranks.split(",")).save(tmp_path / "taxa.csv", "ranks")
        assert (tmp_path / "taxa.csv").read_text().splitlines()[0] == header


@pytest.mark.parametrize(
    "header", ["Ordnung,Familie,Art", "Warengruppe,Untergruppe,Artikel", "Ordre,Famille,Espèce", "目,科,种"]
)
def test_ranks_in_other_languages_make_a_header(write, header):
    assert paths_of(Taxonomy.load(write(f"{header}\nA,B,c\nA,B,d\nA,e,\n"))) == SMALL
    with pytest.raises(ValueError, match="or the first path"):
        Taxonomy.load(write("Art,Prints,Posters\nA,B,c\nA,B,d\n"))


@pytest.mark.parametrize("paths", [ROUND_TRIP, [("a",), ("b",), ("c",), ("d",), ("E", "f")]])
def test_paths_read_back(tmp_path, paths):
    tax = Taxonomy.from_paths(paths)
    tax.save(tmp_path / "taxa.txt")
    assert Taxonomy.load(tmp_path / "taxa.txt") == tax


def test_paths_that_would_not_read_back_are_not_written(tmp_path):
    with pytest.raises(ValueError, match="would not read back"):
        Taxonomy.from_paths([("A", "b > c"), ("A", "d")]).save(tmp_path / "taxa.txt")
    assert not (tmp_path / "taxa.txt").exists()


def test_bioclip_items_are_columns(write):
    alba, gap = ["K", "P", "C", "O", "F", "Exus", "alba"], ["K", "P", "", "O2", "F2", "Whyus", ""]
    tax = Taxonomy.load(write([[gap, ""], [alba, "White ex"], [alba, ""]], "names.json"))
    assert (tax.ranks, tax.classes.tolist(), tax.path(0)) == (
        SEVEN,
        [0, 1, 1],
        ("K", "P", "O2", "F2", "Whyus"),
    )
    assert tax.index("Exus alba") == tax.index("White ex") == 1


def test_inaturalist_categories_and_folders_agree(write, tmp_path):
    rows = [["K", "P", "C", "O", "F", *name.split()] for name in ("Whyus minor", "Exus alba")]
    folders = [f"0000{number}_{'_'.join(row)}" for number, row in enumerate(rows)]
    categories = [
        {"id": number, "name": " ".join(row[5:]), "supercategory": "Birds", "image_dir_name": folders[number]}
        | dict(sorted(zip((*SEVEN[:6], "specific_epithet"), row)))
        for number, row in enumerate(rows)
    ]
    for folder in folders:
        write("", f"train/{folder}/a.jpg")
    coco = write({"images": [], "categories": categories[::-1]}, "train.json")
    for source in coco, tmp_path / "train", write("\n".join(folders[::-1]), "folders.txt"):
        tax = Taxonomy.load(source)
        assert tax.ranks == SEVEN and [list(tax.path(node)) for node in tax.classes] == rows


def test_ancestry_ranks_and_column_order(write):
    rows = "902,1/900,species,b,1\n901,1/900,species,a,0\n900,1,genus,Exus,\n"
    tax = Taxonomy.load(write("taxon_id,ancestry,rank,name,leaf_class_id\n" + rows))
    assert (tax.ranks, tax.path(0), tax.source_ids[:2]) == (
        ("genus", "species"),
        ("1", "Exus", "a"),
        ("901", "902"),
    )


def test_ncbi_dump(write):
    nodes = [
        (1, 1, "no rank"),
        (9, 5, "species"),
        (5, 3, "clade"),
        (3, 1, "family"),
        (4, 3, "genus"),
        (8, 4, "species"),
    ]
    names = [
        (1, "root", "", "scientific name"),
        (9, "Old", "", "synonym"),
        (9, 'Exus "a"', "", "scientific name"),
    ]
    names += [(9, "ex", "", "genbank common name")]
    for file, rows in ("nodes.dmp", nodes), ("names.dmp", names):
        path = write("".join("\t|\t".join(map(str, row)) + "\t|\n" for row in rows), file)
    tax = Taxonomy.load(path.parent)
    assert (tax.ranks, tax.path(0)) == (("family", "genus", "species"), ("root", "3", "5", 'Exus "a"'))
    assert (tax.display_names[0], tax.source_ids[0], tax.rank_of[tax.index("5")]) == ("ex", "9", -1)


def test_arff_header(write):
    tax = Taxonomy.load(
        write("@RELATION r\n@ATTRIBUTE class hierarchical 01,01/01,02\n@DATA\n01/01@02\n", "a.arff")
    )
    assert paths_of(tax) == ["01", "01 > 01", "02"] and tax.index("01/01") == 0


def test_data_frames():
    frame = pd.DataFrame({"Order": ["A"] * 3, "Family": ["B", "B", "e"], "Genus": ["c", "d", None]})
    for each in frame, frame.convert_dtypes(), pd.DataFrame(RECORDS, columns=["id", "parent_id", "name"]):
        assert paths_of(Taxonomy.from_frame(each)) == SMALL
    assert paths_of(Taxonomy.from_frame(frame, ranks=["Order", "Genus"])) == ["A", "A > c", "A > d"]


@pytest.mark.parametrize(
    ("file", "options", "counts"),
    [
        ("inat21.csv", {}, (16_344, 10_000, 10_000)),
        ("imagenet_fiveai.csv", {}, (1_372, 1_000, 1_000)),
        ("imagenet21k.csv", {}, (11_925, 8_152, 8_152)),
        # As a graph it has 57,130 leaves; 164 more nodes lose their every child to another parent.
        ("wordnet.parent-child.pruned.txt", {"multiple_parents": "first"}, (73_473, 57_294, 57_294)),
        ("9k.tree", {}, (9_418, 7_573, 9_418)),
        ("google_2021_with_ids.txt", {}, (5_595, 4_719, 4_719)),
        ("google_2013.txt", {}, (5_795, 4_748, 4_748)),
        ("shopify_en.json", {}, (10_281, 8_251, 8_251)),
        ("bbox_labels_600_hierarchy.json", {"multiple_parents": "first"}, (602, 525, 525)),
        ("speciesnet.labels.txt", {}, (3_537, 2_121, 2_498)),
        ("inat_vision_taxonomy.csv", {}, (29, 5, 3)),
        ("cub_scientific.csv", {"ranks": ["order", "family", "genus", "species"]}, (367, 200, 200)),
        ("cub_13_38_200_hrn.csv", {}, (251, 200, 200)),
        ("aircraft_30_70_100.csv", {}, (200, 100, 100)),
        ("cars_9_196.csv", {}, (205, 196, 196)),
    ],
)
def test_published_files(data, file, options, counts):
    tax = Taxonomy.load(data / "taxonomies" / file, **options)
    assert (len(tax), len(tax.leaves), len(tax.classes)) == counts
    for option in options:
        with pytest.raises(ValueError, match=f"{option}="):
            Taxonomy.load(data / "taxonomies" / file)


def test_speciesnet_rolls_up_as_in_float64(data):
    file = data / "taxonomies" / "speciesnet.labels.txt"
    tax, logits = Taxonomy.load(file), 3 * torch.randn(8, 2498, generator=torch.Generator().manual_seed(0))
    columns = {}
    for column, line in enumerate(file.read_text(encoding="utf-8").splitlines()):
        _, *ranks, common = line.split(";")
        path = tuple(filter(None, ranks)) or (common,)
        for length in range(1, len(path) + 1):
            columns.setdefault(path[:length], []).append(column)
    shares = logits.double().softmax(1)
    expected = torch.stack([shares[:, columns[tax.path(node)]].sum(1) for node in range(len(tax))], 1)
    torch.testing.assert_close(hrnfast.marginals(logits.double(), tax, "flat"), expected, rtol=1e-12, atol=0)
    torch.testing.assert_close(hrnfast.marginals(logits, tax, "flat").double(), expected, rtol=1e-5, atol=0)


@pytest.mark.skipif(not os.path.isdir(os.environ.get("HRNFAST_NCBI", "")), reason="set HRNFAST_NCBI")
def test_ncbi():
    tax = Taxonomy.load(os.environ["HRNFAST_NCBI"])
    assert len(tax) == 1_038_022 and [rank for rank in tax.ranks if rank in SEVEN] == list(SEVEN)
    human = tax.source_ids.index("9606")
    assert tax.path(human)[-2:] == ("Homo", "Homo sapiens") and tax.display_names[human] == "human"
