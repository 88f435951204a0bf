import pytest

from hrnfast.ops.backends import VECTOR_WIDTHS, use_backend

# Tiles of 40 slots cut even a test's trees into several stages.
BACKENDS = {
    "plain": ("plain", 0, "cpu"),
    **{width: (width, 0, "cpu") for width in VECTOR_WIDTHS},
    "team": ("team", 0, "cpu"),
    "team-tiled": ("team", 40, "cpu"),
    "cuda": ("native", 0, "cuda"),
    "cuda-tiled": ("native", 40, "cuda"),
}


def on(*names):
    return [pytest.param(name, marks=[pytest.mark.cuda] * name.startswith("cuda")) for name in names]


@pytest.fixture(params=on(*BACKENDS))
def device(request):
    """Runs a test on every backend, and gives the device for its tensors."""
    name, tile, device = BACKENDS[request.param]
    with use_backend(name, tile):
        yield device


@pytest.fixture(params=on("cpu", "cuda"))
def native(request):
    """The device, for a test that only the default backends need to pass."""
    return request.param
