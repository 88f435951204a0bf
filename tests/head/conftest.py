import pytest

from hrnfast.head import fused, loss, schedule, smoothing


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def always_fused(monkeypatch):
    """Problems as small as these would otherwise go to `tree_loss`, whole or in runs of rows."""
    monkeypatch.setattr(loss, "is_one_block", lambda features, columns: False)
    monkeypatch.setattr(fused, "tall_chunks", lambda rows, weight, kind: None)


@pytest.fixture
def whole_rows(monkeypatch, always_fused):
    """The CPU's other route, in runs of 64 rows."""
    monkeypatch.setattr(fused, "tall_chunks", schedule.tall_chunks)
    monkeypatch.setattr(schedule, "REUSED", 512)
    monkeypatch.setattr(fused, "row_totals", None)


@pytest.fixture
def small_blocks(monkeypatch):
    """Cuts a few hundred rows and nodes into several blocks, as millions would be."""
    monkeypatch.setattr(schedule, "MB", 64)
    monkeypatch.setattr(smoothing, "WIDE", 3)
    monkeypatch.setattr(schedule, "_cached", lambda rows, features: (1, 1))
    monkeypatch.setattr(schedule, "allowance", lambda rows, columns, itemsize: 36 * columns)
