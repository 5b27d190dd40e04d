"""What the readers of stored shards share: opening, row ranges, and errors that name the file."""

import struct
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import pyarrow as pa

from shardwright.core.errors import DataError, ShardwrightError
from shardwright.core.storage import Location, mapping
from shardwright.formats.base import Shard, Stretch

FAULTS = (LookupError, TypeError, AttributeError, ArithmeticError, RecursionError, struct.error, zlib.error)
"""What, beside `ValueError`, a parser written in Python raises on bytes that are not what they should be."""


def is_system_error(error: Exception) -> bool:
    """Arrow reports bad bytes as a bare `OSError`. The system's own have a number or a subclass."""
    return isinstance(error, OSError) and (bool(error.errno) or type(error) is not OSError)


@contextmanager
def naming_damage(location: Location, kind: str) -> Iterator[None]:
    """Whatever is wrong with the content becomes a `DataError` that names the file. A failing store stays that."""
    try:
        yield
    except DataError as error:
        if str(location) in str(error):
            raise
        raise DataError(f"{location}: {error}") from None
    except (ShardwrightError, MemoryError):
        raise
    except FileNotFoundError:
        raise DataError(f"{location} is missing") from None
    except (OSError, ValueError, EOFError, pa.ArrowException, *FAULTS) as error:
        if is_system_error(error):
            raise
        cause = f"{type(error).__name__}: {error}" if isinstance(error, FAULTS) else str(error)
        raise DataError(f"{location} is damaged, or is not a valid {kind} file: {cause.strip()}") from None


def size_of(location: Location) -> int:
    if (stat := location.stat()) is None:
        raise DataError(f"{location} is missing")
    return stat.size


@contextmanager
def opened(location: Location) -> Iterator[pa.NativeFile]:
    """The file for Arrow to read: mapped if it is local, so that what is skipped costs nothing."""
    if location.is_local:
        with mapping.open_mapped(location.url) as file:
            yield file
    else:
        with location.open() as stream:
            yield pa.PythonFile(stream, "r")


def read_range(location: Location, start: int, stop: int) -> pa.Buffer:
    """Exactly these bytes, without a copy if the file is local."""
    if location.is_local:
        data = mapping.mapped(location.url, start, stop - start)
    else:
        data = pa.py_buffer(location.read(start, stop) if stop > start else b"")
    if data.size != stop - start:
        raise DataError(f"{location} is cut off: it ends before byte {stop}")
    return data


def check_rows(shard: Shard, rows: int) -> None:
    if shard.rows is not None and rows != shard.rows:
        raise DataError(f"{shard.location} is damaged: it holds {rows} rows, and its index says {shard.rows}")


def overlap(first: int, rows: int, start: int, stop: int | None) -> slice | None:
    """Which of `rows` rows from row `first` on lie between `start` and `stop`, if any."""
    low, high = max(start - first, 0), rows if stop is None else min(stop - first, rows)
    return slice(low, high) if low < high else None


def merged(stretches: Iterable[Stretch], size: int) -> list[Stretch]:
    """Small neighbours joined until they reach `size`."""
    joined: list[Stretch] = []
    for stretch in stretches:
        if joined and joined[-1].size < size:
            joined[-1] = joined[-1]._replace(stop=stretch.stop, size=joined[-1].size + stretch.size)
        elif stretch.stop > stretch.start:
            joined.append(stretch)
    return joined
