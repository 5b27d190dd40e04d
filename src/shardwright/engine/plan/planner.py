"""The planner: a pure function from the ledgers to the plan, worked out in partitions."""

from collections import Counter
from collections.abc import Sequence
from itertools import islice

import numpy as np
import orjson

from shardwright.core.errors import DataError
from shardwright.core.manifest import Count
from shardwright.core.progress import counted, listed
from shardwright.core.records import schemas
from shardwright.core.records.arrays import LABELS
from shardwright.core.storage.urls import without_credentials
from shardwright.engine.partitions import Workspace
from shardwright.engine.partitions.rows import Loadable, total_rows
from shardwright.engine.pieces import name_piece
from shardwright.engine.plan import accounting, choosing, counting, dedup, dropped, mixing, packing, windows
from shardwright.engine.plan.choosing import ByInput
from shardwright.engine.plan.cutting import Cut, Cutter
from shardwright.engine.plan.identifying import contents_of, identify
from shardwright.engine.plan.ledgers import Ledgers
from shardwright.engine.plan.model import Plan, rejected_lines
from shardwright.engine.plan.order import FinalOrder
from shardwright.engine.plan.shapes import SEQ_LENGTHS, check_alignment
from shardwright.engine.plan.staged_fields import StagedFields
from shardwright.engine.scattering import is_worth_scattering
from shardwright.recipe.sections import Split

_USUAL_REJECTED = 0.01
"""Without `max_rejected`, a larger share gets a warning."""
_MOST_NAMED = 5


def make_plan(space: Workspace, ledgers: Ledgers, key: str, into: str, rows_to_come: int = 0) -> Plan:
    """The order of work: dedup, fraction splits, mix, shuffle, pack, counted splits, chunks.

    What a large plan keeps of its rows is stored in the folder `into`. In a plan of the first pieces only,
    `chunk.count` divides their rows together with the `rows_to_come`.
    """
    build, prepared, base = space.build, space.build.prepared, ledgers.snapshot.base
    planner = _Planner(space, ledgers)
    fields = StagedFields.of(prepared, ledgers, base)
    planner.warnings += fields.warnings if fields else []
    deduplicated = planner.dedup(into)
    stretches = [each for each in deduplicated.stretches if each.rows]
    fractions = choosing.into_splits(space, stretches, planner.splits, planner.carried(fields))
    ordered = planner.mix_and_shuffle(fractions)
    groups, rows = planner.pack(ordered, fields)
    order = FinalOrder(space, [each for group in groups.values() for each in group], ledgers.has_tokens)
    cuts = planner.cut(order, rows, rows_to_come)

    edges, owned = windows.divide(order, (cut for own in cuts.values() for cut in own), build.window_bytes)
    scatters = bool(prepared.recipe.shuffle) and is_worth_scattering(build, order.sizes[len(order)])
    stored = windows.store(space, order, edges, not scatters, into)
    chunks = []
    if fields:
        contents = contents_of(space, owned, stored, ledgers.checksums)
        chunks = list(identify(prepared, cuts, contents, owned, fields.shapes, base))
        for chunk in chunks:
            prepared.format.check(chunk.spec, fields.shapes.stored)
    accounts = space, ledgers, planner.counts, deduplicated.stretches
    records = [each for own in ordered.values() for each in own]
    drop_files = {}
    if prepared.recipe.output.origins:
        drop_files = dropped.drop_files(space, ledgers, planner.counts, deduplicated.named, records, into)
    return Plan(
        key=key,
        chunks=chunks,
        windows=stored,
        blocks=ledgers.blocks,
        scatters=scatters,
        schema=schemas.to_text(fields.schema) if fields else None,
        per_token=fields.per_token if fields else [],
        counts=[count.model_dump() for count in planner.counts],
        by_input=accounting.input_counts(*accounts),
        examples=accounting.examples(*accounts),
        drop_files=drop_files,
        rejected=ledgers.rejected,
        dropped=ledgers.dropped if prepared.publishes_dropped else [],
        warnings=planner.warnings,
        lengths=ledgers.lengths.histogram(ledgers.has_tokens),
        dedup_files=deduplicated.files,
    )


class _Planner:
    """The steps of the plan, each of which adds to the counts and the warnings."""

    def __init__(self, space: Workspace, ledgers: Ledgers) -> None:
        prepared = space.build.prepared
        self.space, self.prepared, self.recipe, self.ledgers = space, prepared, prepared.recipe, ledgers
        self.appends = ledgers.snapshot.base is not None
        self.splits = prepared.recipe.splits or {"train": Split.model_validate({})}
        # Counted splits take from the front of the rest, and only in the first build.
        self.counted_splits = [name for name, split in self.splits.items() if split.counted and not self.appends]
        self.counts = counting.step_counts(ledgers.totals, prepared.chains)
        self.warnings = [*self._about_rejections(), *self._about_wholly_rejected(), *self._about_dropped()]
        self.warnings += counting.about_unused_types(ledgers.totals, prepared.chains)
        self.warnings += counting.about_mixed_keys(ledgers.totals)
        self.warnings += counting.step_warnings(ledgers.totals, prepared.chains)

    def _about_rejections(self) -> list[str]:
        read, rejected = self.counts[0].rows_in, sum(count.rejected for count in self.counts)
        limit, share = self.recipe.max_rejected, rejected / max(read, 1)
        if share <= (_USUAL_REJECTED if limit is None else limit):
            return []
        found = f"{rejected:,} of {counted(read, 'record')} were rejected ({share:.1%})"
        example = self._first_rejection()
        if limit is not None:
            raise DataError(f"{found}, and `max_rejected` is {limit:g}. {example}")
        return [f"{found}, which is over {_USUAL_REJECTED:.0%}: if you expect that, set `max_rejected`. {example}"]

    def _first_rejection(self) -> str:
        first = orjson.loads(next(rejected_lines(self.prepared.cache, self.ledgers.rejected)))
        place = f"{first['file'] or 'in memory'}, row {first['row']}"
        return f"The first is {place}: {without_credentials(first['reason'])}"

    def _about_wholly_rejected(self) -> list[str]:
        """An outage while one new file was built is a small share of all the records."""
        found = [
            f"{chain.steps[place].name} in {name_piece(self.ledgers.snapshot, number)}"
            for chain, totals in zip(self.prepared.chains, self.ledgers.totals, strict=True)
            for number, place in totals.wholly_rejected
        ]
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

    def dedup(self, into: str) -> dedup.Deduplicated:
        found = dedup.without_duplicates(self.space, self.ledgers, into)
        if rules := self.recipe.dedup_rules:
            # A single exact rule gets no figures, so that the manifests of existing datasets stay the same.
            figures = dict(found.figures) if len(rules) > 1 or rules[0].near else None
            rows_out = sum(each.rows for each in found.stretches)
            self.counts[-1] = self.counts[-1].model_copy(update={"rows_out": rows_out, "figures": figures})
        return found

    def carried(self, fields: StagedFields | None) -> choosing.Fields:
        pack = self.recipe.pack
        token_bytes = fields.shapes.token_bytes if fields and (pack or self.prepared.format.tokens_only) else None
        largest = (max(self.ledgers.lengths.bound, pack.length if pack else 0) + 4) * (token_bytes or 1)
        steps = (step for chain in self.prepared.chains for step in chain.steps)
        return choosing.Fields(
            id=not self.prepared.keeps_input_order,
            tokens=self.ledgers.has_tokens,
            origin=self.recipe.output.origins,
            span=self.recipe.output.origins and any(step.operation.renumbers for step in steps),
            token_bytes=token_bytes,
            count_type=np.int32 if largest < 2**31 else np.int64,
        )

    def mix_and_shuffle(self, fractions: dict[str, ByInput]) -> dict[str, Sequence[Loadable]]:
        mixed = self._mix(fractions)
        ordered: dict[str, Sequence[Loadable]] = {}
        for name, by_input in fractions.items():
            records = mixed[name].records if name in mixed else [each for own in by_input for each in own]
            ordered[name] = choosing.shuffled(self.space, records, self.recipe.seed) if self.recipe.shuffle else records
        return ordered

    def _mix(self, fractions: dict[str, ByInput]) -> dict[str, mixing.Mixed]:
        rule, weights = self.recipe.mix, [each.weight or 0 for each in self.recipe.inputs]
        if rule is None or len(self.ledgers) == 0:
            return {}
        shares = {name: choosing.share_of(name, self.splits) for name in fractions}
        mixed_share = sum(shares[name] for name in fractions if rule.covers(name)) if rule.splits else 1
        mixed, absent, chains = {}, {}, self.prepared.chains
        for name in filter(rule.covers, fractions):
            total = rule.total and max(round(rule.total * shares[name] / (mixed_share or 1)), 1)
            mixed[name] = mixing.mix(self.space, fractions[name], weights, rule, total, self.recipe.seed)
            absent[name] = set(np.flatnonzero(weights).tolist()) - {each["input"] for each in mixed[name].report}
            self.warnings += [
                f"split {name} has nothing of {chains[number].label}, so the others share its weight"
                for number in sorted(absent[name])
            ]
            self.warnings += mixing.warnings(name, mixed[name], chains, held_out=shares[name] < max(shares.values()))
        if empty := set.intersection(*absent.values()):
            raise DataError(f"{chains[min(empty)].label} has no record left to mix")
        rows_in = {name: sum(map(total_rows, by_input)) for name, by_input in fractions.items()}
        rows_out = rows_in | {name: total_rows(each.records) for name, each in mixed.items()}
        report = {
            name: [own | ({"name": called} if (called := chains[own["input"]].name) else {}) for own in each.report]
            for name, each in mixed.items()
        }
        self.counts.append(
            Count(step="mix", rows_in=sum(rows_in.values()), rows_out=sum(rows_out.values()), figures=report)
        )
        return mixed

    def pack(
        self, ordered: dict[str, Sequence[Loadable]], fields: StagedFields | None
    ) -> tuple[dict[str, Sequence[Loadable]], dict[str, int]]:
        """Each fraction's segments, and how many rows they make."""
        rule, records = self.recipe.pack, {name: total_rows(each) for name, each in ordered.items()}
        if rule is None:
            return ordered, records
        if fields is None:
            self.counts.append(Count(step="pack", rows_in=0, rows_out=0, figures={}))
            return ordered, records
        packer, packed = packing.Packer(rule, fields.shapes.token_bytes, fields.shapes.segment_bytes), {}
        for name, documents in ordered.items():
            packed[name] = packing.pack(self.space, self.space.joined(documents), packer, self.ledgers.place)
            check_alignment(packed[name].short_rows, rule, self.prepared.format)
        rows = {name: each.rows for name, each in packed.items()}
        figures = counting.add_figures(*(each.figures for each in packed.values()))
        self.counts.append(
            Count(step="pack", rows_in=sum(records.values()), rows_out=sum(rows.values()), figures=figures)
        )
        if packer.policy == "truncate" and figures["overlong_documents"] and LABELS in fields.per_token:
            self.warnings.append(
                f"pack cut the end off {counted(figures['overlong_documents'], 'record')} with `labels`, which may "
                "leave nothing to train on: give `chat` a `max_length` of at most the pack's `length`"
            )
        is_padded = rule.pad_id is not None and figures["padding"]
        if is_padded and rule.seq_lengths is None and {LABELS, SEQ_LENGTHS} <= set(fields.shapes.stored.names):
            self.warnings.append(
                "`seq_lengths` leaves the padding out, and TRL's collators need it counted. Set `pack.seq_lengths` to "
                "`with_padding` for TRL, `omit` for transformers' default collator, or `without_padding` for no change"
            )
        return {name: each.segments for name, each in packed.items()}, rows

    def cut(self, order: FinalOrder, rows: dict[str, int], rows_to_come: int) -> dict[str, list[Cut]]:
        """Each split's cuts. `rows` says how many each fraction has, one after another in the order."""
        if len(order) == 0 and not self.appends:
            raise DataError(f"there is nothing to write: {self._what_became_of_the_records()}")
        cuts: dict[str, list[Cut]] = {name: [] for name in self.splits}
        offset, is_stream = 0, self.prepared.format.token_stream
        for owner, count in rows.items():
            cutter = Cutter(self.recipe.chunk, order, range(offset, offset + count), is_stream, rows_to_come)
            for name in [*self.counted_splits, owner] if self.splits[owner].is_rest else [owner]:
                cuts[name] = cutter.take(self.splits[name].rows, self.splits[name].chunks) if count else []
                self._warn_if_short(name, cuts[name])
            offset += count
        self._warn_if_all_oversized([cut for own in cuts.values() for cut in own])
        return cuts

    def _warn_if_all_oversized(self, cuts: list[Cut]) -> None:
        if (most := self.recipe.chunk.bytes) and len(cuts) > 1 and all(cut.size > most for cut in cuts):
            self.warnings.append(
                f"every row is larger than `chunk.bytes`, which is {counted(most, 'byte')}, so each is a chunk by "
                "itself: raise it, or add a unit, as in 256MB"
            )

    def _warn_if_short(self, name: str, cuts: list[Cut]) -> None:
        split, rows = self.splits[name], sum(cut.rows for cut in cuts)
        if not cuts and not self.appends:
            takers = listed(self.counted_splits)
            cause = f": {takers} may have taken all the rows. Ask for fewer there, or for a `fraction`"
            self.warnings.append(f"split {name} is empty{cause if self.counted_splits and split.is_rest else ''}")
        elif rows < (split.rows or 0) or len(cuts) < (split.chunks or self.recipe.chunk.count or 0):
            got = f"{counted(rows, 'row')} in {counted(len(cuts), 'chunk')}"
            self.warnings.append(f"split {name} has {got}, which is less than the recipe asks for")

    def _what_became_of_the_records(self) -> str:
        last = next((count for count in self.counts if count.rows_in and not count.rows_out), None)
        if last is None:
            return "the inputs hold no records"
        found = f"none of {counted(last.rows_in, 'record')} came through `{last.name or last.step}`"
        if last.rejected:
            return f"{found}. {self._first_rejection()}"
        drops = counting.add_figures(*(own["drops"] for each in self.ledgers.totals for own in each.counts))
        reasons = [f"{reason} ({records:,})" for reason, records in Counter(drops).most_common()]
        return f"{found}. Reasons for dropping: {listed(reasons)}" if reasons else found
