import pytest

from shardwright.core.storage import store
from support.proxy import proxy  # noqa: F401


@pytest.fixture
def short_pauses(monkeypatch):
    monkeypatch.setattr(store, "_FIRST_PAUSE_SECONDS", 0.001)
