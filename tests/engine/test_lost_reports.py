"""An `append` dataset that has lost its `rejected.jsonl`, and its cache too."""

import os
import shutil

import pytest

import shardwright as sw
from shardwright.cli.verifying import verify
from shardwright.core.storage import locate
from support.building import manifest_of, quick_build, tree, write_jsonl


def fails_on_odd(record):
    if record["n"] % 2:
        raise ValueError(f"{record['url']} {os.environ['REASON']}")
    return record


def add(folder, numbers, into="raw"):
    write_jsonl(folder / into / f"{numbers[0]}.jsonl", [{"n": n, "url": f"page-{n}"} for n in numbers])


def build(folder, start_index=0, **keys):
    output = {"mode": "append", "format": "jsonl", "origins": True, "start_index": start_index}
    return quick_build(folder, steps=[{"map": {"function": fails_on_odd}}], on_bad_record="skip", output=output, **keys)


def lose_report(folder):
    (folder / "out" / "rejected.jsonl").unlink()
    shutil.rmtree(folder / "out.work")


@pytest.fixture
def appended(tmp_path, monkeypatch):
    monkeypatch.setenv("REASON", "timed out")
    for numbers in (range(3), range(3, 6)):
        add(tmp_path, numbers)
        build(tmp_path)
    return tmp_path


@pytest.mark.slow
def test_the_same_reasons_give_the_same_dataset(appended, capfd):
    whole = tree(appended / "out")
    lose_report(appended)
    assert tree(build(appended, repair=True)) == whole
    assert "new digest" not in capfd.readouterr().err


@pytest.mark.slow
def test_other_reasons_give_a_new_report_and_appends_go_on(appended, monkeypatch, capfd):
    out = appended / "out"
    before, report = manifest_of(out), (out / "rejected.jsonl").read_text()
    lose_report(appended)
    monkeypatch.setenv("REASON", "is down")
    add(appended, range(6, 8))
    with pytest.raises(sw.DataError, match=r"rejected\.jsonl is missing or damaged: build with --repair"):
        build(appended)

    result = build(appended, repair=True)
    assert "the dataset has a new digest" in capfd.readouterr().err
    assert ([row["n"] for row in sw.open(result)], result.rejected) == ([0, 2, 4, 6], 4)
    assert manifest_of(out)["chunks"][:2] == before["chunks"]
    assert (out / "rejected.jsonl").read_text().startswith(report.replace("timed out", "is down"))
    assert verify(locate(out), 1).startswith("ok")


@pytest.mark.slow
def test_a_report_is_not_made_from_only_some_of_the_appends(appended):
    add(appended, range(6, 8), "later")
    build(appended, start_index=10, inputs="later")
    lose_report(appended)
    before = tree(appended / "out")
    with pytest.raises(sw.DataError, match="the inputs given do not make it again: restore it from a copy"):
        build(appended, start_index=10, inputs="later", repair=True)
    assert tree(appended / "out") == before


@pytest.mark.slow
def test_a_new_report_does_not_quote_a_record_that_was_taken_back(appended):
    (appended / "list.txt").write_text("page-1")
    exclude = {"field": "url", "values": "list.txt"}
    build(appended, exclude=exclude)
    assert "page-1" not in (appended / "out" / "rejected.jsonl").read_text()
    lose_report(appended)
    with pytest.raises(sw.DataError, match="the inputs given do not make it again"):
        build(appended, exclude=exclude, repair=True)
    assert not (appended / "out" / "rejected.jsonl").exists()
