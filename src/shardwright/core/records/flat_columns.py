"""Picking rows out of many arrays with one copy. Arrow's `take` would first join the arrays.

An Arrow *view* is 16 bytes that point to a value in any of several buffers. Views are joined and put in order in
place of the values, which are copied only at the end.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from shardwright.core.records import arrays, taking
from shardwright.core.records.leaves import Leaf
from shardwright.core.records.offsets import offsets_of

_VIEW = np.dtype("V16")
_MOST_BYTES = 2**31 - 1
"""As far into a buffer as a view can point."""


class FlatColumn(NamedTuple):
    """Numbers, texts, bytes or lists of numbers, without nulls."""

    type: pa.DataType
    entries: npt.NDArray[Any]
    """The numbers themselves, or a view of each other value."""
    buffers: list[pa.Buffer] | None
    """Those that the views point into."""

    @classmethod
    def of(cls, column: pa.Array) -> "FlatColumn | None":
        """Without a copy of the values. None for any other column."""
        leaf = Leaf.of(taking.as_byte_strings(column) if taking.is_list_of_numbers(column) else column)
        if leaf is None or leaf.data.size > _MOST_BYTES:
            return None
        if leaf.offsets is None:
            return cls(column.type, arrays.to_numpy(column), None)
        return cls._of_views(column.type, leaf._replace(type=pa.binary()).array().cast(pa.binary_view()))

    @classmethod
    def of_texts(cls, texts: pa.Array) -> "FlatColumn":
        """`of`, as large strings, and also for no texts or only empty ones."""
        return cls._of_views(pa.large_string(), texts.cast(pa.string_view()))

    @classmethod
    def _of_views(cls, arrow_type: pa.DataType, views: pa.Array) -> "FlatColumn":
        _, entries, *buffers = views.buffers()
        return cls(arrow_type, np.frombuffer(entries, _VIEW, len(views)), [each for each in buffers if each])

    @classmethod
    def joined(cls, parts: Sequence["FlatColumn"]) -> "FlatColumn":
        """Columns of one type, end to end."""
        if parts[0].buffers is None:
            return cls(parts[0].type, np.concatenate([each.entries for each in parts]), None)
        return cls._of_views(parts[0].type, pa.concat_arrays([each._views() for each in parts]))

    def take(self, rows: npt.NDArray[Any]) -> "FlatColumn":
        return self._replace(entries=self.entries.take(rows))

    def array(self) -> pa.Array:
        if self.buffers is None:
            return arrays.from_numpy(self.entries)
        strings = self._views().cast(pa.large_binary())
        if pa.types.is_list(self.type):
            return taking.from_byte_strings(strings, self.type)
        # Text is not checked again, as a cast from bytes would do.
        is_text = self.type in (pa.string(), pa.large_string())
        return (strings.view(pa.large_string()) if is_text else strings).cast(self.type)

    def concatenated(self, counts: npt.ArrayLike) -> pa.Array:
        """So many neighbouring values at a time as one, in large byte strings."""
        _, offsets, data = self._views().cast(pa.large_binary()).buffers()
        edges = np.frombuffer(offsets, np.int64)[offsets_of(counts)]
        return pa.Array.from_buffers(pa.large_binary(), len(edges) - 1, [None, pa.py_buffer(edges), data])

    def _views(self) -> pa.Array:
        buffers = [None, pa.py_buffer(self.entries.view(np.uint8)), *(self.buffers or ())]
        return pa.Array.from_buffers(pa.binary_view(), len(self.entries), buffers)
