"""Images, sounds and videos as values: the bytes of a file, with what it is.

In Arrow each is the struct that datasets uses, with one more member, always null, whose name says its kind:

    struct<bytes: binary, path: string, shardwright.image: bool>
"""

import base64
import builtins
import io
import os
import wave
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa

from shardwright.core.records import arrays, pictures, signatures
from shardwright.core.storage import locate

FILE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
"""How datasets stores a file of any kind."""

PathLike = str | os.PathLike[str]


class Media(Mapping[str, Any]):
    """A file's `bytes`, and its name in `path` if it had one. Both can be read as keys too, as in datasets."""

    family: ClassVar[str]
    """`image`, `audio` or `video`."""
    kind: ClassVar[str]
    """Its name in `arrays.MEDIA_KINDS`."""

    def __init__(self, path: PathLike | None = None, bytes: builtins.bytes | None = None) -> None:
        self.bytes, self.path = content(path, bytes), name_of(path)
        if signatures.suffix_of(self.family, self.bytes, self.path) is None:
            raise ValueError(
                f"{self.path or 'the content'} is not a valid {self.family} file: it starts with {self.bytes[:16]!r}"
            )

    @classmethod
    def _stored(cls, data: Any, path: str | None) -> Self:
        value = cls.__new__(cls)
        value.bytes, value.path = data, path
        return value

    @property
    def suffix(self) -> str:
        """The kind of file that it is by its content, such as `jpg` or `wav`."""
        return signatures.suffix_of(self.family, self.bytes or b"", self.path) or "bin"

    @property
    def nbytes(self) -> int:
        return len(self.bytes or b"")

    def to_data_url(self) -> str:
        return f"data:{signatures.mime_type(self.family, self.suffix)};base64,{base64.b64encode(self.bytes).decode()}"

    def __getitem__(self, key: str) -> Any:
        return vars(self)[key]

    def __iter__(self) -> Iterator[str]:
        return iter(FILE.names)

    def __len__(self) -> int:
        return FILE.num_fields

    def __repr__(self) -> str:
        return f"<{self.family} {self.path or self.suffix}, {self.nbytes:,} bytes>"


class Image(Media):
    """An image, from a file's `path` or `bytes`, an `array` of pixels, or a Pillow `image`.

    A file is stored as it is, and pixels as PNG, unless `mode`, `format` or `quality` asks for another encoding.
    `max_quality` makes a JPEG of at most that quality, and keeps one that already is.
    """

    family = kind = "image"

    def __init__(
        self,
        path: PathLike | None = None,
        bytes: builtins.bytes | None = None,
        array: Any = None,
        image: Any = None,
        mode: str | None = None,
        format: str | None = None,
        quality: int | None = None,
        max_quality: int | None = None,
    ) -> None:
        if quality is not None and max_quality is not None:
            raise ValueError("give either `quality` or `max_quality`, not both")
        if array is not None:
            image = pictures.of_array(array)
        data = content(path, bytes) if image is None else pictures.own_file(image)
        path = path or (data and getattr(image, "filename", None)) or None
        if data is None or mode or format or quality or max_quality:
            picture = image if data is None else pictures.decode(data)
            converted = picture if mode in (None, picture.mode) else picture.convert(mode)
            if not (data and max_quality and pictures.is_jpeg_within(converted, max_quality)):
                format = "JPEG" if max_quality or (quality and not format) else format
                data, path = pictures.encode(converted, format, quality or max_quality), None
        super().__init__(path, data)

    def to_pil(self) -> Any:
        """The decoded image. This needs Pillow."""
        return pictures.decode(content(self.path, self.bytes))


class Pixels(Image):
    """An image that came as a Pillow image, which LitData's reader then gives back as one."""

    kind = "pil"


class Audio(Media):
    """A sound, from a file's `path` or `bytes`, or from an `array` of samples, which is stored as 16-bit WAV.

    The array holds int16, or floats from -1 to 1, with channels first if it has several.
    """

    family = kind = "audio"

    def __init__(
        self,
        path: PathLike | None = None,
        bytes: builtins.bytes | None = None,
        array: Any = None,
        sampling_rate: int | None = None,
    ) -> None:
        super().__init__(path, bytes if array is None else _wav(np.atleast_2d(np.asarray(array)), sampling_rate))


class Video(Media):
    """A video, from a file's `path` or `bytes`."""

    family = kind = "video"


CLASSES: dict[str, type[Media]] = {cls.kind: cls for cls in (Image, Pixels, Audio, Video)}


def type_of(kind: str) -> pa.DataType:
    return pa.struct([*FILE, (arrays.MEDIA_KINDS[kind], pa.bool_())])


def family_of(arrow_type: pa.DataType) -> str | None:
    return CLASSES[kind].family if (kind := arrays.media_kind(arrow_type)) else None


def is_media(arrow_type: pa.DataType) -> bool:
    return arrays.media_kind(arrow_type) is not None


def is_file(arrow_type: pa.DataType) -> bool:
    """Whether it is media, or has the members of `FILE`."""
    return is_media(arrow_type) or (pa.types.is_struct(arrow_type) and arrow_type.names == FILE.names)


def pack(given: Sequence[Media | None], kind: str) -> pa.Array:
    """Values of one family, or None, as a column."""
    members = []
    for name in FILE.names:
        rows = [row for row, each in enumerate(given) if each is not None and each[name] is not None]
        held = [getattr(given[row], name) for row in rows]
        texts = name == "path"
        if kind == Image.kind and not texts:
            held = list(map(pictures.as_file, held))
        column = arrays.from_bytes([each.encode(errors="replace") for each in held] if texts else held, text=texts)
        members.append(column if len(rows) == len(given) else arrays.spread(column, rows, len(given)))
    names = type_of(kind).names
    return arrays.struct_array([*members, pa.nulls(len(given), pa.bool_())], names, [each is None for each in given])


def unpack(column: pa.Array) -> list[Media | None]:
    """The reverse of `pack`."""
    cls = CLASSES[arrays.media_kind(column.type) or ""]
    return [each and cls._stored(each["bytes"], each["path"]) for each in column.to_pylist()]


def as_files(images: pa.Array) -> pa.Array:
    """A column of images, with a PNG in place of each that is `pictures.unencoded`."""
    import pyarrow.compute as pc

    starts = pc.binary_slice(contents_of(images), 0, 32).drop_null().to_pylist()
    if not any(map(signatures.is_unencoded, starts)):
        return images
    members = pack(unpack(images), Image.kind).flatten()
    return arrays.cast(arrays.struct_array(members, images.type.names, arrays.nulls_of(images)), images.type)


def of_contents(contents: pa.Array, arrow_type: pa.DataType) -> pa.Array:
    """A column of bytes as one of this media type, with no names."""
    members = [contents, pa.nulls(len(contents), pa.string()), pa.nulls(len(contents), pa.bool_())]
    return arrays.struct_array(members, arrow_type.names, arrays.nulls_of(contents))


def contents_of(column: pa.Array) -> pa.Array:
    """The reverse of `of_contents`."""
    return column.flatten()[0]


def links_in(column: pa.Array | pa.ChunkedArray) -> Iterator[str]:
    """The paths of the files that a column names and does not hold, at any depth."""
    for chunk in getattr(column, "chunks", [column]):
        for files in arrays.within(chunk, is_file):
            contents, paths = files.flatten()[:2]
            if contents.null_count > files.null_count:
                yield from (path for path in paths.filter(contents.is_null()).to_pylist() if isinstance(path, str))


def linked(kind: str, path: str) -> Media:
    """A value that so far only names its file."""
    return CLASSES[kind]._stored(None, path)


def of_data_url(url: str) -> bytes:
    """The reverse of `Media.to_data_url`."""
    head, _, text = url.partition(";base64,")
    if not (head.startswith("data:") and text):
        raise ValueError("it is not a data URL")
    return base64.b64decode(text, validate=True)


def name_of(path: PathLike | None) -> str | None:
    return None if path is None else os.path.basename(os.fsdecode(path).partition("::")[0])


def content(path: PathLike | None, data: bytes | None) -> bytes:
    if data is not None:
        return data if type(data) is bytes else bytes(memoryview(data))
    if path is None:
        raise ValueError("give the file's `path` or its `bytes`")
    if "::" not in os.fspath(path):
        return locate(path).read()
    import fsspec

    with fsspec.open(path) as member:  # as datasets names a file in an archive: zip://a.jpg::images.zip
        return member.read()


def _wav(samples: Any, rate: int | None) -> bytes:
    if not rate:
        raise ValueError("an `array` of samples needs its `sampling_rate`")
    if samples.ndim != 2 or len(samples) > max(samples.shape[1], 2):
        raise ValueError(f"an array of shape {samples.shape} is not a sound: it should be (channels, samples)")
    if samples.dtype != np.int16:
        if samples.dtype.kind != "f" or not (np.abs(samples) <= 1).all():
            raise ValueError("a sound's samples are int16, or floats from -1 to 1: scale or clip them")
        samples = np.rint(samples.astype(np.float64) * 32767)
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((len(samples), 2, int(rate), 0, "NONE", ""))
        writer.writeframes(samples.T.astype(np.int16).tobytes())
    return file.getvalue()
