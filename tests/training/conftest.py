import pytest

from tests.training.samples import write_photos


@pytest.fixture
def photos(tmp_path):
    return write_photos(tmp_path)


@pytest.fixture(scope="session")
def weights(tmp_path_factory):
    """A file of weights for the tiny trunk, which stands in for a download."""
    import timm
    import torch

    path = tmp_path_factory.mktemp("trunk") / "weights.pt"
    torch.manual_seed(0)
    torch.save(timm.create_model("test_resnet").state_dict(), path)
    return path
