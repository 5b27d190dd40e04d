"""Where recipes are stored and computed, as Dagster resources. Nothing here can change a byte of the output."""

from shardwright.resources.compute import Compute
from shardwright.resources.storage import Storage

__all__ = ["Compute", "Storage"]
