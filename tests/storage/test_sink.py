"""The stream that formats write their chunks into."""

import errno
import hashlib
import os

import numpy as np
import pytest

import shardwright as sw
from shardwright.plugins import Sink
from support.building import quick_build


@pytest.mark.parametrize("header", [b"", b"head"])
def test_writes_of_any_size_and_shape_are_stored_in_order_and_hashed(tmp_path, header):
    chance, sink, wanted = np.random.default_rng(0), Sink(str(tmp_path / "chunk")), header
    if header:
        sink.reserve(len(header))
    for rows in (1, 0, 100, 3000, 7, 200, 200, 9000, 1):
        numbers = chance.integers(0, 2**32, (rows, 256), np.uint32)
        wanted += numbers.tobytes()
        assert sink.write(numbers) == numbers.nbytes and sink.tell() == len(wanted)
        numbers[:] = 0  # Parquet's writer reuses its buffers
        wanted += (data := chance.bytes(rows * 500))
        sink.write(data)
    if header:
        sink.fill(0, header)
    assert sink.finish() == (len(wanted), hashlib.sha256(wanted).hexdigest())
    assert (tmp_path / "chunk").read_bytes() == wanted


@pytest.mark.parametrize("size", [10, 3 << 20])
def test_a_failed_write_is_raised_at_the_latest_by_finish(size):
    sink = Sink("/dev/full")
    with pytest.raises(OSError, match="No space left"):
        sink.write(bytes(size))
        sink.finish()
    sink.abandon()


@pytest.mark.parametrize("megabytes", [12, 40])
def test_a_lost_write_that_only_an_early_sync_hears_of_fails_the_build(tmp_path, monkeypatch, megabytes):
    """As in Linux, the first sync after the loss reports it, and later ones succeed."""
    real, failed = os.fsync, []

    def fsync(descriptor):
        if os.fstat(descriptor).st_size > 1 << 20 and not failed:
            failed.append(True)
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        real(descriptor)

    monkeypatch.setattr(os, "fsync", fsync)
    rows = [{"input_ids": np.full(1 << 19, number, np.uint16)} for number in range(megabytes)]
    with pytest.raises(sw.StorageError, match="Input/output error"):
        quick_build(tmp_path, inputs=rows, output={"format": "npy"})
    assert not (tmp_path / "out" / "latest").exists()
