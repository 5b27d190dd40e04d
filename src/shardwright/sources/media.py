"""Images, sounds and videos: a record for each, with the sidecar files that share its name."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal

from pydantic import Field

from shardwright.core import digests
from shardwright.core.errors import DataError
from shardwright.core.records import media
from shardwright.core.storage import locate, names
from shardwright.sources import base
from shardwright.sources.base import BadRecord, Block, InputFile, Part, Scan
from shardwright.sources.shared import json_records, lines


class Media(lines.TextSource):
    """`a/1.jpg`, `a/1.txt` and `a/1.json` make `{"__key__": "a/1", "jpg": bytes, "json": ..., "txt": str}`."""

    name = "media"
    suffixes = names.MEDIA_SUFFIXES

    fields_by: Literal["suffix", "kind"] = Field(
        "suffix", description="With `kind`, files of any suffix fill the fields `image`, `audio` and `video`."
    )
    label_field: str | None = Field(None, min_length=1, description="A field for the name of each file's top folder.")

    def claim(self, listed: Sequence[str]) -> dict[str, list[str]]:
        plain = [name for name in listed if not names.compression(name)]
        by_stem: dict[str, list[str]] = {}
        for name in plain:
            if names.suffix(name) in self.suffixes:
                by_stem.setdefault(names.stem(name), []).append(name)
        samples: list[dict[str, str]] = []
        owners: dict[str, list[dict[str, str]]] = {}
        for stem, files in by_stem.items():
            # `1.jpg` and `1.png` cannot both be one record's `image`, so each is a record.
            apart = self.fields_by == "kind" and len(set(map(self._field, files))) < len(files)
            for group in [[name] for name in files] if apart else [files]:
                sample: dict[str, str] = {}
                samples.append(sample)
                owners.setdefault(stem, []).append(sample)
                for name in group:
                    owners[name] = [sample]
                    _add(sample, name)
        for name in plain:
            if names.suffix(name) in names.SIDECAR_SUFFIXES:
                for sample in owners.get(names.stem(name), ()):  # 1.txt or 1.jpg.txt
                    _add(sample, name)
        return {first: others for first, *others in map(dict.values, samples)}

    def scan(self, file: InputFile) -> Scan:
        members = self._members(file)
        for member in members.values():
            base.check_field_size(member.stat.size, member.name)
        contents = {field: digests.of_stream(member.location.blocks()) for field, member in members.items()}
        digest = digests.of_json(contents)
        size = sum(member.stat.size for member in members.values())
        return Scan(digest, [Part(digests.of_json(digest, file.name), size, 1)])

    def read(self, file: InputFile, part: Part) -> Iterator[Block]:
        record: dict[str, Any] = {"__key__": names.stem(file.name)}
        for field, member in self._members(file).items():
            if self.fields and field not in self.fields:
                continue
            record[field] = value = self._value(field, member)
            if isinstance(value, BadRecord):
                # A media class names the file in its own error.
                yield value if self._is_media(field) else BadRecord(f"{member.name}: {value.reason}")
                return
        yield [record | {self.label_field: class_folder(file.name)} if self.label_field else record]

    def _field(self, name: str) -> str:
        suffix = names.suffix(name)
        return (self.fields_by == "kind" and names.MEDIA_FAMILIES.get(suffix)) or suffix[1:] or "bytes"

    def _members(self, file: InputFile) -> dict[str, InputFile]:
        """The files of one record by field, in the fields' alphabetical order."""
        folder = file.name[: file.name.rfind("/") + 1]
        members = [file] + [
            replace(file, name=folder + (name := locate(url).name), location=file.location.with_name(name), stat=stat)
            for url, stat in file.companions.items()
        ]
        return dict(sorted((self._field(member.name), member) for member in members))

    def _is_media(self, field: str) -> bool:
        return self.fields_by == "kind" and field in media.CLASSES

    def _value(self, field: str, member: InputFile) -> Any:
        if self._is_media(field):
            try:
                return media.CLASSES[field](member.name, member.location.read())
            except ValueError as error:
                return BadRecord(str(error))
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


def class_folder(name: str) -> str | None:
    """The first folder in a file's name."""
    return name.partition("/")[0] if "/" in name else None
