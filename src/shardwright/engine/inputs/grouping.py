"""Which small files go through the steps together.

A group ends where a hash of a file's name says so. That needs no memory of earlier builds, and a new file
disturbs only the group that it falls in. A step whose batches span files works on larger groups, made by
joining these, so adding or changing it leaves the groups of the steps before it as they were.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from shardwright.core import ids
from shardwright.engine.chain import KeyedPart
from shardwright.engine.inputs.snapshot import ScannedFile
from shardwright.sources.base import PART_BYTES, Scan

ENOUGH_PIECES = 1024
"""An input with no more parts than this has a piece for each, unless a step's batches span files."""
_MOST_FILES = 64
_BATCHES = 4
"""The average size of a group: in files at most, and in batches where those span files."""


def stands_alone(scan: Scan) -> bool:
    """Whether the file is sure to be in no group with another, where no step's batches span files."""
    return len(scan.parts) > 1 or any(part.size >= PART_BYTES for part in scan.parts)


def with_groups(parts: Sequence[KeyedPart], files: Sequence[ScannedFile]) -> list[KeyedPart]:
    """The parts of one input's files, each with its `joins_at`."""
    if not parts:
        return []
    owners = [files[part.file or 0] for part in parts]
    alone = np.array([len(each.scan.parts) == 1 for each in owners])
    size, rows = np.array([(part.size, part.expected_rows) for part in parts], np.float64).T
    draw = (np.array([ids.of_text(each.name) for each in owners]) + 1.0) / 2.0**64

    def of_both(values: np.ndarray) -> np.ndarray:
        return np.maximum(values, np.roll(values, 1))

    # The chance of starting a group falls smoothly as files are added, so no one file regroups all the others.
    chance = np.maximum(max(ENOUGH_PIECES / len(parts), 1 / _MOST_FILES), of_both(size) / PART_BYTES)
    # With batches of B records, a file starts a group with the chance rows / (_BATCHES * B), or if it or the file
    # before it fills a batch alone. Solved for B, that is the batch size above which it joins instead.
    joins_at = np.where(draw > chance, 0, np.maximum(of_both(rows), rows / (_BATCHES * draw)))
    joins_at[of_both(~alone)] = np.inf
    return [replace(part, joins_at=each) for part, each in zip(parts, joins_at.tolist(), strict=True)]
