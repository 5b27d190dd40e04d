"""Comparing records exactly, and damaging files."""

import random
from pathlib import Path

from shardwright.core.errors import DataError
from shardwright.core.records import arrays


def exactly(value):
    """A form that compares equal only if types, shapes and bits do."""
    if kind := arrays.kind_of_value(value):
        return str(kind), tuple(value.shape), repr(value.tolist())
    if isinstance(value, dict):
        return {key: exactly(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(exactly, value))
    return repr(value)


def mutations(data, count, seed=0):
    """Copies with a few bytes changed, as damage and hostile writers would."""
    rng = random.Random(seed)
    places = [place for place, byte in enumerate(data) if any(data[max(place - 4, 0) : place + 1])]
    for _ in range(count):
        changed = bytearray(data)
        for _ in range(rng.choice([1, 1, 2, 5])):
            place = rng.choice(places)
            changed[place] = rng.choice([0, 1, 0x7F, 0x80, 0xFF, rng.randrange(256), changed[place] ^ 1])
        yield bytes(changed)


def refused_mutations(dataset, rows, count):
    """How many of `count` damaged copies of the one shard fail, by name. The others must give all `rows`."""
    (shard,), refused = dataset.shards(None), 0
    path = Path(shard.location.url)
    for data in mutations(path.read_bytes(), count):
        path.write_bytes(data)
        try:
            assert sum(map(len, dataset.format.read(shard))) == rows
        except DataError as error:
            assert path.name in str(error)
            refused += 1
    return refused
