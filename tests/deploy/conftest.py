import pytest
import torch
from PIL import Image

from hrnfast import runs
from hrnfast.calibration import calibrate
from hrnfast.deploy import export_bundle
from tests.deploy.samples import TREE, network, pixels


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    model, folder = network(backbone="test_resnet"), tmp_path_factory.mktemp("run")
    with torch.no_grad():
        scores = model(model.preprocessing.normalize(pixels(300, seed=1)))
    labels = model.decoder()(scores + torch.randn_like(scores)).node  # synthetic, and not always right
    model.calibration = calibrate(scores, labels, TREE).to_dict()
    runs.save(model, folder)
    return folder


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    for number, picture in enumerate(pixels(80, seed=2)):
        Image.fromarray(picture.permute(1, 2, 0).numpy()).resize((90, 50)).save(folder / f"{number:02}.jpg")
    return folder


@pytest.fixture(scope="session")
def bundle(run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundle")
    export_bundle(run, folder, threshold=0.6, triton=True)
    return folder
