"""Draw docs/speed.png from the saved results of test_tree_ops.py: `python -m bench.chart`."""

import json
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

ROOT = Path(__file__).parents[1]
TREES = {"cub": "CUB", "imagenet21k": "ImageNet-21k", "inat21": "iNat21", "ncbi": "NCBI"}
CASES = {
    "cpu": [("cub", 64), ("imagenet21k", 256), ("inat21", 256), ("ncbi", 1), ("ncbi", 64)],
    "cuda": [("cub", 64), ("imagenet21k", 2048), ("inat21", 4096), ("ncbi", 1), ("ncbi", 256)],
}


def draw(axes, device):
    results = json.loads((ROOT / f"bench/results/tree_ops-{device}.json").read_text())
    times = [results[f"test_loss[hrn-{device}-{name}-{rows}]"]["ms"] for name, rows in CASES[device]]
    flat, places = np.array([ms["cross-entropy"] for ms in times]), np.arange(len(times))
    ours = [ms["ours"] for ms in times]
    by_level = [min(ms["levelwise"], ms.get("levelwise compiled", np.inf)) for ms in times]
    for shift, ms, label, colour in (
        (-0.2, ours, "hrnfast", "#1565c0"),
        (0.2, by_level, "torch, level by level", "#b0b7bf"),
    ):
        bars = axes.barh(places + shift, ms / flat, 0.38, label=label, color=colour)
        axes.bar_label(
            bars, lambda ratio: f"{ratio:.2f}" if ratio < 2 else f"{ratio:.1f}", padding=3, fontsize=9
        )
    axes.axvline(1, color="black", linewidth=0.8, zorder=0)
    axes.set_yticks(places, [f"{TREES[name]} x {rows:,}" for name, rows in CASES[device]])
    axes.set(
        xscale="log", xlim=(0.1, 150), title=results["hardware"], xlabel="time over flat cross-entropy's"
    )
    axes.set_xticks([0.1, 1, 10, 100], ["0.1", "1", "10", "100"])
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)


if __name__ == "__main__":
    figure, panels = plt.subplots(1, 2, figsize=(10, 3.6), layout="constrained")
    for axes, device in zip(panels, CASES):
        draw(axes, device)
    figure.suptitle("Tree loss and backward (less is faster)")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(ROOT / "docs/speed.png", dpi=110)
