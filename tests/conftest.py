import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from hrnfast.cli import main


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def data():
    """The folder of public data sets, which the repository may not redistribute."""
    folder = os.environ.get("HRNFAST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("set HRNFAST_DATA to the folder of data sets")
    return Path(folder)


@pytest.fixture
def command(capsys):
    """Run `hrnfast ARGS...` in this process; gives its exit code, output and errors."""

    def run(*args):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main(args)
        out, err = capsys.readouterr()
        return SimpleNamespace(code=stop.value.code or 0, out=out, err=err)

    return run
