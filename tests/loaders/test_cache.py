import os
import shutil
import signal
import threading

import pytest

import shardwright as sw
from shardwright.loaders.cache import NoRoom, ShardCache
from support.loading import cached_files, start_python


def key(name):
    return name * 32


def hold(shards, name, size=100, fills=None, **options):
    def fill(folder):
        (folder / name).write_bytes(name.encode() * size)
        if fills is not None:
            fills.append(name)

    return shards.hold(key(name), size, fill, **options)


def test_the_least_lately_used_entry_goes_first(cache):
    shards, fills = ShardCache(cache, 300), []
    for time, name in enumerate("abcad", 1):
        hold(shards, name, fills=fills)
        os.utime(cache / f"shard-{key(name)}/claim", (time, time))  # the kernel's clock is coarser than this loop
    assert (cached_files(cache), fills) == (["a", "c", "d"], list("abcd"))


def test_only_entries_in_use_pass_the_limit(cache):
    shards = ShardCache(cache, 150)
    held = [hold(shards, "a"), hold(shards, "b")]
    assert cached_files(cache) == ["a", "b"]
    with pytest.raises(NoRoom):
        hold(shards, "c", spare=())
    held.clear()
    hold(shards, "c")
    assert cached_files(cache) == ["c"]


def test_fetching_ahead_spares_what_is_needed_sooner(cache):
    shards = ShardCache(cache, 200)
    hold(shards, "a"), hold(shards, "b")
    hold(shards, "c", spare={key("a")})
    with pytest.raises(NoRoom):
        hold(shards, "d", spare={key("a"), key("c")})
    assert cached_files(cache) == ["a", "c"]


def test_a_nearly_full_disk_is_a_limit_too(cache, monkeypatch):
    shards = ShardCache(cache, 1000)
    hold(shards, "a")
    usage = shutil.disk_usage(cache)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(NoRoom):
        hold(shards, "b", spare=())
    hold(shards, "c")
    assert cached_files(cache) == ["c"]


def test_an_entry_counts_with_the_size_it_really_has(cache):
    shards = ShardCache(cache, 200)
    hold(shards, "a")
    shards.hold(key("b"), 10, lambda folder: (folder / "b").write_bytes(bytes(150)))
    assert cached_files(cache) == ["b"]


def test_other_files_in_the_folder_are_left_alone(cache):
    (cache / "shard-notes").mkdir(parents=True)
    shards = ShardCache(cache, 100)
    hold(shards, "a"), hold(shards, "b")
    assert (cache / "shard-notes").is_dir()


def test_a_changed_or_deleted_copy_is_made_again(cache):
    shards = ShardCache(cache, 1000)
    os.truncate(hold(shards, "a").folder / "a", 10)
    assert (hold(shards, "a").folder / "a").read_bytes() == b"a" * 100
    (hold(shards, "a").folder / "a").unlink()
    assert (hold(shards, "a").folder / "a").read_bytes() == b"a" * 100


def test_a_failed_fill_leaves_nothing(cache):
    def fill(folder):
        (folder / "a").write_bytes(b"half")
        raise sw.StorageError("no network")

    with pytest.raises(sw.StorageError, match="no network"):
        ShardCache(cache, 1000).hold(key("a"), 100, fill)
    assert not list(cache.glob("shard-*"))


def test_many_readers_fill_an_entry_once(cache):
    shards, fills = ShardCache(cache, 1000), []
    threads = [threading.Thread(target=hold, args=(shards, "a", 100, fills)) for _ in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert fills == ["a"]


def test_a_waiting_reader_takes_over_from_one_killed_while_filling(cache):
    code = """
import os, sys
from shardwright.loaders.cache import ShardCache
def fill(folder):
    (folder / "a").write_bytes(b"half")
    if os.fork():  # as a data loader starts its workers, which outlive it
        print("filling", flush=True)
    sys.stdin.read()
    os._exit(0)
ShardCache.from_environment().hold("a" * 32, 100, fill)
"""
    with start_python(code, stdin=-1) as child:
        assert child.stdout.readline() == "filling\n"
        waiting = threading.Thread(target=hold, args=(ShardCache(cache, 1000), "a"), daemon=True)
        waiting.start()
        child.send_signal(signal.SIGKILL)
        waiting.join(60)
        assert not waiting.is_alive()
    assert (cache / f"shard-{key('a')}/files/a").read_bytes() == b"a" * 100


def test_bad_settings_are_named(cache, monkeypatch):
    cache.write_text("a file")
    with pytest.raises(sw.StorageError, match="set SHARDWRIGHT_CACHE to another folder"):
        hold(ShardCache.from_environment(), "a")
    monkeypatch.setenv("SHARDWRIGHT_CACHE_SIZE", "lots")
    with pytest.raises(sw.RecipeError, match="SHARDWRIGHT_CACHE_SIZE: 'lots' is not a quantity"):
        ShardCache.from_environment()
