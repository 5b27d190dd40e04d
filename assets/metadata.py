"""What materializations show. Users' text goes in tables, plain text and code spans, which Dagster does not render."""

import json
import re
from collections.abc import Mapping, Sequence
from itertools import groupby, islice
from operator import itemgetter
from typing import Any

import dagster as dg

from shardwright.assets import pictures
from shardwright.cli import accounts
from shardwright.cli.dropped import first_of_each_reason, name_origin, with_texts
from shardwright.cli.inspecting import sample_records
from shardwright.core.errors import escaped_lines
from shardwright.core.manifest import Count, InputCounts, Manifest
from shardwright.core.origins import Origin
from shardwright.core.progress import counted, in_bytes, listed
from shardwright.core.storage import Location
from shardwright.core.storage.urls import without_credentials
from shardwright.engine.cache import Cache
from shardwright.engine.inputs.snapshot import Snapshot
from shardwright.engine.plan.model import Plan, rejected_lines
from shardwright.engine.prepared import PreparedRecipe

Facts = dict[str, Any]

_SAMPLES, _REJECTED, _CHARACTERS = 3, 20, 2000
_EXAMPLES, _MOST_EXAMPLES = 2, 40
_SHOWN_MARKDOWN = 999
_FIRM_SPACE = "\N{NO-BREAK SPACE}"


def of_snapshot(snapshot: Snapshot) -> Facts:
    facts: Facts = {
        "files": len(snapshot.files),
        "size": in_bytes(sum(each.entry.size or 0 for each in snapshot.files)),
        "pieces": len(snapshot.pieces),
    }
    return facts | ({"not read": listed(snapshot.passed_over, 20)} if snapshot.passed_over else {})


def of_plan(plan: Plan, snapshot: Snapshot, cache: Cache) -> Facts:
    facts: Facts = {"chunks": len(plan.chunks), **_accounts([Count(**each) for each in plan.counts], plan.by_input)}
    if plan.lengths.get("counts"):
        facts["record lengths"] = dg.MetadataValue.md(pictures.record_lengths(**plan.lengths))
    if examples := list(islice(first_of_each_reason(plan.examples, _EXAMPLES), _MOST_EXAMPLES)):
        facts["dropped records"] = table(list(map(_example, with_texts(snapshot.files, examples))))
    facts["rejected"] = sum(block.rows for _, block in plan.rejected)
    if lines := list(map(json.loads, islice(rejected_lines(cache, plan.rejected), _REJECTED))):
        facts["rejected records"] = table([line | {"reason": without_credentials(line["reason"])} for line in lines])
    return facts | ({"warnings": escaped_lines(plan.warnings)} if plan.warnings else {})


def of_dataset(prepared: PreparedRecipe, folder: Location, manifest: Manifest) -> Facts:
    columns = [dg.TableColumn(name, kind) for name, kind in manifest.fields.items()]
    tokens = sum(chunk.tokens or 0 for chunk in manifest.chunks)
    return {
        "path": dg.MetadataValue.path(str(folder)),
        "digest": manifest.digest,
        "dagster/row_count": manifest.rows,
        **({"tokens": tokens} if tokens else {}),
        "chunks": len(manifest.chunks),
        "size": in_bytes(sum(entry.file_bytes for entry in manifest.entries)),
        "rejected": manifest.rejected,
        "splits": table([_split(name, manifest) for name in manifest.splits]),
        **_accounts(manifest.counts, manifest.by_input),
        "chunk sizes": dg.MetadataValue.md(pictures.chunk_sizes([chunk.file_bytes for chunk in manifest.chunks])),
        **_samples(prepared, folder),
        "dagster/column_schema": dg.TableSchema(columns),
    }


def launch_link(label: str, job: str) -> str:
    """Markdown that opens the job's Launchpad. With `setup` and a query, Dagster does not ask for a partition."""
    return f"[{label}](/guess/{job}/playground/setup?mode=default)"


def text_block(text: str) -> dg.MarkdownMetadataValue:
    """Only Markdown keeps line breaks. It is cut to the length that Dagster shows without a click."""
    kept = len(text)
    while len(block := verbatim(text if kept == len(text) else f"{text[:kept]}…")) > _SHOWN_MARKDOWN:
        kept = min(kept * 9 // 10, _SHOWN_MARKDOWN)
    return dg.MetadataValue.md(block)


def table(rows: Sequence[Mapping[str, Any]]) -> dg.TableMetadataValue:
    names = list(dict.fromkeys(name for row in rows for name in row))
    records = [dg.TableRecord({name: _cell(row.get(name, "")) for name in names}) for row in rows]
    return dg.MetadataValue.table(records, dg.TableSchema([dg.TableColumn(name) for name in names]))


def verbatim(text: str) -> str:
    """Markdown that shows this text as it is. Each line is a code span, since Dagster does not wrap a code block."""
    return "\\\n".join(map(_code_span, text.splitlines()))


def _code_span(line: str) -> str:
    ticks = "`" * (max(map(len, re.findall("`+", line)), default=0) + 1)
    # A browser would drop the indentation, and an empty line.
    indent = _FIRM_SPACE * (len(line) - len(line.lstrip(" ")))
    return f"{ticks} {indent + line.lstrip(' ') or _FIRM_SPACE} {ticks}"


def _cell(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _CHARACTERS else f"{text[:_CHARACTERS]}…"


def _split(name: str, manifest: Manifest) -> dict[str, str]:
    chunks = [chunk for chunk in manifest.chunks if chunk.split == name]
    tokens = sum(chunk.tokens or 0 for chunk in chunks)
    return {
        "split": name,
        "rows": f"{sum(chunk.rows for chunk in chunks):,}",
        **({"tokens": f"{tokens:,}"} if tokens else {}),
        "chunks": f"{len(chunks):,}",
        "size": in_bytes(sum(chunk.file_bytes for chunk in chunks)),
    }


def _samples(prepared: PreparedRecipe, folder: Location) -> Facts:
    # A row of a token stream is a whole chunk.
    count = 1 if prepared.format.tokens_only else _SAMPLES
    try:
        samples = list(sample_records(folder, count, prepared.decode))
    except Exception as error:  # a damaged shard may raise anything, and the checks must get their turn to name it
        return {"samples": text_block(f"They cannot be read: see the checks.\n{without_credentials(str(error))}")}
    return {
        f"sample {number} of {split}": text_block(_as_lines(record))
        for split, own in groupby(samples, key=itemgetter(0))
        for number, (_, record) in enumerate(own, 1)
    }


def _as_lines(record: Any) -> str:
    if not isinstance(record, dict):
        return _cell(record)
    return "\n".join(f"{name}: {_cell(value)}" for name, value in record.items())


def _accounts(counts: Sequence[Count], by_input: Sequence[InputCounts] | None) -> Facts:
    """Only the tables that have something to show."""
    totals = accounts.totals(counts, by_input)
    inputs = [(accounts.name_input(each.input, each.name), each) for each in by_input or ()]
    own = [(name, count) for name, each in inputs for count in each.counts]
    tables: dict[str, list[dict[str, Any]]] = {
        "counts": [
            {"step": count.label, **_records(count)} | ({"figures": "; ".join(more)} if more else {})
            for count, more in zip(totals, map(accounts.figures, totals), strict=True)
        ],
        "counts by input": [
            {"input": name, "step": count.name, **_records(count), **_tokens(count)} for name, count in own
        ],
        "reasons for drops": [
            {"step": count.name, "input": name, "reason": reason, "records": f"{amount:,}"}
            for name, count in own
            for reason, amount in accounts.reasons(count)
        ],
        "mix": accounts.mix_rows(counts),
    }
    lengths = {
        f"record lengths of {name}": dg.MetadataValue.md(pictures.record_lengths(**each.lengths))
        for name, each in inputs
        if len(inputs) > 1 and each.lengths["counts"]
    }
    return {title: table(rows) for title, rows in tables.items() if rows} | lengths


def _records(count: Count) -> dict[str, str]:
    rows = {"in": f"{count.rows_in:,}", "out": f"{count.rows_out:,}"}
    return rows | {"dropped": _dropped(count), "rejected": f"{count.rejected:,}"}


def _tokens(count: Count) -> dict[str, str]:
    amounts = {"tokens in": count.tokens_in, "tokens out": count.tokens_out}
    return {label: f"{amount or 0:,}" for label, amount in amounts.items() if any(amounts.values())}


def _example(example: Origin) -> dict[str, str]:
    evidence = f"{name_origin(example['kept'])} stayed" if example.get("kept") else example.get("detail", "")
    cause = {"step": example["step"], "reason": example["reason"]}
    return cause | {"record": name_origin(example), "evidence": evidence, "text": example.get("text", "")}


def _dropped(count: Count) -> str:
    if count.step == "pack":  # it joins records into rows, and counts what it drops in tokens
        return counted((count.figures or {})["dropped_tokens"], "token")
    if count.dropped:
        return f"{sum(count.dropped.values()):,}"
    reports = (count.figures or {}).values() if count.step == "mix" else ()
    repeats = sum(each["repeated_rows"] for report in reports for each in report)
    return f"{max(count.rows_in - count.rejected - (count.rows_out - repeats), 0):,}"
