"""Making sure that an input stays as it was when it was hashed."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from shardwright import sources
from shardwright.core.errors import DataError, ShardwrightError
from shardwright.core.storage import locate
from shardwright.sources.base import InputFile


def stamps_hold(stamps: Mapping[str, str]) -> bool:
    """Whether each file still has its stamp. That of a missing file is empty."""
    return all((stat.stamp if (stat := locate(url).stat()) else "") == stamp for url, stamp in stamps.items())


@contextmanager
def failing_if_changed(file: InputFile, digest: str | None, depends_on: Mapping[str, str]) -> Iterator[InputFile]:
    """Gives the file to read, and fails if it changed meanwhile, whatever else the change made go wrong."""
    # On S3 the last read tells the file's stamp, so no further request has to.
    place = file.location.remembering()
    stamps = {url: stat.stamp for url, stat in file.companions.items()} | dict(depends_on)

    def check() -> None:
        if place.commit or ((stat := place.stat()) and stat.stamp == file.stat.stamp and stamps_hold(stamps)):
            return
        # Some servers give no stamp that holds still, so their content has to tell.
        again = replace(file, location=locate(file.location.url))
        if place.is_local or not (again.location.is_file() and digest in (None, sources.scan(again).digest)):
            raise DataError(f"{file.location} changed while the build was using it: build again") from None

    try:
        yield replace(file, location=place)
    except (ShardwrightError, OSError):
        check()
        raise
    check()
