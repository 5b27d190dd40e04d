"""Where a tokenizer's files are: in a folder, at a URL, or on the Hugging Face Hub."""

import os
import re
from pathlib import Path
from typing import Any

import orjson

from shardwright.core.errors import RecipeError, StorageError
from shardwright.core.storage import locate
from shardwright.core.storage.urls import without_credentials

_COMMIT = re.compile(r"[0-9a-f]{40}")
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
        self._revision = revision
        given = locate(name, folder)
        self._main = given if name.endswith(".json") or given.is_file() else given / "tokenizer.json"
        self._on_hub = bool(_HUB_NAME.fullmatch(name)) and not self._main.is_file()
        if revision and not self._on_hub:
            raise RecipeError(f"tokenizer {name!r} is not on the Hub, so it has no `revision`")

    def main(self) -> bytes:
        if not self._on_hub:
            if not self._main.is_file():
                raise RecipeError(f"tokenizer {self.name!r}: there is no file {self._main}")
            return self._main.read()
        content = self._from_hub("tokenizer.json", needed=True)
        if content is None:
            raise RecipeError(
                f"tokenizer {self.name!r} has no tokenizer.json on the Hub: write one with transformers' "
                "`save_pretrained`, and give its path"
            )
        return content

    def beside(self, filename: str) -> bytes | None:
        if self._on_hub:
            return self._from_hub(filename, needed=False)
        file = self._main.with_name(filename)
        return file.read() if file.is_file() else None

    def _from_hub(self, filename: str, needed: bool) -> bytes | None:
        # What is cached for a commit cannot go stale, and importing the Hub's client is slow.
        if self._revision and _COMMIT.fullmatch(self._revision):
            model = _hub_cache() / f"models--{self.name.replace('/', '--')}"
            if (cached := model / "snapshots" / self._revision / filename).is_file():
                return cached.read_bytes()
            if (model / ".no_exist" / self._revision / filename).exists():
                return None
        return self._download(filename, needed)

    def _download(self, filename: str, needed: bool) -> bytes | None:
        from huggingface_hub import errors, hf_hub_download

        what = f"tokenizer {self.name!r}"
        try:
            return Path(hf_hub_download(self.name, filename, revision=self._revision)).read_bytes()
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.RevisionNotFoundError:
            raise RecipeError(f"{what} has no revision {self._revision!r} on the Hub") from None
        except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError, errors.HFValidationError) as error:
            status = _status(error) or _status(error.__cause__)
            if not needed and status in (None, 403, 404):
                return None  # offline, or a mirror that holds only some of the files
            if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
                raise RecipeError(
                    f"{what} is neither a file nor a model that the Hugging Face Hub will serve: "
                    "check the name, and for a private or gated model set HF_TOKEN"
                ) from None
            cause = f"answered with status {status}" if status else "cannot be reached"
            raise StorageError(f"{what} is not a file and not cached, and the Hub {cause}") from None


def _status(error: BaseException | None) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _hub_cache() -> Path:
    """The folder that huggingface_hub would use."""
    variable = os.environ.get
    home = variable("HF_HOME", os.path.join(variable("XDG_CACHE_HOME", "~/.cache"), "huggingface"))
    cache = variable("HF_HUB_CACHE", variable("HUGGINGFACE_HUB_CACHE", os.path.join(home, "hub")))
    return Path(os.path.expandvars(cache)).expanduser()
