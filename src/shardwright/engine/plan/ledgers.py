"""What all the pieces' ledgers add up to, and the stretches of them that tasks load."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from shardwright.core import digests, origins
from shardwright.core.frozen import frozen
from shardwright.core.records.offsets import Numbers, offsets_of, runs_of
from shardwright.core.records.schemas import from_text
from shardwright.core.records.token_fields import TokenFields
from shardwright.engine.cache import Cache, DamagedCache
from shardwright.engine.cache.blocks import BlockList, StoredBlock
from shardwright.engine.cache.gathering import address_of, block_and_row
from shardwright.engine.cache.ledger import Ledger
from shardwright.engine.inputs.snapshot import ScannedFile, Snapshot
from shardwright.engine.partitions import partition_rows
from shardwright.engine.partitions.rows import Partition
from shardwright.engine.pieces import name_piece
from shardwright.engine.plan.counting import Lengths, StepTotals
from shardwright.engine.stage import Build, fetch_all, name_missing
from shardwright.executors import Task

Columns = dict[str, npt.NDArray[Any]]

_AT_ONCE = 16
"""Ledgers that the first look at them holds, since nothing tells their size before that."""
_PIECE_ROWS = 256
"""Opening a ledger takes about as long as this many rows, so that many small pieces make several tasks too."""


@frozen
class Stretch:
    """The records of some neighbouring pieces of one input. A record is known by its address in the blocks."""

    input: int
    ledgers: Sequence[Ledger | str]
    """Each is a piece's key, unless all of the build's are small enough to be held."""
    files: Sequence[npt.NDArray[np.int32]] | None
    """`Snapshot.files_of` for each piece, if the build needs origins."""
    first_block: int
    staged: int
    removed: tuple[Partition, ...] = ()
    """For each `dedup` rule so far, the records that it took out: their `address`, and that of the one `kept`."""
    dropped: int = 0
    """How many more records the steps dropped."""

    @property
    def rows(self) -> int:
        return self.staged - sum(each.rows for each in self.removed)

    def loaded(self, cache: Cache) -> list[Ledger]:
        return fetch_all(cache, lambda each: each if isinstance(each, Ledger) else _load(cache, each), self.ledgers)

    def columns(self, cache: Cache, *names: str) -> Columns:
        """These columns of the ledgers, and `address`, for the records that are left. `file` is the snapshot's."""
        ledgers = self.loaded(cache)
        counts = [block.rows for ledger in ledgers for block in ledger.blocks]
        if sum(counts) != self.staged:
            raise DamagedCache("a piece was built again while it was being planned")
        firsts = address_of(self.first_block + np.arange(len(counts)), 0) - offsets_of(counts)[:-1]
        found = {"address": np.repeat(firsts, counts) + np.arange(self.staged)}
        for name in names:
            own = [ledger.column(name) for ledger in ledgers if ledger.blocks]
            if name == "file":
                own = [
                    each.files_among(files)[each.columns[name]]
                    for each, files in zip(ledgers, self.files or (), strict=True)
                    if each.blocks
                ]
            found[name] = np.concatenate(own)
        if self.rows == self.staged:
            return found
        left = np.ones(self.staged, np.bool_)
        for each in self.removed:
            left[np.searchsorted(found["address"], each.load(cache)["address"])] = False
        return {name: column.compress(left, axis=0) for name, column in found.items()}


class _Reading(NamedTuple):
    input: int
    first_piece: int
    keys: list[str]


@dataclass
class _Summary:
    """Of some neighbouring pieces of one input."""

    totals: StepTotals = field(default_factory=StepTotals)
    lengths: Lengths = field(default_factory=Lengths)
    blocks: BlockList = field(default_factory=BlockList)
    signatures: list[StoredBlock] = field(default_factory=list)
    rejected: list[StoredBlock] = field(default_factory=list)
    dropped: list[StoredBlock] = field(default_factory=list)
    block_counts: list[int] = field(default_factory=list)
    drop_counts: list[int] = field(default_factory=list)
    schemas: dict[str, tuple[int, int]] = field(default_factory=dict)
    without_tokens: tuple[int, int] | None = None
    """These two name a record by its piece, and its place there."""
    token_fields: TokenFields = field(default_factory=TokenFields)
    lost: list[int] = field(default_factory=list)
    held: dict[str, Ledger] = field(default_factory=dict)


class Ledgers:
    """All that the plan needs to know of the pieces as a whole. It holds nothing for each record."""

    def __init__(self, build: Build, snapshot: Snapshot) -> None:
        self.snapshot, self._build = snapshot, build
        self.totals = [StepTotals() for _ in build.prepared.chains]
        """For each input."""
        self.lengths, self.lengths_by_input = Lengths(), [Lengths() for _ in self.totals]
        self.signatures: list[StoredBlock] = []
        self.rejected: list[tuple[int, StoredBlock]] = []
        self.dropped: list[tuple[int, StoredBlock]] = []
        self.token_fields = TokenFields()
        self._schemas: dict[str, tuple[int, int]] = {}
        self._without_tokens: tuple[int, int] | None = None
        self._held: dict[str, Ledger] = {}
        self._load = lru_cache(2)(partial(_load, build.cache))
        blocks, block_counts, drop_counts, lost = [], [], [], []
        for reading, summary in _summaries(build, snapshot):
            self.totals[reading.input].add(summary.totals)
            self.lengths.add(summary.lengths)
            self.lengths_by_input[reading.input].add(summary.lengths)
            blocks.append(summary.blocks)
            self.signatures += summary.signatures
            self.rejected += [(reading.input, block) for block in summary.rejected]
            self.dropped += [(reading.input, block) for block in summary.dropped]
            self.token_fields = self.token_fields.joined(summary.token_fields)
            self._schemas |= {text: first for text, first in summary.schemas.items() if text not in self._schemas}
            self._without_tokens = self._without_tokens or summary.without_tokens
            self._held |= summary.held
            block_counts += summary.block_counts
            drop_counts += summary.drop_counts
            lost += summary.lost
        if lost:
            raise DamagedCache(name_missing(lost, partial(name_piece, snapshot), "pieces"))
        self.blocks = BlockList.joined(blocks)
        self._first_blocks = offsets_of(block_counts)
        self._block_starts = offsets_of(self.blocks.array["rows"])
        self._staged = np.diff(self._block_starts[self._first_blocks])
        self._drop_counts = np.array(drop_counts, np.int64)

    def __len__(self) -> int:
        return int(self._block_starts[-1])

    @property
    def has_tokens(self) -> bool:
        """Whether there are records, and every one of them has tokens."""
        return len(self) > 0 and self._without_tokens is None

    @property
    def end(self) -> int:
        """An address past every record's."""
        return int(address_of(np.array(len(self.blocks)), 0))

    @cached_property
    def checksums(self) -> npt.NDArray[np.uint64]:
        """The start of each block's checksum. That and a row there settle a record's content."""
        return np.fromiter((int(each[:16], 16) for each in self.blocks.array["checksum"]), np.uint64)

    @property
    def digest(self) -> str:
        """A repair may build a piece anew under the same key, with other records."""
        lines = [block.checksum for _, block in (*self.rejected, *self.dropped)]
        return digests.of_json(self.snapshot.id, digests.of_bytes(self.checksums), lines)

    def stretches(self) -> list[Stretch]:
        """Every record, in input order."""
        return self._stretches(self._staged, partition_rows(self._build))

    def stretches_with_drops(self, most: int) -> list[Stretch]:
        """The same, and the pieces that have only dropped records. Those count towards the `most` in a stretch."""
        return self._stretches(self._staged + self._drop_counts, most)

    def _stretches(self, sizes: Numbers, most: int) -> list[Stretch]:
        pieces, with_origins, found = self.snapshot.pieces, self._build.prepared.recipe.output.origins, []
        for input, group in groupby(np.flatnonzero(sizes).tolist(), lambda number: pieces[number].input):
            numbers = list(group)
            for run in (numbers[each] for each in runs_of(sizes[numbers].tolist(), most)):
                own = [pieces[number] for number in run]
                stretch = Stretch(
                    input,
                    [self._held.get(piece.key, piece.key) for piece in own],
                    list(map(self.snapshot.files_of, own)) if with_origins else None,
                    int(self._first_blocks[run[0]]),
                    int(self._staged[run].sum()),
                    dropped=int(self._drop_counts[run].sum()),
                )
                found.append(stretch)
        return found

    def placed_schemas(self) -> list[tuple[pa.Schema, str]]:
        """Each schema with the first place that has it, for `schemas.unify`."""
        places = ((text, *self._origin(*first)) for text, first in self._schemas.items())
        return [
            (from_text(text), f"{file.shown} (from row {row + 1})" if row else file.shown)
            for text, file, row, _ in places
        ]

    def place(self, address: int) -> str:
        return self._place(*self._located(address))

    def origin(self, address: int) -> origins.Origin:
        file, row, span = self._origin(*self._located(address))
        return origins.named(file.input, self._build.prepared.chains[file.input].name, file.name, row, span)

    def place_without_tokens(self) -> str:
        assert self._without_tokens is not None
        return self._place(*self._without_tokens)

    def _located(self, address: int) -> tuple[int, int]:
        block, row = block_and_row(address)
        piece = int(np.searchsorted(self._first_blocks, block, side="right")) - 1
        return piece, int(self._block_starts[block] - self._block_starts[self._first_blocks[piece]]) + row

    def _place(self, piece: int, record: int) -> str:
        file, row, _ = self._origin(piece, record)
        return f"{file.shown}, row {row + 1}"

    def _origin(self, number: int, record: int) -> tuple[ScannedFile, int, int]:
        piece = self.snapshot.pieces[number]
        ledger = self._held.get(piece.key) or self._load(piece.key)
        file = ledger.files_among(self.snapshot.files_of(piece))[ledger.columns["file"][record]]
        return self.snapshot.files[file], int(ledger.columns["row"][record]), int(ledger.column("span")[record])


def first_addresses(stretches: Sequence[Stretch]) -> Numbers:
    return address_of(np.array([each.first_block for each in stretches], np.int64), 0)


def _load(cache: Cache, key: str) -> Ledger:
    if (ledger := Ledger.load(cache, key)) is None:
        raise DamagedCache(f"the ledger of a piece in {cache.pieces} is missing or damaged")
    return ledger


def _summaries(build: Build, snapshot: Snapshot) -> Iterator[tuple[_Reading, _Summary]]:
    """In input order."""
    most, readings, sizes, first = partition_rows(build), [], [], 0
    for input, group in groupby(snapshot.pieces, lambda piece: piece.input):
        pieces = list(group)
        rows = [max(sum(part.expected_rows for part in piece.parts), _PIECE_ROWS) for piece in pieces]
        for run in runs_of(rows, most):
            readings.append(_Reading(input, first + run.start, [piece.key for piece in pieces[run]]))
            sizes.append(sum(rows[run]))
        first += len(pieces)
    if sum(sizes) <= most:
        return (_summarize((build.cache, most), reading) for reading in readings)
    tasks = (Task(f"reading the ledgers from piece {each.first_piece}", each, len(each.keys)) for each in readings)
    done = build.run("ledgers", _summarize, (build.prepared.cache, 0), tasks, first, "pieces")
    return iter(sorted(done, key=lambda each: each[0].first_piece))


def _summarize(shared: tuple[Cache, int], reading: _Reading) -> tuple[_Reading, _Summary]:
    """Ledgers of up to `room` records are held, so that a small build reads each once."""
    (cache, room), summary, blocks = shared, _Summary(), []
    batches = (reading.keys[start : start + _AT_ONCE] for start in range(0, len(reading.keys), _AT_ONCE))
    ledgers = (each for keys in batches for each in fetch_all(cache, partial(Ledger.load, cache), keys))
    for number, (key, ledger) in enumerate(zip(reading.keys, ledgers, strict=True), reading.first_piece):
        if ledger is None:
            summary.lost.append(number)
            continue
        summary.totals.add_piece(number, ledger.counts)
        summary.rejected += ledger.rejected
        summary.dropped += ledger.dropped
        blocks += ledger.blocks
        summary.signatures += ledger.signatures
        summary.block_counts.append(len(ledger.blocks))
        summary.drop_counts.append(sum(block.rows for block in ledger.drops))
        summary.token_fields = summary.token_fields.joined(ledger.token_fields)
        for text, record in ledger.schemas.items():
            summary.schemas.setdefault(text, (number, record))
        if not ledger.blocks:
            continue
        tokens = ledger.columns["tokens"]
        summary.lengths.count(ledger.columns["size"], tokens)
        if summary.without_tokens is None and tokens.min() < 0:
            summary.without_tokens = number, int(tokens.argmin())
        if (room := room - len(tokens)) >= 0:
            summary.held[key] = ledger
    summary.blocks = BlockList(blocks)
    return reading._replace(keys=[]), summary
