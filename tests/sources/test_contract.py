"""What every registered source promises. A new one needs only a line in `WRITERS`.

A plug-in brings its writer as the fixture `<name>_writer`, whose files give each text in the field `text`.
"""

import io
import json
import pickle
import shutil
import subprocess
import sys
import tarfile
import zipfile
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardwright import sources
from shardwright.core.errors import DataError, RecipeError
from shardwright.sources import SOURCES, BadRecord
from shardwright.sources.registry import source_for
from support import crawls
from support.inputs import discover, read, records_of, save, shrink

TEXTS = [f"récord {number} 漢字" + "." * (number % 7) for number in range(60)]


def table(texts):
    return pa.table({"txt": texts})


def arrow(path, texts):
    with pa.ipc.new_file(path, table(texts).schema) as writer:
        writer.write_table(table(texts), 7)


def tar(path, texts):
    with tarfile.open(path, "w") as archive:
        for number, text in enumerate(texts):
            member = tarfile.TarInfo(f"{number:03}.txt")
            member.size = len(text.encode())
            archive.addfile(member, io.BytesIO(text.encode()))


def zipped(path, texts):
    with zipfile.ZipFile(path, "w") as archive:
        for number, text in enumerate(texts):
            archive.writestr(f"{number:03}.txt", text)


def media(path, texts):
    for number, text in enumerate(texts):
        save(path.with_stem(str(number)), b"pixels")
        save(path.with_name(f"{number}.txt"), text)


def delimited(path, texts):
    save(path, "\n".join(["txt", *texts]))


WRITERS = {
    "jsonl": lambda path, texts: save(path, "".join(json.dumps({"txt": text}) + "\n" for text in texts)),
    "json": lambda path, texts: save(path, json.dumps([{"txt": text} for text in texts])),
    "text": lambda path, texts: save(path, "\n".join(texts)),
    "csv": delimited,
    "tsv": delimited,
    "parquet": lambda path, texts: pq.write_table(table(texts), path, row_group_size=7),
    "arrow": arrow,
    "media": media,
    "tar": tar,
    "warc": lambda path, texts: save(path, b"".join(map(crawls.response, texts))),
    "wet": lambda path, texts: save(path, b"".join(map(crawls.conversion, texts))),
    "zip": zipped,
}


class Sample:
    def __init__(self, name, folder, writer):
        self.source, self.folder, self.writer = SOURCES.get(name), folder, writer
        self.options = {"by": "line"} if name == "text" else {}
        folder.mkdir()
        self.write(TEXTS)
        self.field = {"text": "text", "wet": "text", "warc": "html"}.get(name, "txt" if name in WRITERS else "text")

    def write(self, texts):
        self.writer(self.folder / f"data{self.source.suffixes[0].upper()}", texts)

    def files(self, folder=None):
        return discover(folder or self.folder, **self.options).files

    def parts(self):
        return [(file, part) for file in self.files() for part in sources.scan(file).parts]


@pytest.fixture(params=sorted({SOURCES.get(name).name for name in SOURCES.names()}))
def sample(request, tmp_path, monkeypatch):
    shrink(monkeypatch)
    name = request.param
    return Sample(name, tmp_path / "raw", WRITERS.get(name) or request.getfixturevalue(f"{name}_writer"))


def test_it_is_found_by_its_name_and_by_each_of_its_suffixes(sample):
    assert SOURCES.get(sample.source.name) is sample.source
    assert {source_for(suffix) for suffix in sample.source.suffixes} == {sample.source}
    assert {type(file.source) for file in sample.files()} == {sample.source}


def test_format_names_it_for_a_folder_and_for_a_file(sample):
    for path in (sample.folder, sample.files()[0].location.url):
        assert {type(file.source) for file in discover(path, format=sample.source.name).files} == {sample.source}


def test_its_own_options_are_described_and_are_json(sample):
    own = sample.source.model_fields.keys() - sources.Source.model_fields.keys()
    assert [name for name in own if not sample.source.model_fields[name].description] == []
    source = sample.files()[0].source
    assert sample.source.model_validate(json.loads(source.model_dump_json(by_alias=True))) == source


def test_an_unknown_option_is_refused(sample):
    with pytest.raises(RecipeError, match=r"unknown key 'feilds'.*did you mean 'fields'"):
        discover(sample.folder, feilds=["txt"])


def test_parts_read_alone_in_any_order_in_another_process_give_the_records(sample):
    found = []
    for file, part in reversed(sample.parts()):
        stored = replace(part, where=json.loads(json.dumps(part.where)))
        records = records_of(sources.read(pickle.loads(pickle.dumps(file)), stored))
        assert part.rows in (None, len(records))
        found = records + found
    assert [record[sample.field] for record in found] == TEXTS


def test_only_the_last_part_may_leave_its_rows_unknown(sample):
    for file in sample.files():
        assert None not in [part.rows for part in sources.scan(file).parts[:-1]]


def test_a_scan_does_not_depend_on_where_the_file_is(sample, tmp_path):
    moved = shutil.copytree(sample.folder, tmp_path / "elsewhere")
    assert list(map(sources.scan, sample.files(moved))) == list(map(sources.scan, sample.files()))


def test_a_part_with_a_known_digest_has_the_same_records(sample):
    before = {part.digest: records_of(sources.read(file, part)) for file, part in sample.parts()}
    digests = [sources.scan(file).digest for file in sample.files()]
    sample.write([text.replace("récord 30", "récord 03") for text in TEXTS])
    assert [sources.scan(file).digest for file in sample.files()] != digests
    assert any(part.digest not in before for _, part in sample.parts())
    for file, part in sample.parts():
        assert part.digest not in before or records_of(sources.read(file, part)) == before[part.digest]


def test_fields_and_schema_apply(sample):
    records = read(sample.folder, fields=[sample.field], schema={sample.field: "bytes"}, **sample.options)
    assert records == [{sample.field: text.encode()} for text in TEXTS]


def test_reading_changes_no_input(sample):
    before = {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in sample.folder.iterdir()}
    read(sample.folder, **sample.options)
    assert {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in sample.folder.iterdir()} == before


@pytest.mark.slow
def test_damage_gives_records_or_an_error_with_the_name_and_never_a_crash(sample, monkeypatch):
    shrink(monkeypatch, run=400)  # still several runs and parts, for some 80 readings
    path = min(sample.folder.glob(f"*{sample.source.suffixes[0].upper()}"))
    whole = path.read_bytes()
    for at in range(0, len(whole), len(whole) // 40 + 1):
        for damaged in (whole[:at], whole[:at] + b'\xff"\0\x7f' + whole[at + 4 :]):
            path.write_bytes(damaged)
            try:
                records = read(path, **sample.options)
            except DataError as error:
                assert path.name in str(error)
            else:
                assert all(isinstance(record, dict | BadRecord) for record in records)


@pytest.mark.slow
def test_an_ordinary_file_loads_no_other_source_and_no_heavy_library(tmp_path):
    path = save(tmp_path / "a.jsonl", '{"a": 1}\n')
    script = f"""
import sys
from shardwright import sources
from shardwright.recipe.inputs import Input
(file,) = sources.discover(Input(path={str(path)!r}), ".").files
print(list(sources.read(file, sources.scan(file).parts[0])))
print([name for name in ("pandas", "pyarrow.parquet", "pyarrow.csv", "shardwright.sources.tar") if name in sys.modules])
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert result.stdout.splitlines() == ["[[{'a': 1}]]", "[]"]
