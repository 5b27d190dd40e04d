"""Pixels to an image file and back. Only this module uses Pillow, and only when there are pixels."""

import importlib
import io
import os
import re
import sys
from typing import Any, BinaryIO

import numpy as np

from shardwright.core.errors import require
from shardwright.core.records import signatures

_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
_KEPT_IN_PNG = {"icc_profile", "transparency"}
# Among coded pixels, FF is followed only by 00 or by the number of a restart.
_JPEG_MARKER, _JPEG_END = re.compile(rb"\xff[^\0\xd0-\xd7]"), b"\xff\xd9"


def pillow() -> Any:
    require("PIL", "encoding or decoding an image", "pillow")
    return importlib.import_module("PIL.Image")


def is_picture_class(cls: type) -> bool:
    """Whoever holds a Pillow image has imported Pillow, so we never need to."""
    return issubclass(cls, getattr(sys.modules.get("PIL.Image"), "Image", ()))


def is_unread(picture: Any) -> bool:
    """Whether Pillow has yet to decode it, in which case nothing can have changed it."""
    return bool(getattr(picture, "tile", None))


def copied(picture: Any) -> Any:
    """Pillow's `copy` forgets the class and the file, and a deep copy loses a palette's transparency."""
    pixels, twin = picture.copy(), object.__new__(type(picture))
    vars(twin).update(vars(picture) | {name: value for name, value in vars(pixels).items() if value is not None})
    return twin


def decode(data: bytes) -> Any:
    picture = pillow().open(io.BytesIO(data))
    picture.load()
    return picture


def encode(picture: Any, format: str | None = None, quality: int | None = None) -> bytes:
    """Without a `format`, nothing is lost: PNG, or TIFF for the modes that PNG lacks."""
    format = (format or ("PNG" if picture.mode in _PNG_MODES else "TIFF")).upper().replace("JPG", "JPEG")
    if format == "JPEG" and picture.mode not in ("L", "RGB"):
        picture = picture.convert("RGB")
    options = {} if quality is None else {"quality": quality}
    file = io.BytesIO()
    picture.save(file, format, **options)
    return file.getvalue()


def unencoded(picture: Any) -> bytes | None:
    """Its pixels behind a short header, if `as_file` can make the same file of those as `encode` would of it."""
    if picture.mode not in signatures.UNENCODED or picture.info.keys() & _KEPT_IN_PNG or 0 in picture.size:
        return None
    return signatures.UNENCODED[picture.mode] + b"%d %d\n255\n" % picture.size + picture.tobytes()


def as_file(data: bytes) -> bytes:
    """What `unencoded` made, as a PNG. Any other file stays as it is."""
    return encode(decode(data)) if signatures.is_unencoded(data) else data


def own_file(picture: Any) -> bytes | None:
    """The file that it was opened from, if that still shows the same. `thumbnail` and `paste` work in place."""
    name = getattr(picture, "filename", "")
    if not (name and os.path.isfile(name)):
        return None
    with open(name, "rb") as file:
        data, is_its_file = file.read(), _reads_from(picture, file)
    original = pillow().open(stream := io.BytesIO(data))
    # Closed by a `with`, the file is all that there is of it. Otherwise only `draft` or `seek` can have changed it.
    if is_unread(picture) and (picture.fp is None or (is_its_file and _outline(picture) == _outline(original))):
        _check_decodable(original, stream)
        return data
    picture.load()
    if picture.size != original.size and original.format == "JPEG":  # other formats may change size as they load
        return None
    original.load()
    return data if original == picture else None


def _check_decodable(picture: Any, stream: io.BytesIO) -> None:
    """Raise what decoding would. `stream` must be as `Image.open` left it, and is spent afterwards.

    A JPEG decoder fails on bad headers and on a missing end, but forgives any damage to the coded pixels between
    them. Those take nearly all of its time, so they are left out.
    """
    if picture.format == "JPEG":
        marker = _JPEG_MARKER.search(stream.getvalue(), stream.tell())
        if marker and marker[0] == _JPEG_END:
            stream.truncate()
            stream.write(_JPEG_END)
        picture.draft("L", (1, 1))
    picture.load()


def _reads_from(picture: Any, file: BinaryIO) -> bool:
    """Its name may have been given to another file since it was opened."""
    own = picture.fp if is_unread(picture) else None
    return isinstance(own, io.BufferedReader) and os.path.sameopenfile(own.fileno(), file.fileno())


def _outline(picture: Any) -> tuple[Any, ...]:
    return picture.size, picture.mode, picture.tell(), picture.tile, picture.info


def of_array(array: Any) -> Any:
    """Height by width, with channels last if it has any. Colours are whole numbers to 255, or floats to 1."""
    pixels = np.asarray(array)
    if pixels.ndim not in (2, 3) or (pixels.ndim == 3 and pixels.shape[2] > 4):
        raise ValueError(f"an array of shape {pixels.shape} is not an image: it should be (height, width, channels)")
    if pixels.shape[2:] == (1,):
        pixels = pixels[..., 0]
    if pixels.ndim == 3 and pixels.dtype.kind == "f" and pixels.max() <= 1:
        pixels = np.rint(pixels * 255)
    if pixels.ndim == 3 or pixels.dtype == np.int64:  # Pillow has no mode for these
        narrow = np.nan_to_num(pixels).astype(np.uint8)
        if not np.array_equal(narrow, pixels):
            raise ValueError("an image's colours are whole numbers from 0 to 255, or floats from 0 to 1")
        pixels = narrow
    return pillow().fromarray(pixels)


def is_jpeg_within(picture: Any, quality: int) -> bool:
    """Whether it is a JPEG file that is quantized at least as coarsely as that quality would."""
    if picture.format != "JPEG":
        return False
    limit = decode(encode(pillow().new("L", (1, 1)), "JPEG", quality))
    return sum(picture.quantization[0]) >= sum(limit.quantization[0])
