"""An ordinary classifier, trained already, that answers in a taxonomy."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn

from hrnfast._extras import require
from hrnfast.decoding import Decoder, Prediction
from hrnfast.taxonomy.lookup import Label
from hrnfast.taxonomy.tree import Taxonomy


class FlatClassifier(nn.Module):
    """`Decoder(taxonomy, "flat", threshold)(model(images))`, with the model's columns put in their places.

    Args:
        model: a module that returns [B, C] logits, or the name of a pretrained timm model.
        classes: the label of each column. By default they are the labels that timm knows for the model
            (for ImageNet, WordNet ids) if the taxonomy uses those, and otherwise `taxonomy.classes`.
    """

    def __init__(
        self,
        model: nn.Module | str,
        taxonomy: Taxonomy,
        threshold: float | None = None,
        classes: Iterable[Label] | None = None,
    ) -> None:
        super().__init__()
        if isinstance(model, str):
            model = require("timm", "train").create_model(model, pretrained=True).eval()
        assert isinstance(model, nn.Module)
        taxonomy = _with_timm_labels(model, taxonomy) if classes is None else taxonomy.with_classes(classes)
        width = getattr(model, "num_classes", len(taxonomy.classes))
        if width != len(taxonomy.classes):
            raise ValueError(
                f"the model has {width} columns and the taxonomy {len(taxonomy.classes)} classes: "
                "pass each column's label as classes="
            )
        self.model, self.decoder = model, Decoder(taxonomy, "flat", threshold)
        self.training = model.training

    @property
    def taxonomy(self) -> Taxonomy:
        """Numbered with the model's columns first. Predictions hold ids of this one."""
        return self.decoder.taxonomy

    @property
    def transform(self) -> Callable[[Any], Tensor]:
        """timm's preprocessing for this model, from a PIL image to a [3, H, W] tensor."""
        data = require("timm.data", "train")
        return data.create_transform(**data.resolve_model_data_config(self.model))

    def forward(self, images: Tensor, allow: Tensor | None = None) -> Prediction:
        return self.decoder(self.model(images), allow)


def _with_timm_labels(model: nn.Module, taxonomy: Taxonomy) -> Taxonomy:
    config = getattr(model, "pretrained_cfg", None)
    if config is None:
        return taxonomy
    data = require("timm.data", "train")
    labels, words = config.get("label_names"), {}
    if isinstance(labels, dict):
        labels = [labels[column] for column in sorted(labels, key=int)]
    if not labels and (subset := data.infer_imagenet_subset(model)):
        imagenet = data.ImageNetInfo(subset)
        labels, words = imagenet.label_names(), imagenet.label_descriptions(as_dict=True)
        words = data.ImageNetInfo("imagenet-22k").label_descriptions(as_dict=True) | words
    if not labels or not any(map(taxonomy.find_all, labels)):
        return taxonomy
    shown = {node: words[name].split(",")[0] for node, name in enumerate(taxonomy.names) if name in words}
    return taxonomy.with_display_names(shown).with_classes(labels)
