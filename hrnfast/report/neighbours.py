"""What CNN-RNN's label embedding holds to be alike."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from hrnfast._extras import require
from hrnfast.images import File
from hrnfast.report.charts import STYLE
from hrnfast.taxonomy.output import replacing

if TYPE_CHECKING:
    from hrnfast.models.methods.cnn_rnn import CNNRNN

MOST_FREQUENT = 20


def draw_neighbours(
    model: CNNRNN, path: File, labels: Sequence[str | int] | None = None, count: int = 4
) -> None:
    """Save a PNG with a row for each of ``labels`` (by default the most frequent): its nearest others."""
    taxonomy = model.taxonomy
    nodes = [taxonomy.index(label) for label in labels] if labels else model.order[:MOST_FREQUENT].tolist()
    similarity, nearest = (values.cpu().numpy() for values in model.neighbours(nodes, count))
    with require("matplotlib", "cli").rc_context(STYLE), replacing(path) as temporary:
        figure = require("matplotlib.figure", "cli").Figure((1.9 * count, 0.3 * len(nodes) + 0.5))
        axes = figure.add_subplot(title="Nearest labels, and their cosine similarity", xticks=[])
        axes.imshow(similarity, "Blues", vmin=0, vmax=1.6, aspect="auto")  # pale enough for black text
        axes.set_yticks(range(len(nodes)), map(taxonomy.full_name, nodes))
        for row, (others, values) in enumerate(zip(nearest.tolist(), similarity.tolist())):
            for column, (other, value) in enumerate(zip(others, values)):
                axes.text(column - 0.46, row, f"{value:.2f}  {taxonomy.full_name(other)}", va="center")
        figure.savefig(temporary, format="png", dpi=100, bbox_inches="tight")
