"""A dataset's card: our section of a repository's README.md, and the `configs` in its metadata."""

import fnmatch
import glob
import os
import re
from collections.abc import Collection
from typing import Any

import yaml
from huggingface_hub.repocard import RepoCard

from shardwright.core import manifest as manifests
from shardwright.core.errors import DataError, storage_errors
from shardwright.core.manifest import Manifest
from shardwright.core.storage import locate
from shardwright.uploading.card_text import describe
from shardwright.uploading.repository import Address

README = "README.md"
_DATASETS_READS = {
    "parquet": (".parquet",),
    "jsonl": (".jsonl", ".jsonl.gz", ".jsonl.zst"),
    "hf": (".arrow",),
    "webdataset": (".tar",),
}
"""The formats that `load_dataset` opens. It goes by the suffix, which `output.filename` may have changed."""


def card(path: str | os.PathLike[str], to: str = "hf://datasets/OWNER/NAME") -> str:
    """The README.md that `push` would give a new repository at `to`."""
    with storage_errors():
        return with_card(b"", manifests.find(locate(path))[1], Address.parse(to), ())


def with_card(readme: bytes, manifest: Manifest, address: Address, present: Collection[str]) -> str:
    """Replace our section and our config, and keep all else. `present` are the repository's files."""
    try:
        page = RepoCard(readme.decode("utf-8-sig") or "---\n\n---\n")
        configs = {each["config_name"]: each for each in page.data.get("configs") or []}
    except (ValueError, TypeError, KeyError, yaml.YAMLError) as error:
        raise DataError(f"the {README} of {address.repository} cannot be read: {error}") from None
    name = re.sub(r"[^\w.-]", "-", address.folder) or "default"
    begin, end = (f"<!-- shardwright: {word} {name} -->" for word in ("begin", "end"))
    earlier = re.search(rf"^{re.escape(begin)}\r?$.*?^{re.escape(end)}", page.text, re.MULTILINE | re.DOTALL)
    config = _config(name, manifest, address, present)
    if not earlier and configs.get(name, config) != config:
        raise DataError(
            f"the {README} of {address.repository} has a config {name!r} that Shardwright did not write: remove "
            "it, or push into a folder of the repository"
        )
    if kept := [each for each in (configs | {name: config}).values() if each]:
        page.data["configs"] = kept
    else:
        page.data.pop("configs")
    page.data["tags"] = page.data.get("tags") or ["shardwright"]
    section = f"{begin}\n\n{describe(manifest, address, config)}\n\n{end}"
    text = page.text
    page.text = text[: earlier.start()] + section + text[earlier.end() :] if earlier else f"{text}\n{section}\n"
    return page.content


def _config(name: str, manifest: Manifest, address: Address, present: Collection[str]) -> dict[str, Any] | None:
    if not all(chunk.file.endswith(_DATASETS_READS.get(manifest.format, ())) for chunk in manifest.chunks):
        return None
    everything = sorted({*present, *(address.path_of(entry.file) for entry in manifest.entries)})
    splits: dict[str, str | list[str]] = {}
    for split in manifest.splits:
        allowed = re.sub(r"\W", "_", split)
        while allowed in splits or allowed == "all":  # datasets keeps `all` for the splits together
            allowed += "_"
        files = [address.path_of(chunk.file) for chunk in manifest.chunks if chunk.split == split]
        splits[allowed] = _patterns(files, everything)
    return {"config_name": name, "data_files": [{"split": split, "path": path} for split, path in splits.items()]}


def _patterns(files: list[str], everything: list[str]) -> str | list[str]:
    """One glob if it gives just these files, in their order. Each name in a list costs datasets a look-up."""
    folder, _, name = files[0].rpartition("/")
    pattern = f"{glob.escape(folder)}/*.{glob.escape(name.rpartition('.')[2])}".lstrip("/")
    return pattern if fnmatch.filter(everything, pattern) == files else list(map(glob.escape, files))
