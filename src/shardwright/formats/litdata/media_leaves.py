"""LitData's leaves for images, sounds and videos. Most hold the file as it is."""

import struct

import pyarrow as pa

from shardwright.core.errors import DataError
from shardwright.core.records import arrays, media, pictures
from shardwright.formats.shared import blobs, cells, plain
from shardwright.formats.shared.cells import Cells, Spans

_IMAGE_LIST = "jpeg_array"
"""In spite of its name, the reader decodes all that it does for `image`."""
_DECODED = ("jpg", "png", "webp", "gif")
"""What torchvision decodes for the reader."""
_PIXELS_HEAD = struct.Struct("<3I")  # width, height, the length of the mode's name


def serializer_of(arrow_type: pa.DataType) -> str | None:
    """Our kinds of media have the names of litdata's serializers."""
    if arrays.is_list(arrow_type):
        return _IMAGE_LIST if media.family_of(arrow_type.value_type) == "image" else None
    return arrays.media_kind(arrow_type)


def encode(column: pa.Array, field: str) -> Cells:
    if arrays.is_list(column.type):
        images, lengths = arrays.list_parts(column)
        plain.refuse_nulls("litdata", f"{field}[]", images)
        if not lengths.all():
            raise DataError(f"field {field!r} is an empty list in some records, and litdata cannot read one of images")
        _refuse_undecodable(images, field)
        return cells.of_values(blobs.of_media_lists(column))
    if arrays.media_kind(column.type) == media.Pixels.kind:
        return cells.of_values(list(map(_pixels, media.contents_of(column).to_pylist())))
    if media.family_of(column.type) == "image":
        _refuse_undecodable(column, field)
    return cells.of_column(media.contents_of(column))


def decode(leaves: Spans, arrow_type: pa.DataType) -> pa.Array:
    if arrays.is_list(arrow_type):
        return blobs.media_lists(leaves.values(), arrow_type.value_type)
    if arrays.media_kind(arrow_type) == media.Pixels.kind:
        return media.of_contents(arrays.from_bytes(list(map(_file, leaves.values())), text=False), arrow_type)
    return media.of_contents(leaves.binary(), arrow_type)


def _refuse_undecodable(images: pa.Array, field: str) -> None:
    if others := {each.suffix for each in media.unpack(images) if each}.difference(_DECODED):
        raise DataError(
            f"field {field!r} holds {min(others)} images, and litdata decodes only {', '.join(_DECODED)}: "
            'encode them in a step, as `sw.Image(bytes=..., format="png")` does'
        )


def _pixels(file: bytes) -> bytes:
    picture = pictures.decode(file)
    if picture.palette:  # the leaf has no room for one
        picture = picture.convert("RGBA" if picture.has_transparency_data else "RGB")
    return _PIXELS_HEAD.pack(*picture.size, len(picture.mode)) + picture.mode.encode() + picture.tobytes()


def _file(leaf: bytes) -> bytes:
    *size, mode_size = _PIXELS_HEAD.unpack_from(leaf)
    start = _PIXELS_HEAD.size + mode_size
    return pictures.encode(pictures.pillow().frombytes(leaf[_PIXELS_HEAD.size : start].decode(), size, leaf[start:]))
