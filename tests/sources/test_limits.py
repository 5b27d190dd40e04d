"""Small files that hold too much are refused by name, under a cap on memory and time."""

import gzip
import json
import subprocess
import sys
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardwright.core.errors import DataError
from shardwright.sources.shared.json_nesting import Nesting
from support.inputs import read, save

MB = 1 << 20
READ_UNDER_A_CAP = """
import resource, sys
from support.inputs import read
held = int(open("/proc/self/statm").read().split()[5]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_DATA, (held + (600 << 20),) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
print(read(sys.argv[1]))
"""


def outcome(path, pytestconfig):
    command = [sys.executable, "-c", READ_UNDER_A_CAP, path]
    done = subprocess.run(command, capture_output=True, text=True, cwd=pytestconfig.rootpath / "tests")
    return done.stdout + done.stderr


def repeated(start, filler, megabytes):
    return gzip.compress(start) + gzip.compress(filler * (MB // len(filler))) * megabytes


@pytest.mark.slow
@pytest.mark.parametrize(("start", "filler"), [(b'{"data": [', b'{"a": [1, "}"]},'), (b'[{"a": "', b'xxx\\"')])
def test_an_oversized_json_value(tmp_path, pytestconfig, start, filler):
    path = save(tmp_path / "a.json.gz", repeated(start, filler, 600))
    assert "a.json.gz has a JSON value of more than 256 MB" in outcome(path, pytestconfig)


@pytest.mark.slow
def test_an_oversized_text_in_a_zip(tmp_path, pytestconfig):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as packed:
        packed.writestr("a.txt", b"x" * 256_000_001)
    assert "the limit for one text is 256,000,000" in outcome(tmp_path / "a.zip", pytestconfig)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("suffix", "keys"), [("jsonl", {}), ("json", {}), ("csv", {}), ("txt", {}), ("txt", {"by": "line"})]
)
def test_three_gigabytes_of_newlines(tmp_path, suffix, keys):
    path = save(tmp_path / f"a.{suffix}.gz", repeated(b"", b"\n", 3000))
    with pytest.raises(DataError, match=f"a.{suffix}.gz has more than 10 MB of blank lines"):
        read(path, **keys)


TEXTS = st.text('a"\\[]{}', max_size=4)
VALUES = st.recursive(
    TEXTS, lambda inner: st.lists(inner | st.integers()) | st.dictionaries(TEXTS, inner), max_leaves=8
)


@pytest.mark.slow
@given(VALUES, st.integers(1, 9))
def test_a_json_value_ends_in_the_piece_with_its_last_byte(value, size):
    text, nesting = json.dumps(value).encode(), Nesting()
    *earlier, last = (text[start : start + size] for start in range(0, len(text), size))
    assert not any(map(nesting.ends_in, earlier))
    assert nesting.ends_in(last + b', ["')
