import pytest


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Each test's own shard cache."""
    monkeypatch.setenv("SHARDWRIGHT_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("SHARDWRIGHT_CACHE_SIZE", raising=False)
    return tmp_path / "cache"
