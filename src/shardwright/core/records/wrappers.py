"""Pillow's images, LitData's wrappers and pandas' nulls, as the values that they stand for. No library is imported."""

import io
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from shardwright.core.records import media, objects, pictures

_LITDATA = "litdata.types"


def is_wrapper(cls: type) -> bool:
    return cls.__module__ == _LITDATA or pictures.is_picture_class(cls) or _is_pandas_null(cls)


def _is_pandas_null(cls: type) -> bool:
    return cls.__name__ in ("NAType", "NaTType") and cls.__module__.startswith("pandas.")


def are_among(records: list[Any]) -> bool:
    """Whether the records hold any, at any depth."""
    if "PIL.Image" not in sys.modules and _LITDATA not in sys.modules:
        return False
    return any(any(map(is_wrapper, classes)) for _, classes in objects.levels(records))


def has_palette(record: Any) -> bool:
    """Whether one of the record's own Pillow images has."""
    fields = record.values() if type(record) is dict else record if type(record) is tuple else [record]
    return any(pictures.is_picture_class(type(each)) and each.mode == "P" for each in fields)


def unwrapped(value: Any) -> Any:
    """The value with every wrapper in it replaced. Raises `OSError` or `ValueError` for one that cannot be."""
    cls = type(value)
    if cls is dict:
        return {key: unwrapped(each) for key, each in value.items()}
    if cls is list or cls is tuple:
        return value if objects.ATOMS.issuperset(map(type, value)) else cls(map(unwrapped, value))
    if pictures.is_picture_class(cls):
        return _image(value, pictures.encode)
    if cls.__module__ != _LITDATA:
        return None if _is_pandas_null(cls) else value
    if cls.__name__ not in _OF_LITDATA:
        raise ValueError(f"LitData's {cls.__name__} is not supported: return arrays, or the file's bytes")
    return _OF_LITDATA[cls.__name__](value)


def unwrapped_without_encoding(record: Any) -> Any:
    """`unwrapped`, for a format that stores pixels: the record's own Pillow images stay `pictures.unencoded`."""

    def field(value: Any) -> Any:
        if pictures.is_picture_class(type(value)):
            return _image(value, lambda picture: pictures.unencoded(picture) or pictures.encode(picture))
        return unwrapped(value)

    if type(record) is dict:
        return {name: field(value) for name, value in record.items()}
    return tuple(map(field, record)) if type(record) is tuple else field(record)


def _image(picture: Any, encode: Callable[[Any], bytes]) -> media.Image:
    file = pictures.own_file(picture)
    image = media.Pixels(picture.filename, file) if file else media.Pixels(bytes=encode(picture))
    # As pixels a JPEG file would take ten times the room, so LitData too stores it as the file.
    return media.Image(image.path, image.bytes) if image.suffix == "jpg" else image


def _file(wrapper: Any) -> bytes:
    return media.content(wrapper.path, wrapper.bytes)


def _jpegs(wrapper: Any) -> list[media.Image]:
    def arguments(each: Any) -> dict[str, Any]:
        if isinstance(each, str | bytes):
            return {"path" if isinstance(each, str) else "bytes": each}
        if pictures.is_picture_class(type(each)):
            return {"image": each, "quality": wrapper.quality, "max_quality": wrapper.max_quality}
        own = type(each).__name__ != "Jpeg" or (each.quality and not wrapper.quality)
        return vars(each) | ({} if own else {"quality": wrapper.quality, "max_quality": wrapper.max_quality})

    return [media.Image(**arguments(each)) for each in wrapper.images]


def _tiff(wrapper: Any) -> Any:
    """LitData's reader gives an array."""
    import tifffile  # which litdata requires

    pixels = wrapper.image if wrapper.array is None else wrapper.array
    return tifffile.imread(io.BytesIO(_file(wrapper))) if pixels is None else np.asarray(pixels)


def _tensor(wrapper: Any) -> Any:
    torch = sys.modules["torch"]
    if wrapper.array is not None:
        return torch.as_tensor(wrapper.array, dtype=wrapper.dtype)
    if wrapper.dtype is None:
        raise ValueError("a Tensor of a `path` or `bytes` needs a `dtype`")
    return torch.frombuffer(bytearray(_file(wrapper)), dtype=wrapper.dtype)


def _audio(wrapper: Any) -> media.Audio:
    if wrapper.num_channels is not None:
        raise ValueError("`num_channels` is not supported: mix the channels in the function")
    return media.Audio(wrapper.path, wrapper.bytes, wrapper.array, wrapper.sampling_rate)


def _video(wrapper: Any) -> media.Video:
    if wrapper.array is not None:
        raise ValueError("a Video of frames is not encoded here: give a file's `path` or `bytes`, or return the array")
    return media.Video(wrapper.path, wrapper.bytes)


_OF_LITDATA: dict[str, Callable[[Any], Any]] = {
    "Image": lambda wrapper: media.Image(**vars(wrapper)),
    "Jpeg": lambda wrapper: media.Image(**vars(wrapper)),
    "Pil": lambda wrapper: media.Pixels(**vars(wrapper)),
    "JpegArray": _jpegs,
    "Tiff": _tiff,
    "Audio": _audio,
    "Video": _video,
    "Text": lambda wrapper: _file(wrapper).decode() if wrapper.text is None else wrapper.text,
    "File": _file,
    "Tensor": _tensor,
}
