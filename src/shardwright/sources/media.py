"""Images, sounds and videos: a record for each, with the sidecar files that share its name."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from shardwright.core import digests
from shardwright.core.errors import DataError
from shardwright.core.storage import locate, names
from shardwright.sources import base
from shardwright.sources.base import BadRecord, Block, InputFile, Part, Scan
from shardwright.sources.shared import json_records, lines


class Media(lines.TextSource):
    """`a/1.jpg`, `a/1.txt` and `a/1.json` make `{"__key__": "a/1", "jpg": bytes, "json": ..., "txt": str}`."""

    name = "media"
    suffixes = names.MEDIA_SUFFIXES

    def claim(self, listed: Sequence[str]) -> dict[str, list[str]]:
        plain = [name for name in listed if not names.compression(name)]
        samples: dict[str, dict[str, str]] = {}
        owners: dict[str, dict[str, str]] = {}
        for name in plain:
            if names.suffix(name) in self.suffixes:
                owners[name] = owners[names.stem(name)] = samples.setdefault(names.stem(name), {})
                _add(owners[name], name)
        for name in plain:
            if names.suffix(name) in names.SIDECAR_SUFFIXES and names.stem(name) in owners:  # 1.txt or 1.jpg.txt
                _add(owners[names.stem(name)], name)
        return {first: others for first, *others in map(dict.values, samples.values())}

    def scan(self, file: InputFile) -> Scan:
        members = _members(file)
        for member in members.values():
            base.check_field_size(member.stat.size, member.name)
        contents = {field: digests.of_stream(member.location.blocks()) for field, member in members.items()}
        digest = digests.of_json(contents)
        size = sum(member.stat.size for member in members.values())
        return Scan(digest, [Part(digests.of_json(digest, file.name), size, 1)])

    def read(self, file: InputFile, part: Part) -> Iterator[Block]:
        record: dict[str, Any] = {"__key__": names.stem(file.name)}
        for field, member in _members(file).items():
            if self.fields and field not in self.fields:
                continue
            record[field] = value = self._value(field, member)
            if isinstance(value, BadRecord):
                yield BadRecord(f"{member.name}: {value.reason}")
                return
        yield [record]

    def _value(self, field: str, member: InputFile) -> Any:
        if f".{field}" not in names.SIDECAR_SUFFIXES:
            return member.location.read() or BadRecord("the file is empty")
        text = self.whole_text(member)
        if isinstance(text, BadRecord) or field not in ("json", "cls"):
            return text
        if field == "json":
            return json_records.parse_value(text.encode())
        try:
            return int(text)
        except ValueError:
            return BadRecord("the file holds no class number")


def _add(sample: dict[str, str], name: str) -> None:
    if (other := sample.setdefault(names.suffix(name), name)) != name:
        raise DataError(f"{other} and {name} would fill the same field of one record: rename one")


def _members(file: InputFile) -> dict[str, InputFile]:
    """The files of one record by field, in the fields' alphabetical order."""
    folder = file.name[: file.name.rfind("/") + 1]
    members = [file] + [
        replace(file, name=folder + locate(url).name, location=locate(url), stat=stat)
        for url, stat in file.companions.items()
    ]
    return dict(sorted((names.suffix(member.name)[1:] or "bytes", member) for member in members))
