"""Small cache files: JSON and numpy arrays under one checksum."""

import math
import pickle
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import orjson

from shardwright.core import digests
from shardwright.core.storage import Location
from shardwright.engine.cache import VERSION

Arrays = Mapping[str, npt.NDArray[Any]]
_CHECKSUM = 32


class Contents(NamedTuple):
    value: Any
    arrays: Arrays


def write(place: Location, value: Any, arrays: Arrays | None = None) -> None:
    arrays = {name: np.ascontiguousarray(array) for name, array in (arrays or {}).items()}
    layout = [(name, array.dtype.str, array.shape) for name, array in arrays.items()]
    # Every section starts on a multiple of 8, so that arrays can be used where they lie.
    sections: list[Any] = [orjson.dumps([value, layout], default=list)]  # for named tuples
    sections.append(b" " * (7 - len(sections[0]) % 8) + b"\n")
    for array in arrays.values():
        sections += [array.reshape(-1).view(np.uint8).data, bytes(-array.nbytes % 8)]
    with place.scratch() as scratch:
        with open(scratch, "wb") as stream:
            stream.writelines([*sections, digests.of_stream(sections).encode()])
        place.put(scratch, durable=False)


def read(place: Location) -> Contents | None:
    """None if the file is missing or damaged."""
    data = place.read_if_any() or b""
    if digests.of_bytes(memoryview(data)[:-_CHECKSUM]).encode() != data[-_CHECKSUM:]:
        return None
    offset = data.index(b"\n") + 1
    value, layout = orjson.loads(memoryview(data)[:offset])
    arrays = {}
    for name, dtype, shape in layout:
        arrays[name] = np.frombuffer(data, dtype, math.prod(shape), offset).reshape(shape)
        offset += arrays[name].nbytes + -arrays[name].nbytes % 8
    return Contents(value, arrays)


def write_object(place: Location, value: Any) -> None:
    """For what JSON cannot hold. Only this version of the cache reads it back, since a pickle names our classes."""
    write(place, VERSION, {"pickle": np.frombuffer(pickle.dumps(value, pickle.HIGHEST_PROTOCOL), np.uint8)})


def read_object(place: Location) -> Any:
    found = read(place)
    return pickle.loads(found.arrays["pickle"].data) if found and found.value == VERSION else None


def read_value(place: Location) -> Any:
    found = read(place)
    return None if found is None else found.value
