"""Draw docs/speed.png from the saved results of test_tree_ops.py: `python -m bench.chart`."""

import json
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

ROOT = Path(__file__).parents[1]
TREES = {"cub": "CUB", "imagenet21k": "ImageNet-21k", "inat21": "iNat21", "ncbi": "NCBI"}
CASES = [("cub", 64), ("imagenet21k", 256), ("inat21", 64), ("ncbi", 1), ("ncbi", 64)]
RESULTS = json.loads((ROOT / "bench/results/tree_ops-cpu.json").read_text())


def draw(axes, title, test, peer):
    times = [RESULTS[f"{test}hrn-cpu-{name}-{rows}]"]["ms"] for name, rows in CASES]
    flat, places = np.array([ms[peer] for ms in times]), np.arange(len(times))
    ours = [ms["ours"] for ms in times]
    by_level = [min(ms["levelwise"], ms.get("levelwise compiled", np.inf)) for ms in times]
    for shift, ms, label, colour in (
        (-0.2, ours, "hrnfast", "#1565c0"),
        (0.2, by_level, "torch, level by level", "#b0b7bf"),
    ):
        bars = axes.barh(places + shift, ms / flat, 0.38, label=label, color=colour)
        axes.bar_label(bars, fmt="%.2g", padding=3, fontsize=9)
    axes.axvline(1, color="black", linewidth=0.8, linestyle=":")
    axes.set_yticks(places, [f"{TREES[name]} x {rows:,}" for name, rows in CASES])
    axes.set(title=title, xlabel=f"time over that of flat {peer}")
    axes.margins(x=0.08)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)


if __name__ == "__main__":
    figure, panels = plt.subplots(1, 2, figsize=(10, 3.6), layout="constrained")
    draw(panels[0], "Loss and backward", "test_loss[", "cross-entropy")
    draw(panels[1], "decode", "test_decode[None-", "softmax")
    figure.suptitle(f"Tree x rows on {RESULTS['hardware']} (less is faster)")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(ROOT / "docs/speed.png", dpi=110)
