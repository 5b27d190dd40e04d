"""What release 1.1 added to stored datasets and states."""

import json
from itertools import islice
from pathlib import Path

import pytest

import shardwright as sw
from shardwright.cli.verifying import verify
from shardwright.core.storage import locate
from support.building import quick_build, shardwright, write_jsonl
from support.stored import unpack
from support.stored_additions import MEDIA_FORMATS, corpus_keys, described, mixed_loader, mixed_sampler, page


@pytest.fixture
def stored(tmp_path):
    return unpack(Path(__file__).with_name("additions-1.1.tar.xz"), tmp_path)


def expected(stored):
    return json.loads((stored / "expected.json").read_text())


def sources(path):
    rows = sw.open(path)
    return [(each["file"], each["row"]) for n in range(len(rows)) for each in rows.origin(n)]


def test_stored_origins_lead_both_ways(stored):
    assert verify(locate(stored / "web"), 1).startswith("ok")
    assert sources(stored / "web") == [("a.jsonl", 1), ("a.jsonl", 2), ("a.jsonl", 5), ("b.jsonl", 1)]
    assert "row 2 stayed" in shardwright("trace", stored / "web", "--file", "a.jsonl", "--record", 3).stdout


def test_an_append_still_knows_the_stored_keys_and_signatures_and_takes_records_back(stored):
    new = [page(0, 59) | {"url": "near copy"}, page(7) | {"url": "u4"}, page(8)]
    write_jsonl(stored / "raw" / "c.jsonl", new)
    (stored / "takedowns.txt").write_text("u2\nu1\n")
    quick_build(stored, **corpus_keys())
    assert sources(stored / "web") == [("a.jsonl", 1), ("a.jsonl", 5), ("b.jsonl", 1), ("c.jsonl", 3)]


@pytest.mark.parametrize("name", MEDIA_FORMATS)
def test_stored_media_open(stored, name):
    assert list(map(described, sw.open(stored / f"media-{name}"))) == expected(stored)["media"]


def test_the_states_of_mixes_resume_on_a_tagged_version(stored):
    loader, sampler = mixed_loader(stored), mixed_sampler()
    loader.load_state_dict(expected(stored)["mixed"]["state"])
    assert [loader.next_batch()[0].tolist() for _ in range(3)] == expected(stored)["mixed"]["next"]
    sampler.load_state_dict(expected(stored)["sampler"]["state"])
    assert list(islice(sampler, 3)) == expected(stored)["sampler"]["next"]
