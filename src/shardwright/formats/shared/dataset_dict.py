"""The file in which `save_to_disk` lists a `DatasetDict`'s splits."""

import json

from shardwright.core.errors import DataError
from shardwright.core.storage import Location
from shardwright.formats.shared import naming

DATASET_DICT = "dataset_dict.json"


def saved_splits(folder: Location) -> list[str]:
    listing = folder / DATASET_DICT
    try:
        names = [str(name) for name in json.loads(listing.read())["splits"]]
    except (ValueError, KeyError, TypeError):
        raise DataError(f"{listing} is damaged: it holds no list of splits") from None
    if outside := [name for name in names if not naming.stays_inside(name)]:
        raise DataError(f"{listing} lists the split {outside[0]!r}, which lies outside its folder")
    return names
