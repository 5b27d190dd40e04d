"""Room for a chunk whose header depends on all of its rows."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import IO

import pyarrow as pa

MEMORY_BYTES = 64 << 20


@contextmanager
def spooled(tables: Iterable[pa.Table]) -> Iterator[Iterator[pa.Table]]:
    """Run `tables` to their end, then give them again: the first as they are, the rest from a file."""
    held, size = [], 0
    tables = iter(tables)
    with ExitStack() as stack:
        for table in tables:
            size += table.nbytes
            if size <= MEMORY_BYTES:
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
