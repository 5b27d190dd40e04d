"""Usage: shuffle_map_save.py OUT SAVED_DATASET. Each text is copied once, from the mapped input to its batch."""

import sys
from pathlib import Path

from bare import Synced, on_two

# isort: split
import numpy as np
import pyarrow as pa
import xxhash

out, source = map(Path, sys.argv[1:])
files = [pa.memory_map(str(path)).read_buffer() for path in sorted(source.glob("*.arrow"))]
texts = []
for column in (batch["text"] for file in files for batch in pa.ipc.open_stream(file)):
    _, offsets, data = column.buffers()
    edges = np.frombuffer(offsets, np.int32, len(column) + 1).tolist()
    texts += map(memoryview(data).__getitem__, map(slice, edges, edges[1:]))
SCHEMA = pa.schema({"text": pa.string(), "length": pa.int64()})


def with_length(table):
    return table.append_column("length", [[len(text) for text in table["text"].to_pylist()]])


def write(half):
    for file in files:
        xxhash.xxh3_128_digest(np.array_split(np.frombuffer(file, np.uint8), 2)[half])
    order = np.random.default_rng(0).permutation(len(texts))[half::2].tolist()
    with Synced(out / f"{half}.arrow") as file, pa.ipc.new_stream(file, SCHEMA) as writer:
        for first in range(0, len(order), 1000):
            own = list(map(texts.__getitem__, order[first : first + 1000]))
            offsets = np.cumsum([0, *map(len, own)], dtype=np.int32)
            column = pa.StringArray.from_buffers(len(own), pa.py_buffer(offsets), pa.py_buffer(b"".join(own)))
            writer.write_table(with_length(pa.table([column], ["text"])))


if __name__ == "__main__":
    out.mkdir()
    on_two(write, [0, 1])
