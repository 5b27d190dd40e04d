"""One source, one step and one format. After `pip install examples/plugin`, a recipe can say:

inputs: quotes.fortune
steps: [{count_words: {field: text}}]
output: {path: shards, format: arrow_file}
"""

import hashlib
from collections.abc import Iterator

import pyarrow as pa
from pydantic import Field

from shardwright import DataError
from shardwright.plugins import (
    BadRecord,
    Batch,
    ChunkSpec,
    Encoded,
    Format,
    InputFile,
    Operation,
    Part,
    Scan,
    Shard,
    Sink,
    Source,
    Step,
)


class Fortunes(Source):
    """Texts between lines that hold a single %, as in fortune(6)."""

    name = "fortune"
    suffixes = (".fortune",)

    def scan(self, file: InputFile) -> Scan:
        digest = hashlib.sha256(file.location.read()).hexdigest()
        return Scan(digest, [Part(digest, file.stat.size)])

    def read(self, file: InputFile, part: Part) -> Iterator[list[dict[str, str]] | BadRecord]:
        for entry in filter(bytes.strip, file.location.read().split(b"\n%\n")):
            try:
                yield [{"text": entry.decode().strip()}]
            except UnicodeDecodeError:
                yield BadRecord("not valid UTF-8")


class CountWords(Step):
    """Add the field `words`."""

    name = "count_words"

    field: str = Field("text", description="The field that holds the text.")

    def prepare(self, folder: str) -> Operation:
        # The options are in the cache's keys already. The fingerprint stands for this code.
        return Operation(apply=self._count, fingerprint="1", one_to_one=True)

    def _count(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        for batch in batches:
            bad = [position for position, text in enumerate(batch.column(self.field)) if not isinstance(text, str)]
            for position in bad:
                batch.reject(position, f"count_words: the record has no text in {self.field!r}")
            if good := batch.without(bad):
                yield good.with_data([each | {"words": len(each[self.field].split())} for each in good.records()])


class ArrowFile(Format):
    """Arrow's random-access file format, also called Feather."""

    name = "arrow_file"
    batch_bytes = 1 << 20

    @property
    def filename(self) -> str:
        return "part-{index:05d}.feather"

    def encoders(self) -> dict[str, str]:
        return {"pyarrow": pa.__version__}

    def write(self, sink: Sink, tables: Iterator[pa.Table], schema: pa.Schema, chunk: ChunkSpec) -> Encoded:
        with pa.ipc.new_file(sink, schema) as writer:
            for table in tables:
                writer.write_table(table)
        return Encoded()

    @classmethod
    def read(cls, shard: Shard, start: int = 0, stop: int | None = None) -> Iterator[pa.Table]:
        try:
            yield pa.ipc.open_file(shard.location.read()).read_all()[start:stop]
        except (pa.ArrowInvalid, FileNotFoundError) as error:
            raise DataError(f"{shard.location} is missing or damaged: {error}") from None
