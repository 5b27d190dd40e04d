"""WebDataset: tars in which consecutive members with one key are a sample, and an index for wids."""

import json
import posixpath
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from importlib.metadata import version
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

import numpy as np
import orjson
import pyarrow as pa

from shardwright.core.batching import batched
from shardwright.core.errors import DataError, RecipeError
from shardwright.core.manifest import ChunkEntry
from shardwright.core.records import arrays, features, values, varying
from shardwright.core.storage import Location
from shardwright.core.storage.sink import Sink
from shardwright.formats.base import ChunkSpec, Encoded, Format, Shard, Stretch
from shardwright.formats.shared import blobs, cells, codecs, plain, samples, tars
from shardwright.formats.shared.cells import Cells
from shardwright.formats.shared.fields import refuse_no_fields
from shardwright.formats.shared.samples import KEY, Sample
from shardwright.formats.shared.shards import check_rows, merged, naming_damage
from shardwright.formats.webdataset import member_rules
from shardwright.formats.webdataset.keys import DEFAULT_TEMPLATE, Stems, check_template
from shardwright.formats.webdataset.member_rules import FieldPath, MemberRule, column_at, find_field

if TYPE_CHECKING:
    from shardwright.recipe.sections import Output

INDEX = "shardindex.json"
_GZIP_SUFFIXES = (".gz", ".tgz")
# Headers and padding take up to a kilobyte for each member, however small the records are.
_BLOCK_ROWS = 2048
_INDEX_CANDIDATES = 3


class WebDataset(Format):
    name = "webdataset"
    options = ("compression", "key", "key_template", "members")

    def __init__(self, output: "Output", largest_token: int | None = None) -> None:
        super().__init__(output, largest_token)
        named = "gzip" if (output.filename or "").endswith(_GZIP_SUFFIXES) else None
        self.codec = codecs.Codec.parse(output.compression or named, ["gzip"])
        if named and not self.codec:
            raise RecipeError("output.filename says gzip, and output.compression none")
        if output.members is not None:
            member_rules.check(output.members)
        if output.key_template is not None:
            if output.key is not None:
                raise RecipeError("output: give `key` or `key_template`, not both")
            check_template(output.key_template)
        naming = {"members": output.members, "key": output.key, "key_template": output.key_template}
        self._naming = {name: value for name, value in naming.items() if value is not None}

    @property
    def filename(self) -> str:
        # wids keeps a copy of each shard, even a local one, by name.
        return "shard-{index:05d}-{digest}.tar" + (".gz" if self.codec else "")

    @property
    def positional(self) -> bool:
        return self.output.key is None

    def encoders(self) -> dict[str, str]:
        versions = {"orjson": orjson.__version__, "deflate": version("deflate")}
        return versions | (self.codec.encoders() if self.codec else {})

    def stored_schema(self, schema: pa.Schema) -> pa.Schema:
        refuse_no_fields(schema, self.name)
        named = [each for each in (self.output.members or {}).values() if isinstance(each, str)]
        schema = pa.schema(features.media_typed(each) if each.name in named else each for each in schema)
        members, key = _layout(self._naming, schema)
        return pa.schema(_pruned(schema, {key, *(path for member in members for path in member.fields)}))

    def warnings(self, schema: pa.Schema) -> list[str]:
        return [] if self.output.members else plain.about_undeclared_media(self.name, schema)

    def write(self, sink: Sink, tables: Iterator[pa.Table], schema: pa.Schema, chunk: ChunkSpec) -> Encoded:
        template = self.output.key_template or DEFAULT_TEMPLATE
        pieces = chain(_tar(tables, *_layout(self._naming, schema), template, chunk), [tars.END])
        sink.writelines(self.codec.compress(pieces) if self.codec else pieces)
        return Encoded(self._naming | ({"compression": "gzip"} if self.codec else {}))

    def index(self, folders: Mapping[str, Sequence[ChunkEntry]], schema: pa.Schema) -> dict[str, bytes]:
        if self.codec:  # wids cannot read compressed tars
            return {}
        files = {}
        for folder, chunks in folders.items():
            listed = [
                {"url": posixpath.relpath(each.file, folder or "."), "nsamples": each.rows, "filesize": each.file_bytes}
                for each in chunks
            ]
            index = {"__kind__": "wids-shard-index-v1", "wids_version": 1, "shardlist": listed}
            files[posixpath.join(folder, INDEX)] = (json.dumps(index, indent=1) + "\n").encode()
        return files

    @classmethod
    def find(cls, folder: Location, names: Sequence[str]) -> list[Shard] | None:
        candidates = [name for name in names if name.endswith(".json")]
        # An index may have any name, so the few JSON files beside tars are looked at too.
        if INDEX in names or len(candidates) > _INDEX_CANDIDATES or not any(name.endswith(".tar") for name in names):
            candidates = [INDEX] if INDEX in names else []
        for name in candidates:
            if index := blobs.read_index(folder / name, "wids_version"):
                with naming_damage(folder / name, "wids index"):
                    if index.get("datasets") or index.get("base"):
                        raise DataError("it points to shards elsewhere: name the tars themselves as the input")
                    return [
                        Shard(blobs.listed_file(folder, each["url"]), int(each["nsamples"]))
                        for each in index["shardlist"]
                    ]
        return None

    @classmethod
    def loose_shards(cls, names: Iterable[str]) -> list[str]:
        return sorted(name for name in names if name.endswith((".tar", ".tar.gz", ".tgz")))

    @classmethod
    def divide(cls, shard: Shard, size: int) -> list[Stretch]:
        with _opened(shard, 0) as reader:
            whole, apart = samples.regrouped(samples.runs(samples.visible(reader.members())))
            if apart:
                raise DataError("the members of a sample lie apart: name the tars as the input, to have them regrouped")
        check_rows(shard, len(whole))
        if shard.details.get("compression"):
            return [Stretch(0, len(whole), sum(sample.size for sample in whole))]
        each = (
            Stretch(row, row + 1, one.size + tars.BLOCK, {"row": row, "offset": one.first.start})
            for row, one in enumerate(whole)
        )
        return merged(each, size)

    @classmethod
    def read(cls, shard: Shard, start: int = 0, stop: int | None = None) -> Iterator[pa.Table]:
        row, offset = shard.details.get("row", 0), shard.details.get("offset", 0)
        seeks = not shard.details.get("compression")
        if seeks and start > row and (stat := shard.location.stat()):
            starts = _sample_starts(shard.location, stat.stamp)
            row, offset = (start, starts[start]) if start < len(starts) else (row, offset)
        with _opened(shard, offset) as reader:
            found = samples.runs(samples.visible(reader.members()), None if seeks else reader.data)
            row += sum(1 for _ in islice(found, max(start - row, 0)))
            for block in _blocks(islice(found, None if stop is None else max(stop - row, 0))):
                if seeks:
                    for sample in block:
                        sample.data = {suffix: reader.data(member) for suffix, member in sample.members.items()}
                row += len(block)
                yield _table(block, shard)
            if stop is None or row < stop or row == shard.rows:
                check_rows(shard, row + sum(1 for _ in found))


def _layout(naming: Mapping[str, Any], schema: pa.Schema) -> tuple[list[MemberRule], FieldPath]:
    """The members, and the field that holds the key; `()` if samples are numbered."""
    members, key = naming.get("members"), naming.get("key")
    if "key_template" in naming or (key is None and KEY not in schema.names):
        return member_rules.plan(members, schema, ()), ()
    path, arrow_type = find_field(schema, key or KEY, "output.key")
    if not (plain.is_text(arrow_type) or pa.types.is_integer(arrow_type)):
        raise plain.refusal("webdataset", key or KEY, arrow_type, " as a key")
    return member_rules.plan(members, schema, path), path


def _pruned(fields: Iterable[pa.Field], kept: set[FieldPath]) -> Iterator[pa.Field]:
    for field in fields:
        if (field.name,) in kept:
            yield field
        elif inner := {path[1:] for path in kept if path[:1] == (field.name,)}:
            narrow = pa.struct(_pruned(field.type, inner))
            yield field if narrow == field.type else pa.field(field.name, narrow)


def _tar(
    tables: Iterable[pa.Table], members: list[MemberRule], key: FieldPath, template: str, chunk: ChunkSpec
) -> Iterator[Any]:
    stems, row = Stems(max(member.name_bytes for member in members)), 0
    for table in tables:
        step = min(max(cells.BLOCK_BYTES * len(table) // max(table.nbytes, 1), 1), _BLOCK_ROWS)
        for start in range(0, len(table), step):
            block, columns = table.slice(start, step), []
            if key:
                plain.refuse_nulls("a key of webdataset", ".".join(key), column_at(block, key))
                keys = list(map(str, column_at(block, key).to_pylist()))
                names = list(map(stems.of_key, keys))
                # A key that its name does not spell goes with the sample as a comment, and reads back from there.
                notes = [
                    b"" if name == each.encode() else tars.comment(each) for name, each in zip(names, keys, strict=True)
                ]
                columns.append(cells.of_values(notes))
            else:
                names = stems.numbered(template, chunk.split, chunk.index, range(row, row + len(block)))
            row += len(block)
            yield from cells.row_bytes([*columns, *_member_cells(block, members, names)])


def _member_cells(table: pa.Table, members: list[MemberRule], names: list[bytes]) -> list[Cells]:
    columns, stems, written = [], np.array(names), np.zeros(len(table), np.bool_)
    for member, (name, parts, present) in ((rule, each) for rule in members for each in rule.encode(table)):
        sizes = cells.total_sizes(parts)
        if sizes.max() > tars.MAX_MEMBER_BYTES:
            raise DataError(f"the member {member.name} takes {sizes.max():,} bytes, and tar allows under 8 GiB")
        headers = tars.headers(np.strings.add(stems, np.strings.add(b".", name)), sizes)
        columns += [cells.only(each, present) for each in (headers, *parts, tars.padding(sizes))]
        written |= present
    if not written.all():
        fields = ", ".join(repr(".".join(path)) for member in members for path in member.fields)
        raise DataError(f"a record is null in every field ({fields}), and a sample needs a member: filter it out")
    return columns


@contextmanager
def _opened(shard: Shard, offset: int) -> Iterator[tars.TarReader]:
    with naming_damage(shard.location, "WebDataset"), shard.location.open() as stream:
        compression = shard.details.get("compression")
        yield tars.TarReader(codecs.decompressing(stream, compression) if compression else stream, offset)


@lru_cache(256)
def _sample_starts(file: Location, stamp: str) -> Sequence[int]:
    """A tar has no table of offsets, so one is kept for readers that ask for row after row at random."""
    with _opened(Shard(file), 0) as reader:
        return array("q", (sample.first.start for sample in samples.runs(samples.visible(reader.members()))))


def _blocks(found: Iterable[Sample]) -> Iterator[list[Sample]]:
    return batched(found, lambda sample: sample.size + tars.BLOCK, cells.BLOCK_BYTES)


def _table(block: list[Sample], shard: Shard) -> pa.Table:
    if shard.schema is None:
        decoders = samples.decoders(shard.allow_pickle)
        return varying.to_table([samples.record(sample, decoders) for sample in block])
    members, key = _layout(shard.details, shard.schema)
    suffixes = {suffix for sample in block for suffix in sample.data}
    if strays := [suffix for suffix in suffixes if not any(member.is_named(suffix) for member in members)]:
        raise ValueError(f"it has a member {min(strays)!r} that its manifest does not")
    columns: dict[FieldPath, pa.Array] = {}
    if key:
        keys = [sample.key if sample.first.comment is None else sample.first.comment for sample in block]
        columns[key] = values.to_array(keys, KEY)  # `as_stored` makes integers of them again
    for member in members:
        columns |= member.decode([sample.data for sample in block])

    def assembled(field: pa.Field, path: FieldPath) -> pa.Array:
        if path in columns:
            return columns[path]
        children = [assembled(child, (*path, child.name)) for child in field.type]
        return arrays.struct_array(children, field.type.names, np.zeros(len(block), np.bool_))

    table = pa.Table.from_arrays([assembled(field, (field.name,)) for field in shard.schema], shard.schema.names)
    return blobs.as_stored(table, shard)
