"""Which steps a build has to run, and why."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from shardwright.core.progress import counted, listed
from shardwright.engine.chain import BoundStep, Chain, KeyedPart
from shardwright.engine.changes import changed_keys
from shardwright.engine.inputs.results import missing_pieces
from shardwright.engine.inputs.snapshot import Snapshot
from shardwright.engine.prepared import PreparedRecipe

Summary = dict[str, Any]


@dataclass(frozen=True)
class Rerun:
    name: str
    input: int
    records: int
    """How many of the input's records, as they are read, it runs on."""
    reason: str
    estimated: bool = False
    """Some are in a file whose records were not counted, such as a compressed one."""


def summary_of(chain: Chain) -> Summary:
    """What a snapshot stores of a chain, so that a later build can say what has changed."""
    steps = [
        {
            "kind": step.kind,
            "name": step.name,
            "key": step.own_key,
            "options": step.options,
            "details": dict(step.operation.details or {"its code": step.operation.fingerprint}) | dict(step.edited),
            "environment": dict(step.operation.environment),
        }
        for step in chain.steps
    ]
    return {
        "identity": chain.identity,
        "reading": chain.reading_key,
        "multiple": chain.batch_multiple,
        "picking": chain.picking,
        "steps": steps,
    }


def reruns(
    prepared: PreparedRecipe,
    snapshot: Snapshot,
    chains: list[Summary],
    earlier_keys: set[str],
    freed: Sequence[int] = (),
) -> list[Rerun]:
    """The steps that must run. `chains` and `earlier_keys` are the last build's chains and checkpoint keys.

    `freed` names pieces that are built again although their ledgers are there.
    """
    stored = set(prepared.cache.checkpoints.children())
    records: Counter[tuple[int, int]] = Counter()
    met_before: set[tuple[int, int]] = set()
    estimated: set[tuple[int, int]] = set()
    missing = missing_pieces(prepared, dict(enumerate(snapshot.pieces)))
    for piece in (*missing.values(), *(snapshot.pieces[number] for number in freed)):
        chain = prepared.chains[piece.input]
        for depth, key, parts in to_run(chain, piece.parts, len(chain.steps), stored):
            records[piece.input, depth] += sum(part.expected_rows for part in parts)
            if any(part.rows is None for part in parts):
                estimated.add((piece.input, depth))
            if key in earlier_keys:
                met_before.add((piece.input, depth))
    found = []
    for (number, depth), amount in sorted(records.items()):
        chain = prepared.chains[number]
        earlier = next((each for each in chains if each["identity"] == chain.identity), None)
        reason = _reason(chain, depth, earlier, prepared.exclusions is not None)
        reason = "it has no saved results to reuse" if (number, depth) in met_before else reason
        found.append(Rerun(chain.steps[depth - 1].name, number, amount, reason, (number, depth) in estimated))
    return found


def as_lines(found: list[Rerun]) -> list[str]:
    """A shared step that runs for the same reason in several inputs gets one line."""
    records: Counter[tuple[str, str]] = Counter()
    for each in found:
        records[each.name, each.reason] += each.records
    estimated = {(each.name, each.reason) for each in found if each.estimated}
    return [
        f"step {name} runs on {'about ' if (name, reason) in estimated else ''}{counted(amount, 'record')}: {reason}"
        for (name, reason), amount in records.items()
    ]


def to_run(
    chain: Chain, parts: Sequence[KeyedPart], depth: int, stored: set[str]
) -> Iterator[tuple[int, str, Sequence[KeyedPart]]]:
    """The depth, key and parts of each group that a step must run on. It follows `ChainRun.results`."""
    if depth == 0:
        return
    step: BoundStep = chain.steps[depth - 1]
    for group in chain.groups(parts, depth):
        key = chain.results_key(parts[group], depth)
        kept = key in stored and step.checkpoint is not False
        if not kept:
            yield depth, key, parts[group]
        if not kept or step.operation.filters:
            yield from to_run(chain, parts[group], depth - 1, stored)


def _reason(chain: Chain, depth: int, earlier: Summary | None, excludes: bool) -> str:
    if earlier is None:
        return "the input is new"
    now = summary_of(chain)
    step, keys = now["steps"][depth - 1], [each["key"] for each in now["steps"]]
    earlier_keys = [each["key"] for each in earlier["steps"]]
    if step["key"] not in earlier_keys:
        gone = [each for each in earlier["steps"] if each["key"] not in keys and each["kind"] == step["kind"]]
        at_its_place = [each for each in earlier["steps"][depth - 1 : depth] if each in gone]
        old = next(iter([each for each in gone if each["name"] == step["name"]] + at_its_place), None)
        return "; ".join(_differences(old, step)) if old else "it is new"
    if keys[:depth] != earlier_keys[:depth]:
        return "a step before it has changed"
    if now["reading"] != earlier["reading"]:
        return "the input's options have changed"
    if now["multiple"] != earlier["multiple"] and (chain.in_memory or chain.picking["sample"]):
        return "a new `batch_size` divides the input differently"
    if picking := list(changed_keys("input", earlier["picking"], now["picking"])):
        return "; ".join(line.removeprefix("input.") for line in picking)
    return "the data is new or has changed" + (", or `exclude` now removes other records from it" if excludes else "")


def _differences(old: Summary, new: Summary) -> list[str]:
    options = [line.removeprefix("option.") for line in changed_keys("option", old["options"], new["options"])]
    # An option's line already says what the fingerprint would.
    told = {line.partition(":")[0].partition(".")[0].partition("[")[0] for line in options}
    names = [name for name in new["details"] | old["details"] if old["details"].get(name) != new["details"].get(name)]
    changed = [name for name in names if name in new["details"] and name in old["details"]] or names
    if "function" in told:
        changed = []
    lines = [f"option {line}" for line in options]
    lines += [f"{listed(own)} changed"] if (own := [name for name in changed if name not in told]) else []
    for name in sorted(old["environment"].keys() | new["environment"].keys()):
        before, after = old["environment"].get(name), new["environment"].get(name)
        if before != after and (None not in (before, after) or not lines):
            lines.append(f"{name}: {before or 'not used'} -> {after or 'not used'}")
    return lines or ["its code has changed"]
