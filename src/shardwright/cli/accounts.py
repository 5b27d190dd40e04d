"""What went into and came out of each step and input, for `inspect` and for Dagster."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

from shardwright.core.manifest import Count, InputCounts, Manifest, step_names
from shardwright.core.progress import counted

_BAR_WIDTH = 40


def name_input(number: int, name: str | None) -> str:
    return name or f"inputs[{number}]"


def totals(counts: Sequence[Count], by_input: Sequence[InputCounts] | None) -> list[Count]:
    """The counts under names that tell them apart, with the tokens and the drops of all the inputs together."""
    parts = [count for each in by_input or () for count in each.counts]
    found = []
    for count, name in zip(counts, step_names(counts), strict=True):
        own = [each for each in parts if (each.name, each.input) == (name, count.input)]
        sums = {key: sum(getattr(each, key) or 0 for each in own) or None for key in ("tokens_in", "tokens_out")}
        dropped = sum((Counter(each.dropped) for each in own), Counter[str]())
        found.append(count.model_copy(update={"name": name, "dropped": dict(dropped) or None, **sums}))
    return found


def reasons(count: Count) -> list[tuple[str, int]]:
    return Counter(count.dropped).most_common()


def figures(count: Count) -> list[str]:
    """The step's own figures, but for those that are shown as reasons or as the mix."""
    own = {} if count.step == "mix" else count.figures or {}
    return [
        f"{label}: {figure:,}" if isinstance(figure, int) else f"{label}: {json.dumps(figure)}"
        for label, figure in own.items()
        if label not in (count.dropped or ())
    ]


def mix_rows(counts: Sequence[Count]) -> list[dict[str, str]]:
    """What each split took of each input."""
    return [
        {
            "split": split,
            "input": name_input(each["input"], each.get("name")),
            "taken": counted(each["tokens"], "token") if "tokens" in each else counted(each["rows"], "row"),
            "share": f"{each['share']:.1%}",
            "epochs": f"{each['passes']:g}",
        }
        for count in counts
        if count.step == "mix"
        for split, report in (count.figures or {}).items()
        for each in report
    ]


def as_lines(manifest: Manifest) -> Iterator[str]:
    yield from ("", f"records, from {counted(len(manifest.inputs), 'input file')}")
    for count in totals(manifest.counts, manifest.by_input):
        yield from (f"  {line}" for line in count_lines(count))
        for each in mix_rows([count]):
            yield "      {split}, {input}: {taken}, {share} of the split, epochs: {epochs}".format(**each)
    for own in manifest.by_input or ():
        name = name_input(own.input, own.name)
        if len(manifest.by_input or ()) > 1:
            yield from ("", f"records of {name}")
            for count in own.counts:
                yield from (f"  {line}" for line in count_lines(count.model_copy(update={"input": None})))
        if own.lengths["counts"]:
            yield from ("", f"lengths of {name} after the steps, in {own.lengths['unit']}", *_bars(own.lengths))


def count_lines(count: Count) -> Iterator[str]:
    notes = ([f"{count.rejected:,} rejected"] if count.rejected else []) + figures(count)
    line = f"{count.label}: {count.rows_in:,} -> {count.rows_out:,}"
    if count.tokens_in:
        line += f"; tokens {count.tokens_in:,} -> {count.tokens_out or 0:,}"
    elif count.tokens_out:
        line += f"; {counted(count.tokens_out, 'token')}"
    yield line + (f" ({', '.join(notes)})" if notes else "")
    for reason, amount in reasons(count):
        yield f"    {amount:,} dropped ({amount / max(count.rows_in, 1):.1%}): {reason}"


def _bars(lengths: dict[str, Any]) -> Iterator[str]:
    edges, counts = lengths["edges"], lengths["counts"]
    labels = [f"{low:,} to {high - 1:,}" if high - low > 1 else f"{low}" for low, high in pairwise(edges)]
    for label, count in zip(labels, counts, strict=True):
        bar = "#" * -(-count * _BAR_WIDTH // max(counts))  # rounding up lets a rare length show
        yield f"  {label:>{len(labels[-1])}} {bar:<{_BAR_WIDTH}} {count:,}"
