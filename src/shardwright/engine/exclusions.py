"""The list that `exclude` names, held as hashes so that none of its lines reaches the cache or the output."""

from collections.abc import Sequence
from typing import Any, Self
from uuid import UUID

import numpy as np
import numpy.typing as npt

from shardwright.core import digests
from shardwright.core.errors import RecipeError
from shardwright.core.frozen import frozen
from shardwright.core.records import measures
from shardwright.core.storage import Location, locate, pinned
from shardwright.recipe.sections import Exclude

EXCLUDED = "excluded"
"""The reason under which reading drops a listed record."""
TAKEN_BACK = "taken back"
"""The same, for one that had been appended before it was listed."""

Hashes = npt.NDArray[np.bytes_]
"""Sixteen bytes for each value. They are empty for a value that no line can spell."""


@frozen(eq=False)
class ExclusionList:
    field: str
    place: Location
    hashes: Hashes
    """Sorted, each once."""
    lines: npt.NDArray[np.int64]
    """The first line that has each, from 1."""
    digest: str
    """Of the values alone, whatever their order."""

    @classmethod
    def load(cls, given: Exclude, folder: str) -> Self:
        place = locate(pinned(given.values), folder)
        if (data := place.read_if_any()) is None:
            raise RecipeError(f"exclude.values: there is no file {place}")
        try:
            text = data.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            line = data.count(b"\n", 0, error.start) + 1
            raise RecipeError(f"exclude.values: {place}, line {line}: it is not UTF-8 text: save it as such") from None
        hashes, first = np.unique(hashes_of(text.replace("\r\n", "\n").replace("\r", "\n").split("\n")), True)
        given_values = hashes != b""
        hashes = hashes[given_values]
        return cls(given.field, place, hashes, first[given_values] + 1, digests.of_bytes(hashes.tobytes()))

    def describe(self) -> dict[str, str]:
        return {"field": self.field, "digest": self.digest}

    def find(self, hashes: Hashes) -> tuple[npt.NDArray[np.int64], npt.NDArray[np.int64]]:
        """The places of the listed ones: among `hashes`, and in the list."""
        places = np.searchsorted(self.hashes, hashes)
        inside = np.flatnonzero(places < len(self.hashes))
        found = inside[self.hashes[places[inside]] == hashes[inside]]
        return found, places[found]


def hashes_of(values: Sequence[Any]) -> Hashes:
    texts = [(each.strip() or None) if isinstance(each, str) else _as_line(each) for each in values]
    return measures.key_hashes(texts).astype(">u8").view("S16").ravel()


def _as_line(value: Any) -> str | None:
    """An id is a float if pandas has saved it beside a missing one, and Parquet's UUIDs are read as bytes."""
    if isinstance(value, bytes) and len(value) == 16:
        value = UUID(bytes=value)
    if isinstance(value, float | np.floating) and value.is_integer():
        value = int(value)
    return str(value) if isinstance(value, int | np.integer | UUID) and not isinstance(value, bool) else None
