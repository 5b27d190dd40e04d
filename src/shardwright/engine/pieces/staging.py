"""Building one piece: its parts' records go through the steps into blocks, beside a ledger."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import orjson
import pyarrow as pa

from shardwright.core.frozen import frozen
from shardwright.core.records import arrays, canonical, measures, schemas
from shardwright.core.records.batch import Batch
from shardwright.core.records.token_fields import TokenFields
from shardwright.core.storage import mapping
from shardwright.core.storage.memory import Memory
from shardwright.engine.cache import blocks, drops
from shardwright.engine.cache.borrowing import Lenders
from shardwright.engine.cache.checkpoints import DamagedCheckpoint
from shardwright.engine.cache.ledger import Ledger, StepCounts, extras_file, records_file
from shardwright.engine.chain import KEY_USERS, READ, Chain
from shardwright.engine.pieces import keys
from shardwright.engine.pieces.embedding import embedded
from shardwright.engine.pieces.readers import PartReader
from shardwright.engine.pieces.running import ChainRun, PartSummaries
from shardwright.engine.pieces.scope import FileLabel
from shardwright.engine.pieces.sharing import Sharing
from shardwright.engine.pieces.step_run import Runner

_SIGNATURE_ROWS = 1 << 13
"""The most in a block, which is the least that a task of the plan can load."""


@frozen
class PieceTask:
    number: int
    key: str
    readers: Sequence[PartReader]
    labels: Mapping[int, FileLabel]
    """The piece's files, in ascending order."""
    whole_files: Mapping[int, Sequence[PartReader]]
    sampled_files: list[int] | None
    summaries: PartSummaries
    sharing: Sharing | None = None
    fresh: frozenset[str] = frozenset()
    gpu_depth: int | None = None
    """These four are as in `ChainRun`."""

    @property
    def input(self) -> int:
        return self.readers[0].part.input

    def chain_run(self, runner: Runner, *, reports_progress: bool = True) -> ChainRun:
        return ChainRun(
            runner,
            self.labels,
            {**runner.whole_data, **self.whole_files},
            reports_progress,
            self.sharing,
            self.fresh,
            self.gpu_depth,
            self.summaries,
        )


class Built(NamedTuple):
    number: int
    size: int
    """Of its records, in bytes."""
    ledger: Memory
    """The stored ledger, if it is small, so that the driver need not fetch it."""
    warnings: set[str]
    """All that this worker has for the piece's input."""


def build_piece(runners: Sequence[Runner], task: PieceTask) -> Built:
    while True:
        with suppress(DamagedCheckpoint):
            return try_piece(runners[task.input], task)


def try_piece(runner: Runner, task: PieceTask) -> Built:
    """Raises `DamagedCheckpoint` if it needs another try."""
    ledger, memory = _stage(runner, task), Memory()
    ledger.save(runner.cache.remembering(memory), task.key)
    return Built(task.number, sum(block.table_size for block in ledger.blocks), memory, runner.warnings)


def _stage(runner: Runner, task: PieceTask) -> Ledger:
    """Write the piece's blocks and return its ledger. The piece is done once the caller stores that."""
    chain, cache = runner.chain, runner.cache
    run = task.chain_run(runner)
    counts = [StepCounts() for _ in range(1 + len(chain.steps))]
    results, last_scope = run.results(task.readers, counts[:]), run.scope(len(chain.steps), counts[-1])
    batches = embedded(results, last_scope, runner.warnings, runner.stores_pixels)
    for user in KEY_USERS:
        counts.append(StepCounts())
        scope = run.scope(len(chain.steps) + 1, counts[-1])
        batches = scope.entering(batches)
        if names := chain.key_fields.get(user):
            signed = chain.signed_fields if user == "dedup" else ()
            batches = scope.leaving(map(partial(keys.with_keys, user, names, signed, scope), batches))
    stager = _Stager(list(task.labels), chain)
    local_files = {each.lender.path: (each.part.file_digest, each.lender) for each in task.readers if each.lender}
    records: list[blocks.StoredBlock] = []
    signatures: list[blocks.StoredBlock] = []
    with blocks.LazyFile(cache.root, extras_file(task.key)) as extras:
        with blocks.writing(cache.root, records_file(task.key)) as writer, mapping.recorded() as mappings:
            lenders = Lenders(cache, local_files if cache.root.is_local else {}, mappings)
            for table in blocks.joined(map(stager.add, batches)):
                stager.measure(table)
                records.append(writer.add(*lenders.hollowed(table)))
                signatures += (extras.writer.add(each) for each in stager.signatures(len(table)))
        rejected = _write_lines(extras, chain, task, [each.rejected for each in counts])
        dropped = _write_lines(extras, chain, task, [each.dropped for each in counts])
        files = list(task.labels)
        table = drops.as_table([own.among(files) for own in each.drops] for each in counts)
        left_out = [extras.writer.add(table)] if table else []
    columns = {name: np.concatenate(parts) for name, parts in stager.columns.items()}
    for name in columns.keys() & {"file", "row", "span"}:
        columns[name] = arrays.narrowed(columns[name])
    counts[0].rows_in = counts[0].rows_out + len(counts[0].rejected) + sum(map(len, counts[0].drops))
    totals = [each.totals(lambda file: task.labels[file].name) for each in counts]
    return Ledger(
        counts=totals,
        blocks=records,
        rejected=rejected,
        dropped=dropped,
        schemas=stager.schemas,
        token_fields=stager.token_fields,
        columns=columns,
        drops=left_out,
        sampled_files=task.sampled_files,
        signatures=signatures,
    )


def _write_lines(
    extras: blocks.LazyFile, chain: Chain, task: PieceTask, by_step: Sequence[list[tuple[str, int, str]]]
) -> list[blocks.StoredBlock]:
    """The piece's lines of `rejected.jsonl` or `dropped.jsonl`, by file and row.

    They lack the input's number, so that the piece stays good when a named input moves in the list.
    """
    kinds = [READ, *(step.kind for step in chain.steps), *KEY_USERS]
    names = [label.name for label in task.labels.values()]
    order = {name: place for place, name in enumerate(sorted(names) if task.readers[0].part.file is None else names)}
    found = [(*each, kind) for kind, own in zip(kinds, by_step, strict=True) for each in own]
    found.sort(key=lambda each: (order[each[0]], each[1]))
    written = []
    for start in range(0, len(found), 10_000):
        lines = [
            orjson.dumps({"file": file, "row": row + 1, "step": kind, "reason": reason}) + b"\n"
            for file, row, reason, kind in found[start : start + 10_000]
        ]
        written.append(extras.writer.add(pa.Table.from_arrays([arrays.from_bytes(lines, text=False)], ["line"])))
    return written


class _Stager:
    """Turns batches into tables, and gathers the ledger's columns."""

    def __init__(self, files: list[int], chain: Chain) -> None:
        self.schemas: dict[str, int] = {}
        self.token_fields = TokenFields()
        self.columns: dict[str, list[Any]] = defaultdict(list)
        self._files, self._key_fields = (
            np.array(files),
            sorted({name for names in chain.key_fields.values() for name in names}),
        )
        self._signatures: dict[str, list[Any]] = {name: [] for name in chain.signed_fields}
        self._measured = 0

    def add(self, batch: Batch) -> pa.Table:
        self.columns["id"].append(batch.origins.id)
        # Not the file's place in the snapshot, which changes when another file is added.
        self.columns["file"].append(np.searchsorted(self._files, batch.origins.file))
        self.columns["row"].append(batch.origins.row)
        if batch.origins.span is not None:
            self.columns["span"].append(batch.origins.span)
        for name in self._key_fields:
            self.columns[f"key:{name}"].append(batch.origins.keys[name])
        for name, waiting in self._signatures.items():
            waiting.append(batch.origins.signatures[name])
        return canonical.plain(batch.exact_table())

    def signatures(self, records: int) -> Iterator[pa.Table]:
        """Those of the next block of records. They are too wide for the ledger, which is held whole and read often."""
        waiting = {name: np.concatenate(each) for name, each in self._signatures.items()}
        self._signatures = {name: [each[records:]] for name, each in waiting.items()}
        for start in range(0, records if waiting else 0, _SIGNATURE_ROWS):
            own = (each[start : min(start + _SIGNATURE_ROWS, records)] for each in waiting.values())
            yield pa.Table.from_arrays([arrays.from_numpy(each.ravel()) for each in own], list(waiting))

    def measure(self, table: pa.Table) -> None:
        """The next block of records that were added."""
        self.schemas.setdefault(schemas.to_text(table.schema), self._measured)
        self._measured += len(table)
        tokens = measures.token_counts(table)
        self.columns["size"].append(measures.row_sizes(table))
        self.columns["tokens"].append(tokens)
        self.token_fields = self.token_fields.joined(TokenFields.of(table, tokens))
