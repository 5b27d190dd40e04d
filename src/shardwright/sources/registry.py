"""Sources by name and by suffix."""

from collections.abc import Iterator
from functools import cache

from shardwright.core.registry import Registry
from shardwright.sources.base import Source

SOURCES: Registry[Source] = Registry(
    "source",
    {
        "jsonl": "shardwright.sources.jsonl:JsonLines",
        "parquet": "shardwright.sources.parquet:Parquet",
        "json": "shardwright.sources.json:Json",
        "text": "shardwright.sources.text:Text",
        "csv": "shardwright.sources.csv:Csv",
        "tsv": "shardwright.sources.csv:Tsv",
        "arrow": "shardwright.sources.arrow:Arrow",
        "media": "shardwright.sources.media:Media",
        "tar": "shardwright.sources.tar:Tar",
        "webdataset": "shardwright.sources.tar:Tar",
        "warc": "shardwright.sources.warc:Warc",
        "wet": "shardwright.sources.wet:Wet",
        "zip": "shardwright.sources.zip:Zip",
    },
)

CRAWLS = ("warc", "wet")


@cache
def source_for(suffix: str) -> type[Source] | None:
    """The source that reads files with this suffix, importing no more members than it must."""
    members = map(SOURCES.get, _likeliest_first(suffix.removeprefix(".")))
    return next((member for member in members if suffix in member.suffixes), None)


def _likeliest_first(name: str) -> Iterator[str]:
    if name in SOURCES.builtin:
        yield name
    yield from SOURCES.builtin
    yield from SOURCES.names()
