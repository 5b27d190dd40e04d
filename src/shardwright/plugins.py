"""All that a plug-in needs: the three contracts, and the types that they speak of."""

from shardwright.formats.base import ChunkSpec, Encoded, Format, Shard
from shardwright.records.batch import Batch
from shardwright.sources.base import BadRecord, InputFile, Part, Scan, Source
from shardwright.steps.base import Operation, Step
from shardwright.storage import Location
from shardwright.storage.sink import Sink

__all__ = [
    "BadRecord",
    "Batch",
    "ChunkSpec",
    "Encoded",
    "Format",
    "InputFile",
    "Location",
    "Operation",
    "Part",
    "Scan",
    "Shard",
    "Sink",
    "Source",
    "Step",
]
