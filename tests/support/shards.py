"""Small datasets written and read through the format contract alone, with no build."""

import hashlib
import posixpath
from pathlib import Path

import pyarrow as pa

from shardwright.core import manifest
from shardwright.core.records import arrays, canonical, measures, schemas, values
from shardwright.core.storage import locate
from shardwright.core.storage.sink import Sink
from shardwright.formats import FORMATS
from shardwright.formats.base import ChunkSpec
from shardwright.formats.finding import find_dataset
from shardwright.recipe.inputs import Input
from shardwright.recipe.sections import Output
from shardwright.sources.dataset import dataset_files


def writer(name, largest_token=None, **options):
    return FORMATS.get(name)(Output(path="unused", format=name, **options), largest_token)


def documents(*token_lists, dtype="uint16"):
    return pa.table({arrays.TOKENS: pa.array(token_lists, pa.list_(pa.type_for_alias(dtype)))})


def save(folder, name, chunks, batch_rows=None, **options):
    """Write tables as chunks, with index and manifest. `chunks` is a list, or lists by split."""
    folder, format = Path(folder), writer(name, **options)
    splits = chunks if isinstance(chunks, dict) else {"train": chunks}
    schema = format.stored_schema(schemas.unify((table.schema, "test") for each in splits.values() for table in each))
    in_folders = format.layout == "always_folders" or (format.layout != "flat" and isinstance(chunks, dict))
    folders, files = {}, {}
    for split, tables in splits.items():
        entries = folders.setdefault(split if in_folders else "", [])
        for table in tables:
            table = schemas.conform(table, schema)
            tokens = int(measures.lengths(table, arrays.TOKENS).sum()) if arrays.TOKENS in schema.names else None
            chunk = ChunkSpec(split, len(entries), table.num_rows, tokens, int(measures.row_sizes(table).sum()))
            entry, sidecars = _write(folder, split if in_folders else "", format, table, chunk, batch_rows)
            entries.append(entry)
            files |= sidecars
    files |= format.index(folders, schema)
    for file, data in files.items():
        (folder / file).write_bytes(data)
    listed = [entry for entries in folders.values() for entry in entries]
    others = [
        manifest.FileEntry(file=file, file_bytes=len(data), sha256=hashlib.sha256(data).hexdigest())
        for file, data in files.items()
    ]
    described = manifest.Manifest(
        format=name,
        digest=manifest.digest_of(listed, others),
        recipe={},
        fields={field.name: schemas.describe(field.type) for field in schema},
        arrow_schema=schemas.to_text(schema),
        encoders=format.encoders(),
        inputs=[],
        counts=[],
        chunks=listed,
        files=others,
    )
    (folder / manifest.NAME).write_bytes(described.to_bytes())
    return find_dataset(locate(folder))


def _write(folder, sub_folder, format, table, chunk, batch_rows):
    format.check(chunk, table.schema)
    step = batch_rows or table.num_rows
    whole = table.combine_chunks()
    tables = (whole.slice(start, step) for start in range(0, table.num_rows, step))
    if format.batch_bytes:
        tables = canonical.batches(tables, format.batch_bytes)
    (folder / sub_folder).mkdir(parents=True, exist_ok=True)
    sink = Sink(str(folder / "scratch"))
    try:
        encoded = format.write(sink, tables, table.schema, chunk)
    finally:
        size, sha256 = sink.finish()
    template = format.output.filename or format.filename
    file = posixpath.join(sub_folder, template.format(index=chunk.index, split=chunk.split, digest=sha256[:16]))
    (folder / "scratch").rename(folder / file)
    entry = manifest.ChunkEntry(
        file=file,
        file_bytes=size,
        sha256=sha256,
        split=chunk.split,
        rows=chunk.rows,
        tokens=chunk.tokens,
        details=dict(encoded.details) or None,
    )
    return entry, {manifest.sidecar_name(file, suffix): data for suffix, data in encoded.sidecars.items()}


def records_in(tables):
    return [record for table in tables for record in values.to_records(table)]


def read_back(dataset, split=None):
    return records_in(table for shard in dataset.shards(split) for table in dataset.format.read(shard))


def input_files(path, **options):
    return dataset_files(locate(path), Input(path=str(path), **options))


def input_tables(path, **options):
    """What a build reads from the dataset at `path`."""
    return [
        table
        for file in input_files(path, **options)
        for part in file.source.scan(file).parts
        for table in file.source.read(file, part)
    ]
