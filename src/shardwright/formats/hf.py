"""What Hugging Face's `save_to_disk` writes: Arrow streams, listed in `state.json`."""

import json
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import orjson
import pyarrow as pa

from shardwright.core import digests
from shardwright.core.errors import DataError
from shardwright.core.manifest import ChunkEntry
from shardwright.core.records import features
from shardwright.core.storage import Location
from shardwright.core.storage.sink import Sink
from shardwright.formats.base import ChunkSpec, Encoded, Format, Shard, Stretch
from shardwright.formats.shared import fields, naming, nested
from shardwright.formats.shared.dataset_dict import DATASET_DICT, saved_splits
from shardwright.formats.shared.shards import check_rows, merged, naming_damage, opened, overlap

_STATE, _INFO = "state.json", "dataset_info.json"


class HuggingFace(Format):
    name = "hf"
    batch_bytes = 4 << 20

    @property
    def filename(self) -> str:
        return "data-{index:05d}.arrow"

    def encoders(self) -> dict[str, str]:
        return {"pyarrow": pa.__version__}

    def stored_schema(self, schema: pa.Schema) -> pa.Schema:
        fields.refuse_no_fields(schema, self.name)
        features.describe(schema)
        return schema

    def write(self, sink: Sink, tables: Iterator[pa.Table], schema: pa.Schema, chunk: ChunkSpec) -> Encoded:
        ranks: nested.Ranks = {}
        schema, nested_tables = nested.nest_all(tables, schema, ranks)
        stored = features.annotated(schema)
        # Spelt out, because pyarrow would take these from the environment.
        options = pa.ipc.IpcWriteOptions(metadata_version=pa.ipc.MetadataVersion.V5, use_legacy_format=False)
        with pa.ipc.new_stream(sink, stored, options=options) as writer:
            for table, shapes in nested_tables:
                (batch,) = features.in_types_of(stored, table).to_batches()
                writer.write_batch(batch, {nested.SHAPES: orjson.dumps(shapes)} if shapes else None)
        return Encoded({"ranks": ranks} if ranks else {})

    def index(self, folders: Mapping[str, Sequence[ChunkEntry]], schema: pa.Schema) -> dict[str, bytes]:
        files: dict[str, Any] = {} if "" in folders else {DATASET_DICT: {"splits": list(folders)}}
        for folder, chunks in folders.items():
            files[posixpath.join(folder, _STATE)] = _state(folder, chunks)
            stored = nested.nested_schema(schema, nested.ranks_in(chunks))
            files[posixpath.join(folder, _INFO)] = {"features": features.describe(stored)}
        return {name: (json.dumps(keys, indent=2) + "\n").encode() for name, keys in files.items()}

    @classmethod
    def find(cls, folder: Location, names: Sequence[str]) -> list[Shard] | None:
        if _STATE not in names or not (_INFO in names or any(name.endswith(".arrow") for name in names)):
            return None
        try:
            files = [each["filename"] for each in json.loads((folder / _STATE).read())["_data_files"]]
            if not all(map(naming.stays_inside, files)):
                raise DataError(f"{folder / _STATE} lists a file outside its folder")
        except (json.JSONDecodeError, UnicodeError, KeyError, TypeError, AttributeError):
            raise DataError(f"{folder / _STATE} is damaged: it holds no list of data files") from None
        with naming_damage(folder / _INFO, "dataset description"):
            info = json.loads((folder / _INFO).read())
        declared = info.get("features") if isinstance(info, dict) else None
        details = {"features": declared} if isinstance(declared, dict) else {}
        return [Shard(folder / name, details=details) for name in files]

    @classmethod
    def replaceable(cls, folder: Location) -> tuple[list[str], list[str]]:
        indexes, shards, places = [], [], {"": folder}
        if (folder / DATASET_DICT).is_file():
            indexes.append(DATASET_DICT)
            places |= {f"{split}/": folder / split for split in saved_splits(folder)}
        for prefix, place in places.items():
            if (found := cls.find(place, place.children())) is not None:
                indexes += [prefix + _STATE, prefix + _INFO]
                shards += [shard.location.url.removeprefix(f"{folder.url}/") for shard in found]
        return indexes, shards

    @classmethod
    def divide(cls, shard: Shard, size: int) -> list[Stretch]:
        return merged((stretch for stretch, _, _ in _batches(shard)), size)

    @classmethod
    def read(cls, shard: Shard, start: int = 0, stop: int | None = None) -> Iterator[pa.Table]:
        schema = shard.schema
        for stretch, batch, metadata in _batches(shard):
            if wanted := overlap(stretch.start, batch.num_rows, start, stop):
                with naming_damage(shard.location, "Arrow"):
                    batch.validate(full=True)  # Arrow's kernels trust offsets blindly
                    table = pa.Table.from_batches([batch])
                    if schema is None:
                        schema = features.with_features(table.schema, shard.details.get("features"))
                    elif shard.schema is not None:
                        table = features.with_features(table)
                        if nested.paths(schema):
                            table = nested.unnest(
                                table, schema, orjson.loads(metadata[nested.SHAPES]) if metadata else {}
                            )
                    table = features.recast(table[wanted], schema)
                yield table
            if stop is not None and stretch.stop >= stop:
                return


def _state(folder: str, chunks: Sequence[ChunkEntry]) -> dict[str, Any]:
    return {
        "_data_files": [{"filename": posixpath.relpath(chunk.file, folder or ".")} for chunk in chunks],
        # datasets caches the results of `map` under it.
        "_fingerprint": digests.of_json([chunk.sha256 for chunk in chunks])[:16],
        "_format_columns": None,
        "_format_kwargs": {},
        "_format_type": None,
        "_output_all_columns": False,
        "_split": folder if re.fullmatch(r"\w+", folder) and folder != "all" else None,
    }


def _batches(shard: Shard) -> Iterator[tuple[Stretch, pa.RecordBatch, Any]]:
    """Each batch from the hinted one on, with its place and its metadata."""
    with naming_damage(shard.location, "Arrow"), opened(shard.location) as stream:
        reader = pa.ipc.open_stream(stream, options=pa.ipc.IpcReadOptions(use_threads=False))
        row, offset = shard.details.get("row", 0), shard.details.get("offset", stream.tell())
        stream.seek(offset)
        for batch, metadata in reader.iter_batches_with_custom_metadata():
            stop, end = row + batch.num_rows, stream.tell()
            yield Stretch(row, stop, end - offset, {"row": row, "offset": offset}), batch, metadata
            row, offset = stop, end
        # Arrow takes a stream that is cut between two batches for a whole one.
        if stream.tell() == offset:
            raise DataError(f"{shard.location} is cut off: it lacks the mark that ends an Arrow stream")
        check_rows(shard, row)
