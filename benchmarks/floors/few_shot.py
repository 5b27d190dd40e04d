"""Usage: few_shot.py OUT QUESTIONS SHOTS TOKENIZER_JSON. The shots are drawn beforehand, as for datasets.

Each question and each answer is encoded once, and a shot's ids are put together from those. That is exact only
for tokenizers like GPT-2's, and for texts without white space at their ends.
"""

import sys
from pathlib import Path

from bare import Synced, on_two

# isort: split
import numpy as np
import orjson
import pyarrow as pa
import xxhash
from gigatoken.gigatoken_rs import load_hf_json

out, questions, shots_file, tokenizer_file = map(Path, sys.argv[1:])
tokenizer = load_hf_json(tokenizer_file.read_bytes())
DIVIDER, DIVIDER_ID = "<|endoftext|>", 50256
content, shots = questions.read_bytes(), np.load(shots_file)
xxhash.xxh3_128_digest(content)
lines = content.splitlines()
COUNT = len(lines)


def numbers(array):
    """As an Arrow array. `pa.array` would import pandas."""
    return pa.Array.from_buffers(pa.from_numpy_dtype(array.dtype), array.size, [None, pa.py_buffer(array.ravel())])


def offsets_of(lengths):
    return np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)


def strings(texts):
    encoded = list(map(str.encode, texts))
    buffers = offsets_of(list(map(len, encoded))), b"".join(encoded)
    return pa.StringArray.from_buffers(len(texts), *map(pa.py_buffer, buffers))


def parts(texts):
    """The texts with their ids. One call of the tokenizer for all is much quicker than one for each."""
    found = tokenizer.encode(DIVIDER.join([*texts, ""]).encode()).view(np.int32)
    lengths = np.diff(np.flatnonzero(found == DIVIDER_ID), prepend=-1) - 1
    ids = pa.ListArray.from_arrays(numbers(offsets_of(lengths)), numbers(found[found != DIVIDER_ID]))
    return pa.table({"text": strings(texts), "ids": ids})


def encode(half):
    records = list(map(orjson.loads, lines[half * COUNT // 2 : (half + 1) * COUNT // 2]))
    return parts([each["context"] for each in records]), parts([" " + each["continuation"] for each in records])


def batch(rows):
    # A row's parts are each shot's question, answer and line break, and then its own question and answer.
    examples = np.column_stack([shots[rows], rows])
    places = np.stack([examples, examples + COUNT, np.full_like(examples, 2 * COUNT)], 2).reshape(len(rows), -1)[:, :-1]
    ids, width = table["ids"].take(numbers(places)), places.shape[1]
    edges = np.frombuffer(ids.buffers()[1], np.int32, len(ids) + 1)
    texts = table["text"].take(numbers(places[:, :-1]))
    text_edges = np.frombuffer(texts.buffers()[1], np.int32, len(texts) + 1)[:: width - 1].copy()
    spans = np.column_stack([edges[width - 1 :: width], edges[width::width]]) - edges[:-1:width, None]
    columns = {
        "prompt": pa.StringArray.from_buffers(len(rows), pa.py_buffer(text_edges), texts.buffers()[2]),
        "target": table["text"].take(numbers(rows + COUNT)),
        "input_ids": pa.ListArray.from_arrays(numbers(edges[::width]), ids.values),
        "continuation_span": pa.FixedSizeListArray.from_arrays(numbers(spans), 2),
    }
    return pa.record_batch(columns)


def write(half):
    batches = map(batch, np.array_split(np.arange(half * COUNT // 2, (half + 1) * COUNT // 2), 50))
    first = next(batches)
    with Synced(out / f"{half}.arrow") as file, pa.ipc.new_stream(file, first.schema) as writer:
        writer.write_batch(first)
        for each in batches:
            writer.write_batch(each)


if __name__ == "__main__":
    out.mkdir()
    contexts, answers = zip(*on_two(encode, [0, 1]), strict=True)
    table = pa.concat_tables([*contexts, *answers, parts(["\n"])]).combine_chunks().to_batches()[0]
    on_two(write, [0, 1])
