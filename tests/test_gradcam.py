import pytest
import torch
from PIL import Image
from torch import nn

from hrnfast import Taxonomy
from hrnfast.images import Preprocessing
from hrnfast.models import METHODS, method_class
from hrnfast.models.method import Method
from hrnfast.report.explain import GAP, PANEL, Explanation
from hrnfast.report.gradcam import GradCam

TREE = Taxonomy.from_paths([("warm", "red"), ("cool", "green"), ("cool", "blue")], ["tone", "colour"])


class Colours(Method):
    """Each class's logit is the amount of its colour, so where its evidence lies is known."""

    kind = "flat"

    def __init__(self):
        super().__init__(TREE, (3, 16, 16))
        self.maps = nn.AvgPool2d(2)
        self.preprocessing = Preprocessing(16, 16, (0, 0, 0), (1, 1, 1))

    def score(self, pixels):
        return self.maps(pixels).mul_(1000).mean((2, 3))

    def cam_layers(self):
        return [self.maps]


def test_the_heat_lies_on_the_evidence_even_when_the_model_is_certain():
    image = torch.zeros(1, 3, 16, 16)
    image[0, 0, :8, :8], image[0, 2, 10:, 10:] = 1, 1
    nodes = torch.tensor([[TREE.index("red"), TREE.index("blue"), TREE.index("cool"), -1]])
    with torch.inference_mode():
        red, blue, cool, none = GradCam(Colours().eval(), image.clone()).heat(nodes.clone())[0]
    assert red[4, 4] == blue[13, 13] == cool[13, 13] == 1
    assert red[9:].max() == blue[:9].max() == cool[:9].max() == none.max() == 0


def test_each_level_shows_what_sets_its_node_apart_from_its_relatives():
    image = torch.zeros(1, 3, 16, 16)
    image[0, 1:, :8, :8], image[0, 2, 10:, 10:] = 1, 1  # cyan is cool, but no more blue than green
    nodes = torch.tensor([[TREE.index("cool"), TREE.index("blue")]])
    cool, blue = GradCam(Colours().eval(), image).heat(nodes)[0]
    assert cool[4, 4] == blue[13, 13] == 1 and blue[4, 4] < 1e-5


def image_model(name, backbone="test_resnet", **options):
    torch.manual_seed(0)
    method = method_class(name)
    model = method(TREE, (3, 32, 32) if method.reads == "pixels" else backbone, False, **options)
    model.preprocessing = Preprocessing(32, 32)
    return model.eval()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in METHODS),
        ("hrn", {"blocks": "lean"}),
        ("hrn", {"sigmoid": True, "leaf_channel": True}),
    ],
)
def test_every_image_model_is_explained_and_left_as_it_was(name, options):
    model = image_model(name, **options)
    images, nodes = torch.randn(2, 3, 32, 32), torch.arange(len(TREE)).expand(2, -1)
    images = nn.functional.interpolate(images, scale_factor=1 if model.reads == "pixels" else 2)
    cam = GradCam(model, images)
    heat = cam.heat(nodes)
    torch.testing.assert_close(cam.scores, model(images))
    assert heat.shape == (2, len(TREE), *images.shape[2:]) and heat.min() >= 0 and heat.max() == 1
    assert heat.std(1).max() > 0.1  # the nodes have maps of their own
    assert all(parameter.grad is None for parameter in model.parameters())
    assert not any(module._forward_hooks for module in model.modules())
    torch.testing.assert_close(
        GradCam(model.requires_grad_(False), images[1:]).heat(nodes[1:]), heat[1:], atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("answer", [{}, {3: 0.9, 0: 0.8}])
def test_the_picture_has_the_image_and_a_panel_for_each_node(tmp_path, answer):
    pixels = torch.full((2, 3, 16, 16), 200, dtype=torch.uint8)
    Explanation(Colours().eval(), pixels).save([{}, answer], [tmp_path / "none.png", tmp_path / "why.png"])
    with Image.open(tmp_path / "why.png") as picture:
        assert picture.width == GAP + (PANEL + GAP) * (1 + len(answer))
        assert picture.getpixel((PANEL // 2, PANEL // 2)) == (200, 200, 200)


def test_a_model_without_images_is_refused():
    model = method_class("hrn")(TREE, 8).eval()
    with pytest.raises(ValueError, match="precomputed features"):
        Explanation(model, torch.zeros(1, 3, 8, 8, dtype=torch.uint8))


@pytest.mark.cuda
def test_the_gpu_draws_the_same_maps(tmp_path):
    model, images, nodes = image_model("hrn"), torch.randn(2, 3, 64, 64), torch.tensor([[3, 0], [4, 2]])
    expected = GradCam(model, images).heat(nodes)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        heat = GradCam(model.cuda(), images.cuda()).heat(nodes)
    torch.testing.assert_close(heat.cpu(), expected, atol=0.01, rtol=0)
    Explanation(model, torch.zeros(1, 3, 32, 32, dtype=torch.uint8)).save([{0: 0.5}], [tmp_path / "why.png"])
    assert (tmp_path / "why.png").exists()
