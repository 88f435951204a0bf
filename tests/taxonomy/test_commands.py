import csv
import io
import itertools
import random

import numpy as np
import pytest

from hrnfast import Taxonomy, saved_scores
from hrnfast.taxonomy import spelling
from hrnfast.taxonomy.lists import read_classes, read_mask
from tests.taxonomy.samples import paths_of

TAXA = "family,genus,species\nF,Exus,alba\nF,Exus,nigra\nF,Whyus,=SUM(A1)\n"
SHARES = np.array([[0.5, 0.45, 0.05], [0.3, 0.3, 0.4]])


@pytest.fixture
def decode(command, write, tmp_path):
    def run(scores, *options):
        np.save(tmp_path / "scores.npy", scores)
        result = command("decode", tmp_path / "scores.npy", "--taxonomy", write(TAXA), *options)
        result.rows = list(csv.DictReader(io.StringIO(result.out)))
        result.answers = [(row["name"], round(float(row["confidence"]), 3)) for row in result.rows]
        return result

    return run


@pytest.mark.parametrize(
    ("options", "answers"),
    [
        ((), [("Exus alba", 0.5), ("'=SUM(A1)", 0.4)]),
        (("--threshold", 0.49), [("Exus alba", 0.5), ("Exus", 0.6)]),
        (("--threshold", 0.9), [("Exus", 0.95), ("F", 1)]),
        (("--rank", "Genus"), [("Exus", 0.95), ("Exus", 0.6)]),
        (("--rank", "genus", "--threshold", 0.7), [("Exus", 0.95), ("F", 1)]),
    ],
)
def test_decode_logits_and_probabilities(decode, options, answers):
    logits, shares = decode(np.log(SHARES) + 3, *options), decode(SHARES.astype(">f4"), *options)
    assert logits.answers == shares.answers == answers
    assert not logits.err and "read as probabilities" in shares.err


def test_decode_gives_every_rank_and_the_top(decode):
    row = decode(np.log(SHARES[0]), "--top", 4).rows[0]
    assert (row["lineage"], row["rank"], row["genus"], row["genus_confidence"]) == (
        "F > Exus > alba",
        "species",
        "Exus",
        "0.95",
    )
    assert (row["top2"], row["top2_confidence"], row["top4"], row["top4_confidence"]) == (
        "Exus nigra",
        "0.45",
        "",
        "",
    )
    assert decode(np.log(SHARES), "--top", 2, "--rank", "genus").rows[1]["top2"] == "Whyus"


def test_decode_gives_the_display_names_of_the_top(command, write, tmp_path):
    np.save(tmp_path / "scores.npy", SHARES[:1, :2] - 1)
    file = write("genus,species,common_name\nPica,pica,magpie\nCorvus,corax,raven\n")
    out = command("decode", tmp_path / "scores.npy", "--taxonomy", file, "--top", 3).out
    (row,) = csv.DictReader(io.StringIO(out))
    assert [row[f"top{place}_display_name"] for place in (1, 2, 3)] == ["magpie", "raven", ""]
    assert (row["top2"], row["top2_confidence"][:5]) == ("Corvus corax", "0.487")


@pytest.mark.parametrize("scores", [100 * SHARES, np.round(255 * SHARES).astype(np.uint8)])
def test_scaled_probabilities_do_not_pass_for_logits(decode, scores):
    assert "like scaled probabilities" in decode(scores).err
    names, shares = zip(*decode(scores, "--probabilities").answers)
    assert names == ("Exus alba", "'=SUM(A1)") and shares == pytest.approx((0.5, 0.4), abs=0.005)


def test_decode_with_classes_and_allow(decode, write):
    classes = write("nigra\r\nExus alba\r\n\r\nWhyus\r\n", "classes.txt")
    assert decode(np.log(SHARES), "--classes", classes).answers == [("Exus nigra", 0.5), ("Whyus", 0.4)]
    allow = write("# our site\nExus\n!alba\n", "allow.txt")
    assert decode(np.log(SHARES), "--allow", allow).answers == [("Exus nigra", 1)] * 2


@pytest.mark.parametrize("options", [(), ("--rank", "genus", "--top", 2)])
def test_decode_in_batches_with_a_broken_row(decode, monkeypatch, options):
    logits = np.asfortranarray(np.random.default_rng(0).normal(size=(11, 3)))
    logits[4, 1] = np.nan
    whole = decode(logits, *options)
    monkeypatch.setattr(saved_scores, "_BATCH_ROWS", 3)
    assert decode(logits, *options).out == whole.out and len(whole.rows) == 11
    assert (whole.rows[4]["row"], whole.rows[4]["node"]) == (
        "4",
        "-1",
    ) and "1 of 11 rows hold NaN" in whole.err
    empty = decode(logits[:0], *options)
    assert (empty.code, empty.out) == (0, whole.out.splitlines(keepends=True)[0])


@pytest.mark.parametrize(
    ("scores", "options", "message"),
    [
        (
            np.zeros((2, 4)),
            (),
            "4 columns, but the taxonomy has 3 classes: name each column's label with --classes",
        ),
        (np.log(SHARES), ("--kind", "hrn"), "needs one for each of the 6 nodes"),
        (np.log(SHARES), ("--probabilities",), "row 0 of"),
        (np.full((20, 3), 0.9), (), "do not sum to 1"),
        (np.array([{}, {}, {}]), (), "not one array of numbers"),
        (np.zeros((1, 1, 3)), (), "[rows, columns]"),
        (np.log(SHARES), ("--threshold", 90), "(0, 1]"),
        (np.log(SHARES), ("--rank", "tribe"), "'family', 'genus', 'species'"),
    ],
)
def test_decode_refuses_and_keeps_the_old_output(decode, write, scores, options, message):
    output = write("old", "out.csv")
    result = decode(scores, *options, "-o", output)
    assert result.code == 1 and message in result.err and output.read_text() == "old"


def test_no_output_replaces_an_input(decode, command, write):
    file = write(TAXA)
    for result in decode(SHARES, "-o", file), command("taxonomy", "convert", file, "-o", file):
        assert "is also an input" in result.err and file.read_text() == TAXA


@pytest.mark.parametrize(
    "content",
    [
        "label\nn2\nn1\n",
        "n2 tench, Tinca tinca\nn1 goldfish\n",
        "index,name\n1,n1\n0,n2\n",
        "index,name\n1.0,n1\n0.0,n2\n",
        "index,name\n1,n1\n0,n2\n1,n1\n",
        "n2,\nn1,\n",
        "1 n1\n0 n2\n",
        "1,n2\n2,n1\n",
        ["n2", ["top", "n1"]],
        {"1": ["n1", "goldfish"], "0": ["n2", "tench"]},
        {"id2label": {"0": "n2", "1": "n1"}, "hidden_size": 8},
        {"n1": 1, "n2": 0},
    ],
)
def test_class_lists(write, content):
    file = write(content, "classes.txt" if isinstance(content, str) else "classes.json")
    assert read_classes(file, Taxonomy.from_paths([("top", "n1"), ("top", "n2")])).names == (
        "n2",
        "n1",
        "top",
    )


def test_the_numbers_of_a_class_list_are_no_source_ids(write):
    tax = Taxonomy.from_parents([-1, -1], ["cat", "dog"], source_ids=["1", "2"])
    assert read_classes(write("1\tdog\n2\tcat\n"), tax).names == ("dog", "cat")
    assert read_classes(write("1\n2\n"), tax).names == ("cat", "dog")
    assert read_classes(write("2.0\n1.0\n"), tax).names == ("dog", "cat")
    with pytest.raises(ValueError, match="class_id has gaps or repeats"):
        read_classes(write("class_id,name\n70,cat\n12,dog\n"), tax)
    with pytest.raises(ValueError, match="line 3: index must be a column's number, not ''"):
        read_classes(write("index,name\n1,cat\n,dog\n"), tax)


def test_a_bullet_never_drops_a_clade(write):
    tax = Taxonomy.from_parents([-1, -1], ["cat", "dog"])
    assert read_mask(write("-cat\n"), tax).tolist() == [False, True]
    with pytest.raises(ValueError, match="line 1: '- cat' may be a bullet"):
        read_mask(write("- cat\n"), tax)


def test_check_reports_each_kind_with_its_lines(command, write):
    rows = [
        "O1,F,Exus,alba",
        "O2,F,Whyus,alba",
        "O1,F,Exus,minor",
        "O1,F,Exus,mnior",
        "O1,,Zedus,",
        "O1,F,EXUS,",
    ]
    file = write("\n".join(["order,family,genus,species", *rows]))
    labels = write("path,species\na,minor\nb,major\nc,zzz\nd,yyy\n", "labels.csv")
    result = command("taxonomy", "check", file, "--labels", labels, "--limit", 2)
    assert result.code == 1
    assert [line.strip() for line in result.out.splitlines() if line.startswith("  ")] == [
        "'F' stands under 'O1' (line 2) and under 'O2' (line 3)",
        "'Exus' (line 2) and 'EXUS' (line 7) are spelt nearly alike",
        "'Exus minor' (line 4) and 'Exus mnior' (line 5) are spelt nearly alike",
        "genus 'Zedus' (line 6) stands under 'O1' with no family",
        "line 3: 'major' is not in the taxonomy; nearest to 'major': 'mnior', 'minor'",
        "line 4: 'zzz' is not in the taxonomy",
        "and 1 more (--limit)",
    ]
    assert command("taxonomy", "check", write(TAXA)).code == 0


def test_labels_past_the_limit_are_judged_like_the_first(command, write):
    file = write("genus,species\nExus,Exus alba\n")
    labels = write("path,genus,species\na,Exus,zzz\nb,Exus,alba\n", "labels.csv")
    assert command("taxonomy", "check", file, "--labels", labels, "--limit", 1).out.endswith("1 finding\n")


@pytest.mark.parametrize("seed", range(3))
def test_names_one_edit_apart_equal_a_search_of_all_pairs(monkeypatch, seed):
    def edits(word):
        cuts = [(word[:at], word[at:]) for at in range(len(word) + 1)]
        changed = {
            left + new + right[skip:] for left, right in cuts for new in ("", *"abé") for skip in (0, 1)
        }
        return changed | {left + right[1::-1] + right[2:] for left, right in cuts}

    monkeypatch.setattr(spelling, "_BLOCK", 16)
    rng = random.Random(seed)
    words = ["".join(rng.choices("abé", k=rng.randint(5, 6))) for _ in range(600)]
    groups = np.random.default_rng(seed).permutation(600) // 2 - 1
    pairs = (pair for pair in itertools.combinations(range(600), 2) if groups[pair[0]] == groups[pair[1]])
    expected = {(first, second) for first, second in pairs if words[second] in edits(words[first])}
    assert expected and set(spelling.one_edit_apart([f"X {word} 7" for word in words], groups)) == expected


def test_short_words_and_codes_are_not_misspelt():
    names = ["Type A", "Type B", "sp. abcde1", "sp. abcdf1", "\0", "\ud800"]
    assert not list(spelling.one_edit_apart(names, np.zeros(len(names), np.int64)))


def test_check_reads_an_edge_list_that_load_refuses(command, write):
    out = command("taxonomy", "check", write("Aves,Corvidae\nAves,B\nCorvidae,x\nB,x\nCorvida,y\n")).out
    assert "'x' has several parents, 'Corvidae' (line 3) and 'B' (line 4)" in out
    assert "'Corvidae' (line 1) and 'Corvida' (line 5)" in out


def test_check_tells_namesake_parents_apart(command, write):
    out = command("taxonomy", "check", write("order,family,genus\nO1,F,x\nO2,F,x\n")).out
    assert "'x' stands under 'O1 > F' (line 2) and under 'O2 > F' (line 3)" in out


def test_diff_takes_the_option_that_its_error_names(command, write):
    old, new = (
        write(f"genus,species,folder\nG,s,001\n{more}", f"{len(more)}.csv") for more in ("", "G,t,002")
    )
    assert "--ranks" in command("taxonomy", "diff", old, new).err
    assert command("taxonomy", "diff", old, new, "--ranks", "genus,species").out.splitlines()[1:] == [
        "new,,G > t"
    ]


def test_check_finds_the_misfiled_gull(command, data):
    out = command("taxonomy", "check", data / "taxonomies" / "cub_13_38_200_hrn.csv").out
    assert "'Laridae' stands under 'Charadriiformes' (line 60) and under 'Coraciiformes' (line 85)" in out
    assert out.count("stands under") == 1


def test_show(command, write, tmp_path):
    file = write(TAXA.replace("nigra", "<b>$x$</b>"))
    assert command("taxonomy", "show", file).out.splitlines() == [
        "F [family]",
        "├─ Exus [genus]",
        "│  ├─ Exus alba [species]",
        "│  └─ <b>$x$</b> [species]",
        "└─ Whyus [genus]",
        "   └─ =SUM(A1) [species]",
    ]
    assert command("taxonomy", "show", file, "Exus", "--depth", 1).out == "Exus [genus] +2\n"
    command("taxonomy", "show", file, "Exus", "-o", tmp_path / "tree.svg")
    drawing = (tmp_path / "tree.svg").read_text()
    assert "&lt;b&gt;$x$&lt;/b&gt;" in drawing and "Whyus" not in drawing


@pytest.mark.parametrize("name", ["out.json", "out.csv", "out.tsv", "out.txt"])
def test_convert(command, write, tmp_path, name):
    assert command("taxonomy", "convert", write(TAXA), tmp_path / name, "--ranks", "genus, species").code == 0
    assert paths_of(Taxonomy.load(tmp_path / name)) == [
        "Exus",
        "Exus > alba",
        "Exus > nigra",
        "Whyus",
        "Whyus > =SUM(A1)",
    ]
