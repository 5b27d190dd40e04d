"""Checks of a recipe's newest published dataset."""

import random
from collections.abc import Iterable, Iterator

import dagster as dg

from shardwright.assets.entries import Entry
from shardwright.assets.metadata import launch_link, table, verbatim
from shardwright.assets.steps import COMPUTE, STORAGE, run_step
from shardwright.core import manifest
from shardwright.core.manifest import FileEntry, Manifest
from shardwright.core.progress import listed
from shardwright.engine.chain import READ
from shardwright.engine.inputs.results import wrong_sizes
from shardwright.engine.publish.checking import faults
from shardwright.engine.stage import Build

SPOT_CHECK_BYTES = 512_000_000
"""What `checksums` reads after a build, which has only just hashed what it wrote, and found the rest untouched."""

_SHOWN = 20


def dataset_checks(entry: Entry, max_rejected: float) -> dg.AssetChecksDefinition:
    index = entry.key("index")
    specs = [
        dg.AssetCheckSpec("complete", asset=index, blocking=True, description="Every listed file has its size."),
        dg.AssetCheckSpec("checksums", asset=index, blocking=True, description="Files match their SHA-256."),
        dg.AssetCheckSpec("rejected_share", asset=index, description=f"At most {max_rejected:.2%} are rejected."),
    ]

    def evaluate(context: dg.AssetCheckExecutionContext, build: Build) -> Iterator[dg.AssetCheckResult]:
        wanted = {key.name for key in context.selected_asset_check_keys}
        folder, found = manifest.find(build.prepared.destination.path)
        if "complete" in wanted:
            wrong = {each.file: "is missing or has another size" for each in wrong_sizes(folder, found.entries)}
            yield _verdict(entry, "complete", wrong, len(found.entries), found)
        if "checksums" in wanted:
            built = context.instance.get_latest_materialization_event(index)
            after_build = built is not None and built.run_id == context.run.run_id
            entries = _spot_check(found, context.run.run_id) if after_build else found.entries
            yield _verdict(
                entry, "checksums", faults(build.executor, build.progress, folder, entries), len(entries), found
            )
        if "rejected_share" in wanted:
            yield _rejected_share(found, max_rejected)

    # The three checks share one Dagster step, since starting a step takes longer than they do.
    @dg.multi_asset_check(
        name=f"{entry.name}__checks", specs=specs, can_subset=True, required_resource_keys={STORAGE, COMPUTE}
    )
    def checks(context: dg.AssetCheckExecutionContext) -> Iterable[dg.AssetCheckResult]:
        yield from run_step(context, entry, lambda build: evaluate(context, build))

    return checks


def _spot_check(found: Manifest, seed: str) -> list[FileEntry]:
    """Each split's first chunk, which the samples come from, and other files in each run."""
    chosen: dict[str, FileEntry] = {each.file: each for each in {c.split: c for c in reversed(found.chunks)}.values()}
    size = sum(each.file_bytes for each in chosen.values())
    for each in random.Random(seed).sample(found.entries, len(found.entries)):
        if size >= SPOT_CHECK_BYTES:
            break
        if each.file not in chosen:
            chosen[each.file] = each
            size += each.file_bytes
    return list(chosen.values())


def _verdict(entry: Entry, name: str, wrong: dict[str, str], checked: int, found: Manifest) -> dg.AssetCheckResult:
    shown = [{"file": file, "fault": fault} for file, fault in list(wrong.items())[:_SHOWN]]
    remedy = f"To mend these files, {launch_link(f'launch the job `{entry.repair_job}`', entry.repair_job)}:"
    return dg.AssetCheckResult(
        check_name=name,
        passed=not wrong,
        description=f"{remedy}\n\n{verbatim(listed(list(wrong)))}" if wrong else None,
        metadata={"files": len(found.entries), "checked": checked, "damaged": len(wrong)}
        | ({"faults": table(shown)} if wrong else {}),
    )


def _rejected_share(found: Manifest, most: float) -> dg.AssetCheckResult:
    read = sum(count.rows_in for count in found.counts if count.step == READ)
    share = found.rejected / max(read, 1)
    return dg.AssetCheckResult(
        check_name="rejected_share",
        passed=share <= most,
        severity=dg.AssetCheckSeverity.WARN,
        metadata={"read": read, "rejected": found.rejected, "share": share},
    )
