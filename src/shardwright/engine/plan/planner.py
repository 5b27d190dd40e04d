"""The planner: a pure function from the ledgers to the plan."""

from dataclasses import replace
from itertools import islice

import numpy as np
import orjson

from shardwright.core import ids
from shardwright.core.errors import DataError
from shardwright.core.manifest import Count, Manifest
from shardwright.core.progress import counted, listed
from shardwright.core.records import schemas
from shardwright.core.storage.urls import without_credentials
from shardwright.engine.pieces import name_piece
from shardwright.engine.plan import choosing, counting, mixing
from shardwright.engine.plan.cutting import Cut, Cutter
from shardwright.engine.plan.groups import Group, rows_of
from shardwright.engine.plan.identifying import identify
from shardwright.engine.plan.ledgers import Ledgers, Numbers
from shardwright.engine.plan.model import Plan, rejected_lines
from shardwright.engine.plan.shapes import LABELS, SEQ_LENGTHS
from shardwright.engine.plan.staged_fields import StagedFields
from shardwright.engine.prepared import PreparedRecipe
from shardwright.recipe.sections import Split

_USUAL_REJECTED = 0.01
"""Without `max_rejected`, a larger share gets a warning."""
_MOST_NAMED = 5


def make_plan(prepared: PreparedRecipe, ledgers: Ledgers, base: Manifest | None, published_keys: ids.Ids) -> Plan:
    """The order of work: dedup, fraction splits, mix, shuffle, pack, counted splits, chunks."""
    planner = _Planner(prepared, ledgers, base)
    fields = StagedFields.of(prepared, ledgers, base)
    planner.warnings += fields.warnings if fields else []
    records, kept_keys = planner.dedup(published_keys)
    names = [each.name for each in prepared.recipe.inputs]
    ordered = planner.mix_and_shuffle(choosing.into_splits(ledgers, records, planner.splits, names))
    del records
    groups = planner.pack(ordered, fields)
    cuts = planner.cut(groups)

    rows = rows_of(list(groups.values()), ledgers)
    chunks = []
    if fields:
        chunks = list(identify(prepared, ledgers, cuts, rows, fields.shapes, base))
        for chunk in chunks:
            prepared.format.check(chunk.spec, fields.shapes.stored)
    return Plan(
        chunks=chunks,
        rows=rows,
        blocks=ledgers.blocks,
        schema=schemas.to_text(fields.schema) if fields else None,
        per_token=fields.per_token if fields else [],
        counts=[count.model_dump() for count in planner.counts],
        rejected=ledgers.rejected,
        dropped=ledgers.dropped if prepared.publishes_dropped else [],
        warnings=planner.warnings,
        lengths=counting.histogram(ledgers),
        dedup_keys=kept_keys,
    )


class _Planner:
    """The steps of the plan, each of which adds to the counts and the warnings."""

    def __init__(self, prepared: PreparedRecipe, ledgers: Ledgers, base: Manifest | None) -> None:
        self.prepared, self.recipe, self.ledgers = prepared, prepared.recipe, ledgers
        self.appends = base is not None
        self.splits = prepared.recipe.splits or {"train": Split.model_validate({})}
        self.counts = counting.step_counts(ledgers, prepared.chains)
        self.warnings = [*self._about_rejections(), *self._about_wholly_rejected(), *self._about_dropped()]
        self.warnings += counting.step_warnings(ledgers, prepared.chains)

    def _about_rejections(self) -> list[str]:
        read, rejected = self.counts[0].rows_in, sum(count.rejected for count in self.counts)
        limit, share = self.recipe.max_rejected, rejected / max(read, 1)
        if share <= (_USUAL_REJECTED if limit is None else limit):
            return []
        first = orjson.loads(next(rejected_lines(self.prepared.cache, self.ledgers.rejected)))
        found = f"{rejected:,} of {counted(read, 'record')} were rejected ({share:.1%})"
        reason = without_credentials(first["reason"])
        example = f"The first is {first['file'] or 'in memory'}, row {first['row']}: {reason}"
        if limit is not None:
            raise DataError(f"{found}, and `max_rejected` is {limit:g}. {example}")
        return [f"{found}: see rejected.jsonl, and set `max_rejected` to what you accept. {example}"]

    def _about_wholly_rejected(self) -> list[str]:
        """An outage while one new file was built is a small share of all the records."""
        snapshot, found = self.ledgers.snapshot, []
        for number, (piece, counts) in enumerate(zip(snapshot.pieces, self.ledgers.counts, strict=True)):
            for step, own in zip(self.prepared.chains[piece.input].steps, counts[1:], strict=False):
                if own["rejected"] == own["rows_in"] > 1:
                    found.append(f"{step.name} in {name_piece(snapshot, number)}")
        advice = "if the machine was at fault, build again with --repair"
        return [f"every record was rejected by step {listed(found, 3)}: {advice}"] if found else []

    def _about_dropped(self) -> list[str]:
        if not (total := sum(block.rows for _, block in self.ledgers.dropped)):
            return []
        first = list(map(orjson.loads, islice(rejected_lines(self.prepared.cache, self.ledgers.dropped), _MOST_NAMED)))
        named = [f"{each['file'] or 'in memory'}, row {each['row']} ({each['reason']})" for each in first]
        more = f" and {total - len(named):,} more" if total > len(named) else ""
        where = "See dropped.jsonl" if self.prepared.publishes_dropped else "The step's `report: true` lists them all"
        return [f"step {first[0]['step']} dropped {counted(total, 'record')}: {'; '.join(named)}{more}. {where}"]

    def dedup(self, published_keys: ids.Ids) -> tuple[Numbers, ids.Ids]:
        """The records to keep, and in mode `append` their keys."""
        if self.recipe.dedup is None:
            return np.arange(len(self.ledgers)), published_keys[:0]
        hashes = self.ledgers.column(f"key:{self.recipe.dedup.field}")
        records = choosing.first_occurrences(hashes, published_keys)
        self.counts[-1] = self.counts[-1].model_copy(update={"rows_out": len(records)})
        return records, hashes[records if self.recipe.output.mode == "append" else records[:0]]

    def mix_and_shuffle(self, fractions: dict[str, Numbers]) -> dict[str, Numbers]:
        mixed = self._mix(fractions)
        ordered = {}
        for name, records in fractions.items():
            records = mixed[name].records if name in mixed else records
            if self.recipe.shuffle:
                record_ids = mixed[name].ids if name in mixed else self.ledgers.column("id")[records]
                records = records[choosing.shuffled(record_ids, self.recipe.seed)]
            ordered[name] = records
        return ordered

    def _mix(self, fractions: dict[str, Numbers]) -> dict[str, mixing.Mixed]:
        rule, weights = self.recipe.mix, [each.weight or 0 for each in self.recipe.inputs]
        if rule is None or len(self.ledgers) == 0:
            return {}
        shares = {name: choosing.share_of(name, self.splits) for name in fractions}
        mixed_share = sum(shares[name] for name in fractions if rule.covers(name)) if rule.splits else 1
        mixed, absent, chains = {}, {}, self.prepared.chains
        for name in filter(rule.covers, fractions):
            total = rule.total and max(round(rule.total * shares[name] / (mixed_share or 1)), 1)
            mixed[name] = mixing.mix(self.ledgers, fractions[name], weights, rule, total, self.recipe.seed)
            absent[name] = set(np.flatnonzero(weights).tolist()) - {each["input"] for each in mixed[name].report}
            self.warnings += [
                f"split {name} has nothing of {chains[number].label}, so the others share its weight"
                for number in sorted(absent[name])
            ]
            self.warnings += mixing.warnings(name, mixed[name], chains, held_out=shares[name] < max(shares.values()))
        if empty := set.intersection(*absent.values()):
            raise DataError(f"{chains[min(empty)].label} has no record left to mix")
        rows_out = sum(len(mixed[name].records if name in mixed else records) for name, records in fractions.items())
        report = {
            name: [own | ({"name": called} if (called := chains[own["input"]].name) else {}) for own in each.report]
            for name, each in mixed.items()
        }
        self.counts.append(
            Count(step="mix", rows_in=sum(map(len, fractions.values())), rows_out=rows_out, figures=report)
        )
        return mixed

    def pack(self, ordered: dict[str, Numbers], fields: StagedFields | None) -> dict[str, Group]:
        groups = {
            name: Group.of(self.prepared, self.ledgers, records, fields.shapes.stored)
            if fields
            else Group(records, records)
            for name, records in ordered.items()
        }
        if self.recipe.pack:
            figures = counting.add_figures(*(group.packed.figures for group in groups.values() if group.packed))
            rows_in, rows_out = sum(map(len, ordered.values())), sum(map(len, groups.values()))
            self.counts.append(Count(step="pack", rows_in=rows_in, rows_out=rows_out, figures=figures))
            stored = fields.shapes.stored.names if fields else []
            is_padded = self.recipe.pack.pad_id is not None and figures.get("padding")
            if is_padded and self.recipe.pack.seq_lengths is None and {LABELS, SEQ_LENGTHS} <= set(stored):
                self.warnings.append(
                    "`seq_lengths` leaves the padding out, which TRL's collators cannot take: set `pack.seq_lengths` "
                    "to with_padding for them, to omit for transformers' default collator, or to without_padding"
                )
        return groups

    def cut(self, groups: dict[str, Group]) -> dict[str, list[Cut]]:
        """Each split's cuts, counting rows through all the groups."""
        if not any(groups.values()) and not self.appends:
            raise DataError(f"there is nothing to write: {self._what_became_of_the_records()}")
        # Counted splits take from the front of the rest, and only in the first build.
        counted_splits = [name for name, split in self.splits.items() if split.counted and not self.appends]
        cuts: dict[str, list[Cut]] = {name: [] for name in self.splits}
        offset = 0
        for owner, group in groups.items():
            cutter = Cutter(
                self.recipe.chunk, len(group), group.row_sizes(), group.tokens, self.prepared.format.token_stream
            )
            for name in [*counted_splits, owner] if self.splits[owner].is_rest else [owner]:
                taken = cutter.take(self.splits[name].rows, self.splits[name].chunks) if len(group) else []
                cuts[name] = [replace(cut, start=cut.start + offset, stop=cut.stop + offset) for cut in taken]
                self._warn_if_short(name, taken)
            offset += len(group)
        return cuts

    def _warn_if_short(self, name: str, cuts: list[Cut]) -> None:
        split, rows = self.splits[name], sum(cut.rows for cut in cuts)
        if not cuts and not self.appends:
            self.warnings.append(f"split {name} is empty")
        elif rows < (split.rows or 0) or len(cuts) < (split.chunks or self.recipe.chunk.count or 0):
            got = f"{counted(rows, 'row')} in {counted(len(cuts), 'chunk')}"
            self.warnings.append(f"split {name} has {got}, which is less than the recipe asks for")

    def _what_became_of_the_records(self) -> str:
        last = next((count for count in self.counts if count.rows_in and not count.rows_out), None)
        if last is None:
            return "the inputs hold no records"
        line = next(rejected_lines(self.prepared.cache, self.ledgers.rejected)) if last.rejected else None
        first = f"; the first was rejected with: {orjson.loads(line)['reason']}" if line else ""
        return f"none of {counted(last.rows_in, 'record')} came through `{last.name or last.step}`{first}"
