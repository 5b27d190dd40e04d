"""An input as it was listed. A digest of that tells whether anything changed, with no `InputFile` made."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Self

from shardwright.core import digests
from shardwright.core.frozen import frozen
from shardwright.core.storage import Stat, names
from shardwright.sources.base import InputFile
from shardwright.sources.discovery import repeats
from shardwright.sources.discovery.walking import Walk
from shardwright.sources.registry import SOURCES, source_for


@frozen
class Discovery:
    files: list[InputFile]
    """In the order in which they are read."""
    passed_over: list[str]
    """The names of files that are there and are not read, hidden files and leftovers aside."""
    warnings: Sequence[str] = ()
    """What else the user should know of this choice of files."""


@frozen
class Listing:
    count: int
    """About how many files there are."""
    discover: Callable[[], Discovery]
    digest: Callable[[], str]
    """With the same options and release, listings of one digest give the same `Discovery`."""

    @classmethod
    def of(cls, found: Discovery) -> Self:
        return cls(len(found.files), lambda: found, lambda: _digest_of(found))

    @classmethod
    def of_walk(
        cls, walk: Walk, offered: Mapping[str, Stat], format: str | None, discover: Callable[[], Discovery]
    ) -> Self:
        """`discover` chooses among the `offered` files."""

        discover = cache(discover)

        def digest() -> str:
            # Which files of an earlier output are read depends on its `latest`.
            if _needs_other_code(offered, format) or repeats.meets_outputs(walk, offered):
                return _digest_of(discover())
            texts = walk.seen, offered, (stat.stamp for stat in offered.values()), walk.warnings
            return digests.of_json(walk.root.url, list(map(_of_texts, texts)))

        return cls(len(offered), discover, digest)


def _needs_other_code(offered: Iterable[str], format: str | None) -> bool:
    """A plug-in may choose its files by anything, and an optional library may change while this release stays."""
    if format:
        return format not in SOURCES.builtin or bool(SOURCES.get(format).libraries)
    kinds = filter(None, map(source_for, set(map(names.suffix, offered))))
    return any(kind.libraries or f"{kind.__module__}:{kind.__name__}" not in SOURCES.builtin.values() for kind in kinds)


def _digest_of(found: Discovery) -> str:
    sources = {id(file.source): file.source for file in found.files}
    keys = {
        number: f"{type(source).__qualname__} {source.model_dump_json()} {source.library_versions()}"
        for number, source in sources.items()
    }
    files = (
        text
        for file in found.files
        for text in (file.name, file.location.url, file.stat.stamp, keys[id(file.source)], repr(file.companions))
    )
    return digests.of_json(list(map(_of_texts, (files, found.passed_over, found.warnings))))


def _of_texts(texts: Iterable[str]) -> str:
    """The name of a file that is passed over need not be valid UTF-8."""
    return digests.of_bytes("\0".join(texts).encode(errors="surrogatepass"))
