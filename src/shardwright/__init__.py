"""Raw training data to exact, reproducible shards."""

import importlib
from typing import TYPE_CHECKING, Any

from shardwright.core import gc_pause
from shardwright.core.errors import BuildError, DataError, RecipeError, ShardwrightError, StorageError

if TYPE_CHECKING:
    from shardwright.core.records.media import Audio, Image, Video
    from shardwright.engine.build import BuildResult, build
    from shardwright.litdata_names import TokensLoader
    from shardwright.loaders.collate import collate_packed
    from shardwright.loaders.mixed import MixedLoader
    from shardwright.loaders.rows import open
    from shardwright.loaders.sampler import RowSampler
    from shardwright.loaders.tokens import TokenLoader
    from shardwright.recipe import Recipe
    from shardwright.shortcuts import convert, optimize, plan
    from shardwright.uploading.cards import card
    from shardwright.uploading.pushing import push

__version__ = "1.1.0"
__all__ = [
    "Audio",
    "BuildError",
    "BuildResult",
    "DataError",
    "Image",
    "MixedLoader",
    "Recipe",
    "RecipeError",
    "RowSampler",
    "ShardwrightError",
    "StorageError",
    "TokenLoader",
    "TokensLoader",
    "Video",
    "build",
    "card",
    "collate_packed",
    "convert",
    "open",
    "optimize",
    "plan",
    "push",
]

# Imported on first use, so that `shardwright --help` and a training job pay only for what they call.
_HOMES = {
    "Audio": "core.records.media",
    "BuildResult": "engine.build",
    "Image": "core.records.media",
    "MixedLoader": "loaders.mixed",
    "Recipe": "recipe",
    "RowSampler": "loaders.sampler",
    "TokenLoader": "loaders.tokens",
    "TokensLoader": "litdata_names",
    "Video": "core.records.media",
    "build": "engine.build",
    "card": "uploading.cards",
    "collate_packed": "loaders.collate",
    "convert": "shortcuts",
    "open": "loaders.rows",
    "optimize": "shortcuts",
    "plan": "shortcuts",
    "push": "uploading.pushing",
}


def __getattr__(name: str) -> Any:
    if name in ("StreamingDataset", "StreamingDataLoader"):  # not in `__all__`, since litdata may be absent
        return importlib.import_module("shardwright.litdata_names").of_litdata(name)
    if name not in _HOMES:
        raise AttributeError(f"module 'shardwright' has no attribute {name!r}")
    return getattr(gc_pause.imported(f"shardwright.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
