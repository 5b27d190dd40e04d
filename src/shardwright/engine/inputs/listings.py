"""The inputs' listings, which are all that a build with nothing to do needs of them."""

from collections.abc import Iterable
from functools import cached_property

from shardwright import sources
from shardwright.core.progress import counted, listed
from shardwright.core.storage import pinning_to
from shardwright.engine.inputs import doubting, leaks
from shardwright.engine.stage import Build
from shardwright.sources.base import InputFile


class Listings:
    def __init__(self, build: Build, read_only: bool = False) -> None:
        self._progress, self._prepared = build.progress, build.prepared
        # Before listing, so that a build that saw older files always has the lower sequence number.
        destination, cache = build.prepared.destination, build.prepared.cache
        self.sequence_number = 0 if read_only else destination.next_sequence_number(cache.root)
        self.read_only = read_only
        self._discovered: dict[int, sources.Discovery] = {}
        self.said: list[tuple[bool, str]] = []
        """Pairs of (is a warning, message), kept so that a build with nothing to do can repeat them."""

    @cached_property
    def by_input(self) -> dict[int, sources.Listing]:
        """Of the inputs that have a path, by number."""
        prepared = self._prepared
        recipe, work, own = prepared.recipe, prepared.cache.root, prepared.destination.own_places
        skipped = [*own, work, *([prepared.exclusions.place] if prepared.exclusions else [])]
        with pinning_to(prepared.commits):
            return {
                number: sources.list_files(given, recipe.folder, skipped, None if work in own else work)
                for number, given in enumerate(recipe.inputs)
                if not given.in_memory
            }

    def discover(self, input: int) -> sources.Discovery:
        """The files to read. They take the place of the input's listing, which may be large."""
        if input not in self._discovered:
            self._discovered[input] = self.by_input.pop(input).discover()
            for warning in self._discovered[input].warnings:
                self.warn(warning)
        return self._discovered[input]

    @property
    def passed_over(self) -> list[str]:
        """The names of the files that are not read, in the inputs that have been discovered."""
        return [name for number in sorted(self._discovered) for name in self._discovered[number].passed_over]

    def warn(self, message: str) -> None:
        if (True, message) not in self.said:
            self.said.append((True, message))
            self._progress.warn(message)

    def warn_of_recipe(self, files: Iterable[tuple[int, InputFile | None]]) -> None:
        """`files` are those that the build reads, each with the number of its input."""
        prepared, stored = self._prepared, [(number, file) for number, file in files if file]
        for warning in (*prepared.warnings, *leaks.in_recipe(prepared, stored), *doubting.doubts(prepared, stored)):
            self.warn(warning)

    def warn_of_unread(self) -> None:
        if names := self.passed_over:
            self.warn(f"{counted(len(names), 'file')} not read: {listed(names)}")

    def note(self, message: str) -> None:
        self.said.append((False, message))
        self._progress.note(message)
