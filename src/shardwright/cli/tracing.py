"""`trace`, shown to a person."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain, groupby, zip_longest

from shardwright.cli.dropped import name_file, name_origin, texts_of, why
from shardwright.cli.fates import fates, files_called
from shardwright.cli.inspecting import Decode, as_line, decoder_of, shown_row
from shardwright.core.origins import Origin
from shardwright.core.progress import counted
from shardwright.core.storage import Location
from shardwright.engine.looking_back import LastBuild
from shardwright.formats.finding import find_dataset
from shardwright.loaders.origins import DatasetOrigins, Place, SplitOrigins

_MOST_TEXTS, _FIRST_ROWS = 20, 5


def backward(
    dataset: DatasetOrigins, name: str, row: int | None, token: int | None, tokenizer: str | None, as_json: bool
) -> Iterable[str]:
    """Of a token if one is given, or else of the row."""
    split = SplitOrigins(dataset, name)
    if token is None:
        assert row is not None
        place, found = split.place_of_row(row), split.of_row(row)
    else:
        place, found = split.place_of_token(token), split.of_tokens(token, token + 1)
    return _json_list(found) if as_json else _sources(dataset, split, place, found, decoder_of(tokenizer))


def forward(
    dataset: DatasetOrigins, name: str, input: str | None, record: int | None, split: str | None, as_json: bool
) -> Iterator[str]:
    files = files_called(dataset.manifest, name, input)
    by_file = [fates(dataset, file, record and record - 1, split) for file in files]
    if as_json:
        yield from _json_list(chain.from_iterable(by_file))
        return
    for file, own in zip(files, by_file, strict=True):
        shown = name_file(dataset.named(file, 0))
        lines = list(_fate_of_record(dataset, list(own)) if record else _fate_of_file(own))
        yield f"{shown}, row {record}" if record else shown
        yield from lines or [f"  {_why_unknown(dataset, split)}"]


def _why_unknown(dataset: DatasetOrigins, split: str | None) -> str:
    causes = ["the file has no such record"]
    if any({"limit", "sample"} & each.keys() for each in dataset.manifest.recipe["inputs"]):
        causes.append("`limit` or `sample` left it unread")
    if any("sample" in each for each in dataset.manifest.recipe["inputs"]):
        causes.append("it is somewhere in a sample's batch that is not `aligned`")
    if dataset.manifest.withheld:
        causes.append("it was rejected, and this copy lacks rejected.jsonl")
    if split:
        causes.append("it is in another split")
    return f"not found: {', or '.join(causes)}"


def _json_list(found: Iterable[Origin]) -> Iterator[str]:
    """A line for each, so that a large file's records need not be held."""
    line = "["
    for number, each in enumerate(found):
        yield f"{line}," if number else line
        line = json.dumps(each)
    yield from (line, "]")


def _sources(
    dataset: DatasetOrigins, split: SplitOrigins, place: Place, found: list[Origin], decode: Decode | None
) -> Iterator[str]:
    chunk = split.chunks[place.chunk]
    yield f"in {chunk.file}" + ("" if found else ": padding, which comes from no record")
    if stored := _stored(dataset.folder, chunk.split, place, decode):
        yield f"  {as_line(stored)}"
    texts = texts_of(LastBuild(dataset.folder, dataset.manifest).files, found[:_MOST_TEXTS])
    for origin, text in zip_longest(found, texts):
        yield f"from {name_origin(origin)}{_tokens(origin)}"
        yield from [f"  {text}"] if text else []
    if not stored:
        yield "(to see the tokens as text, give --tokenizer)"


def _fate_of_record(dataset: DatasetOrigins, found: list[Origin]) -> Iterator[str]:
    for text in filter(None, texts_of(LastBuild(dataset.folder, dataset.manifest).files, found[:1])):
        yield f"  {text}"
    for fate in found:
        batch = f"from {name_origin(fate)}: " if "batch" in fate else ""
        if "step" in fate:
            yield f"  {batch}{why(fate)}"
        else:
            token = f" (token {fate['output_token']})" if "output_token" in fate else ""
            place = f"row {fate['output_row']} of {fate['split']}{token}, in {fate['chunk']}"
            yield f"  {batch}{place}{_tokens(fate)}"


def _fate_of_file(found: Iterable[Origin]) -> Iterator[str]:
    totals: Counter[str] = Counter()
    first: dict[str, list[str]] = defaultdict(list)
    # A record counts once in a chunk, or for a reason. Drops come in the order of their rows, and places by chunk.
    for _, run in groupby(found, lambda fate: fate.get("chunk", fate["row"])):
        for row, is_batch, what in sorted({(fate["row"], "batch" in fate, _outcome(fate)) for fate in run}):
            totals[what] += 1
            if totals[what] <= _FIRST_ROWS:
                first[what].append(f"{row} (with its batch)" if is_batch else str(row))
    for what, total in totals.items():
        rows = ", ".join(first[what]) + (", …" if total > _FIRST_ROWS else "")
        yield f"  {total:,} {what} ({'row' if total == 1 else 'rows'} {rows})"


def _outcome(fate: Origin) -> str:
    """Without what differs from record to record."""
    if "step" not in fate:
        return f"in {fate['chunk']}"
    return f"rejected by {fate['step']}" if "rejected" in fate else why(fate | {"kept": None})


def _tokens(origin: Origin) -> str:
    if "tokens" not in origin:
        return ""
    if origin["tokens"] == 1:
        return f", its token {origin['first_token']}"
    return f", {counted(origin['tokens'], 'token')} from its token {origin['first_token']}"


def _stored(folder: Location, split: str, place: Place, decode: Decode | None) -> object:
    """The row as the dataset holds it, with its tokens from this place on. Bare ids would tell nothing."""
    dataset = find_dataset(folder)
    assert dataset is not None
    if dataset.format.tokens_only and decode is None:
        return None
    row, token = (0, place.token_in_chunk) if dataset.format.token_stream else (place.row, place.token_in_row)
    table = next(each for each in dataset.format.read(dataset.splits[split][place.chunk], row, row + 1) if len(each))
    return shown_row(table, decode, token)
