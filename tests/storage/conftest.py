import pytest

from shardwright.core.storage import retries
from support.proxy import proxy  # noqa: F401


@pytest.fixture
def short_pauses(monkeypatch):
    monkeypatch.setattr(retries, "_FIRST_PAUSE_SECONDS", 0.001)
