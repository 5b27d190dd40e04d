"""A folder of bounded size for copies of shards, shared by every reader on the machine.

    <key>/files/    the content
    <key>/whole     the size and time of each file, written last: the entry counts only while they hold
    <key>/claim     the bytes it takes or will take; its users share a lock on it, and its time is the last use
    <key>/filling   locked by the one process that fills it

The kernel frees a dead process's locks, and whatever it left half done is filled again or evicted.
"""

import os
import re
import shutil
from collections.abc import Callable, Container
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

from shardwright.core.errors import RecipeError, StorageError
from shardwright.core.frozen import frozen
from shardwright.core.options import parse_quantity
from shardwright.core.storage.local import sync
from shardwright.core.storage.locks import Descriptor, locked, share_lock

FOLDER_VARIABLE = "SHARDWRIGHT_CACHE"
SIZE_VARIABLE = "SHARDWRIGHT_CACHE_SIZE"
_DEFAULT_SIZE = "50GB"
# The disk is often the one that checkpoints go to.
_LEFT_FREE_BYTES = 10**9
# Nothing else in the folder is ever touched.
_ENTRY = re.compile(r"shard-[0-9a-f]{32}")


class NoRoom(Exception):
    """An entry that could be done without does not fit."""


class Held(NamedTuple):
    """An entry's files. They stay for as long as this object does."""

    folder: Path
    claim: Descriptor


@frozen
class ShardCache:
    folder: Path
    limit: int

    @classmethod
    def from_environment(cls, default_folder: str | None = None) -> Self:
        usual = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "shardwright")
        folder = os.environ.get(FOLDER_VARIABLE) or default_folder or usual
        try:
            limit = parse_quantity(os.environ.get(SIZE_VARIABLE) or _DEFAULT_SIZE)
        except ValueError as error:
            raise RecipeError(f"{SIZE_VARIABLE}: {error}") from None
        return cls(Path(os.path.abspath(os.path.expanduser(folder))), limit)

    def hold(self, key: str, size: int, fill: Callable[[Path], None], spare: Container[str] | None = None) -> Held:
        """The entry named by the digest `key`. If it is missing, `fill` puts about `size` bytes in a folder.

        Entries in use are never evicted, and a reader never waits for room: the limit gives way to them
        alone. Give `spare` for an entry that can be done without: it evicts none of those keys, and
        raises `NoRoom` sooner than pass the limit.
        """
        entry = self.folder / f"shard-{key}"
        try:
            claim = self._claim(entry, size, spare)
        except OSError as error:
            raise StorageError(
                f"cannot use the shard cache {self.folder}: {error.strerror}; set {FOLDER_VARIABLE} to another folder"
            ) from None
        try:
            if not _is_whole(entry):
                with locked(f"{entry}/filling"):
                    if not _is_whole(entry):
                        self._settle(entry, _fill(entry, fill), size, spare)
        except BaseException:
            claim.close()
            with suppress(OSError), locked(f"{self.folder}/lock"):
                _evict(entry)
            raise
        return Held(entry / "files", claim)

    def has(self, key: str) -> bool:
        return _is_whole(self.folder / f"shard-{key}")

    def entries(self) -> dict[Path, int]:
        """Each with its size."""
        return {each: _claimed(each).size for each in self.folder.glob("shard-*") if _ENTRY.fullmatch(each.name)}

    def clear(self) -> None:
        """Evict every entry that is not in use."""
        if self.entries():
            with locked(f"{self.folder}/lock"):
                for entry in self.entries():
                    _evict(entry)

    def _claim(self, entry: Path, size: int, spare: Container[str] | None) -> Descriptor:
        self.folder.mkdir(parents=True, exist_ok=True)
        with locked(f"{self.folder}/lock"):
            if not _claimed(entry).size:
                self._reserve(entry, size, spare)
            os.utime(entry / "claim")
            return share_lock(f"{entry}/claim")

    def _settle(self, entry: Path, size: int, expected: int, spare: Container[str] | None) -> None:
        if size != expected:
            with locked(f"{self.folder}/lock"):
                self._reserve(entry, size, spare)
        (entry / "whole").write_text(_describe(entry))

    def _reserve(self, entry: Path, size: int, spare: Container[str] | None) -> None:
        others = sorted(
            _claimed(each) for each in self.folder.iterdir() if _ENTRY.fullmatch(each.name) and each != entry
        )
        over_limit = size + sum(other.size for other in others) - self.limit
        excess = max(over_limit, size + _LEFT_FREE_BYTES - shutil.disk_usage(self.folder).free)
        victims = [other for other in others if other.entry.name.removeprefix("shard-") not in (spare or ())]
        if spare is not None and excess > sum(victim.size for victim in victims):
            raise NoRoom
        for victim in victims:
            if excess > 0 and _evict(victim.entry):
                excess -= victim.size
        if spare is not None and excess > 0:
            raise NoRoom
        entry.mkdir(exist_ok=True)
        (entry / "claim").write_text(str(size))


class _Claim(NamedTuple):
    last_use: int
    size: int
    entry: Path


def _claimed(entry: Path) -> _Claim:
    try:
        with open(f"{entry}/claim", "rb", buffering=0) as claim:
            return _Claim(os.fstat(claim.fileno()).st_mtime_ns, int(claim.read()), entry)
    except (FileNotFoundError, ValueError):
        return _Claim(0, 0, entry)


def _evict(entry: Path) -> bool:
    """Remove an entry, unless it is in use."""
    try:
        with locked(f"{entry}/claim", wait=False):
            shutil.rmtree(entry / "files", ignore_errors=True)
    except BlockingIOError:
        return False
    shutil.rmtree(entry, ignore_errors=True)
    return True


def _fill(entry: Path, fill: Callable[[Path], None]) -> int:
    folder = entry / "files"
    (entry / "whole").unlink(missing_ok=True)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    fill(folder)
    for file in folder.iterdir():
        sync(str(file))
    return sum(file.stat().st_size for file in folder.iterdir())


def _describe(entry: Path) -> str:
    files = sorted((file.name, file.stat()) for file in (entry / "files").iterdir())
    return repr([(name, status.st_size, status.st_mtime_ns) for name, status in files])


def _is_whole(entry: Path) -> bool:
    try:
        return (entry / "whole").read_text() == _describe(entry)
    except FileNotFoundError:
        return False
