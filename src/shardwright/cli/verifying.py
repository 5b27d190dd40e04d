"""Checking a dataset against its manifest."""

from shardwright.core import manifest
from shardwright.core.errors import DataError
from shardwright.core.progress import counted, for_standard_error, in_bytes
from shardwright.core.records import features, media, schemas
from shardwright.core.storage import Location
from shardwright.engine.output.base import is_version, name_of
from shardwright.engine.publish.checking import faults
from shardwright.executors import open_executor
from shardwright.formats.finding import find_dataset
from shardwright.recipe.sections import Run


def verify(path: Location, workers: int | None = None) -> str:
    """A line that says all is well, or else a `DataError` that names every fault."""
    folder, found = manifest.find(path)
    progress = for_standard_error()
    with open_executor(Run.model_validate({"workers": workers})) as executor:
        problems = faults(executor, progress, folder, found.entries)
    name = name_of((folder / manifest.NAME).read())
    if manifest.digest_of(found.chunks, found.files) != found.digest or (is_version(folder) and folder.name != name):
        problems[manifest.NAME] = "has been changed since it was written"
    if problems:
        lines = (f"  {file} {what}" for file, what in problems.items())
        raise DataError(f"{folder} is damaged; `shardwright build RECIPE --repair` mends it:", *lines)
    for extra in sorted(folder.walk().keys() - {manifest.NAME, *(entry.file for entry in found.entries)}):
        progress.warn(f"{extra} is not part of the dataset, and a reader that lists the folder may load it")
    for field in _fields_of_paths(folder, found):
        progress.warn(f"field {field!r} names files that the shards do not hold, and those are not checked")
    size = in_bytes(sum(entry.file_bytes for entry in found.entries))
    return f"ok: {counted(len(found.entries), 'file')}, {size}, digest {found.digest}"


def _fields_of_paths(folder: Location, found: manifest.Manifest) -> list[str]:
    """The fields that hold paths in place of images or other files, going by the start of each split."""
    fields = [field.name for field in schemas.from_text(found.arrow_schema) if features.file_kinds(field)]
    if not fields or (dataset := find_dataset(folder)) is None:
        return []
    starts = [next(dataset.format.read(shards[0])) for shards in dataset.splits.values()]
    return [name for name in fields if any(any(media.links_in(table[name])) for table in starts)]
