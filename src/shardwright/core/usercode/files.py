"""The files that a step says it reads."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from shardwright.core import digests
from shardwright.core.errors import DataError, RecipeError
from shardwright.core.records.batch import Batch
from shardwright.core.storage import Location, globs, locate

Digests = list[list[tuple[str, str]]]


def digest_files(patterns: Sequence[str], folder: str) -> Digests:
    """For each file, folder or glob, the relative names and the digests of its files."""
    found = []
    for pattern in patterns:
        files = _matching(pattern, folder)
        if not files:
            raise RecipeError(f"depends_on: {locate(pattern, folder)} matches no file")
        found.append([(ascii(name), digests.of_stream(files[name].blocks())) for name in sorted(files)])
    return found


def namesakes(patterns: Sequence[str], folder: str) -> dict[str, str]:
    """The digests of other files that have these names from the current folder, which is where functions run."""
    elsewhere = [each for each in patterns if locate(each) != locate(each, folder) and _matching(each, ".")]
    return {each: digests.of_json(digest_files([each], ".")) for each in elsewhere}


@dataclass
class Watched:
    """A step that fails if its files are not those that were fingerprinted, so that nothing stale is cached."""

    apply: Callable[[Iterator[Batch]], Iterable[Batch]]
    patterns: Sequence[str]
    folder: str
    expected: Digests
    _stamps: list[object] | None = field(default=None, init=False)

    def __call__(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        if self._stamps is None:  # once for each worker, and before `setup` reads them
            stamps = self._current_stamps()
            # A worker on another machine may not have them at this path, and then it cannot have read them there.
            if all(stamps) and digest_files(self.patterns, self.folder) != self.expected:
                raise self._changed()
            self._stamps = stamps
        yield from self.apply(batches)
        if self._current_stamps() != self._stamps:
            self._stamps = None
            raise self._changed()

    def _current_stamps(self) -> list[object]:
        found = (_matching(pattern, self.folder).items() for pattern in self.patterns)
        return [{name: (stat := place.stat()) and stat.stamp for name, place in files} for files in found]

    def _changed(self) -> DataError:
        return DataError(f"depends_on: {', '.join(self.patterns)} changed while the build was using it: build again")


def _matching(pattern: str, folder: str) -> dict[str, Location]:
    place = locate(pattern, folder)
    if place.is_file():
        return {"": place}
    if names := place.walk(_is_bytecode):
        return {name: place / name for name in names}
    if (split := globs.split(pattern, lambda path: bool(locate(path, folder).children()))) is None:
        return {}
    root, glob = locate(split[0], folder), split[1]
    names = root.walk(lambda name: _is_bytecode(name) or glob.skips(name))
    return {name: root / name for name in names if glob.match(name)}


def _is_bytecode(name: str) -> bool:
    return name.rpartition("/")[2] == "__pycache__"
