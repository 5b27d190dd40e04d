"""The Hugging Face Hub, read-only, through its own client, which has the login and waits out rate limits."""

import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, BinaryIO, Self
from urllib.parse import quote

import huggingface_hub as hf
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers, http_backoff, tqdm

from shardwright.core.errors import RecipeError, StorageError
from shardwright.core.storage.base import Stat
from shardwright.core.storage.hub_cache import COMMIT, note_absent
from shardwright.core.storage.local import LocalPath
from shardwright.core.storage.memory import Span
from shardwright.core.storage.ranged import range_header
from shardwright.core.storage.remote import RemotePath
from shardwright.core.storage.urls import without_credentials

_HEAD_BYTES = 8192
# A build's own cache and its output are often on the same disk as the copies.
_SHARE_OF_FREE_DISK = 0.25


class Refused(StorageError):
    """The Hub has no such repository or revision, or none for this login."""


class HubPath(RemotePath):
    """A place in a repository. Unless `url` names a commit, each call first asks which one is the newest."""

    @property
    def parent(self) -> Self:
        """A repository is its own parent."""
        return super().parent if _parse(self.url).path_in_repo else self

    @property
    def commit(self) -> str:
        return match[1] if (match := re.match(rf"hf://\w+/[^/]+/[^/]+@({COMMIT.pattern})(/|$)", self.url)) else ""

    @property
    def sha256(self) -> str | None:
        """The Hub knows it of large files. Small ones it knows by git's shorter hash."""
        return match[1] if (stat := self.stat()) and (match := re.search(r"-(\w{64})", stat.stamp)) else None

    def open(self) -> BinaryIO:
        return copy.open() if (copy := _copy_of(pinned(self.url, {}))) else super().open()

    def fetch(self, stat: Stat, total: int) -> None:
        if _copy_of(file := pinned(self.url, {})) or total <= _room_for_copies():
            with _translated(self):
                if not any(_is_as_listed(_download(file, force_download=again), stat) for again in (False, True)):
                    raise ValueError("its content does not have the hash that is listed for it")

    def download(self, target: LocalPath) -> None:
        """Copy the file out of the client's cache if it is there, and never into it: that one has no bound."""
        if copy := _copy_of(file := pinned(self.url, {})):
            target.copy_from(copy.real())
            return
        with _translated(self), tempfile.TemporaryDirectory(dir=target.parent.url) as folder:
            os.replace(_download(file, local_dir=folder).url, target.url)

    def _stat(self) -> Stat | None:
        return None if self.parent is self else self.parent._list(recursive=False).get(self.name)

    def _list(self, recursive: bool) -> dict[str, Stat | None]:
        return _listing(_endpoint(), pinned(self.url, {}), recursive)

    def _fetch(self, start: int, stop: int | None) -> Span:
        if copy := _copy_of(file := pinned(self.url, {})):
            return Span(copy.read(start, stop), os.path.getsize(copy.url), file.revision)
        if hf.is_offline_mode() and not self.is_file():
            raise FileNotFoundError
        if stop is not None and stop <= _HEAD_BYTES:
            return (head := _head(file))._replace(data=head.data[start:stop])
        return _span(file, start, stop)


def pinned(url: str, commits: dict[str, str]) -> hf.HfUri:
    """The same place in the commit that its branch or tag names. `commits` keeps the answer for later calls."""
    place = _parse(url)
    revision = place.revision or "main"
    if COMMIT.fullmatch(revision):
        return place
    address = f"{_endpoint()}/api/{place.type}s/{place.id}/revision/{quote(revision, safe='')}?expand=sha"
    if address not in commits:
        # Online, `resolve_revision` would not wait out a rate limit, and might settle for an older commit.
        with _translated(url):
            offline = hf.is_offline_mode() and hf.resolve_revision(**_repository(place)).resolved
            commits[address] = offline or _get(address, {}).json()["sha"]
    return replace(place, revision=commits[address])


def model_file(model: str, revision: str | None, name: str) -> LocalPath | None:
    """A file in the client's cache, in a folder named for its commit. None only if it is known not to exist."""
    with suppress(FileNotFoundError), _translated(f"{name} of {model}"):
        if revision and COMMIT.fullmatch(revision):
            with suppress(errors.CachedRepoTreeNotFoundError):
                if all(file.path != name for file in hf.get_cached_repo_tree(model, revision=revision)):
                    note_absent(model, revision, name)
                    return None
        return LocalPath(hf.hf_hub_download(model, name, revision=revision, endpoint=_endpoint()))
    return None


def shard_cache_folder() -> str:
    """The place that the client sets aside, under `HF_HOME`, for files that a library manages."""
    return os.path.join(constants.HF_ASSETS_CACHE, "shardwright")


def _parse(url: str) -> hf.HfUri:
    with suppress(ValueError):
        if url == without_credentials(url) and (place := hf.parse_hf_uri(url)).is_repo:
            return place
    form = "hf://datasets/OWNER/NAME[@REVISION][/PATH]"
    raise RecipeError(f"{without_credentials(url)}: write it as {form}. A token goes in HF_TOKEN")


@lru_cache(maxsize=256)
def _listing(endpoint: str, folder: hf.HfUri, recursive: bool) -> dict[str, Stat | None]:
    """A commit cannot change, so it is listed once."""
    online = partial(hf.HfApi(endpoint).list_repo_tree, path_in_repo=folder.path_in_repo, recursive=recursive)
    prefix = f"{folder.path_in_repo}/".lstrip("/")
    found: dict[str, Stat | None] = {}
    with suppress(FileNotFoundError), _translated(folder.to_uri()):
        entries = (hf.get_cached_repo_tree if hf.is_offline_mode() else online)(**_repository(folder))
        for entry in (each for each in entries if each.path.startswith(prefix)):
            name = entry.path.removeprefix(prefix)
            if isinstance(entry, hf.RepoFile) and (recursive or "/" not in name):
                found[name] = Stat(entry.size, f"{entry.size}-{entry.lfs.sha256 if entry.lfs else entry.blob_id}", 0.0)
            else:
                found[name.partition("/")[0] + "/"] = None
    return found


def _span(file: hf.HfUri, start: int, stop: int | None) -> Span:
    wanted = range_header(start, stop) | {"Accept-Encoding": "identity"}
    with _translated(file.to_uri()):
        try:
            reply = _get(hf.hf_hub_url(filename=file.path_in_repo, endpoint=_endpoint(), **_repository(file)), wanted)
        except errors.HfHubHTTPError as error:
            if error.response.status_code != 416:
                raise
            return Span(b"")
    if reply.status_code == 206:
        return Span(reply.content, int(reply.headers["Content-Range"].partition("/")[2]), file.revision)
    return Span(reply.content[start:stop], len(reply.content), file.revision)


@lru_cache(maxsize=1024)
def _head(file: hf.HfUri) -> Span:
    """The Hub counts requests, and opening a shard looks at its first bytes more than once."""
    return _span(file, 0, _HEAD_BYTES)


def _get(address: str, headers: dict[str, str]) -> Any:
    timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
    reply = http_backoff("GET", address, headers=build_hf_headers() | headers, timeout=timeout)
    hf.hf_raise_for_status(reply)
    return reply


def _download(file: hf.HfUri, **options: Any) -> LocalPath:
    # No progress bars from the background, in the middle of a build's or a training's log.
    options |= _repository(file) | {"endpoint": _endpoint(), "tqdm_class": partial(tqdm, disable=True)}
    return LocalPath(hf.hf_hub_download(filename=file.path_in_repo, **options))


def _copy_of(file: hf.HfUri) -> LocalPath | None:
    path = hf.try_to_load_from_cache(filename=file.path_in_repo, **_repository(file))
    return LocalPath(path) if isinstance(path, str) else None


def _room_for_copies() -> float:
    with suppress(OSError):
        os.makedirs(constants.HF_HUB_CACHE, exist_ok=True)
    is_writable = os.access(constants.HF_HUB_CACHE, os.W_OK)
    return shutil.disk_usage(constants.HF_HUB_CACHE).free * _SHARE_OF_FREE_DISK if is_writable else -1


def _is_as_listed(copy: LocalPath, stat: Stat) -> bool:
    """The client checks only the size of a download, and nothing of what its cache holds."""
    if hf.is_offline_mode():  # a cached listing lacks the hashes of large files
        return os.path.getsize(copy.url) == stat.size
    listed = stat.stamp.partition("-")[2]
    hasher = hashlib.sha1(b"blob %d\0" % stat.size) if COMMIT.fullmatch(listed) else hashlib.sha256()
    for block in copy.blocks():
        hasher.update(block)
    return hasher.hexdigest() == listed


def _repository(place: hf.HfUri) -> dict[str, Any]:
    return {"repo_id": place.id, "repo_type": place.type, "revision": place.revision}


def _endpoint() -> str:
    """The client reads this variable only when it is imported."""
    return os.environ.get("HF_ENDPOINT", constants.ENDPOINT).rstrip("/")


@contextmanager
def _translated(place: object) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client's errors have no common base
        replies = (each.response for each in (error, error.__cause__) if isinstance(each, errors.HfHubHTTPError))
        status = next((reply.status_code for reply in replies), None)
        kind: type[OSError] = Refused
        if isinstance(error, errors.RevisionNotFoundError):
            cause = "the repository has no such revision"
        elif isinstance(error, errors.GatedRepoError):
            cause = "the repository is gated: accept its terms, and set HF_TOKEN"
        elif isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError) or status in (401, 403):
            cause = "there is no such repository, or it is private and needs HF_TOKEN or `hf auth login`"
        elif status == 404:
            kind, cause = FileNotFoundError, "it does not exist"
        elif isinstance(error, errors.LocalEntryNotFoundError):
            answer = f"answered with status {status}" if status else "cannot be reached"
            kind, cause = StorageError, f"it is not cached, and the Hub {answer}"
        else:
            kind, cause = StorageError, without_credentials(" ".join(str(error).split()))
        raise kind(f"cannot read {place}: {cause}") from None
