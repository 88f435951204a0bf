import struct

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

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


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_rotated_photo_is_turned_upright(tmp_path, name, orientation):
    stored = Image.fromarray(np.random.default_rng(0).integers(0, 255, (6, 9, 3), np.uint8))
    stored.getexif()[0x0112] = orientation
    stored.save(tmp_path / name, exif=stored.getexif())
    assert np.array_equal(read_image(tmp_path / name), ImageOps.exif_transpose(stored))


def test_faulty_tags_do_not_cost_the_photo(tmp_path):
    on_its_side, resolution_as_text = (0x0112, 3, 1, b"\6"), (0x011A, 2, 3, b"72")
    tags = b"".join(struct.pack("<HHI4s", *tag) for tag in (on_its_side, resolution_as_text))
    Image.new("RGB", (9, 6)).save(tmp_path / "a.jpg", exif=b"Exif\0\0II*\0\x08\0\0\0\2\0" + tags + bytes(4))
    Image.new("RGB", (9, 6)).save(tmp_path / "b.png", exif=b"Exif\0\0no tags here")
    assert [read_image(tmp_path / name).size for name in ("a.jpg", "b.png")] == [(6, 9), (9, 6)]


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_pixels_of_no_fixed_range_are_refused(tmp_path, dtype):
    Image.fromarray(np.ones((8, 8), dtype)).save(tmp_path / "a.tif")
    with pytest.raises(UnreadableImage, match="no fixed range"):
        read_image(tmp_path / "a.tif")


def test_no_photo_in_a_folder_is_passed_over(tmp_path):
    for name in ("photos/a.HEIC", "photos/notes.txt", "elsewhere/b.jpg"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "photos/linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/back").symlink_to(tmp_path / "photos")
    assert [*find_images([tmp_path / "photos"])] == [
        tmp_path / "photos/a.HEIC",
        tmp_path / "photos/linked/b.jpg",
    ]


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
