"""Usage: shuffle_map_save.py OUT SAVED_DATASET [--map-first [--check]].

Each text is copied once, from the input to its batch.

It maps each batch as it writes it, so the function runs while the disk works. With `--map-first` it maps the
records in the input's order and shuffles the results, as a build must: a step may drop or add records. With
`--check` it first has Arrow check each batch, as a build must too: a file's offsets and text may be damaged.
"""

import sys
from pathlib import Path

from bare import Synced, on_two

# isort: split
import numpy as np
import pyarrow as pa
import xxhash

out, source = map(Path, sys.argv[1:3])
files = [pa.memory_map(str(path)).read_buffer() for path in sorted(source.glob("*.arrow"))]
batches, texts = [batch for file in files for batch in pa.ipc.open_stream(file)], []
for column in (batch["text"] for batch in batches):
    _, offsets, data = column.buffers()
    edges = np.frombuffer(offsets, np.int32, len(column) + 1).tolist()
    texts += map(memoryview(data).__getitem__, map(slice, edges, edges[1:]))
SCHEMA = pa.schema({"text": pa.string(), "length": pa.int64()})


def with_length(table):
    return table.append_column("length", [[len(text) for text in table["text"].to_pylist()]])


def hash_input(half):
    for file in files:
        xxhash.xxh3_128_digest(np.array_split(np.frombuffer(file, np.uint8), 2)[half])


def lengths_of(batch):
    if "--check" in sys.argv:
        batch.validate(full=True)
    return with_length(pa.table(batch))["length"].to_numpy()


def measure(half):
    hash_input(half)
    own = batches[half * len(batches) // 2 : (half + 1) * len(batches) // 2]
    return np.concatenate(list(map(lengths_of, own)))


def write(half):
    if lengths is None:
        hash_input(half)
    order = np.random.default_rng(0).permutation(len(texts))[half::2].tolist()
    with Synced(out / f"{half}.arrow") as file, pa.ipc.new_stream(file, SCHEMA) as writer:
        for first in range(0, len(order), 1000):
            rows = order[first : first + 1000]
            own = list(map(texts.__getitem__, rows))
            offsets = np.cumsum([0, *map(len, own)], dtype=np.int32)
            column = pa.StringArray.from_buffers(len(own), pa.py_buffer(offsets), pa.py_buffer(b"".join(own)))
            if lengths is None:
                writer.write_table(with_length(pa.table([column], ["text"])))
            else:  # `pa.array` would import pandas again
                known = pa.Array.from_buffers(pa.int64(), len(rows), [None, pa.py_buffer(lengths[rows])])
                writer.write_batch(pa.RecordBatch.from_arrays([column, known], schema=SCHEMA))


if __name__ == "__main__":
    out.mkdir()
    lengths = np.concatenate(on_two(measure, [0, 1])) if "--map-first" in sys.argv else None
    on_two(write, [0, 1])
