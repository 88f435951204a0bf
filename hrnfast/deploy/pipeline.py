"""What an exported graph is to compute, as a PyTorch module."""

import copy
import inspect
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn

from hrnfast.decoding import Decoder, Prediction
from hrnfast.deploy.fusing import frozen_twin
from hrnfast.deploy.session import SCORES
from hrnfast.images import Preprocessing

MOST_BYTES = 2**31 - 2**27  # protobuf's limit, less room for the tree's tables


class DecoderInput(NamedTuple):
    scores: Tensor
    allow: Tensor | None


class Tap(Decoder):
    """Stands in for a `Decoder`, and hands back what that would have been given."""

    def forward(self, scores: Tensor, allow: Tensor | None = None) -> DecoderInput:  # type: ignore[override]
        return DecoderInput(scores, allow)


class Pipeline(nn.Module):
    """A float32 copy of a module, cut in two before its decoder: ``pipeline.answer(*pipeline(*inputs))``.

    With ``allow``, the last input is a mask over the classes.
    """

    def __init__(
        self,
        module: nn.Module,
        preprocessing: Preprocessing | None,
        top_k: int | None,
        rank: str | int | None,
        allow: bool,
    ) -> None:
        super().__init__()
        decoders = [part for part in module.modules() if isinstance(part, Decoder)]
        if len(decoders) != 1:
            raise TypeError(
                f"the module must end in one Decoder, and has {len(decoders)}: "
                "export nn.Sequential(model, Decoder(taxonomy, kind))"
            )
        if rank is not None and top_k is None:
            raise ValueError("a rank applies to the top-k outputs: give their number too")
        if sum(tensor.nbytes for tensor in module.state_dict().values()) > MOST_BYTES:
            raise ValueError("the module's weights pass the 2 GB that one ONNX file can hold")
        self.bare = module is decoders[0] and preprocessing is None
        self.decoder = decoder = copy.deepcopy(decoders[0])
        tap = Tap(decoder.taxonomy, decoder.kind, decoder.threshold, decoder.temperature)
        self.network = frozen_twin(module, {id(decoders[0]): tap})
        self.preprocessing, self.top_k, self.rank, self.allow = preprocessing, top_k, rank, allow
        self.outputs = [*Prediction._fields, *(() if top_k is None else ("top_node", "top_prob"))]
        self.cpu().float().eval()

    def input_names(self, inputs: Sequence[Tensor]) -> list[str]:
        first = SCORES if self.bare else "images" if inputs[0].dim() == 4 else "features"
        further = list(inspect.signature(self.network.forward).parameters)[1 : len(inputs) - self.allow]
        if self.allow and "allow" in further:
            raise ValueError("the example inputs already hold `allow`: leave out allow=True")
        return [first, *further, *["allow"] * self.allow]

    def forward(self, first: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
        """The scores, and a mask if the module or the graph's caller gives one."""
        first = self.preprocessing.normalize(first) if self.preprocessing else first
        given = self.network(first, *others[: len(others) - self.allow])
        if not isinstance(given, DecoderInput):
            raise TypeError("the module must return its Decoder's Prediction as it is")
        scores, allow = given.scores.float(), given.allow
        if self.allow:
            allow = others[-1] if allow is None else others[-1] & allow
        return (scores,) if allow is None else (scores, allow.expand(scores.shape[0], -1))

    def answer(self, scores: Tensor, allow: Tensor | None = None) -> tuple[Tensor, ...]:
        best = () if self.top_k is None else self.decoder.topk(scores, self.top_k, self.rank, allow)
        return *self.decoder(scores, allow), *best
