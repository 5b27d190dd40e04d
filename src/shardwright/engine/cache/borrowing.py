"""Values that reach the end of the steps just as a local input file holds them are not written to the cache again.

A block then *borrows* them: it keeps only their place in that file, and their checksum. The file is known by its
digest, and `Cache.lenders` says where it is now, so inputs may be moved.
"""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

import numpy as np
import orjson
import pyarrow as pa

from shardwright.core import digests
from shardwright.core.records import arrays, leaves
from shardwright.core.records.leaves import Leaf
from shardwright.core.storage import Location
from shardwright.engine.cache import Cache, DamagedCache

_LOANS = b"shardwright.loans"
_LEAST_BYTES = 1 << 18
"""Less than this is quicker to write than to look up."""


class _Loan(NamedTuple):
    type: str
    file_digest: str
    offset: int
    size: int
    checksum: str


@dataclass(frozen=True)
class Lenders:
    """The files that one piece may borrow from."""

    cache: Cache
    paths: Mapping[str, str]
    """By each file's digest."""

    def hollowed(self, table: pa.Table) -> tuple[pa.Table, int]:
        """The table without the values that it can borrow, and how many bytes those take."""
        loans: dict[str, _Loan] = {}
        numbers = count()

        def hollow(values: pa.Array) -> pa.Array:
            number, leaf = next(numbers), Leaf.of(values)
            if leaf is None or (loan := self._loan(leaf)) is None:
                return values
            loans[str(number)] = loan
            if leaf.offsets is None:
                return pa.Array.from_buffers(pa.binary(0), len(values), [None, pa.py_buffer(b"")])
            return arrays.from_numpy(leaf.offsets[1:])

        hollow_table = leaves.changed(table, hollow) if self.paths else table
        if not loans:
            return table, 0
        metadata = {_LOANS: orjson.dumps(loans, default=list)}
        return hollow_table.replace_schema_metadata(metadata), sum(loan.size for loan in loans.values())

    def _loan(self, leaf: Leaf) -> _Loan | None:
        """Readers map local files, so values that no step has touched are still a slice of a whole file's buffer."""
        whole = data = leaf.data
        if data.size < _LEAST_BYTES:
            return None
        while whole.parent is not None:
            whole = whole.parent
        offset = data.address - whole.address
        for digest, path in self.paths.items():
            with suppress(FileNotFoundError):  # the reader reports that
                if os.path.getsize(path) == whole.size and mapped(path, offset, data.size).equals(data):
                    _note(self.cache.lenders / digest, path)
                    return _Loan(str(leaf.type), digest, offset, data.size, digests.of_bytes(data))
        return None


def filled(table: pa.Table, cache: Cache) -> pa.Table:
    """The reverse of `Lenders.hollowed`. Raises `DamagedCache` if a file no longer holds what it lent."""
    loans, numbers = orjson.loads(table.schema.metadata[_LOANS]), count()

    def fill(values: pa.Array) -> pa.Array:
        if (stored := loans.get(str(next(numbers)))) is None:
            return values
        loan = _Loan(*stored)
        offsets = None if values.type == pa.binary(0) else np.append(0, arrays.to_numpy(values))
        return Leaf(pa.type_for_alias(loan.type), _lent(loan, cache), offsets).array()

    return leaves.changed(table.replace_schema_metadata(), fill)


def follow(cache: Cache, files: Iterable[tuple[str, Location]]) -> None:
    """Note where the files that have lent values are now. Each is given with its digest."""
    lenders = set(cache.lenders.children()) if cache.root.is_local else set()
    for digest, place in files if lenders else ():
        if digest in lenders and place.is_local:
            _note(cache.lenders / digest, place.url)


def mapped(path: str, offset: int, size: int) -> pa.Buffer:
    """Fewer bytes if the file ends before."""
    with pa.memory_map(path) as file:
        file.seek(min(offset, file.size()))
        return file.read_buffer(min(size, file.size() - file.tell()))


def _note(pointer: Location, path: str) -> None:
    if pointer.read_if_any() != os.fsencode(path):
        pointer.write(os.fsencode(path), durable=False)


def _lent(loan: _Loan, cache: Cache) -> pa.Buffer:
    path = os.fsdecode((cache.lenders / loan.file_digest).read_if_any() or b"")
    with suppress(OSError, ValueError):  # whatever is wrong with the input, reading it again will say
        if digests.of_bytes(data := mapped(path, loan.offset, loan.size)) == loan.checksum:
            return data
    raise DamagedCache(f"the cache relies on {path or 'an input file'}, which has changed or is gone")
