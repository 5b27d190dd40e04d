"""Values that reach the end of the steps just as a local input file holds them are not written to the cache again.

A block then *borrows* them: it keeps only their place in that file, and their checksum. The file is known by its
digest, and `Cache.lenders` says where it is now, so inputs may be moved. Borrowed values are mapped and not copied,
so whoever has used them must then check that the file is unchanged.
"""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import count
from typing import NamedTuple

import numpy as np
import orjson
import pyarrow as pa

from shardwright.core import digests
from shardwright.core.frozen import frozen
from shardwright.core.records import arrays, leaves
from shardwright.core.records.leaves import Leaf
from shardwright.core.storage import LocalPath, Location
from shardwright.core.storage.mapping import Mappings, mapped
from shardwright.engine.cache import Cache, DamagedCache

_LOANS = b"shardwright.loans"
_LEAST_BYTES = 1 << 18
"""Less than this is quicker to write than to look up."""


class Lender(NamedTuple):
    """An input file as a snapshot saw it."""

    path: str
    stamp: str

    def check(self) -> None:
        if (stat := LocalPath(self.path).stat()) is None or stat.stamp != self.stamp:
            raise DamagedCache(f"the cache relies on {self.path}, which has changed or is gone")

    def note(self, pointer: Location) -> None:
        if pointer.read_if_any() != (content := os.fsencode("\0".join(self))):
            pointer.write(content, durable=False)


class _Loan(NamedTuple):
    type: str
    file_digest: str
    offset: int
    size: int
    checksum: str


@frozen
class Lenders:
    """The files that one piece may borrow from."""

    cache: Cache
    files: Mapping[str, tuple[str, Lender]]
    """By their paths, each with its digest."""
    mappings: Mappings
    """What the piece's readers have mapped."""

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

        hollow_table = leaves.changed(table, hollow) if self.files else table
        if not loans:
            return table, 0
        metadata = {_LOANS: orjson.dumps(loans, default=list)}
        return hollow_table.replace_schema_metadata(metadata), sum(loan.size for loan in loans.values())

    def _loan(self, leaf: Leaf) -> _Loan | None:
        """Readers map local files, so values that no step has touched are still a slice of the file's buffer."""
        data = leaf.data
        if data.size < _LEAST_BYTES or not (place := self.mappings.place_of(data)):
            return None
        path, offset = place
        if path not in self.files:
            return None
        digest, lender = self.files[path]
        lender.note(self.cache.lenders / digest)
        return _Loan(str(leaf.type), digest, offset, data.size, digests.of_bytes(data))


def filled(table: pa.Table, cache: Cache) -> tuple[pa.Table, set[Lender]]:
    """The reverse of `Lenders.hollowed`, with the files that the table now maps."""
    loans, numbers, lenders = orjson.loads(table.schema.metadata[_LOANS]), count(), set()

    def fill(values: pa.Array) -> pa.Array:
        if (stored := loans.get(str(next(numbers)))) is None:
            return values
        lender, data = _lent(loan := _Loan(*stored), cache)
        lenders.add(lender)
        offsets = None if values.type == pa.binary(0) else np.append(0, arrays.to_numpy(values))
        return Leaf(pa.type_for_alias(loan.type), data, offsets).array()

    return leaves.changed(table.replace_schema_metadata(), fill), lenders


def follow(cache: Cache, files: Iterable[tuple[str, Lender | None]]) -> None:
    """Note where the files that have lent values are now. Each is given with its digest."""
    if known := set(cache.lenders.children()) if cache.root.is_local else None:
        for digest, lender in {digest: lender for digest, lender in files if lender and digest in known}.items():
            lender.note(cache.lenders / digest)


def _lent(loan: _Loan, cache: Cache) -> tuple[Lender, pa.Buffer]:
    pointer = cache.lenders / loan.file_digest
    path, _, stamp = os.fsdecode(pointer.read_if_any() or b"").partition("\0")
    with suppress(OSError, ValueError):  # whatever is wrong with the input, reading it again will say
        if stamp:
            (lender := Lender(path, stamp)).check()
            if digests.of_bytes(data := mapped(path, loan.offset, loan.size)) == loan.checksum:
                return lender, data
    raise DamagedCache(f"{pointer} does not lead to the input file that the cache relies on")
