"""Building one piece: its units' records go through the steps into blocks, beside a ledger."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from shardwright.core.records import canonical, measures, schemas
from shardwright.core.records.batch import Batch
from shardwright.engine.cache import Cache, blocks
from shardwright.engine.cache.ledger import Ledger, UnitReport
from shardwright.engine.chain import Pipeline
from shardwright.engine.pieces.readers import Feed
from shardwright.engine.pieces.running import run

_BLOCK_BYTES = 4 << 20


def build_piece(pipeline: Pipeline, cache: Cache, key: str, feeds: Sequence[tuple[str, Feed]]) -> None:
    """`feeds` are the piece's units, each with its key. The ledger comes last, and marks the piece done."""
    reports = []
    with blocks.writing(cache.root, f"{cache.pieces.name}/{key}.blocks") as writer:
        stager = _Stager(writer)
        for unit_key, feed in feeds:
            batches, tallies = run(pipeline, feed)
            used = dict.fromkeys(stager.add(batch) for batch in batches)
            reports.append(UnitReport(unit_key, tallies[-1].rows_out, list(used), tallies))
        stager.flush()
    columns = {name: np.concatenate(parts) for name, parts in stager.columns.items()}
    texts = [schemas.to_text(schema) for schema in stager.schemas]
    Ledger(reports, writer.blocks, texts, sorted(stager.uneven), columns).save(cache, key)


def is_whole(cache: Cache, key: str) -> bool:
    ledger, reader = Ledger.load(cache, key), blocks.BlockReader(cache.root, 0)
    return ledger is not None and all(map(reader.is_whole, ledger.blocks))


class _Stager:
    """Joins small batches of one schema into blocks, and measures their records."""

    def __init__(self, writer: blocks.BlockWriter) -> None:
        self.schemas: list[pa.Schema] = []
        self.uneven: set[str] = set()
        self.columns: dict[str, list[Any]] = defaultdict(list)
        self._writer = writer
        self._waiting: list[pa.Table] = []
        self._waiting_bytes = 0
        self._current = -1

    def add(self, batch: Batch) -> int:
        """Returns the place of the batch's schema in `schemas`."""
        table = canonical.plain(batch.table())
        if not (self.schemas and table.schema.equals(self.schemas[self._current], check_metadata=True)):
            self.flush()
            same = (n for n, known in enumerate(self.schemas) if known.equals(table.schema, check_metadata=True))
            self._current = next(same, len(self.schemas))
            self.schemas[self._current : self._current + 1] = [table.schema]
        self.columns["id"].append(batch.origins.id)
        self.columns["row"].append(batch.origins.row)
        for name, hashes in batch.origins.keys.items():
            self.columns[f"key:{name}"].append(hashes)
        size = table.get_total_buffer_size()
        if size >= _BLOCK_BYTES // 4:  # big enough alone: joining would only copy it
            self.flush()
        self._waiting.append(table)
        self._waiting_bytes += size
        if self._waiting_bytes >= _BLOCK_BYTES or size >= _BLOCK_BYTES // 4:
            self.flush()
        return self._current

    def flush(self) -> None:
        if not self._waiting:
            return
        table = pa.concat_tables(self._waiting).combine_chunks()
        self._waiting, self._waiting_bytes = [], 0
        tokens = measures.token_counts(table)
        self.columns["size"].append(measures.row_sizes(table))
        self.columns["tokens"].append(tokens)
        self.uneven |= {name for name in table.column_names if (measures.lengths(table, name) != tokens).any()}
        self._writer.add(table)
