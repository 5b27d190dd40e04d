"""What materializations show. Users' text goes in tables and plain text, which Dagster does not render."""

import json
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

import dagster as dg

from shardwright.assets import pictures
from shardwright.cli.inspecting import sample_records
from shardwright.core.errors import escaped_lines
from shardwright.core.manifest import Count
from shardwright.core.progress import in_bytes, listed
from shardwright.core.storage.urls import without_credentials
from shardwright.engine.cache import Cache
from shardwright.engine.inputs.results import Published
from shardwright.engine.inputs.snapshot import Snapshot
from shardwright.engine.plan.model import Plan, rejected_lines
from shardwright.engine.prepared import PreparedRecipe
from shardwright.engine.stage import PARTITIONS, StageProgress

Facts = dict[str, Any]

_SAMPLES, _REJECTED, _CHARACTERS = 3, 20, 2000


def of_snapshot(snapshot: Snapshot) -> Facts:
    facts: Facts = {
        "files": len(snapshot.files),
        "size": in_bytes(sum(each.entry.size or 0 for each in snapshot.files)),
        "pieces": len(snapshot.pieces),
    }
    return facts | ({"not read": listed(snapshot.passed_over, 20)} if snapshot.passed_over else {})


def of_partition(progress: StageProgress, partition: int) -> Facts:
    groups = {"built": progress.built, "reused": progress.reused}
    return {name: sum(number % PARTITIONS == partition for number in numbers) for name, numbers in groups.items()}


def of_plan(plan: Plan, cache: Cache) -> Facts:
    facts: Facts = {"chunks": len(plan.chunks), "counts": _counts(Count.model_validate(each) for each in plan.counts)}
    if plan.lengths.get("counts"):
        facts["record lengths"] = dg.MetadataValue.md(pictures.record_lengths(**plan.lengths))
    facts["rejected"] = sum(block.rows for _, block in plan.rejected)
    if lines := list(map(json.loads, islice(rejected_lines(cache, plan.rejected), _REJECTED))):
        facts["rejected records"] = table([line | {"reason": without_credentials(line["reason"])} for line in lines])
    return facts | ({"warnings": escaped_lines(plan.warnings)} if plan.warnings else {})


def of_dataset(prepared: PreparedRecipe, published: Published) -> Facts:
    manifest = published.manifest
    columns = [dg.TableColumn(name, kind) for name, kind in manifest.fields.items()]
    tokens = sum(chunk.tokens or 0 for chunk in manifest.chunks)
    # A row of a token stream is a whole chunk.
    samples = sample_records(published.folder, 1 if prepared.format.tokens_only else _SAMPLES, prepared.decode)
    return {
        "path": dg.MetadataValue.path(str(published.folder)),
        "digest": manifest.digest,
        "dagster/row_count": manifest.rows,
        **({"tokens": tokens} if tokens else {}),
        "chunks": len(manifest.chunks),
        "size": in_bytes(sum(entry.file_bytes for entry in manifest.entries)),
        "rejected": manifest.rejected,
        "counts": _counts(manifest.counts),
        "samples": table([_sample(split, record) for split, record in samples]),
        "chunk sizes": dg.MetadataValue.md(pictures.chunk_sizes([chunk.file_bytes for chunk in manifest.chunks])),
        "dagster/column_schema": dg.TableSchema(columns),
    }


def table(rows: Sequence[Mapping[str, Any]]) -> dg.TableMetadataValue:
    names = list(dict.fromkeys(name for row in rows for name in row))
    records = [dg.TableRecord({name: _cell(row.get(name, "")) for name in names}) for row in rows]
    return dg.MetadataValue.table(records, dg.TableSchema([dg.TableColumn(name) for name in names]))


def verbatim(text: str) -> str:
    """Markdown that shows this text as it is. No line can end an indented block, as one could a fence."""
    return textwrap.indent("\n".join(text.splitlines()), "    ")


def _cell(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _CHARACTERS else f"{text[:_CHARACTERS]}…"


def _sample(split: str, record: Any) -> dict[str, Any]:
    # In brackets, because a record may have a field called `split`.
    return {"(split)": split} | (record if isinstance(record, dict) else {"(value)": record})


def _counts(counts: Iterable[Count]) -> dg.TableMetadataValue:
    return table(
        [
            {
                "step": count.label,
                "in": f"{count.rows_in:,}",
                "out": f"{count.rows_out:,}",
                "rejected": f"{count.rejected:,}",
                **({"figures": count.figures} if count.figures else {}),
            }
            for count in counts
        ]
    )
