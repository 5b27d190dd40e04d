"""What a sensor sees of a recipe's inputs: names and stamps, without reading records or importing user code."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from shardwright import sources
from shardwright.core import digests
from shardwright.core.storage import LocalPath, Location, Stat, locate
from shardwright.core.storage.names import is_clutter
from shardwright.engine.output import Destination, destination_of
from shardwright.recipe import Recipe
from shardwright.recipe.inputs import Input
from shardwright.sources.shared.attachments import Template, below


@dataclass(frozen=True)
class Listing:
    digest: str
    """Differs whenever a file is added, changed, renamed or removed."""
    files: int
    on_disk: bool
    """Whether any file could be seen half-written. An object store shows only whole ones."""
    destination: Destination


def list_inputs(recipe: Recipe) -> Listing:
    destination = destination_of(locate(recipe.output.path, recipe.folder), recipe.output.mode)
    own = [*destination.own_places, *([locate(recipe.run.work, recipe.folder)] if recipe.run.work else [])]
    found = [dict(_files(each, recipe.folder, own)) for each in recipe.inputs if not each.in_memory]
    stamps = [sorted((url, stat.stamp) for url, stat in files.items()) for files in found]
    on_disk = any(url.startswith("/") for files in found for url in files)
    return Listing(digests.of_json(stamps), sum(map(len, found)), on_disk, destination)


def _files(given: Input, folder: str, own: Sequence[Location]) -> Iterator[tuple[str, Stat]]:
    files = sources.discover(given, folder, own).files
    for file in files:
        yield file.location.url, file.stat
        yield from file.companions.items()
    # Only the records can tell which files they attach, so all count that lie where those would.
    for template in map(Template, (given.attach or {}).values()):
        for parent in {file.location.parent for file in files}:
            yield from _everything_in(below(parent, template.folder), own)


def _everything_in(root: Location, own: Sequence[Location]) -> Iterator[tuple[str, Stat]]:
    root = root.real() if isinstance(root, LocalPath) else root
    for name, stat in root.walk(lambda name: is_clutter(name) or root / name in own).items():
        yield (root / name).url, stat
