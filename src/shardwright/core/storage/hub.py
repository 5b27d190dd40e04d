"""Repositories on the Hugging Face Hub, read-only. Nothing is cached, so a new commit is always seen."""

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import quote

import huggingface_hub
import orjson
from huggingface_hub.errors import HfUriError, HFValidationError
from huggingface_hub.utils import build_hf_headers

from shardwright.core.errors import RecipeError
from shardwright.core.storage.base import Stat
from shardwright.core.storage.store import Failure
from shardwright.core.storage.urls import Url
from shardwright.core.storage.web import Response, Web

_FORM = "hf://datasets/OWNER/NAME[@REVISION]/PATH"


def _parse(url: Url) -> Any:
    if url.user_info or url.query:
        raise RecipeError(f"{url.public}: a token goes in HF_TOKEN, not in the URL")
    try:
        place = huggingface_hub.parse_hf_uri(url.public)
    except (HfUriError, HFValidationError):
        raise FileNotFoundError from None  # such as the folder above a repository
    if place.is_bucket:
        raise RecipeError(f"{url.public}: only repositories can be read from the Hub, as in {_FORM}")
    return place


def _describe(size: int, content_id: str) -> Stat:
    return Stat(size, f"{size}-{content_id}", 0.0)


class Hub(Web):
    def __init__(self) -> None:
        super().__init__()
        self._endpoint = os.environ.get("HF_ENDPOINT", huggingface_hub.constants.ENDPOINT).rstrip("/")

    def _identity(self) -> dict[str, str]:
        if huggingface_hub.is_offline_mode():
            raise Failure("HF_HUB_OFFLINE is set")
        return build_hf_headers(library_name="shardwright")

    def locate(self, url: Url) -> tuple[str, dict[str, str]]:
        place = _parse(url)
        if not place.path_in_repo:
            raise FileNotFoundError
        address = huggingface_hub.hf_hub_url(
            place.id, place.path_in_repo, repo_type=place.type, revision=place.revision, endpoint=self._endpoint
        )
        return address, self._identity()

    def refusal(self, response: Response) -> Exception:
        code = response.headers.get("X-Error-Code")
        if code == "RevisionNotFound":
            return Failure("the repository has no such revision")
        if code == "GatedRepo":
            return Failure("the repository is gated: accept its terms on the Hub, and set HF_TOKEN")
        if code == "RepoNotFound" or response.status == 401:
            return Failure(f"there is no such repository, or it is private and needs HF_TOKEN. The form is {_FORM}")
        return super().refusal(response)

    def stat(self, url: Url) -> Stat | None:
        async def take(response: Response) -> Stat:
            # For a large file the Hub tells these beside its redirect. They are what a listing gives.
            linked = next((hop.headers for hop in response.history if "X-Linked-Etag" in hop.headers), response.headers)
            etag = linked.get("X-Linked-Etag") or response.headers.get("ETag")
            size = linked.get("X-Linked-Size") or response.headers.get("Content-Length")
            if not (etag and size):
                raise Failure("the Hub told no size or checksum")
            return _describe(int(size), etag.removeprefix("W/").strip('"'))

        try:
            return self.ask("HEAD", *self.locate(url), take)
        except FileNotFoundError:
            return None

    def _tree(self, url: Url, *, recursive: bool) -> Iterator[tuple[str, dict[str, Any]]]:
        async def take(response: Response) -> tuple[bytes, Any]:
            following = response.links.get("next")
            return await response.read(), following and following["url"]

        with suppress(FileNotFoundError):
            place = _parse(url)
            revision, folder = quote(place.revision or "main", safe=""), quote(place.path_in_repo, safe="")
            tree = f"{self._endpoint}/api/{place.type}s/{place.id}/tree/{revision}/{folder}".rstrip("/")
            address = f"{tree}?recursive={str(recursive).lower()}"
            prefix = f"{place.path_in_repo}/".lstrip("/")
            while address:
                page, address = self.ask("GET", str(address), self._identity(), take)
                for entry in orjson.loads(page):
                    if entry["path"].startswith(prefix):
                        yield entry["path"].removeprefix(prefix), entry

    def children(self, url: Url) -> list[str]:
        return [name for name, _ in self._tree(url, recursive=False)]

    def walk(self, url: Url) -> dict[str, Stat]:
        return {
            name: _describe(entry["size"], (entry.get("lfs") or entry)["oid"])
            for name, entry in self._tree(url, recursive=True)
            if entry["type"] == "file"
        }
