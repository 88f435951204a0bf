import pytest

from hrnfast.head import loss, schedule


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def always_fused(monkeypatch):
    """Problems as small as these would otherwise go to `tree_loss`."""
    monkeypatch.setattr(loss, "is_one_block", lambda features, columns: False)


@pytest.fixture
def small_blocks(monkeypatch):
    """Cuts a few hundred rows and nodes into several blocks, as millions would be."""
    monkeypatch.setattr(schedule, "MB", 64)
    monkeypatch.setattr(schedule, "_cached", lambda rows, features: (1, 1))
    monkeypatch.setattr(schedule, "allowance", lambda rows, columns, itemsize: 36 * columns)
