"""Examples of what a step dropped, for `inspect --dropped` and for Dagster."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

import numpy as np

from shardwright.cli import accounts
from shardwright.cli.fates import described_drops
from shardwright.cli.inspecting import as_line, shortened
from shardwright.core import origins
from shardwright.core.errors import RecipeError, suggest
from shardwright.core.manifest import Count, Manifest, step_names
from shardwright.core.origins import Origin
from shardwright.core.records import arrays
from shardwright.core.storage import Location
from shardwright.engine.chain import READ
from shardwright.engine.exclusions import EXCLUDED
from shardwright.engine.inputs.snapshot import ScannedFile
from shardwright.engine.looking_back import LastBuild, raw_records
from shardwright.loaders.origins import DatasetOrigins


def name_file(origin: Origin) -> str:
    return f"{origin['file'] or 'in memory'} ({accounts.name_input(origin['input'], origin.get('input_name'))})"


def name_origin(origin: Origin) -> str:
    file, row = name_file(origin), origin["row"]
    if "batch" not in origin:
        return f"{file}, row {row}"
    rows = f"rows {row} to {origin['last_row']}" if origin["last_row"] else f"row {row} and others of a sample"
    return f"{file}, the batch of {rows} (its function is not `aligned`)"


def why(fate: Origin) -> str:
    kept = f"; {name_origin(fate['kept'])} stayed" if fate.get("kept") else ""
    return f"{'rejected' if 'rejected' in fate else 'dropped'} by {fate['step']}: {fate['reason']}{kept}"


def texts_of(files: Sequence[ScannedFile], found: Sequence[Origin]) -> list[str | None]:
    """Each origin's record as its input holds it, cut short. A batch has no one record to show."""
    records = raw_records(files, (each for each in found if "batch" not in each))
    keys = (None if "batch" in each else (each["input"], each["file"], each["row"]) for each in found)
    return [as_line(shortened(records[key])) if key in records else None for key in keys]


def with_texts(files: Sequence[ScannedFile], examples: Sequence[Origin]) -> list[Origin]:
    texts = texts_of(files, examples)
    return [each | ({"text": text} if text else {}) for each, text in zip(examples, texts, strict=True)]


def first_of_each_reason(examples: Iterable[Origin], most: int) -> Iterator[Origin]:
    seen: Counter[tuple[str, str, int]] = Counter()
    for each in examples:
        seen[kind := (each["step"], each["reason"], each["input"])] += 1
        if seen[kind] <= most:
            yield each


def dropped_by(folder: Location, manifest: Manifest, step: str, most: int) -> tuple[list[Count], list[Origin]]:
    """The counts of the steps with this name or kind, and up to `most` examples for each reason and input."""
    if step == "exclude" and step in manifest.recipe:  # `exclude` is counted under the step that reads
        step = READ
    pairs = list(zip(step_names(manifest.counts), manifest.counts, strict=True))
    if not (names := {name for name, count in pairs if step in (name, count.name, count.step)}):
        raise RecipeError(f"there is no step {step!r}: {suggest(step, {name for name, _ in pairs})}")
    totals = [each for each in accounts.totals(manifest.counts, manifest.by_input) if each.name in names]
    last = LastBuild(folder, manifest)
    found: Iterable[Origin] = [each for each in last.examples if each["step"] in names]
    if not found and any(origins.drops_entries(manifest)):
        found = _published(DatasetOrigins(folder, manifest), totals, most)
    return totals, with_texts(last.files, list(first_of_each_reason(found, most)))


def examples_as_lines(totals: Sequence[Count], examples: Sequence[Origin]) -> Iterator[str]:
    for count in totals:
        yield from accounts.count_lines(count)
    for (step, reason), own in groupby(sorted(examples, key=_cause), _cause):
        yield from ("", f"{step}: {reason}")
        for each in own:
            notes = [each.get("detail"), each.get("kept") and f"{name_origin(each['kept'])} stayed"]
            yield "; ".join([f"  {name_origin(each)}", *filter(None, notes)])
            if "text" in each:
                yield f"    {each['text']}"
    has_others = any(set(count.dropped or ()) - {EXCLUDED} for count in totals)  # no excluded record is ever shown
    if has_others and not any("text" in each for each in examples):
        yield from ("", "No record can be shown: that takes the cache of the newest build, and its input files.")
        if not examples:
            yield "With `origins: true` in the recipe's `output`, the dataset itself lists the dropped rows."


def _cause(example: Origin) -> tuple[str, str]:
    return example["step"], example["reason"]


def _published(dataset: DatasetOrigins, counts: Sequence[Count], most: int) -> Iterator[Origin]:
    """The first records of each cause in each file of drops, until every known reason has had some."""
    steps = {count.name for count in counts}
    unseen, has_found = {(count.name, reason) for count in counts for reason in count.dropped or ()}, False
    for _, entry in origins.drops_entries(dataset.manifest):
        table = origins.read_table(dataset.folder, entry)
        step, reason = (arrays.to_numpy(arrays.single(table[name]).indices) for name in ("step", "reason"))
        causes = step.astype(np.int64) << 32 | reason
        for cause in np.unique(causes):
            for each in described_drops(dataset, table.take(np.flatnonzero(causes == cause)[:most])):
                if each["step"] in steps:
                    unseen.discard(_cause(each))
                    has_found = True
                    yield each
        if has_found and not unseen:
            return
