"""Putting a dataset on the Hub. Its files are uploaded first, and one commit then makes them all visible."""

import hashlib
import os
import posixpath
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import huggingface_hub as hf

from shardwright.core import manifest
from shardwright.core.errors import DataError, RecipeError, storage_errors
from shardwright.core.manifest import FileEntry
from shardwright.core.progress import Progress, counted, for_standard_error, in_bytes, listed
from shardwright.core.records.offsets import runs_of
from shardwright.core.storage import Location, locate
from shardwright.uploading.cards import README, with_card
from shardwright.uploading.repository import Address, Repository, Unconfirmed

# The Hub's limits.
MOST_FILES_IN_A_COMMIT = 25_000
MOST_FILES_IN_A_FOLDER = 10_000
_BATCH_BYTES = 2 << 30
_TRIES = 3


def push(path: str | os.PathLike[str], to: str, *, public: bool = False, with_rejected: bool = False) -> str:
    """Upload a dataset and its card to `hf://datasets/OWNER/NAME`, and return the address of that very commit.

    Readers see the whole version or none of it. Only files that the Hub lacks are sent, so a push that
    broke off goes on where it was. A new repository is private unless `public`. `rejected.jsonl` and
    `dropped.jsonl` may quote records, so they stay behind unless `with_rejected`.
    """
    address = Address.parse(to)
    with storage_errors():
        return _Push(locate(path), address, public, with_rejected, for_standard_error()).run()


class _Push:
    def __init__(self, path: Location, address: Address, public: bool, with_rejected: bool, progress: Progress) -> None:
        self._address, self._public, self._progress = address, public, progress
        self._repository = Repository(address, progress)
        self._folder, self._found = manifest.find(path)
        quoting = () if with_rejected else (manifest.REJECTED, manifest.DROPPED)
        withheld = [entry.file for entry in self._found.files if entry.file in quoting]
        self._manifest = self._found.model_copy(update={"withheld": withheld}) if withheld else self._found

    def run(self) -> str:
        names = [entry.file for entry in self._manifest.entries]
        _check_limit(max(Counter(map(posixpath.dirname, names)).values()), MOST_FILES_IN_A_FOLDER, "folder")
        if count := self._manifest.other_shards:
            self._progress.warn(f"{counted(count, 'shard')} of another tool's in {self._folder} will not be pushed")
        self._repository.create(self._public)
        for _ in range(_TRIES - 1):
            with suppress(Unconfirmed):
                return self._once()
        return self._once()

    def _once(self) -> str:
        head, is_public = self._repository.head()
        if is_public != self._public:
            visibility = "public" if is_public else "private"
            self._progress.warn(f"{self._address.repository} exists and is {visibility}, and a push leaves it so")
        there, path_of = self._repository.files(head), self._address.path_of
        ours = self._pushed_before(head, there)
        entries = {path_of(entry.file): entry for entry in self._manifest.entries}
        fresh = {name: entry for name, entry in entries.items() if not self._is_same(entry, there.get(name))}
        small = {path_of(manifest.NAME): self._manifest.to_bytes()}
        if taken := sorted((fresh.keys() | small.keys()) & there.keys() - ours):
            raise DataError(
                f"{self._address} holds {listed(taken)}, which Shardwright did not put there: remove that, or push "
                "to another repository or into a folder of this one"
            )
        _check_limit(len(fresh) + len(small) + 1, MOST_FILES_IN_A_COMMIT, "commit")
        outdated = sorted(ours - entries.keys() - small.keys())
        readme = (locate(str(Address(self._address.repository, head))) / README).read() if README in there else b""
        small[README] = with_card(readme, self._manifest, self._address, there.keys() - set(outdated)).encode()
        small = {name: data for name, data in small.items() if name not in there or not _holds(there[name], data)}

        if fresh or outdated or small:
            additions = self._upload(list(fresh.values()), small)
            if manifest.read(self._folder) != self._found:
                raise DataError(f"{self._folder} was built again during the push: push again")
            operations: list[hf.CommitOperation] = [*additions, *map(hf.CommitOperationDelete, outdated)]
            head = self._repository.commit(operations, head, f"Publish the dataset {self._manifest.digest[:12]}")
        size = in_bytes(sum(entry.file_bytes for entry in fresh.values()))
        self._progress.note(
            f"files: {len(fresh):,} new or changed ({size}), {len(entries) - len(fresh):,} unchanged, "
            f"{len(outdated):,} removed"
        )
        return str(replace(self._address, branch=head))

    def _pushed_before(self, head: str, there: Mapping[str, hf.RepoFile]) -> set[str]:
        """The files of the dataset that the repository holds, if it holds one of ours."""
        path_of, pinned = self._address.path_of, locate(str(replace(self._address, branch=head)))
        if path_of(manifest.NAME) not in there or (earlier := manifest.read(pinned)) is None:
            return set()
        return {path_of(manifest.NAME), *(path_of(entry.file) for entry in earlier.entries)} & there.keys()

    def _is_same(self, entry: FileEntry, file: hf.RepoFile | None) -> bool:
        if file is None or file.size != entry.file_bytes:
            return False
        return file.lfs.sha256 == entry.sha256 if file.lfs else _holds(file, (self._folder / entry.file).read())

    def _upload(self, entries: Sequence[FileEntry], small: Mapping[str, bytes]) -> list[hf.CommitOperationAdd]:
        """In batches, so that a file is still in the system's cache when it is sent after being checked."""
        additions = [hf.CommitOperationAdd(name, data) for name, data in small.items()]
        self._repository.upload(additions)
        sizes = [entry.file_bytes for entry in entries]
        for run in runs_of(sizes, _BATCH_BYTES):
            batch = list(map(self._checked, entries[run]))
            self._repository.upload(batch)
            additions += batch
            if run.stop < len(entries):
                self._progress.note(f"uploaded {in_bytes(sum(sizes[: run.stop]))} of {in_bytes(sum(sizes))}")
        return additions

    def _checked(self, entry: FileEntry) -> hf.CommitOperationAdd:
        place = self._folder / entry.file
        if place.is_file():
            content = place.url if place.is_local else place.open()
            addition = hf.CommitOperationAdd(self._address.path_of(entry.file), content)
            if addition.upload_info.sha256.hex() == entry.sha256:
                return addition
        raise DataError(f"{place} is missing or damaged, so nothing was published: build with --repair")


def _holds(file: hf.RepoFile, data: bytes) -> bool:
    """The Hub lists a small file by git's hash, which covers a header too."""
    if file.lfs:
        return file.lfs.sha256 == hashlib.sha256(data).hexdigest()
    return file.blob_id == hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


def _check_limit(files: int, most: int, what: str) -> None:
    if files > most:
        raise RecipeError(f"the Hub takes {most:,} files in a {what}, and this is {files:,}: build larger chunks")
