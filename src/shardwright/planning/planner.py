"""The planner: a pure function from the catalog to the plan."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from shardwright import cache, digests, ids
from shardwright.errors import DataError, suggest
from shardwright.formats.base import ChunkSpec
from shardwright.job import Job
from shardwright.manifest import Count, Manifest
from shardwright.planning import choosing, counting, mixing, packing, shapes
from shardwright.planning.catalog import Catalog, Numbers
from shardwright.planning.cutting import Cut, Cutter
from shardwright.planning.plan import Plan, PlannedChunk, Rows, per_row
from shardwright.progress import counted
from shardwright.recipe.sections import Split
from shardwright.records import schemas
from shardwright.records.arrays import TOKENS, offsets_of

_SLAB = 1 << 22


def make_plan(job: Job, catalog: Catalog, base: Manifest | None, published_keys: ids.Ids) -> Plan:
    """The order of work: dedup, fraction splits, mix, shuffle, pack, counted splits, chunks."""
    return _Planner(job, catalog, base).plan(published_keys)


@dataclass(frozen=True)
class _Group:
    """The records of one fraction, or of the rest, in their final order."""

    records: Numbers
    packed: packing.Packed | None
    sizes: Numbers | None
    """For each segment."""
    tokens: Numbers | None
    """For each row."""

    def __len__(self) -> int:
        return len(self.packed.row_edges) - 1 if self.packed else len(self.records)


@dataclass
class _Planner:
    job: Job
    catalog: Catalog
    base: Manifest | None
    warnings: list[str] = field(default_factory=list)
    figures: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.recipe = self.job.recipe
        self.splits = self.recipe.splits or {"train": Split.model_validate({})}
        self.counts, self.rejected = counting.step_counts(self.catalog, self.job.pipeline)
        self.has_tokens = "tokens" in self.catalog.columns and bool(self.catalog.columns["tokens"].min() >= 0)
        self.schema, self.per_token, self.shapes = self._schemas()

    def plan(self, published_keys: ids.Ids) -> Plan:
        recipe, catalog = self.recipe, self.catalog
        records = np.arange(len(catalog))
        kept_keys = published_keys[:0]
        if recipe.dedup:
            hashes = catalog.column(f"key:{recipe.dedup.field}")
            records = choosing.first_occurrences(hashes, published_keys)
            kept_keys = hashes[records] if recipe.output.mode == "append" else kept_keys
            self.counts.append(Count(step="dedup", rows_in=len(catalog), rows_out=len(records)))
        ordered = self._ordered(choosing.by_fraction(catalog, records, self.splits))
        groups = self._packed(ordered)
        cuts = self._cut(groups)
        if not any(cuts.values()) and not self.base:
            raise DataError(f"there is nothing to write: {self._what_became_of_the_records()}")
        rows = self._rows(list(groups.values()))
        return Plan(
            chunks=self._chunks(cuts, rows, _joined([group.records for group in groups.values()])),
            rows=rows,
            blocks=catalog.blocks,
            schema=None if self.schema is None else schemas.to_text(self.schema),
            per_token=self.per_token,
            counts=[count.model_dump() for count in self.counts],
            rejected=self.rejected,
            warnings=self.warnings,
            lengths=self._lengths(),
            dedup_keys=kept_keys,
        )

    def _schemas(self) -> tuple[pa.Schema | None, list[str], shapes.Shapes | None]:
        recipe, catalog, writer = self.recipe, self.catalog, self.job.format
        if not catalog.schemas:
            return None, [], None
        found = [(schemas.from_text(text), catalog.unit_place(unit)) for text, unit in catalog.schemas.items()]
        users = {
            f"the format {writer.name}": writer.tokens_only,
            "`pack`": recipe.pack,
            "`chunk: {tokens: n}`": recipe.chunk.tokens,
            "a mix by tokens": recipe.mix and recipe.mix.by == "tokens",
        }
        if not self.has_tokens and (user := next((name for name, used in users.items() if used), None)):
            names = {name for schema, _ in found for name in schema.names}
            hint = "" if TOKENS in names else f": add a `tokenize` step, or rename a field ({suggest(TOKENS, names)})"
            place = catalog.place(int(catalog.columns["tokens"].argmin()))
            raise DataError(f"{place}: {user} needs one flat list of tokens in {TOKENS!r}, and there is none{hint}")
        left_out: dict[str, None] = {}
        if writer.tokens_only:  # fields that are not written need not agree
            left_out = {name: None for schema, _ in found for name in schema.names if name != TOKENS}
            found = [(pa.schema([schema.field(TOKENS)]), place) for schema, place in found]
        schema = pa.schema([*schemas.unify(found), *((name, pa.null()) for name in left_out)])
        per_token = shapes.packable(schema, [each for each, _ in found], catalog.uneven) if recipe.pack else []
        return (
            schema,
            per_token,
            shapes.Shapes.of(schema, writer, recipe.pack, per_token, shapes.published_schema(self.base)),
        )

    def _ordered(self, fractions: dict[str, Numbers]) -> dict[str, Numbers]:
        """Mix and shuffle."""
        recipe, ordered, report = self.recipe, {}, {}
        if recipe.mix and len(self.catalog):
            present = set(self.catalog.input_of(_joined(list(fractions.values()))).tolist())
            if empty := [number for number in range(len(recipe.inputs)) if number not in present]:
                raise DataError(f"inputs[{empty[0]}] has no record left to mix")
        for name, records in fractions.items():
            record_ids = None
            if recipe.mix:
                total = recipe.mix.total and max(round(recipe.mix.total * choosing.share_of(name, self.splits)), 1)
                weights = [each.weight or 0 for each in recipe.inputs]
                mixed = mixing.mix(self.catalog, records, weights, recipe.mix, total, recipe.seed)
                records, record_ids, report[name] = mixed.records, mixed.ids, mixed.report
                for absent in sorted(set(range(len(weights))) - {each["input"] for each in mixed.report}):
                    self.warnings.append(
                        f"split {name} has nothing of inputs[{absent}], so the others share its weight"
                    )
                if mixed.short:
                    self.warnings.append(f"an input ran out before {name} reached its part of mix.total")
            if recipe.shuffle:
                record_ids = self.catalog.column("id")[records] if record_ids is None else record_ids
                records = records[choosing.shuffled(record_ids, recipe.seed)]
            ordered[name] = records
        if recipe.mix:
            rows_in, rows_out = (sum(map(len, each.values())) for each in (fractions, ordered))
            self.counts.append(Count(step="mix", rows_in=rows_in, rows_out=rows_out, figures=report))
        return ordered

    def _packed(self, ordered: dict[str, Numbers]) -> dict[str, _Group]:
        groups = {name: self._group(records) for name, records in ordered.items()}
        if self.recipe.pack:
            figures: dict[str, int] = {}
            for group in groups.values():
                figures = counting.add_figures(figures, group.packed.figures if group.packed else {})
            rows_in, rows_out = sum(map(len, ordered.values())), sum(map(len, groups.values()))
            self.counts.append(Count(step="pack", rows_in=rows_in, rows_out=rows_out, figures=figures))
        return groups

    def _group(self, records: Numbers) -> _Group:
        catalog, rule = self.catalog, self.recipe.pack
        if self.shapes is None:
            return _Group(records, None, None, None)
        tokens = catalog.column("tokens")[records] if self.has_tokens else None
        if tokens is None or not (rule or self.job.format.tokens_only):
            return _Group(records, None, catalog.column("size")[records], tokens)
        # What is stored is then so many bytes for each token, whatever else the record holds.
        per_token = (field.type.value_type for field in self.shapes.stored if field.name != shapes.SEQ_LENGTHS)
        width = sum(max(kind.bit_width // 8, 1) if pa.types.is_primitive(kind) else 8 for kind in per_token)
        if rule is None:
            return _Group(records, None, tokens * width, tokens)
        packed = packing.pack(tokens, rule, lambda place: catalog.place(int(records[place])))
        filled, sizes = per_row(packed.length, packed.row_edges), packed.length * width
        if rule.pad_id is not None:
            sizes[packed.row_edges[:-1]] += (rule.length - filled) * width
            filled = np.full(len(filled), rule.length)
        return _Group(records[packed.document], packed, sizes + (0 if self.job.format.tokens_only else 4), filled)

    def _cut(self, groups: dict[str, _Group]) -> dict[str, list[Cut]]:
        """Each split's cuts, counting rows through all the groups."""
        cuts: dict[str, list[Cut]] = {name: [] for name in self.splits}
        offset = 0
        for name, group in groups.items():
            sizes = (
                per_row(group.sizes, group.packed.row_edges)
                if group.packed and group.sizes is not None
                else group.sizes
            )
            cutter = Cutter(self.recipe.chunk, len(group), sizes, group.tokens, self.job.format.token_stream)
            fills = self.splits[name].is_rest and not self.base  # counted splits fill in the first build
            for each, split in [
                *((n, s) for n, s in self.splits.items() if s.counted and fills),
                (name, self.splits[name]),
            ]:
                taken = cutter.take(split.rows, split.chunks) if len(group) else []
                cuts[each] = [replace(cut, start=cut.start + offset, stop=cut.stop + offset) for cut in taken]
                self._warn_if_short(each, split, taken)
            offset += len(group)
        return cuts

    def _warn_if_short(self, name: str, split: Split, cuts: list[Cut]) -> None:
        rows, wanted = sum(cut.rows for cut in cuts), split.chunks or self.recipe.chunk.count or 0
        if not cuts and not self.base:
            self.warnings.append(f"split {name} is empty")
        elif rows < (split.rows or 0) or len(cuts) < wanted:
            got = f"{counted(rows, 'row')} in {counted(len(cuts), 'chunk')}"
            self.warnings.append(f"split {name} has {got}, which is less than the recipe asks for")

    def _rows(self, groups: list[_Group]) -> Rows:
        records = _joined([group.records for group in groups])
        block, row = np.empty(len(records), np.int32), np.empty(len(records), np.int32)
        for start in range(0, len(records), _SLAB):  # in slabs, to spare memory on a huge plan
            block[start : start + _SLAB], row[start : start + _SLAB] = self.catalog.addresses(
                records[start : start + _SLAB]
            )
        sizes = _joined([np.ones(len(group), np.int64) if group.sizes is None else group.sizes for group in groups])
        if not (packs := [group.packed for group in groups if group.packed]):
            return Rows(block, row, sizes)
        edges = offsets_of(_joined([np.diff(each.row_edges) for each in packs]))
        return Rows(block, row, sizes, _joined([p.start for p in packs]), _joined([p.length for p in packs]), edges)

    def _chunks(self, cuts: dict[str, list[Cut]], rows: Rows, records: Numbers) -> list[PlannedChunk]:
        recipe, writer = self.recipe, self.job.format
        options = recipe.output.model_dump(mode="json", include={"format", *writer.options})
        forms = [schemas.to_text(each) for each in (self.shapes.rows, self.shapes.stored)] if self.shapes else []
        forms = forms or [self.base.arrow_schema if self.base else ""]
        padding = recipe.pack and recipe.pack.pad_id is not None and (recipe.pack.length, recipe.pack.pad_id)
        common = digests.of_json(cache.VERSION, options, writer.encoders(), writer.largest_token, forms, padding)
        identities = _joined([self.catalog.identities(records[n : n + _SLAB]) for n in range(0, len(records), _SLAB)])
        numbering = Counter(
            "" if writer.layout == "flat" else each.split for each in (self.base.chunks if self.base else [])
        )
        chunks = []
        for split, its_cuts in cuts.items():
            for cut in its_cuts:
                series = "" if writer.layout == "flat" else split
                index = recipe.output.start_index + numbering[series]
                numbering[series] += 1
                own = rows.between(cut.start, cut.stop)
                parts = [identities[rows.segments(cut.start, cut.stop)], own.start, own.length, own.edges]
                content = digests.of_stream(part for part in parts if part is not None)
                key = digests.of_json(common, content, cut.skip, cut.tokens, writer.positional and (split, index))
                size = int(own.size.sum()) if self.shapes else None
                if self.shapes:
                    writer.check(ChunkSpec(split, index, len(own), cut.tokens, size), self.shapes.stored)
                chunks.append(
                    PlannedChunk(key, split, index, cut.start, cut.stop, cut.rows, cut.skip, cut.tokens, size)
                )
        return chunks

    def _lengths(self) -> dict[str, Any]:
        column = "tokens" if self.has_tokens else "size"
        lengths = self.catalog.columns.get(column, np.empty(0, np.int64))
        return counting.histogram(lengths, "tokens" if self.has_tokens else "bytes")

    def _what_became_of_the_records(self) -> str:
        last = next((count for count in self.counts if count.rows_in and not count.rows_out), None)
        if last is None:
            return "the inputs hold no records"
        first = f"; the first was rejected with: {self.rejected[0]['reason']}" if last.rejected else ""
        return f"none of {counted(last.rows_in, 'record')} came through `{last.step}`{first}"


def _joined(parts: list[Any]) -> Any:
    return parts[0] if len(parts) == 1 else np.concatenate(parts) if parts else np.empty(0, np.int64)
