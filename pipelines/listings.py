"""What a sensor sees of a recipe's inputs: names and stamps, without reading records or importing user code.

A large bucket takes longer to list than a tick may last, so a listing can stop after any file, and go on later.
"""

import time
from dataclasses import dataclass

from shardwright.core import digests
from shardwright.core.storage import Location, Stat, locate
from shardwright.engine.output import Destination, destination_of
from shardwright.pipelines.watched import Role, places_of
from shardwright.recipe import Recipe


@dataclass
class Listing:
    """The progress of a listing of the inputs. Its size does not grow with the number of files."""

    started: float
    input: int = 0
    place: int = 0
    after: str | None = None
    """These three say where to go on."""
    files: int = 0
    files_of_input: int = 0
    read_hash: int = 0
    companions_hash: int = 0
    """The files' hashes are joined by exclusive or, which does not depend on where the listing stopped."""
    has_companions: bool = False
    on_disk: bool = False
    """Whether any file could be seen half-written. An object store shows only whole ones."""
    empty_input: str | None = None

    @property
    def digest(self) -> str:
        """Differs whenever a file is added, changed, renamed or removed."""
        return digests.of_json(hex(self.read_hash), hex(self.companions_hash if self.has_companions else 0))

    def go_on(self, recipe: Recipe, seconds: float) -> bool:
        """Whether it came to the end in this time."""
        deadline = time.monotonic() + seconds
        work = [locate(recipe.run.work, recipe.folder).real()] if recipe.run.work else []
        own = [*destination(recipe).own_places, *work]
        for given in recipe.inputs[self.input :]:
            for place in [] if given.in_memory else places_of(given, recipe.folder, own)[self.place :]:
                where = f"{self.input} {self.place} {place.root}"
                for name, stat, role in place.files_after(self.after):
                    self._add(place.root, f"{where}/{name}", stat, role)
                    if time.monotonic() >= deadline:
                        self.after = name
                        return False
                self.place, self.after = self.place + 1, None
            if not (given.in_memory or self.files_of_input):
                self.empty_input = str(locate(given.path, recipe.folder))
            self.input, self.place, self.files_of_input = self.input + 1, 0, 0
        the_list = recipe.exclude and locate(recipe.exclude.values, recipe.folder)
        if the_list and (found := the_list.stat()):
            self._add(the_list, "exclude", found, Role.READ)
        return True

    def _add(self, root: Location, name: str, stat: Stat, role: Role) -> None:
        if role is Role.NONE:
            return
        hashed = int(digests.of_bytes(f"{name}\0{stat.stamp}".encode(errors="surrogateescape")), 16)
        if role is Role.COMPANION:
            self.companions_hash ^= hashed
            return
        self.read_hash ^= hashed
        self.files += 1
        self.files_of_input += 1
        self.has_companions |= role is Role.READ_WITH_COMPANIONS
        self.on_disk |= root.is_local


def destination(recipe: Recipe) -> Destination:
    return destination_of(locate(recipe.output.path, recipe.folder), recipe.output.mode)
