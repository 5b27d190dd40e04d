"""What kind of file an image, a sound or a video is, by its first bytes.

Suffixes end up in the names of tar members, so they may not change with a library's version.
"""

import re

_MP4 = rb"....ftyp"
_SIGNATURES = {
    "image": {
        "jpg": rb"\xff\xd8\xff",
        "png": rb"\x89PNG",
        "gif": rb"GIF8",
        "webp": rb"RIFF....WEBP",
        "bmp": rb"BM",
        "tiff": rb"II[*+]\0|MM\0[*+]",
        "avif": _MP4 + rb"avi[fs]",
        "heic": _MP4 + rb"(hei[cxms]|m[is]f1)",
        "jxl": rb"\xff\x0a|\0\0\0\x0cJXL",
        "jp2": rb"\0\0\0\x0cjP",
        "pbm": rb"P[14]\s",
        "pgm": rb"P[25]\s",
        "ppm": rb"P[36]\s",
    },
    "audio": {
        "wav": rb"R(IFF|IFX|F64)....WAVE",
        "flac": rb"fLaC",
        "ogg": rb"OggS",
        "aac": rb"\xff[\xf0\xf1\xf8\xf9]",
        "mp3": rb"ID3|\xff[\xe0-\xff]",
        "m4a": _MP4,
        "aiff": rb"FORM....AIF",
        "webm": rb"\x1aE\xdf\xa3",
        "sph": rb"NIST_1A",
    },
    "video": {
        "mov": _MP4 + rb"qt|....(moov|mdat|wide|free)",
        "mp4": _MP4,
        "webm": rb"\x1aE\xdf\xa3.{,40}webm",
        "mkv": rb"\x1aE\xdf\xa3",
        "avi": rb"RIFF....AVI",
    },
}
_PATTERNS = {
    family: re.compile(b"|".join(b"(?P<%b>%b)" % (name.encode(), each) for name, each in table.items()), re.DOTALL)
    for family, table in _SIGNATURES.items()
}
UNENCODED = {"RGB": b"P6\n#shardwright\n", "L": b"P5\n#shardwright\n"}
"""How `pictures.unencoded` starts for each mode: a Netpbm file, with a comment that tells it from a user's own."""

_SPELLINGS = {"jpeg": "jpg", "tif": "tiff", "opus": "ogg"}
_MIME_NAMES = {"jpg": "jpeg", "mp3": "mpeg", "m4a": "mp4", "mov": "quicktime"}


def suffix_of(family: str, data: bytes, path: str | None) -> str | None:
    """Without a dot. The path tells it only for kinds that have no signature here, so an error page is no `jpg`."""
    if match := _PATTERNS[family].match(data):
        return match.lastgroup
    named = re.search(r"\.([a-z0-9]{1,5})$", (path or "").lower())
    return named[1] if named and _SPELLINGS.get(named[1], named[1]) not in _SIGNATURES[family] else None


def mime_type(family: str, suffix: str) -> str:
    return f"{family}/{_MIME_NAMES.get(suffix, suffix)}"


def is_unencoded(image: bytes) -> bool:
    return image.startswith(tuple(UNENCODED.values()))


def decoded_size(image: bytes) -> int:
    """The bytes that the pixels of a PNG or an unencoded image take, by its header. For another file, its own size."""
    if is_unencoded(image):
        return len(image) - image.index(b"\n255\n") - len(b"\n255\n")
    if not image.startswith(b"\x89PNG") or len(image) < 26:
        return len(image)
    width, height, bits, colours = int.from_bytes(image[16:20]), int.from_bytes(image[20:24]), image[24], image[25]
    return width * height * {0: 1, 4: 2, 6: 4}.get(colours, 3) * max(bits // 8, 1)
