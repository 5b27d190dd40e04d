"""The five stages of a build. Each is idempotent, and hands over to the next through storage alone."""

from shardwright.stages.chunk_plan import chunk_plan
from shardwright.stages.chunks import chunks
from shardwright.stages.index import index
from shardwright.stages.pieces import pieces
from shardwright.stages.raw_inputs import raw_inputs

__all__ = ["chunk_plan", "chunks", "index", "pieces", "raw_inputs"]
