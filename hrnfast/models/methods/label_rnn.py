"""CNN-RNN's recurrence over labels, and the joint embedding that scores the next one."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hrnfast.head.products import linear

GATES = {"sigmoid": torch.sigmoid, "relu": torch.relu}


class LabelRNN(nn.Module):
    """With w the previous label's row of the embedding E, and I the projected image:

        g, i, f, o = act(U r + V w);   r <- f r + i g;   logits = E ReLU(P (o r) + I)

    This is no stock LSTM: the gates read the cell state, and the output has no tanh. E has a row for each
    label and one for END.
    """

    def __init__(self, labels: int, embedding: int, hidden: int, gates: str, dropout: float) -> None:
        super().__init__()
        if gates not in GATES:
            raise ValueError(f"gates must be one of {', '.join(GATES)}, not {gates!r}")
        self.end, self.gate = labels, GATES[gates]
        self.embedding = nn.Parameter(torch.randn(labels + 1, embedding) / embedding**0.5)
        self.first = nn.Parameter(torch.randn(1, embedding) / embedding**0.5)
        self.recurrent = nn.Linear(hidden, 4 * hidden, bias=False)
        self.input = nn.Linear(embedding, 4 * hidden)
        self.project = nn.Sequential(nn.Dropout(dropout), nn.Linear(hidden, embedding, bias=False))

    def cell(self, state: Tensor | float, drive: Tensor) -> tuple[Tensor, Tensor]:
        g, i, f, o = drive.chunk(4, -1)
        state = self.gate(f) * state + self.gate(i) * g.relu()
        return state, self.project(self.gate(o) * state)

    def start(self, rows: int = 1) -> tuple[Tensor, Tensor]:
        """The state r and the context P (o r) before any label."""
        return self.cell(0.0, self.input(self.first).expand(rows, -1))

    def advance(self, state: Tensor, recurrent: Tensor, label: Tensor) -> tuple[Tensor, Tensor]:
        """The same after `label`, given `recurrent = self.recurrent(state)`, which paths may share."""
        return self.cell(state, recurrent + self.input(self.embedding[label]))

    def contexts(self, labels: Tensor) -> Tensor:
        """[B, T + 1, E]: the context before each of `labels` [B, T], and after the last."""
        state, context = self.start(len(labels))
        contexts = [context]
        for label in labels.unbind(1):
            state, context = self.advance(state, self.recurrent(state), label)
            contexts.append(context)
        return torch.stack(contexts, 1)

    def logits(self, context: Tensor, image: Tensor, candidates: Tensor | None = None) -> Tensor:
        """Of every label and END, or of those whose rows of the embedding are the `candidates`."""
        joint, product = (context + image).relu(), F.linear if torch.is_grad_enabled() else linear
        logits = product(joint.flatten(0, -2), self.embedding if candidates is None else candidates)
        return logits.unflatten(0, joint.shape[:-1]).to(self.embedding.dtype)
