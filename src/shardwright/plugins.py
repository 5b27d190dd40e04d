"""All that a plug-in needs: the three contracts, and the types that they speak of."""

from shardwright.core.records.batch import Batch
from shardwright.core.storage import Location
from shardwright.core.storage.sink import Sink
from shardwright.formats.base import ChunkSpec, Encoded, Format, Shard
from shardwright.sources.base import BadRecord, InputFile, Part, Scan, Source
from shardwright.steps.base import Operation, Step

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
