import numpy as np
import pytest
import torch
from PIL import Image

from hrnfast.images import (
    LowResolution,
    Preprocessing,
    UnreadableImage,
    find_images,
    read_batches,
    read_image,
)
from hrnfast.training.batches import augment


@pytest.mark.parametrize(
    ("image", "name", "shown"),
    [
        (Image.new("L", (8, 8), 100), "grey.jpg", (100, 100, 100)),
        (Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "cmyk.jpg", (255, 0, 0)),
        (Image.new("RGBA", (8, 8), (0, 0, 0, 0)), "clear.png", (255, 255, 255)),
        (Image.new("LA", (8, 8), (0, 128)), "half.png", (127, 127, 127)),
        (Image.fromarray(np.full((8, 8), 100 * 257, np.uint16)), "deep.png", (100, 100, 100)),
        (Image.fromarray(np.full((8, 8), 100 * 257, np.uint16)), "deep.tif", (100, 100, 100)),
        (Image.new("RGB", (8, 8), (0, 0, 255)).convert("P"), "palette.gif", (0, 0, 255)),
    ],
)
def test_colours_are_those_a_viewer_shows(tmp_path, image, name, shown):
    image.save(tmp_path / name)
    assert read_image(tmp_path / name).getpixel((4, 4)) == pytest.approx(shown, abs=2)


def test_a_rotated_photo_is_turned_upright(tmp_path):
    upright = Image.fromarray(np.random.default_rng(0).integers(0, 255, (6, 9, 3), np.uint8))
    exif = Image.Exif()
    exif[0x0112] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "a.png", exif=exif)
    assert np.array_equal(read_image(tmp_path / "a.png"), upright)


def test_bad_files_are_reported_and_the_rest_keep_their_order(tmp_path):
    for number in range(7):
        Image.new("RGB", (64, 64), (30 * number,) * 3).save(tmp_path / f"{number}.JPG", "JPEG")
    (tmp_path / "2.JPG").write_bytes((tmp_path / "2.JPG").read_bytes()[:-40])
    (tmp_path / "4.JPG").write_text("not a photo")
    (tmp_path / "._0.JPG").write_text("a resource fork")
    paths, preprocessing, bad = [*find_images([tmp_path, tmp_path / "gone.png"])], Preprocessing(4, 6), []
    batches = list(read_batches(paths, preprocessing, 3, lambda path, error: bad.append(path.name)))
    assert bad == ["2.JPG", "4.JPG", "gone.png"]
    assert [[path.stem for path in read] for read, _ in batches] == [["0", "1", "3"], ["5", "6"]]
    assert batches[1][1][:, 0, 0, 0].tolist() == pytest.approx([150, 180], abs=1)
    with pytest.raises(UnreadableImage, match=r"2\.JPG"):
        list(read_batches(paths, preprocessing, 3))


def test_low_resolution_keeps_one_pixel_in_sixteen(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 255, (16, 16, 3), np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    read = Preprocessing(4, 4).read(LowResolution(tmp_path / "a.png"))
    assert np.array_equal(read.permute(1, 2, 0), pixels[2::4, 2::4])


def test_augmentation_crops_and_mirrors():
    pixels = torch.arange(2 * 3 * 36, dtype=torch.uint8).view(2, 3, 6, 6)
    luck = torch.tensor([[0.2, 0.7, 0.9], [0.99, 0.0, 0.1]])
    first, second = augment(pixels, luck, size=4, shift=1, flip=True)
    padded = torch.nn.functional.pad(pixels, (1, 1, 1, 1))
    assert torch.equal(first, padded[0, :, 1:5, 3:7])
    assert torch.equal(second, padded[1, :, 4:8, 0:4].flip(2))
