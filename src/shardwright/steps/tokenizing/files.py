"""Where a tokenizer's files are: in a folder, at a URL, or on the Hugging Face Hub."""

import os
import re
from contextlib import suppress
from functools import cached_property
from typing import Any

import orjson

from shardwright.core.errors import RecipeError
from shardwright.core.storage import Location, locate, pinned
from shardwright.core.storage.urls import without_credentials

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(?<!\.json)", re.ASCII)


def portable(path: str) -> str:
    """A path as the manifest may show it: of an absolute one or a URL, only the last name."""
    if "://" in path:
        path = "/" + without_credentials(path).partition("?")[0]
    return os.path.basename(path.rstrip("/")) if os.path.isabs(path) else path


def parse_object(content: bytes, what: str) -> dict[str, Any]:
    try:
        parsed = orjson.loads(content.removeprefix(b"\xef\xbb\xbf"))
    except orjson.JSONDecodeError as error:
        raise RecipeError(f"{what} is not valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise RecipeError(f"{what} is not a JSON object")
    return parsed


class TokenizerFiles:
    """A `tokenizer.json` and the files beside it. A local one wins over a Hub model of the same name."""

    def __init__(self, name: str, revision: str | None, folder: str) -> None:
        self.name = name
        self.revision = revision
        given = locate(pinned(name), folder)
        self._main = given if name.endswith(".json") or given.is_file() else given / "tokenizer.json"
        self._on_hub = bool(_HUB_NAME.fullmatch(name)) and not self._main.is_file()
        if revision and not self._on_hub:
            raise RecipeError(f"tokenizer {name!r} is not on the Hub, so it has no `revision`")

    def main(self) -> bytes:
        if not self._file.is_file():
            raise RecipeError(f"tokenizer {self.name!r}: there is no file {self._file}")
        return self._file.read()

    def beside(self, filename: str) -> bytes | None:
        """None if there is no such file. One that may exist and cannot be had is an error."""
        if self._on_hub:
            file = self._from_hub(filename, commit=self._file.parent.name)
        else:
            file = self._file.with_name(filename)
        return file.read() if file and file.is_file() else None

    @cached_property
    def _file(self) -> Location:
        if file := self._from_hub("tokenizer.json") if self._on_hub else self._main:
            return file
        raise RecipeError(
            f"tokenizer {self.name!r} has no tokenizer.json on the Hub: check the name, or write one with "
            "transformers' `save_pretrained` and give its path"
        )

    def _from_hub(self, filename: str, commit: str | None = None) -> Location | None:
        from shardwright.core.storage.hub_cache import cached_model_file

        with suppress(KeyError):
            return cached_model_file(self.name, commit or self.revision, filename)
        from shardwright.core.storage import hub

        try:
            return hub.model_file(self.name, commit or self.revision, filename)
        except hub.Refused as error:
            what = f"tokenizer {self.name!r} is neither a file nor a model that the Hub will serve"
            raise RecipeError(*error.at(what)) from None
