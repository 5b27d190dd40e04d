"""Making a finished dataset visible: whole, or not at all."""

from shardwright.core.storage import Location
from shardwright.engine.output.base import Destination
from shardwright.engine.output.in_place import InPlace
from shardwright.engine.output.versions import Versions
from shardwright.formats import Format

__all__ = ["Destination", "destination_of"]


def destination_of(path: Location, mode: str, writer: Format | None = None) -> Destination:
    """Only a build has a `writer`."""
    path = path.real()
    return Versions(path) if mode == "versions" else InPlace(path, mode == "append", writer)
