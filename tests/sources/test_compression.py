import bz2
import errno
import gzip
import io
import lzma
import random
import zlib

import pytest
import zstandard

from shardwright.core.errors import DataError
from shardwright.core.storage import LocalPath
from shardwright.sources import base
from shardwright.sources.shared import compression
from support.inputs import discover, read, save

CODECS = {
    "gz": gzip.compress,
    "zst": zstandard.ZstdCompressor(write_checksum=True).compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
}
LINES = b"".join(b'{"n": %d}\n' % number for number in range(40))
RECORDS = [{"n": number} for number in range(40)]
codecs = pytest.mark.parametrize("suffix", CODECS)


def content(path):
    with compression.open_decompressed(discover(path).files[0]) as stream:
        return stream.read()


@codecs
def test_every_member_is_read(tmp_path, suffix):
    members = [CODECS[suffix](part) for part in (LINES[:25], b"", LINES[25:])]
    assert read(save(tmp_path / f"a.jsonl.{suffix.upper()}", b"".join(members) + b"\0" * 4)) == RECORDS


@codecs
def test_long_streams_come_back_whole(tmp_path, suffix):
    data = random.Random(0).randbytes(100_000) + b"a" * 3_000_000
    assert content(save(tmp_path / f"a.txt.{suffix}", CODECS[suffix](data) * 2)) == data * 2


@codecs
def test_content_decides_not_the_name(tmp_path, suffix):
    assert read(save(tmp_path / "a.jsonl", CODECS[suffix](LINES))) == RECORDS
    with pytest.raises(DataError, match=r"b.jsonl.* is not a .* file.*rename"):
        read(save(tmp_path / f"b.jsonl.{suffix}", LINES))


@codecs
def test_a_cut_anywhere_but_between_members_fails_by_name(tmp_path, suffix):
    member = CODECS[suffix](LINES)
    for length in set(range(2 * len(member))) - {len(member)}:
        with pytest.raises(DataError, match=f"cut.jsonl.{suffix} is"):
            content(save(tmp_path / f"cut.jsonl.{suffix}", (member * 2)[:length]))


@codecs
def test_a_damaged_byte_fails_or_changes_nothing(tmp_path, suffix):
    whole = CODECS[suffix](LINES) * 2
    for at in range(len(whole)):
        path = save(tmp_path / f"a.jsonl.{suffix}", whole[:at] + bytes([whole[at] ^ 0x55]) + whole[at + 1 :])
        try:
            assert content(path) == LINES * 2
        except DataError as error:
            assert path.name in str(error)


def test_zstd_with_skippable_frames_and_a_long_window(tmp_path):
    settings = zstandard.ZstdCompressionParameters(window_log=31, hash_log=10, chain_log=10)
    stream = zstandard.ZstdCompressor(compression_params=settings).compressobj()
    data = b"\x50\x2a\x4d\x18\x02\0\0\0hi" + stream.compress(LINES) + stream.flush()
    assert read(save(tmp_path / "a.jsonl.zst", data)) == RECORDS


def test_gzip_headers_with_every_optional_field(tmp_path):
    header = b"\x1f\x8b\x08\x1e\0\0\0\0\0\3" + b"\4\0ab\0\0" + b"name\0" * 2
    member = header + zlib.crc32(header).to_bytes(4, "little")[:2] + gzip.compress(b"x")[10:]
    assert content(save(tmp_path / "a.txt.gz", member * 40_000)) == b"x" * 40_000


@codecs
def test_a_failing_disk_is_not_taken_for_damage(tmp_path, suffix, monkeypatch):
    class Failing(io.BytesIO):
        def read(self, size):
            if size > compression.MAGIC_BYTES:
                raise OSError(errno.EIO, "Input/output error")
            return super().read(size)

        def readinto(self, buffer):
            return self.read(len(buffer))

    path = save(tmp_path / f"a.txt.{suffix}", CODECS[suffix](LINES))
    monkeypatch.setattr(LocalPath, "open", lambda self: Failing(path.read_bytes()))
    with pytest.raises(OSError, match="Input/output"):
        content(path)


def test_expansion_is_limited(tmp_path, monkeypatch):
    monkeypatch.setattr(compression, "FREE_BYTES", 1_000_000)
    with pytest.raises(DataError, match=r"bomb.txt.zst expands to more than 1,000 times"):
        content(save(tmp_path / "bomb.txt.zst", CODECS["zst"](b"\n" * 20_000_000)))


@pytest.mark.parametrize(
    ("name", "start", "filler", "keys"),
    [
        ("a.jsonl", '{"a": "', "x", {}),
        ("a.json", '[{"a": "', "x", {}),
        ("a.csv", 'a,b\n1,2\n3,"', "x\n", {}),
        ("a.txt", "", "x\n", {}),
        ("a.txt", "", "x\n", {"by": "paragraph"}),
        ("a.txt", "", "x", {"by": "line"}),
    ],
)
def test_record_size_is_limited(tmp_path, monkeypatch, name, start, filler, keys):
    monkeypatch.setattr(base, "MAX_RECORD_BYTES", 500_000)
    path = save(tmp_path / f"{name}.gz", gzip.compress((start + filler * 4_000_000).encode(), 1))
    with pytest.raises(DataError, match=f"{name}.gz has .* more than 0.5 MB, which is the limit"):
        read(path, **keys)
