"""`exclude` in mode `append`."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import shardwright as sw
from shardwright.cli.verifying import verify
from shardwright.core.storage import locate
from shardwright.engine.build import open_build
from shardwright.engine.gc import collect
from shardwright.engine.inputs import raw_inputs
from shardwright.engine.publish.taking_back import take_back
from shardwright.formats import FORMATS
from support.building import manifest_of, quick_build, quick_recipe, tree, write_jsonl
from support.tracing import said, traced


def page(n):
    """Each token tells its page."""
    return {"url": f"https://page.example/{n:02d}", "input_ids": [1000 + n] * (2 + n % 3)}


def add(folder, numbers, into="raw"):
    write_jsonl(folder / into / f"{numbers[0]:02d}.jsonl", map(page, numbers))


def keys(folder, listed, output=(), **others):
    if listed is not None:
        (folder / "list.txt").write_text("\n".join(page(n)["url"] for n in listed))
        others["exclude"] = {"field": "url", "values": "list.txt"}
    return {"chunk": {"rows": 3}, "output": {"mode": "append", "format": "jsonl", **dict(output)}} | others


def build(folder, listed, **others):
    return quick_build(folder, **keys(folder, listed, **others))


def tokens(result, split="train"):
    return [int(token) for row in sw.open(result, split=split) for token in row["input_ids"]]


def pages(result):
    return [row["input_ids"][0] - 1000 for row in sw.open(result)]


def chunks(result):
    return [(chunk["file"], chunk["sha256"]) for chunk in manifest_of(result)["chunks"]]


def gc(folder):
    return "\n".join(collect(locate(folder / "out"), 1, False))


def holding(folder, n):
    found = (name for name, data in tree(folder).items() if page(n)["url"].encode() in data)
    return [name for name in found if name.startswith("out")]


def assert_origins_are_right(result, rows_of_files):
    for place, token in enumerate(tokens(result)):
        for origin in traced(result.path, "--token", place):
            assert rows_of_files(origin) == token - 1000


def number_of(origin):
    return int(origin["file"][:2]) + origin["row"] - 1


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS.builtin)
def test_only_the_chunks_that_held_the_record_are_written_again(tmp_path, name):
    options = {"output": {"format": name}, "shuffle": True}
    for first in (0, 8):
        add(tmp_path, range(first, first + 8))
        before = build(tmp_path, None, **options)
    old_chunks, old_tokens = chunks(before), tokens(before)

    result = build(tmp_path, [5], **options)
    assert tokens(result) == [token for token in old_tokens if token != 1005]
    assert (result.rows, result.chunks_built, result.pieces_built) == (15, 1, 0)
    assert sum(old != new for old, new in zip(old_chunks, chunks(result), strict=True)) == 1
    assert verify(locate(result.path), 1).startswith("ok")
    assert tree(result).keys() == {
        "manifest.json",
        *(each["file"] for key in ("chunks", "files") for each in manifest_of(result)[key]),
    }
    assert "may hold" not in gc(tmp_path) and holding(tmp_path, 5) == []
    removed = dict(set(old_chunks) - set(chunks(result))).values()
    assert not {path.name for path in tmp_path.glob("out.work/chunks/*")} & set(removed)
    assert build(tmp_path, [5], **options).digest == result.digest


@pytest.mark.parametrize("name", ["litdata", "hf", "webdataset"])
def test_a_formats_own_reader_opens_the_result(tmp_path, name):
    add(tmp_path, range(9))
    for listed in ([], [0, 1, 2, 4]):
        path = build(tmp_path, listed, output={"format": name}).path
    if name == "litdata":
        rows = pytest.importorskip("litdata").StreamingDataset(path)
    elif name == "hf":
        rows = pytest.importorskip("datasets").load_from_disk(path)
    else:
        tars = sorted(map(str, (tmp_path / "out").glob("*.tar")))
        rows = (
            each["json"] for each in pytest.importorskip("webdataset").WebDataset(tars, shardshuffle=False).decode()
        )
    assert list(rows) == list(map(page, [3, 5, 6, 7, 8]))


def test_an_emptied_chunk_goes_and_later_appends_number_on(tmp_path):
    add(tmp_path, range(9))
    build(tmp_path, [])
    add(tmp_path, range(9, 13))
    build(tmp_path, [3, 4, 5, 10])
    build(tmp_path, [3, 4, 5, 10, 9, 11, 12, 7])
    add(tmp_path, range(13, 15))
    result = build(tmp_path, [])
    assert pages(result) == [0, 1, 2, 6, 8, 13, 14]
    assert [name[-7] for name, _ in chunks(result)] == ["0", "2", "4"]
    assert_origins_are_right(result, number_of)
    assert [traced(result.path, "--file", "09.jsonl", "--record", n)[0]["reason"] for n in (1, 2)] == [
        "taken back",
        "excluded",
    ]
    assert "took 7 records back" in sw.card(result) and "took 7 records back" in said("inspect", result.path)


@pytest.mark.parametrize("listed", [[2], [5], [0, 7], [3, 4]], ids=str)
@pytest.mark.parametrize("pack", [None, {"length": 4, "strategy": "best_fit", "pad_id": 0}], ids=["plain", "packed"])
def test_a_token_stream_loses_whole_rows_wherever_its_chunks_end(tmp_path, pack, listed):
    options = {"output": {"format": "npy"}, "chunk": {"tokens": 3}, "pack": pack}
    add(tmp_path, range(8))
    before = tokens(build(tmp_path, [], **options))
    length = pack["length"] if pack else 1
    rows = [before[start : start + length] for start in range(0, len(before), length)]
    kept = [row for row in rows if not {token - 1000 for token in row} & set(listed)]
    result = build(tmp_path, listed, **options)
    assert tokens(result) == [token for row in kept for token in row]
    assert result.rows == (len(kept) if pack else 8 - len(listed))
    assert_origins_are_right(result, number_of)


def test_a_batch_goes_whole_but_not_for_a_record_that_never_was_in_it(tmp_path):
    steps = [{"map": {"function": lambda rows: rows, "batch": "dict", "batch_size": 3}}]
    add(tmp_path, range(10))
    build(tmp_path, [1], steps=steps)
    result = build(tmp_path, [1, 5], steps=steps)
    assert pages(result) == [0, 2, 3, 7, 8, 9]
    assert "shared a row or a batch" in traced(result.path, "--file", "00.jsonl", "--record", 5)[0]["reason"]


def test_older_loader_states_are_refused(tmp_path):
    add(tmp_path, range(9))
    path = build(tmp_path, [], output={"format": "npy"}).path
    makers = [
        lambda: sw.TokenLoader(path, 1, 2),
        lambda: sw.MixedLoader({"a": path}, {"a": 1}, batch_size=1, seq_len=2),
        lambda: sw.RowSampler(sw.open(path), 1),
    ]
    states = [make().state_dict() for make in makers]
    build(tmp_path, [4], output={"format": "npy"})
    for make, state in zip(makers, states, strict=True):
        with pytest.raises(sw.DataError, match="out of which `exclude` has taken 1 record"):
            make().load_state_dict(state)


@pytest.mark.slow
def test_a_rejected_records_reason_goes_too(tmp_path):
    def refuse(record):
        if record["input_ids"][0] in (1002, 1003):
            raise ValueError(record["url"])
        return record

    options = {"steps": [{"map": {"function": refuse}}], "on_bad_record": "skip", "dedup": {"field": "url"}}
    add(tmp_path, range(6))
    build(tmp_path, None, **options)
    assert "out/rejected.jsonl" in holding(tmp_path, 2)
    build(tmp_path, [2], **options)
    gc(tmp_path)
    assert holding(tmp_path, 2) == [] and "out/rejected.jsonl" in holding(tmp_path, 3)


def test_another_series_is_named_until_it_is_built_with_the_list(tmp_path, capsys):
    later = {"inputs": "later", "output": {"start_index": 10}}
    add(tmp_path, range(4))
    build(tmp_path, [])
    add(tmp_path, range(4, 8), into="later")
    build(tmp_path, [], **later)
    assert pages(build(tmp_path, [1, 5], **later)) == [0, 1, 2, 3, 4, 6, 7]
    assert "takes nothing back from the appends of 00.jsonl" in capsys.readouterr().err
    assert "may hold" in gc(tmp_path)
    assert pages(build(tmp_path, [1, 5])) == [0, 2, 3, 4, 6, 7]
    assert "may hold" not in gc(tmp_path) and holding(tmp_path, 1) == holding(tmp_path, 5) == []


def test_what_mode_replace_wrote_with_a_list_takes_a_longer_one(tmp_path):
    add(tmp_path, range(6))
    build(tmp_path, [1], output={"mode": "replace", "origins": True})
    assert pages(build(tmp_path, [1, 4])) == [0, 2, 3, 5]


def test_a_repair_mends_the_other_chunks_of_the_append(tmp_path):
    add(tmp_path, range(10))
    for listed in ([0], [0, 2]):
        whole = tree(build(tmp_path, listed))
    gc(tmp_path)
    (tmp_path / "out/train/shard-00002.jsonl").write_text("damaged")
    assert tree(build(tmp_path, [0, 2], repair=True)) == whole
    gc(tmp_path)
    assert holding(tmp_path, 2) == []


def test_a_damaged_chunk_is_not_passed_off_as_a_good_one(tmp_path):
    add(tmp_path, range(6))
    build(tmp_path, [])
    shard = tmp_path / "out/train/shard-00000.jsonl"
    shard.write_text(shard.read_text().replace("1000", "1009"))
    with pytest.raises(sw.DataError, match="fails its checksum"):
        build(tmp_path, [1])


def test_of_two_rivals_the_second_is_refused(tmp_path):
    for first in (0, 3):
        add(tmp_path, range(first, first + 3))
        build(tmp_path, [])
    with ThreadPoolExecutor(1) as threads, open_build(quick_recipe(tmp_path, threads, **keys(tmp_path, [4]))) as slow:
        snapshot = raw_inputs(slow)
        result = build(tmp_path, [1])
        with pytest.raises(sw.BuildError, match="in the meantime"):
            take_back(slow, snapshot)
    assert pages(result) == [0, 2, 3, 4, 5]


def test_a_plan_does_not_call_a_new_list_up_to_date(tmp_path):
    add(tmp_path, range(6))
    build(tmp_path, [])
    with ThreadPoolExecutor(1) as threads:
        assert "will be written again" in str(sw.plan(quick_recipe(tmp_path, threads, **keys(tmp_path, [1]))))


def test_records_that_were_shots_cannot_be_taken_back(tmp_path):
    write_jsonl(tmp_path / "raw" / "a.jsonl", [page(n) | {"context": "a", "continuation": "b"} for n in range(4)])
    steps = [{"few_shot": {"task": "language_modeling", "shots": 1}}]
    build(tmp_path, [], steps=steps)
    with pytest.raises(sw.RecipeError, match="build into a new output path"):
        build(tmp_path, [1], steps=steps)


@pytest.mark.slow
def test_on_s3(tmp_path, bucket):
    output = {"path": f"{bucket}/out"}
    add(tmp_path, range(9))
    build(tmp_path, None, output=output)
    result = build(tmp_path, [0, 1, 2, 4], output=output)
    assert pages(result) == [3, 5, 6, 7, 8] and verify(locate(result.path), 1).startswith("ok")
    collect(locate(result.path), 1, False)
    stored = [(locate(bucket) / name).read() for name in locate(bucket).walk()]
    assert [any(page(n)["url"].encode() in data for data in stored) for n in (0, 4, 5)] == [False, False, True]
