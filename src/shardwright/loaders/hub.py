"""Hugging Face repositories, pinned to one commit, through the user's own login and cache."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, BinaryIO, Self
from urllib.parse import quote

import huggingface_hub as hf
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import build_hf_headers, http_backoff, tqdm

from shardwright.core.errors import RecipeError, StorageError
from shardwright.core.storage import LocalPath, Location, Stat
from shardwright.core.storage.remote import RemotePath
from shardwright.core.storage.urls import without_credentials

_HEAD_BYTES = 8192


def cache_folder() -> str:
    """The place that the Hub's client sets aside, under `HF_HOME`, for files that a library manages."""
    return os.path.join(hf.constants.HF_ASSETS_CACHE, "shardwright")


class HubPath(RemotePath):
    """A place in one commit: `hf://datasets/owner/name@<commit>/path`. It cannot change, so it is listed once."""

    @classmethod
    def pin(cls, place: Location) -> Self:
        """The same place in the commit that its branch or tag names now."""
        try:
            uri = hf.parse_hf_uri(str(place))
        except ValueError:
            uri = None
        if uri is None or uri.is_bucket or str(place) != place.url:
            raise RecipeError(f"{place}: write it as hf://datasets/OWNER/NAME[@REVISION][/PATH], with no token in it")
        with _explained(place):
            return cls(f"hf://{uri.type}s/{uri.id}@{_commit(uri)}") / uri.path_in_repo

    @property
    def sha256(self) -> str | None:
        """The Hub knows it of large files."""
        file = self._file()
        return file.lfs.sha256 if file.lfs else None

    def stat(self) -> Stat | None:
        repository, name = self._split()
        file = _listing(repository).get(name)
        return None if file is None else Stat(file.size, file.blob_id, 0.0)

    def children(self) -> list[str]:
        repository, folder = self._split()
        prefix = f"{folder}/" if folder else ""
        inside = (name.removeprefix(prefix) for name in _listing(repository) if name.startswith(prefix))
        return sorted({name.partition("/")[0] for name in inside})

    def open(self) -> BinaryIO:
        cached = self._cached()
        return cached.open() if cached else super().open()

    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        self._file()
        if cached := self._cached():
            return cached.read(start, stop)
        if start == 0 and stop is None:  # a manifest or an index, worth keeping in the Hub's own cache
            with _explained(self):
                return LocalPath(hf.hf_hub_download(**self._address(), tqdm_class=_Silent)).read()
        # The Hub counts requests, and opening a shard looks at its first bytes more than once.
        return _head(self)[start:stop] if stop is not None and stop <= _HEAD_BYTES else super().read(start, stop)

    def download(self, target: LocalPath) -> None:
        """Copy the file out of the Hub's own cache if it is there, and never into it: that one has no bound."""
        if cached := self._cached():
            target.copy_from(cached.real())
            return
        with _explained(self), tempfile.TemporaryDirectory(dir=target.parent.url) as folder:
            os.replace(hf.hf_hub_download(**self._address(), local_dir=folder, tqdm_class=_Silent), target.url)

    def _split(self) -> tuple[str, str]:
        parts = self.url.split("/")
        return "/".join(parts[:5]), "/".join(parts[5:])

    def _file(self) -> hf.RepoFile:
        repository, name = self._split()
        if (file := _listing(repository).get(name)) is None:
            raise FileNotFoundError(f"{self} does not exist")
        return file

    def _address(self) -> dict[str, Any]:
        repository, name = self._split()
        return _repository_address(repository) | {"filename": name}

    def _cached(self) -> LocalPath | None:
        path = hf.try_to_load_from_cache(**self._address())
        return LocalPath(path) if isinstance(path, str) else None


class _Silent(tqdm):
    """No progress bars from the background, in the middle of a training log."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})


def _repository_address(repository: str) -> dict[str, Any]:
    uri = hf.parse_hf_uri(repository)
    return {"repo_id": uri.id, "repo_type": uri.type, "revision": uri.revision}


@lru_cache(maxsize=16)
def _listing(repository: str) -> dict[str, hf.RepoFile]:
    if not re.search("@[0-9a-f]{40}$", repository):  # the folder above a repository
        return {}
    address = _repository_address(repository)
    with _explained(repository):
        offline = hf.is_offline_mode()
        entries = hf.get_cached_repo_tree(**address) if offline else hf.list_repo_tree(**address, recursive=True)
        return {entry.path: entry for entry in entries if isinstance(entry, hf.RepoFile)}


@lru_cache(maxsize=1024)
def _head(path: HubPath) -> bytes:
    return RemotePath(path.url).read(0, _HEAD_BYTES)


def _commit(uri: hf.HfUri) -> str:
    if hf.is_offline_mode():
        return hf.resolve_revision(uri.id, repo_type=uri.type, revision=uri.revision).resolved
    # Unlike `resolve_revision`, this waits out a rate limit and never settles for an older commit.
    address = f"{hf.constants.ENDPOINT}/api/{uri.type}s/{uri.id}/revision/{quote(uri.revision or 'main', safe='')}"
    timeout = hf.constants.HF_HUB_DOWNLOAD_TIMEOUT
    reply = http_backoff("GET", address, params={"expand": "sha"}, headers=build_hf_headers(), timeout=timeout)
    hf.hf_raise_for_status(reply)
    return reply.json()["sha"]


@contextmanager
def _explained(place: object) -> Iterator[None]:
    try:
        yield
    except hub_errors.RevisionNotFoundError:
        raise StorageError(f"cannot read {place}: the repository has no such revision") from None
    except Exception as error:  # the client's errors have no common base
        cause = without_credentials(" ".join(str(error).split()))
        unauthorised = isinstance(error, hub_errors.HfHubHTTPError) and error.response.status_code == 401
        if unauthorised or isinstance(error, hub_errors.RepositoryNotFoundError):
            cause = "there is no such repository, or it is private or gated to this login (see `hf auth login`)"
        raise StorageError(f"cannot read {place}: {cause}") from None
