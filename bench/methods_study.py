"""The results of accuracy studies, a line of JSON for each run."""

import json
import statistics

from bench.conftest import RESULTS


def record(study, key, figures):
    """Add a line to the study's results. Several processes may do so at once."""
    rounded = json.loads(json.dumps(figures), parse_float=lambda text: round(float(text), 4))
    line = json.dumps({"run": key, **rounded})
    print(line, flush=True)
    RESULTS.mkdir(parents=True, exist_ok=True)
    with open(RESULTS / f"{study}.jsonl", "a") as file:
        file.write(line + "\n")


def recorded(study):
    """The lines so far, by their run. Delete the file to measure again."""
    path = RESULTS / f"{study}.jsonl"
    rows = map(json.loads, path.read_text().splitlines() if path.exists() else [])
    return {tuple(row["run"]): row for row in rows}


def summarise(study, *columns):
    """Print each run's figures, averaged over the seed that ends its key. `a.b` is row["a"]["b"]."""
    groups = {}
    for key, row in recorded(study).items():
        groups.setdefault(key[:-1], []).append(row)
    print("run", "seeds", *columns, sep=" | ")
    for key, rows in sorted(groups.items()):
        means = []
        for column in columns:
            values = rows
            for part in column.split("."):
                values = [value[part] for value in values]
            means.append(f"{statistics.mean(values):.4f}")
        print(" ".join(map(str, key)), len(rows), *means, sep=" | ")
