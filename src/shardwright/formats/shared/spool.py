"""Room for a chunk whose header depends on all of its rows."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import IO

import pyarrow as pa

from shardwright.core.memory_use import Growth

MEMORY_BYTES = 64 << 20


@cache
def _growth() -> Growth:
    """Since the first chunk. Counted anew for each, the limit would rise by what the allocator kept of the last."""
    return Growth()


@contextmanager
def spooled(tables: Iterable[pa.Table]) -> Iterator[Iterator[pa.Table]]:
    """Run `tables` to their end, then give them again: the first as they are, the rest from a file."""
    held, size, growth = [], 0, _growth()
    tables = iter(tables)
    with ExitStack() as stack:
        for table in tables:
            size += table.nbytes
            # Slices of mapped files take no memory of ours, however large they are.
            if size <= MEMORY_BYTES or not growth.exceeds(MEMORY_BYTES, estimate=size):
                held.append(table)
                continue
            file = stack.enter_context(tempfile.TemporaryFile())
            with pa.ipc.new_stream(file, table.schema) as writer:
                writer.write_table(table)
                for later in tables:
                    writer.write_table(later)
            yield _replay(held, file)
            return
        yield _replay(held, None)


def _replay(held: list[pa.Table], file: IO[bytes] | None) -> Iterator[pa.Table]:
    held.reverse()
    while held:
        yield held.pop()
    if file:
        file.seek(0)
        for batch in pa.ipc.open_stream(file):
            yield pa.Table.from_batches([batch])
