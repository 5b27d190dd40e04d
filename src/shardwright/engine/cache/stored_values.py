"""Large Python values that one worker stores for the others.

Each is one block of one row: a column for its pickle, and one for each array in it. On a disk the block is mapped
and not copied, so the workers of one machine share the memory of the arrays that they keep.
"""

from typing import Any

import numpy as np
import pyarrow as pa

from shardwright.core import usercode
from shardwright.core.records import arrays
from shardwright.core.records.leaves import Leaf
from shardwright.core.storage import Location
from shardwright.engine.cache import blocks
from shardwright.engine.cache.blocks import BlockReader, StoredBlock


def save(root: Location, file: str, value: Any) -> StoredBlock:
    """Raises `HoldsUserCode` for a value that does."""
    buffers: list[Any] = []
    pickled = usercode.dumps_data(value, lambda each: buffers.append(each.raw()))
    contents = map(pa.py_buffer, [pickled, *buffers])
    columns = [Leaf(pa.large_binary(), each, np.array([0, each.size])).array() for each in contents]
    with blocks.writing(root, file) as writer:
        return writer.add(pa.Table.from_arrays(columns, list(map(str, range(len(columns))))))


def load(root: Location, block: StoredBlock) -> Any:
    leaves = map(Leaf.of, map(arrays.single, BlockReader(root, 0).table(block).columns))
    pickled, *buffers = (each.data if each else b"" for each in leaves)
    return usercode.loads(pickled, buffers)
