"""What a file's name says: its suffix, and whether it is data at all."""

import re

COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bzip2", ".xz": "xz"}

_IMAGES = ".jpg .jpeg .png .webp .gif .bmp .tif .tiff .avif .heic .jxl .ppm .pgm"
_SOUNDS = ".wav .flac .mp3 .ogg .opus .m4a .aac .aiff"
_VIDEOS = ".mp4 .webm .mkv .mov .avi"
MEDIA_FAMILIES = {
    suffix: family
    for family, own in (("image", _IMAGES), ("audio", _SOUNDS), ("video", _VIDEOS))
    for suffix in own.split()
}
MEDIA_SUFFIXES = tuple(MEDIA_FAMILIES)
SIDECAR_SUFFIXES = (".txt", ".caption", ".lab", ".json", ".cls")
TOKEN_SUFFIXES = (".npy", ".bin")
_CODE = (
    ".py .pyi .pyx .c .h .cc .cpp .cxx .hpp .cu .cuh .cs .java .kt .scala .go .rs .swift .m .zig .js .jsx .mjs .ts "
    ".tsx .vue .html .css .php .rb .pl .lua .r .dart .hs .ml .ex .erl .clj .lisp .f90 .sh .ps1 .sql .tex .lean .v"
)
CODE_SUFFIXES = tuple(_CODE.split())

_CLUTTER = re.compile(
    r"\..*|.*~|#.*#|~\$.*|.*\.(bak|orig|sw[a-p])|__macosx|__pycache__|thumbs\.db|desktop\.ini|_success",
    re.IGNORECASE | re.DOTALL,
)
_DOCUMENTATION = re.compile(
    r"(readme|licen[cs]e|copying|changelog)(\.txt)?|.*\.(md|markdown|rst)"
    r"|(_.*|config|dataset_infos?|manifest|meta|metadata|state|stats|tokenizer\w*)\.json",
    re.IGNORECASE | re.DOTALL,
)
_PROJECT_FILE = re.compile(r"(requirements.*|cmakelists)\.txt|(package(-lock)?|[tj]sconfig.*)\.json", re.IGNORECASE)


def _split(name: str) -> tuple[str, str]:
    stem, dot, ending = name.rpartition(".")
    return (stem, dot + ending.lower()) if dot and "/" not in ending else (name, "")


def stem(name: str) -> str:
    """The path without its last suffix."""
    return _split(name)[0]


def suffix(name: str) -> str:
    """In lower case, and looking through a compression: `a.JSONL.gz` has `.jsonl`."""
    rest, last = _split(name)
    return _split(rest)[1] if last in COMPRESSIONS else last


def compression(name: str) -> str | None:
    return COMPRESSIONS.get(_split(name)[1])


def is_clutter(name: str) -> bool:
    """Whether a path ends in a hidden file or folder, or in one that an editor or a system left behind."""
    return _CLUTTER.fullmatch(name.rpartition("/")[2]) is not None


def is_project_file(name: str) -> bool:
    """Whether a file says how to build the source code beside it."""
    return _PROJECT_FILE.fullmatch(name.rpartition("/")[2]) is not None


def is_documentation(name: str) -> bool:
    """Whether a file is likely about the data beside it, and not part of it."""
    return _DOCUMENTATION.fullmatch(name.rpartition("/")[2]) is not None
