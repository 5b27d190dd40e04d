"""Quoted cells that span lines. Where quotes are ordinary text, two of them may swallow the rows between."""

from shardwright.core.errors import DataError
from shardwright.sources.csv.cells import QUOTE_ADVICE, Dialect, Run

_SAMPLE_RECORDS = 200


class SpanningRecords:
    """Looks at a file's first records of several lines, to see whether each of their lines would do as a row."""

    def __init__(self, dialect: Dialect, width: int, multiline: bool | None) -> None:
        self._dialect, self._width, self._multiline = dialect, width, multiline
        self._seen = 0
        self._doubtful: list[tuple[int, int]] = []

    def see(self, run: Run) -> None:
        delimiter = self._dialect.delimiter[0].encode()
        for line, found in () if self._multiline else run.spanning[: _SAMPLE_RECORDS - self._seen]:
            if self._multiline is False:
                raise DataError(f"{self._dialect.name}: a quote on line {line} does not close there: {QUOTE_ADVICE}")
            self._seen += 1
            if all(each.count(delimiter) + 1 == self._width for each in found if each.strip(b"\r\n")):
                self._doubtful.append((line, line + len(found) - 1))

    def warnings(self) -> list[str]:
        # Among many cells of several lines, a few look like rows by chance.
        if not self._doubtful or 2 * len(self._doubtful) < self._seen:
            return []
        first, last = self._doubtful[0]
        return [
            f"quotes join lines {first} to {last} into one record, though each line would do as a row: "
            f"{QUOTE_ADVICE}; if cells do span lines, set `multiline: true`"
        ]
