"""After the last step, images and other files get their bytes, so that shards hold their data.

Until then a step sees what the one before it made: a Pillow image, or a file that a dataset only names.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import compress, count
from typing import Any

import pyarrow as pa

from shardwright.core.errors import ShardwrightError
from shardwright.core.records import arrays, features, measures, media, wrappers
from shardwright.core.records.batch import Batch, halved, known_schema
from shardwright.engine.pieces.scope import StepScope

_PALETTE = (
    "an image has a palette, and this format stores its colours: if its numbers are classes, as in a mask, "
    "return `np.array(image)`; to confirm the colours, `image.convert('RGB')`"
)
_ROWS = 32
"""Paths take next to no room, so a batch of them can stand for many gigabytes."""


def embedded(batches: Iterable[Batch], scope: StepScope, warnings: set[str], stores_pixels: bool) -> Iterator[Batch]:
    """`scope` is that of the last step, under which a record is rejected if its file is missing or damaged.

    `stores_pixels` is as in `Format`. It only saves time: every format can be written from either form.
    """
    unwrap = partial(_unwrapped, wrappers.unwrapped_without_encoding if stores_pixels else wrappers.unwrapped)
    for batch in batches:
        wrapped = isinstance(batch.data, list) and wrappers.are_among(batch.data)
        if wrapped and stores_pixels:
            for position in compress(count(), map(wrappers.has_palette, batch.data)):
                replace(batch, scope=scope).warn(position, _PALETTE)
        for each in _changed(batch, unwrap, scope) if wrapped else [batch]:
            if linked := _with_links(each):
                yield from _changed(linked, partial(_read_links, scope.chain.in_memory, warnings), scope)
            else:
                yield each


def _changed(batch: Batch, change: Callable[[Batch], Any], scope: StepScope) -> Iterator[Batch]:
    def attempt(stretch: Batch) -> Any:
        try:
            return change(stretch)
        except (ShardwrightError, MemoryError, ImportError):
            raise
        except Exception as error:  # Pillow has many for a damaged file, SyntaxError among them
            return error

    for start in range(0, len(batch), _ROWS):
        for stretch, outcome in halved(batch.take(slice(start, start + _ROWS)), attempt):
            if isinstance(outcome, BaseException):
                replace(stretch, scope=scope).reject(0, *_reason(outcome))
                scope.counts.rows_out -= 1
                scope.counts.tokens_out -= measures.total_tokens(stretch.data)
            else:
                yield replace(stretch, data=outcome)


def _reason(error: BaseException) -> tuple[str, BaseException | None]:
    """The reason to report, and the error itself if it has an errno: such a record must not be skipped."""
    if isinstance(error, FileNotFoundError):  # the reason is published, so it names no folder
        return f"there is no file {media.name_of(error.filename or str(error))!r}", None
    return str(error), error if getattr(error, "errno", None) else None


def _unwrapped(unwrap: Callable[[Any], Any], batch: Batch) -> list[Any]:
    return list(map(unwrap, batch.data))


def _with_links(batch: Batch) -> Batch | None:
    """The batch as a table, if it names files in place of holding them."""
    known = known_schema(batch)
    kinds = {kind for field in known or () for kind in features.file_kinds(field)}
    if not kinds:
        return None
    table = batch.exact_table()
    # A function may have moved a file to a field of another name, which then has no feature.
    fields = [
        features.with_file_kind(field, kinds) if any(media.links_in(table[field.name])) else None
        for field in table.schema
    ]
    if not any(fields):
        return None
    schema = pa.schema(new or old for new, old in zip(fields, table.schema, strict=True))
    return replace(batch, data=pa.Table.from_arrays(table.columns, schema=schema), drawn_from=None)


def _read_links(may_read: bool, warnings: set[str], batch: Batch) -> pa.Table:
    """Only data in memory is the user's own. A file from elsewhere could name any file on this machine."""
    table = batch.exact_table()
    for number, field in enumerate(table.schema):
        if not (paths := list(media.links_in(table[field.name]))):
            continue
        if may_read:
            column = arrays.single(table[field.name])
            column = arrays.rebuilt(column, features.media_typed(field).type, field.name, media.is_file, _read)
            table = table.set_column(number, field.with_type(column.type), column)
        else:
            warnings.add(_about_urls(field, paths))
    return table


def _about_urls(field: pa.Field, paths: list[str]) -> str:
    """datasets can fetch a URL from anywhere, so those may stay. Raises `ValueError` for other paths."""
    fault = f"field {field.name!r} names files and does not hold them"
    if not arrays.holds(field.type, media.is_media) and all("://" in path.rpartition("::")[2] for path in paths):
        return f"{fault}, so the shards hold their URLs: a `map` can fetch each with `sw.Image(path=url)`"
    if not media.is_file(field.type):
        raise ValueError(f"{fault}: read each in a `map`, with `sw.Image(path=...)`")
    raise ValueError(
        f'{fault}: read them with `attach: {{{field.name}: "{{{field.name}.path}}"}}`, or keep only the names '
        f"with `schema: {{{field.name}.path: string}}`"
    )


def _read(files: pa.Array, arrow_type: pa.DataType, field: str) -> pa.Array:
    """As in `save_to_disk`, a path is cut down to the file's name, so the bytes do not depend on where it lay."""
    kind = arrays.media_kind(arrow_type)
    found = files.to_pylist()
    if kind:
        return media.pack([each and media.CLASSES[kind](each["path"], each["bytes"]) for each in found], kind)
    for each in filter(None, found):
        each["bytes"], each["path"] = media.content(each["path"], each["bytes"]), media.name_of(each["path"])
    return pa.array(found, media.FILE)
