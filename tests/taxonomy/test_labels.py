import random
from pathlib import Path

import pytest
import torch

from hrnfast import Taxonomy, decode, read_labels
from hrnfast.taxonomy.answers import Answers
from hrnfast.taxonomy.output import csv_writer
from tests.taxonomy.samples import random_paths, saved

RANKS = ("order", "family", "species")
TREE = Taxonomy.from_paths([("O", "F", "alba"), ("O", "F", "nigra"), ("O", "G", "minor")], RANKS)


def names(labels):
    return [[labels.taxonomy.names[node] for node in nodes] for nodes in labels.nodes]


def test_coarse_blank_and_repeated_rows(write):
    file = write("path,order,family,species\na.jpg,O,F,\nb.jpg,,,\nin\\c.jpg,O,F,alba\na.jpg,O,F,\n")
    for labels in read_labels(file), read_labels(file, TREE):
        assert names(labels) == [["F"], ["alba"]] and labels.target[1] == 0
        assert labels.paths == [file.parent / "a.jpg", file.parent / "in" / "c.jpg"]
        assert (labels.unlabelled, labels.rows, labels.row_count, labels.lines) == (1, [0, 2], 4, [2, 4])
    assert len(labels.taxonomy.classes) == 3  # classes with no image keep their columns
    assert labels.select([1]).paths == labels.paths[1:]


@pytest.mark.parametrize("seed", range(30))
def test_a_file_as_people_save_it_equals_the_clean_one(write, seed):
    rng = random.Random(seed)
    paths = random_paths(rng, depth=3)
    rows = [(f"im {number}.jpg", *path, "")[:4] for number, path in enumerate(paths)]
    labels = read_labels(write(saved([("path", *RANKS), *rows], rng)))
    assert labels.taxonomy == Taxonomy.from_paths(paths, RANKS)
    assert labels.target.tolist() == list(range(len(paths)))
    assert [path.name for path in labels.paths] == [row[0] for row in rows]


def test_accents_have_one_spelling_in_names_but_not_in_paths(write):
    labels = read_labels(write("path,species\ne\u0301.jpg,e\u0301 a\nb.jpg,\u00e9\u00a0a\n"))
    assert labels.taxonomy.names == ("\u00e9 a",) and labels.paths[0].name == "e\u0301.jpg"
    assert labels.taxonomy.index("e\u0301 a") == 0


def test_a_column_that_cuts_across_the_species_is_no_rank(write):
    rows = (f"{number}.jpg,G,s{number // 2},camera {number % 2}" for number in range(20))
    labels = read_labels(write("\n".join(["```", "path,genus,species,site", *rows, "```"])))
    assert (labels.taxonomy.ranks, len(labels), labels.unlabelled) == (("genus", "species"), 20, 0)


def test_label_sets(write):
    rows = write("path,order,family,species\na,O,F,\na,O,F,alba\na,O,G,\nb,O,,\n")
    cells = write("path,split,labels\na,Train,F;alba; O > G\nb,val,O\n", "cells.csv")
    for labels in read_labels(rows, TREE), read_labels(cells, TREE):
        assert labels.multi_label and names(labels) == [["alba", "G"], ["O"]]
        assert labels.padded().tolist() == [[0, 5], [3, -1]]
        assert labels.multi_hot().int().tolist() == [[1, 0, 0, 1, 1, 1], [0, 0, 0, 1, 0, 0]]
        with pytest.raises(ValueError, match="line 2 has several labels, 'alba' and 'G'"):
            labels.target  # noqa: B018
    assert labels.splits == ["train", "val"]


@pytest.mark.parametrize(
    "content",
    [
        "path,species\na,minor\n",
        "File Name,Label\na,minor\n",
        "path,order,species,photographer\na,O,minor,x\n",
        "path,class,order,family,species,site\na,Aves,O,G,minor,7\n",
        "picture,kind\na.png,minor\n",
        "path,label\na,O > G > minor\n",
        "order,family,species\nO,G,minor\n",
    ],
)
def test_the_columns_need_not_be_the_taxonomys(write, content):
    assert read_labels(write(content), TREE).target.tolist() == [2]


def test_epithets_and_binomials_find_each_other(write):
    for known, label in ("alba", "Exus alba"), ("Exus alba", "alba"):
        tax = Taxonomy.from_paths([("Exus", known)], ("genus", "species"))
        assert read_labels(write(f"path,genus,species\na,Exus,{label}\n"), tax).target.tolist() == [0]


def test_a_coarse_label_under_a_namesake_stays_coarse(write):
    tax = Taxonomy.from_paths(
        [("Airbus", "A320", "A320"), ("Airbus", "A320", "A319")], ("make", "family", "variant")
    )
    labels = read_labels(write("path,family,variant\na,A320,\nb,A320,A320\nc,,A320\n"), tax)
    assert labels.taxonomy.depths[labels.target].tolist() == [1, 2, 2]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            "path,species\na,alba\nb,nigar\n",
            "line 3: 'nigar' is not in the taxonomy; nearest to 'nigar': 'nigra'",
        ),
        ("path,family,species\na,G,alba\n", "line 2: 'G > alba' is not in the taxonomy; it has O > F > alba"),
        ("path,species\n,alba\n", "line 2 has a label but no path"),
        ("a.jpg,alba\nb.jpg,minor\n", "needs a header"),
        ("labels\nalba\tG\nF\tminor\n", "line 2 has 2 cells"),
        ("path,species\na,\n", "no row has a label"),
        ("path,split,species\na,train,alba\na,test,alba\n", "'train' on line 2 and in 'test' on line 3"),
    ],
)
def test_bad_labels_are_refused_by_line(write, content, message):
    with pytest.raises(ValueError, match=message):
        read_labels(write(content), TREE)


def test_class_folders(write, tmp_path):
    for name in (
        "train/O/G/minor/a.JPG",
        "train/O/b.png",
        "val/O/F/alba/c.jpg",
        "val/O/notes.txt",
        "val/O/._d.jpg",
    ):
        write("", name)
    for labels in read_labels(tmp_path), read_labels(tmp_path, TREE):
        assert names(labels) == [["O"], ["alba"], ["minor"]] and labels.splits == ["train", "val", "train"]


def test_coco(write):
    categories = [
        {"id": 3, "name": "minor", "supercategory": "G"},
        {"id": 1, "name": "alba", "supercategory": "F"},
    ]
    images = [{"id": name, "file_name": f"{name}.jpg"} for name in "abc"]
    annotations = [
        {"image_id": image, "category_id": own} for image, own in (("a", 3), ("a", 1), ("c", 3), ("c", 3))
    ]
    file = write({"images": images, "annotations": annotations, "categories": categories}, "coco.json")
    for labels in read_labels(file), read_labels(file, TREE):
        assert names(labels) == [["minor", "alba"], ["minor"]] and labels.unlabelled == 1
        assert labels.taxonomy.names[0] == "alba"


def test_published_labels(data):
    train = read_labels(data / "cub" / "train.csv")
    test = read_labels(data / "cub" / "test.csv", train.taxonomy)
    assert (len(train), len(test), len(train.taxonomy)) == (5994, 2995, 251)
    assert [test.taxonomy.names[node] for node in test.target] == [path.parent.name for path in test.paths]
    coco = read_labels(data / "coco" / "labels.csv", Taxonomy.load(data / "coco" / "coco_12_80.csv"))
    assert names(coco)[0] == ["bowl", "orange", "broccoli"] and coco.padded().max() < 80


@pytest.mark.parametrize("title", ["", "Our labels\n\n", "Spring survey\n"])
def test_one_column_of_label_sets_is_not_split_into_ranks(write, title):
    labels = read_labels(write(f"{title}labels\nalba;G\nF;minor\nnigra;alba\n"), TREE)
    assert names(labels) == [["alba", "G"], ["F", "minor"], ["nigra", "alba"]]


def test_one_column_of_labels_keeps_its_commas_and_a_title_is_no_column(write):
    assert names(read_labels(write("label\nhen, red\nhen, grey\nduck, wild\n")))[2] == ["duck, wild"]
    assert names(read_labels(write("Labels\npath;species\na;alba\nb;minor\n"), TREE)) == [["alba"], ["minor"]]


def write_answers(file, tax, nodes):
    """As `predict` writes them, for images 0.jpg, 1.jpg and so on."""
    every = tax.with_classes(range(len(tax)))  # the same ids, and each a column
    answers = Answers(tax)
    rows = answers.rows(*decode(9 * torch.eye(len(tax))[nodes], every, "flat"))
    with csv_writer(file, ["path", *answers.header]) as write:
        write([f"{at}.jpg", *row] for at, row in enumerate(rows))
    return file


@pytest.mark.parametrize("ranks", [RANKS, ("Top", "Mid", "Leaf"), ("section", "name", "code")])
def test_predictions_read_back_as_labels(tmp_path, ranks):
    tax = Taxonomy.from_paths([("O", "F", "alba"), ("O", "", "nigra"), ("O", "G", "minor")], ranks)
    file = write_answers(tmp_path / "answers.csv", tax, [0, 1, tax.index("G")])
    for labels in read_labels(file), read_labels(file, tax):
        assert names(labels) == [["alba"], ["nigra"], ["G"]]
        assert [rank.lower() for rank in labels.taxonomy.ranks] == [rank.lower() for rank in ranks]
    assert Taxonomy.load(file).path(0) == ("O", "F", "alba")


def test_a_predicted_node_with_no_rank_reads_back(write, tmp_path):
    tax = Taxonomy.load(write("id,parent_id,name,rank\n1,,O,order\n2,1,K,clade\n3,2,F,family\n4,,blank,\n"))
    file = write_answers(tmp_path / "answers.csv", tax, list(range(len(tax))))
    assert read_labels(file, tax).target.tolist() == list(range(len(tax)))


def test_predictions_in_another_folder_find_their_images(write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    file = write_answers(tmp_path / "out" / "answers.csv", TREE, [0])
    assert read_labels(file).paths == [Path("0.jpg")]
    beside = write("", "out/0.jpg")
    assert read_labels(file).paths == [beside]
