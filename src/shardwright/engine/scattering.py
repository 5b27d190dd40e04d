"""Regrouping staged records, for a shuffle too large or too remote to gather from where they lie.

The final order is cut into buckets, which in a shuffle are ranges of the hash. Each task reads some
whole blocks and writes one block for each bucket. A bucket is then a few ranges to read, whatever
the number of records. Many buckets take several passes, each of which narrows the ranges.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import numpy as np
import pyarrow as pa

from shardwright.core.records import arrays, schemas
from shardwright.core.records.offsets import Numbers, run_edges, runs_of
from shardwright.core.records.taking import take_rows
from shardwright.engine.cache.blocks import BlockReader, StoredBlock
from shardwright.engine.cache.gathering import Selection, address_of, addresses_of, block_and_row, fetch
from shardwright.engine.partitions import Workspace, sorting
from shardwright.engine.partitions.rows import Joined, Loadable, Partition, TaskStore
from shardwright.engine.stage import Build
from shardwright.executors.cores import usable_memory

_DIRECT_BYTES = 2 << 30
"""Past this, a direct gather spends more time visiting blocks than a scatter spends copying them."""
_ADDRESS, _BUCKET = "\0address", "\0bucket"
"""The columns that a scattered record gains: where it was staged, and where it is going."""

_Made = list[tuple[int, StoredBlock]]
"""New blocks, each with the number of its range of buckets."""


def direct_bytes(build: Build) -> int:
    """The most that is gathered directly. On a disk the blocks are mapped, and the file cache holds them."""
    if not build.prepared.cache.root.is_local:
        return build.window_bytes
    return min((build.prepared.recipe.run.memory or usable_memory()) // 2, _DIRECT_BYTES)


def is_worth_scattering(build: Build, size: int) -> bool:
    return size > direct_bytes(build)


def scatter(
    space: Workspace, staged: Sequence[StoredBlock], wanted: Sequence[Loadable], buckets: int, schema: pa.Schema
) -> list[list[StoredBlock]]:
    """For each bucket, new blocks that hold just its records, where `find_in_bucket` finds them.

    `wanted` has the `address` of each record with the `bucket` that it goes to, or with each of several.
    """
    most = space.build.window_bytes
    runs = runs_of([block.table_size for block in staged], most)
    starts = address_of(np.array([run.start for run in runs]), 0)
    with space.keeping_last():
        routed = sorting.route(space, "scatter", wanted, "address", starts, address_of(len(staged), 0))
        tasks = [(dict(enumerate(staged[run], run.start)), own) for run, own in zip(runs, routed, strict=True) if own]
        passes, fan_out = sorting.fan_out(buckets)
        first = partial(_first_pass, schemas.to_text(schema), fan_out ** (passes - 1))
        ranges = _by_range(space.run("scatter", first, tasks, [Joined(own).rows for _, own in tasks]))
        for left in reversed(range(passes - 1)):
            groups = [own[run] for own in ranges for run in runs_of([each.size for each in own], most)]
            rows = [sum(block.rows for block in group) for group in groups]
            ranges = _by_range(space.run("scatter", partial(_later_pass, fan_out**left), groups, rows))
    return ranges


def find_in_bucket(reader: BlockReader, bucket: Sequence[StoredBlock], addresses: Numbers) -> Selection:
    """Where in their bucket's blocks the records are that were staged at these addresses."""
    held = np.concatenate([_numbers(reader.table(block), _ADDRESS) for block in bucket])
    # Searching in order is several times quicker, since each search then stays in the processor's cache.
    order, places = sorting.stable_order(addresses), np.empty(len(addresses), np.int64)
    places[order] = np.searchsorted(held, addresses[order])
    return Selection.at(dict(enumerate(bucket)), addresses_of(bucket, places))


def _by_range(by_task: list[_Made]) -> list[list[StoredBlock]]:
    """Tasks are in the order of their addresses, so each range's records stay in that order."""
    ranges = defaultdict(list)
    for number, block in (each for made in by_task for each in made):
        ranges[number].append(block)
    return [ranges[number] for number in sorted(ranges)]


def _first_pass(
    schema: str, width: int, store: TaskStore, task: tuple[dict[int, StoredBlock], list[Partition]]
) -> _Made:
    blocks, wanted = task[0], Joined(task[1]).load(store.cache)
    distinct, places = Selection(blocks, *block_and_row(wanted["address"])).distinct()
    with BlockReader(store.cache.root, 0).watching() as reader:
        records = fetch(reader, distinct, schemas.from_text(schema))
        return _write(store, records, places, wanted["address"], wanted["bucket"], width)


def _later_pass(width: int, store: TaskStore, blocks: list[StoredBlock]) -> _Made:
    table = pa.concat_tables(map(BlockReader(store.cache.root, 0).table, blocks)).combine_chunks()
    records, places = table.drop_columns([_ADDRESS, _BUCKET]), np.arange(len(table))
    return _write(store, records, places, _numbers(table, _ADDRESS), _numbers(table, _BUCKET), width)


def _write(
    store: TaskStore, records: pa.Table, places: Numbers, addresses: Numbers, buckets: Numbers, width: int
) -> _Made:
    """One block for each range of `width` buckets. `places` says which row of `records` each address is."""
    ranges = buckets // width
    order = sorting.stable_order(ranges.astype(np.int64))
    ranges, table = ranges[order], take_rows(records, places[order])
    for name, column in ((_ADDRESS, addresses), (_BUCKET, buckets)):
        table = table.append_column(name, arrays.from_numpy(column[order]))
    edges = run_edges(ranges).tolist()
    return [(int(ranges[start]), store.writer.add(table[start:stop])) for start, stop in pairwise(edges)]


def _numbers(table: pa.Table, name: str) -> Numbers:
    return arrays.to_numpy(arrays.single(table[name]))
