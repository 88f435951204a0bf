import pytest

from hrnfast.head import chunks, schedule


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture
def small_blocks(monkeypatch):
    """Cuts a few hundred rows and nodes into several blocks, as millions would be."""
    monkeypatch.setattr(schedule, "MB", 64)
    monkeypatch.setattr(schedule, "_cached", lambda rows, features: (1, 1))
    monkeypatch.setattr(chunks, "allowance", lambda rows, columns, itemsize: 36 * columns)
