import pytest
import timm
import torch
from PIL import Image
from timm.data import ImageNetInfo

from hrnfast import FlatClassifier, Taxonomy


def test_an_imagenet_model_finds_its_own_column_order():
    wnids = ImageNetInfo().label_names()
    tax = Taxonomy.from_paths([(wnid[:3], wnid) for wnid in reversed(wnids)])
    model = timm.create_model("test_resnet").eval()
    classifier = FlatClassifier(model, tax)
    images = torch.stack(
        [classifier.transform(Image.new("RGB", (9, 9), colour)) for colour in ("red", "blue")]
    )
    names = [classifier.taxonomy.names[node] for node in classifier(images).node]
    assert names == [wnids[column] for column in model(images).argmax(1)]
    assert classifier.taxonomy.display_names[0] == "tench"


def test_any_module_with_its_classes_and_a_mask():
    tax = Taxonomy.from_paths([("G", "a"), ("G", "b"), ("H", "c")])
    classifier = FlatClassifier(torch.nn.Identity(), tax, threshold=0.55, classes=["c", "a", "b"])
    logits, tax = torch.tensor([[0.4, 0.35, 0.25]]).log(), classifier.taxonomy
    assert tax.names[classifier(logits).node] == "G"
    assert tax.names[classifier(logits, tax.mask("G")).node] == "a"
    with pytest.raises(ValueError, match="5 columns and the taxonomy 3 classes"):
        FlatClassifier(timm.create_model("test_resnet", num_classes=5), tax)
