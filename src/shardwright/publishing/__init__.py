"""Making a finished dataset visible: whole, or not at all."""

from shardwright.publishing.base import Destination
from shardwright.publishing.in_place import InPlace
from shardwright.publishing.versions import Versions
from shardwright.storage import LocalPath, Location

__all__ = ["Destination", "destination_of"]


def destination_of(path: Location, mode: str) -> Destination:
    path = path.real() if isinstance(path, LocalPath) else path
    return Versions(path) if mode == "versions" else InPlace(path, append=mode == "append")
