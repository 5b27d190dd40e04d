"""Which small files share a piece.

A group ends where a hash of a file's name says so. That needs no memory of earlier builds, and a new file
disturbs only the group that it falls in.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from shardwright.core import ids
from shardwright.engine.inputs.snapshot import KeyedPart, ScannedFile
from shardwright.sources.base import PART_BYTES

ENOUGH_PIECES = 1024
"""An input with no more parts than this has a piece for each."""
_FILES_IN_A_GROUP = 64
"""On average, at most."""


def grouped(parts: Sequence[KeyedPart], files: Sequence[ScannedFile]) -> list[tuple[KeyedPart, ...]]:
    """The parts of one input, in groups of neighbours."""
    if not parts:
        return []
    whole = [files[part.file] if part.file is not None else None for part in parts]
    size = np.array([part.size for part in parts])
    small = np.array([each is not None and len(each.scan.parts) == 1 for each in whole]) & (size < PART_BYTES)
    draw = np.array([ids.of_text(each.name if each else "") for each in whole]) / 2.0**64
    # The chance of starting a group falls smoothly as files are added, so no one file regroups all the others.
    chance = np.maximum(max(ENOUGH_PIECES / len(parts), 1 / _FILES_IN_A_GROUP), size / PART_BYTES)
    joins = small[1:] & small[:-1] & (draw >= chance)[1:]
    edges = [0, *(np.flatnonzero(~joins) + 1).tolist(), len(parts)]
    return [tuple(parts[start:stop]) for start, stop in pairwise(edges)]
