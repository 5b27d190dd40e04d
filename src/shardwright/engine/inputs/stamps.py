"""Making sure that an input stays as it was when it was hashed."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from shardwright import sources
from shardwright.core.errors import DataError, ShardwrightError
from shardwright.core.storage import locate
from shardwright.sources.base import InputFile


def stamps_hold(stamps: Mapping[str, str]) -> bool:
    """Whether each file still has its stamp. That of a missing file is empty."""
    return all((stat.stamp if (stat := locate(url).stat()) else "") == stamp for url, stamp in stamps.items())


@contextmanager
def unchanged(file: InputFile, digest: str | None, depends_on: Mapping[str, str]) -> Iterator[None]:
    """Fail if the file changed before the body ended, whatever else the change made go wrong."""
    stamps = {file.location.url: file.stat.stamp, **{url: stat.stamp for url, stat in file.companions.items()}}

    def check() -> None:
        if file.location.commit or (stamps_hold(stamps) and stamps_hold(depends_on)):
            return
        # Some servers give no stamp that holds still, so their content has to tell.
        remote = not file.location.is_local and file.location.is_file()
        if not (remote and digest in (None, sources.scan(file).digest)):
            raise DataError(f"{file.location} changed while the build was using it: build again") from None

    try:
        yield
    except (ShardwrightError, OSError):
        check()
        raise
    check()
