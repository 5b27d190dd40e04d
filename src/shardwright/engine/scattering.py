"""Regrouping staged records, for a shuffle too large or too remote to gather from where they lie.

The final order is cut into buckets, which in a shuffle are ranges of the hash. Each task reads some
whole blocks and writes one block for each bucket. A bucket is then a few ranges to read, whatever
the number of records. Many buckets take several passes, each of which narrows the ranges.
"""

import math
import os
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from shardwright.core import digests
from shardwright.core.records import schemas
from shardwright.core.records.arrays import offsets_of, under_ceiling
from shardwright.engine.cache import Cache, blocks, checksummed
from shardwright.engine.cache.blocks import BlockReader, StoredBlock
from shardwright.engine.cache.gathering import Selection, fetch, take
from shardwright.engine.stage import Build
from shardwright.executors import Task

Indices = npt.NDArray[Any]

FAN_OUT = 512
_DIRECT_BYTES = 2 << 30
"""Past this, a direct gather spends more time visiting blocks than a scatter spends copying them."""


def direct_bytes(build: Build) -> int:
    """The most that is gathered directly. On a disk the blocks are mapped, and the file cache holds them."""
    if not build.prepared.cache.root.is_local:
        return build.window_bytes
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min((build.prepared.recipe.run.memory or machine) // 2, _DIRECT_BYTES)


def is_worth_scattering(build: Build, size: int) -> bool:
    return size > direct_bytes(build)


def scatter(
    build: Build,
    folder: str,
    staged: list[StoredBlock],
    block: Indices,
    row: Indices,
    bucket: Indices,
    schema: pa.Schema,
) -> tuple[list[StoredBlock], Indices, Indices]:
    """New blocks, and each record's new block and row. `bucket` is each record's bucket, ascending."""
    buckets = int(bucket[-1]) + 1
    passes = max(math.ceil(math.log(buckets, FAN_OUT) - 1e-9), 1)
    fan_out = math.ceil(buckets ** (1 / passes))
    for left in reversed(range(passes)):
        staged, block, row = _scatter_once(build, folder, staged, block, row, bucket // fan_out**left, schema)
    return staged, block, row


def _scatter_once(
    build: Build,
    folder: str,
    staged: list[StoredBlock],
    block: Indices,
    row: Indices,
    bucket: Indices,
    schema: pa.Schema,
) -> tuple[list[StoredBlock], Indices, Indices]:
    by_block = np.argsort(block, kind="stable")
    used, firsts = np.unique(block[by_block], return_index=True)
    sizes = offsets_of([staged[number].size for number in used.tolist()])
    edges = np.append(firsts, len(block))[list(under_ceiling(sizes, build.window_bytes, 0, len(used)))]
    groups = [by_block[start:stop] for start, stop in pairwise(edges.tolist())]

    def tasks() -> Iterator[Task]:
        for number, own in enumerate(groups):
            argument = (number, Selection.of(staged, block[own], row[own]), bucket[own])
            yield Task(f"scattering group {number}", argument, len(own))

    made: list[tuple[int, int, StoredBlock]] = []
    new_block, new_row = np.empty(len(block), np.int32), np.empty(len(block), np.int32)
    shared = (build.prepared.cache, folder, schemas.to_text(schema))
    for number, done in build.run("scatter", _scatter_group, shared, tasks(), len(block), "records"):
        new_block[groups[number]], new_row[groups[number]] = done.arrays["block"] + len(made), done.arrays["row"]
        made += [(its_bucket, number, StoredBlock(*fields)) for its_bucket, *fields in done.value]
    # In order of their buckets, so that the next pass takes neighbours together.
    order = sorted(range(len(made)), key=made.__getitem__)
    return [made[place][2] for place in order], np.argsort(order).astype(np.int32)[new_block], new_row


def _scatter_group(
    shared: tuple[Cache, str, str], task: tuple[int, Selection, Indices]
) -> tuple[int, checksummed.Contents]:
    (cache, folder, schema), (number, selection, bucket) = shared, task
    content = digests.of_stream([selection.addresses(), bucket])
    name = f"{cache.scattered.name}/{folder}/" + digests.of_json(
        schema, content, [b.checksum for b in selection.blocks.values()]
    )
    reader = BlockReader(cache.root, 0)
    done = checksummed.read(cache.root / f"{name}.ledger")
    if done is None or not all(reader.is_whole(StoredBlock(*fields)) for _, *fields in done.value):
        distinct, place = selection.distinct()
        table = fetch(reader, distinct, schemas.from_text(schema))
        # A document that is packed into many rows of one bucket is written there once.
        pairs, pair = np.unique(bucket.astype(np.int64) << 32 | place, return_inverse=True)
        buckets, firsts, block = np.unique(pairs >> 32, return_index=True, return_inverse=True)
        with blocks.writing(cache.root, f"{name}.blocks") as writer:
            for places in np.split(pairs & 0xFFFFFFFF, firsts[1:]):
                writer.add(take(table, places))
        listing = [(its_bucket, *each) for its_bucket, each in zip(buckets.tolist(), writer.blocks, strict=True)]
        done = checksummed.Contents(listing, {"block": block[pair], "row": pair - firsts[block[pair]]})
        checksummed.write(cache.root / f"{name}.ledger", *done)
    return number, done
