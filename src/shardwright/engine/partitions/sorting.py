"""Sorting more rows than one process can hold: spread them over ranges of the key, and sort each range alone."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from shardwright.core.records.offsets import Numbers, run_edges
from shardwright.engine.partitions import Result, Workspace
from shardwright.engine.partitions.rows import (
    Joined,
    Loadable,
    Partition,
    Rows,
    TaskStore,
    columns_of,
    rows_of,
    total_rows,
)

FAN_OUT = 512
"""The most ranges that one task writes. More take several passes, each of which narrows the ranges."""
ANY_HASH = (0, 2**64 - 1)
_CROWDED = 1.5
"""A range is spread again when it has this many partitions' worth of rows."""


@dataclass
class _Range:
    sources: list[Loadable]
    low: Any
    high: Any
    """Its least and its greatest key."""
    typical: Any = None
    """The key of one of its rows. If a single key crowds the range, it is likely to be that one."""


class _Spreading(NamedTuple):
    source: Loadable
    low: Any
    high: Any
    typical: Any
    ranges: int


class _Spread(NamedTuple):
    """The ranges that got rows from one task. The driver holds those of all the tasks, so this is compact."""

    numbers: Iterable[int]
    partitions: Sequence[Partition]
    keys: Iterable[Any]
    """Each one's least, greatest and middle key."""


def fan_out(ranges: int) -> tuple[int, int]:
    """How many passes it takes to reach that many ranges, and how many of them each task writes."""
    passes = max(math.ceil(math.log(ranges, FAN_OUT) - 1e-9), 1)
    return passes, math.ceil(ranges ** (1 / passes))


def spread(
    space: Workspace, label: str, sources: Sequence[Loadable], key: str, bounds: tuple[Any, Any]
) -> list[Joined]:
    """The rows in ascending ranges of the field `key`, which lies within `bounds`. Each range keeps their order.

    Rows with equal keys share a range, so only one key that is very common can make a range large.
    """
    return [Joined(each.sources) for each in _ranges(space, label, sources, key, bounds)]


def sort(
    space: Workspace, label: str, sources: Sequence[Loadable], key: str, bounds: tuple[Any, Any]
) -> list[Partition]:
    """The rows in the order of `key`, without that field. Equal keys keep their order."""
    with space.keeping_last():
        return space.each(label, partial(_sort, key), _in_order(space, label, sources, key, bounds))


def route(
    space: Workspace, label: str, sources: Sequence[Loadable], key: str, starts: Numbers, stop: int
) -> list[list[Partition]]:
    """For each of the ascending `starts`, the rows whose `key` lies from there to the next, in the order of `key`."""
    routed: list[list[Partition]] = [[] for _ in starts]
    with space.keeping_last():
        ranges = _in_order(space, label, sources, key, (int(starts.min(initial=0)), stop))
        found = space.each(label, partial(_route, key, starts), ranges)
    for number, partition in (each for own in found for each in own):
        routed[number].append(partition)
    return routed


def look_up(
    space: Workspace,
    label: str,
    sources: Sequence[Loadable],
    key: str,
    tables: Sequence[Loadable],
    starts: Numbers,
    stop: int,
    answer: Callable[[TaskStore, Rows, Rows], Result],
) -> list[Result]:
    """Give `answer` some of the rows at a time, with the table of their `key`. Each table has one of the `starts`."""
    routed = route(space, label, sources, key, starts, stop)
    tasks = [(asking, table) for own, table in zip(routed, tables, strict=True) for asking in space.joined(own)]
    return space.map(label, partial(_answer, answer), tasks, list(map(total_rows, tasks)))


def _answer(answer: Callable[[TaskStore, Rows, Rows], Result], store: TaskStore, task: Sequence[Loadable]) -> Result:
    return answer(store, *(each.load(store.cache) for each in task))


def stable_order(keys: npt.NDArray[Any]) -> Numbers:
    """A stable `np.argsort` of 64-bit numbers, several times faster.

    Sorting values is much faster than sorting places, so each key's place replaces its last bits.
    The few keys that differ only in those bits are put right by a sort that is quick on what is nearly in order.
    """
    if len(keys) == 0:
        return np.empty(0, np.int64)
    keys = np.ascontiguousarray(keys)
    bits = keys.view(np.int64) if keys.dtype.kind == "f" else keys  # positive floats are in the order of their bits
    packed, place_mask = (bits - bits.min()).view(np.uint64), np.uint64((1 << len(keys).bit_length()) - 1)
    packed <<= np.uint64(64 - max(int(packed.max()).bit_length(), 1))
    packed &= ~place_mask
    packed |= np.arange(len(keys), dtype=np.uint64)
    packed.sort()
    order = (packed & place_mask).view(np.int64)
    return order[np.argsort(keys[order], kind="stable")]


def _in_order(
    space: Workspace, label: str, sources: Sequence[Loadable], key: str, bounds: tuple[Any, Any]
) -> list[Loadable]:
    """Partitions that are in order among each other. Rows of one key need no sorting, so they can be divided."""
    found: list[Loadable] = []
    for each in _ranges(space, label, sources, key, bounds):
        found += each.sources if each.low == each.high else [Joined(each.sources)]
    return space.joined(found)


def _ranges(
    space: Workspace, label: str, sources: Sequence[Loadable], key: str, bounds: tuple[Any, Any]
) -> list[_Range]:
    def spreadings(each: _Range) -> list[_Spreading]:
        partitions = total_rows(each.sources) / space.partition_rows
        if partitions <= _CROWDED or each.low == each.high:
            return []
        _, count = fan_out(math.ceil(partitions))
        return [_Spreading(source, each.low, each.high, each.typical, count) for source in space.joined(each.sources)]

    ranges = [_Range(present, *bounds)] if (present := [each for each in sources if each.rows]) else []
    while any(wanted := list(map(spreadings, ranges))):
        tasks = [task for own in wanted for task in own]
        done = space.map(label, partial(_spread, key), tasks, [task.source.rows for task in tasks])[::-1]
        ranges = [
            narrower
            for each, own in zip(ranges, wanted, strict=True)
            for narrower in (_merged([done.pop() for _ in own]) if own else [each])
        ]
    return ranges


def _spread(key: str, store: TaskStore, task: _Spreading) -> _Spread:
    rows = task.source.load(store.cache)
    if len(rows) == 0:
        return _Spread((), (), ())
    share = (rows[key] - rows.dtype[key].type(task.low)) / float(task.high - task.low)
    numbers = np.minimum(share * task.ranges, task.ranges - 1).astype(np.uint16)
    if task.typical is not None:  # a range of its own saves the many passes that would narrow down to it
        numbers = numbers + (rows[key] >= task.typical) + (rows[key] > task.typical)
    order = np.argsort(numbers, kind="stable")
    rows, numbers = rows.take(order), numbers[order]
    edges = run_edges(numbers)
    lows, highs = (each.reduceat(rows[key], edges[:-1]) for each in (np.minimum, np.maximum))
    keys = np.stack([lows, highs, rows[key][(edges[:-1] + edges[1:]) // 2]], axis=1)
    return _Spread(numbers[edges[:-1]], [store.save(rows[slice(*each)]) for each in pairwise(edges.tolist())], keys)


def _merged(by_task: list[_Spread]) -> list[_Range]:
    """A range's typical key is from its largest partition."""
    ranges: dict[int, _Range] = {}
    largest: dict[int, int] = {}
    for number, partition, keys in (each for found in by_task for each in zip(*found, strict=True)):
        low, high, typical = keys.tolist()
        own = ranges.setdefault(number, _Range([], low, high, typical))
        own.sources.append(partition)
        own.low, own.high = min(own.low, low), max(own.high, high)
        if partition.rows > largest.get(number, 0):
            largest[number], own.typical = partition.rows, typical
    return [ranges[number] for number in sorted(ranges)]


def _sort(key: str, store: TaskStore, source: Loadable) -> Partition:
    rows = source.load(store.cache)
    return store.save(rows_of(**columns_of(rows, key)).take(stable_order(rows[key])))


def _route(key: str, starts: Numbers, store: TaskStore, source: Loadable) -> list[tuple[int, Partition]]:
    rows = source.load(store.cache)
    rows = rows.take(stable_order(rows[key]))
    numbers = np.searchsorted(starts, rows[key], side="right") - 1
    return [(int(numbers[start]), store.save(rows[start:stop])) for start, stop in pairwise(run_edges(numbers))]
