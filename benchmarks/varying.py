"""Any amount of text from one corpus, without repeating it.

Each copy swaps every word for another of about the same length and frequency, in a way of its own. So a copy has the
corpus's lines, punctuation and duplicates, and shares few runs of five words with any other copy. The commonest
words stay, because quality rules look for them.
"""

import json
import re

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc

WORD = re.compile(r"(\w+)")
COMMONEST, SWAPPED_AMONG = 60, 256


def write_copies(corpus, folder, copies):
    """Each of the corpus's files, once for each number in `copies`."""
    paths = sorted(corpus.glob("*.jsonl"))
    files = [_pieces(path) for path in paths]
    numbered = pa.chunked_array([each.flatten() for each in files]).dictionary_encode()
    offsets, vocabulary = [each.offsets for each in files], numbered.chunks[-1].dictionary
    del files
    counts = sum(np.bincount(chunk.indices, minlength=len(vocabulary)) for chunk in numbered.chunks)
    words = np.flatnonzero([bool(WORD.match(piece)) for piece in vocabulary.to_pylist()])
    words = words[np.argsort(-counts[words], kind="stable")][COMMONEST:]
    words = words[np.argsort(pc.utf8_length(vocabulary).to_numpy()[words], kind="stable")]
    for copy in copies:
        swap = np.arange(len(vocabulary))
        draws = np.random.default_rng(copy).random(len(words))
        swap[words] = words[np.argsort(np.arange(len(words)) // SWAPPED_AMONG + draws)]
        swapped = vocabulary.take(swap)
        for path, chunk, edges in zip(paths, numbered.chunks, offsets, strict=True):
            texts = pc.binary_join(pa.ListArray.from_arrays(edges, swapped.take(chunk.indices)), "").to_pylist()
            lines = (orjson.dumps({"text": text}, option=orjson.OPT_APPEND_NEWLINE) for text in texts)
            (folder / f"{copy:03d}-{path.name}").write_bytes(b"".join(lines))


def _pieces(path):
    """Each text as a list of its words and of what lies between them."""
    with open(path, "rb") as stream:
        return pa.array((WORD.split(json.loads(line)["text"]) for line in stream), pa.list_(pa.string()))
