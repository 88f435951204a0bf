"""Random trees, and the ways in which people save a table."""

import csv
import io

AWKWARD = ["NA", "None", "007", "=SUM(A1)", "<b>x</b>", "a, b", "c; d", 'say "hi"', "Æ é", "e-f", "'t Hart"]


def paths_of(taxonomy):
    """The tree with its numbering taken away."""
    return sorted(" > ".join(taxonomy.path(node)) for node in range(len(taxonomy)))


def random_paths(rng, depth=4):
    """The paths of the leaves of a ragged tree with distinct names, in random order."""
    names = [f"taxon {letter}{number}" for letter in "ab" for number in range(60)] + AWKWARD
    rng.shuffle(names)

    def grow(path):
        if len(path) == depth or (len(path) > 1 and rng.random() < 0.25):
            return [path]
        return [
            leaf for _ in range(rng.randint(1 + (len(path) < 2), 3)) for leaf in grow((*path, names.pop()))
        ]

    paths = grow(())
    rng.shuffle(paths)
    return paths


def saved(rows, rng, header=True):
    """The rows as a spreadsheet or a person might save them."""
    rows, width = [list(row) for row in rows], max(map(len, rows))
    if header:
        rows[0] = [rng.choice([str.upper, str.title, str])(cell) for cell in rows[0]]
    rows += rng.sample(rows[header:], 2)
    for _ in range(rng.randint(0, 3)):
        rows.insert(rng.randint(0, len(rows)), rng.choice([[], [""] * width]))
    title = rng.choice(
        [[], [["Our birds"], []], [["Birds, as of May", *[""] * (width - 1)]], [["# export 2"]]]
    )
    pad = rng.choice(["{}", " {} ", "{}\N{NO-BREAK SPACE}"])
    stream = io.StringIO()
    quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    writer = csv.writer(
        stream, delimiter=rng.choice(",;\t"), lineterminator=rng.choice(["\n", "\r\n"]), quoting=quoting
    )
    writer.writerows(title + [[pad.format(cell) for cell in row] for row in rows])
    return rng.choice(["", "\ufeff"]) + stream.getvalue()
