"""`decontaminate`: leave out the records that hold a passage of an evaluation item."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import compress
from typing import Annotated, Any, Self

import numpy as np
import pyarrow as pa
from pydantic import BeforeValidator, Field, PositiveInt, model_validator

from shardwright import sources
from shardwright.core import digests
from shardwright.core.errors import DataError, RecipeError, suggest
from shardwright.core.frozen import frozen
from shardwright.core.options import Names
from shardwright.core.progress import counted, listed
from shardwright.core.records import arrays, nesting, values
from shardwright.core.text.folding import UNICODE
from shardwright.sources.base import Scan
from shardwright.sources.options import ReadOptions
from shardwright.sources.text import Text
from shardwright.steps.base import Operation
from shardwright.steps.curation.dropping import PASSED, DroppingStep, Verdicts
from shardwright.steps.curation.passage_search import Index
from shardwright.steps.curation.passages import Items, Rule, are_between
from shardwright.steps.tokenizing.files import portable

_QUOTED_CHARACTERS = 300


def _listed(given: Any) -> Any:
    return given if isinstance(given, list | tuple) else [given]


class Decontaminate(DroppingStep):
    """Drop the records that share a run of words with an evaluation item, whatever their case and punctuation."""

    name = "decontaminate"

    against: Annotated[tuple[ReadOptions, ...], BeforeValidator(_listed)] = Field(
        min_length=1,
        description="The evaluation files: a file, folder, glob or URL, written as an input is, or a list.",
    )
    fields: Names | None = Field(None, min_length=1, description="The items' fields. Default: all that hold text.")
    words: PositiveInt = Field(13, description="How many words in a row make a hit.")
    min_words: PositiveInt = Field(4, description="An item's text with fewer words only hits a text that is the same.")
    max_shared: PositiveInt = Field(5, description="Words that more items of one file share are boilerplate.")
    report: bool = Field(False, description="List the dropped records and their hits in `dropped.jsonl`.")

    @model_validator(mode="after")
    def _options_agree(self) -> Self:
        if self.report and self.mark:
            raise ValueError("`report` lists dropped records, and with `mark` none is dropped")
        if any(each.in_memory for each in self.against):
            raise ValueError("against: expected the path of a file, folder or glob")
        return self

    def describe(self) -> dict[str, Any]:
        options = super().describe()
        return options | {"against": [each | {"path": portable(each["path"])} for each in options["against"]]}

    def prepare(self, folder: str) -> Operation:
        listings = [sources.discover(each, folder) for each in self.against]
        found = [(number, file) for number, each in enumerate(listings) for file in each.files]
        warnings = [warning for each in listings for warning in each.warnings]
        if passed_over := [name for each in listings for name in each.passed_over]:
            warnings.append(f"{counted(len(passed_over), 'file')} of `against` not read: {listed(passed_over)}")
        uses, files, used = Counter(file.name for _, file in found), [], set[str]()
        for number, file in found:
            name = file.name if uses[file.name] == 1 else f"{file.name} of against[{number}]"
            items, fields, textless = _read_items(name, file, scan := sources.scan(file), self.fields, self.words)
            doubts = *scan.warnings, *_about_lines(file, items), *self._about_repeats(items)
            warnings += [f"{file.location}: {each}" for each in doubts]
            if textless and self.fields:
                lacking = f"{counted(textless, 'item')} without text in {listed(list(map(repr, self.fields)))}"
                warnings.append(f"{file.location}: {lacking}, for which nothing is searched: add to `fields`")
            files.append(items)
            used |= fields
        if unused := [name for name in self.fields or () if name not in used]:
            raise RecipeError(f"fields: no evaluation item has text in {listed(list(map(repr, unused)))}")
        digest = digests.of_json([digests.of_bytes(ascii(each).encode()) for each in files])
        return self.operation(
            _Judge(files, Rule(self.words, min(self.min_words, self.words), self.max_shared)),
            self.report,
            fingerprint=digest,
            details={"evaluation files": digest},
            versions={"Unicode": UNICODE},
            warnings=warnings,
        )

    def _about_repeats(self, items: Items) -> Iterator[str]:
        """`Which is true?` is boilerplate, and a real question with a row for each of its answers looks the same."""
        uses = Counter(items.texts)
        common = {text for text in uses if uses[text] > self.max_shared}
        own = {row for text, row in zip(items.texts, items.rows, strict=True) if text not in common}
        for text, row in zip(items.texts, items.rows, strict=True):
            if row not in own and self.min_words <= len(text.split()) < self.words:
                yield (
                    f"{uses[text]:,} items have the text {text!r}, so it counts as boilerplate, and only hits a "
                    "record that says nothing else: if it is a real question, raise `max_shared`"
                )
                return


def _about_lines(file: sources.InputFile, items: Items) -> Iterator[str]:
    """Joined to its neighbours, a question that is shorter than `words` would not be found."""
    source = file.source
    if isinstance(source, Text) and "by" not in source.model_fields_set and "\n" in items.texts[0].strip():
        yield "it is read as one item: if each line is one, set `by: line`; to keep it as one, set `by: file`"


def _read_items(
    name: str, file: sources.InputFile, scan: Scan, fields: Sequence[str] | None, words: int
) -> tuple[Items, set[str], int]:
    """Also returns the fields that gave text, and how many items gave none.

    A file that gives none at all is refused, since it would protect nothing.
    """
    found: list[tuple[str, int, bool]] = []
    used, seen, row = set(), dict[str, None](), -1
    for row, record in enumerate(_records(file, scan, fields or ())):
        seen |= dict.fromkeys(record)
        for field in fields or record:
            if (whole := " ".join(_strings(value := record.get(field)))).strip():
                found += ((text, row, text == whole) for text in dict.fromkeys([whole, *_members(value)]))
                used.add(field)
    # Joined to its answer, a question that is shorter than `words` would not be found. What has less than half of
    # that is more often a stock phrase.
    members = [text for text, _, is_whole in found if not is_whole]
    short = set(compress(members, are_between(members, words // 2, words)))
    kept = [(text, row) for text, row, is_whole in found if is_whole or text in short]
    items = Items(name, [text for text, _ in kept], [row for _, row in kept])
    if not items.texts:
        where = f" in {listed(list(map(repr, fields)))}" if fields else ""
        hint = f": {suggest(fields[0], seen)}" if fields and seen and fields[0] not in seen else ""
        raise RecipeError(f"against: {file.location} has no item with text{where}{hint}")
    return items, used, row + 1 - len(set(items.rows))


def _records(file: sources.InputFile, scan: Scan, fields: Sequence[str]) -> Iterator[Mapping[str, Any]]:
    rows = 0
    for part in scan.parts:
        for block in sources.read(file, part):
            if isinstance(block, sources.BadRecord):
                raise DataError(f"{file.location}, row {rows + 1}, an evaluation item: {block.reason}")
            records = nesting.lifted(block if isinstance(block, list) else values.to_records(block), fields)
            yield from (each if isinstance(each, Mapping) else {arrays.BARE: each} for each in records)
            rows += len(records)


def _members(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping):
        for each in value.values():
            yield from [each] if isinstance(each, str) else _members(each)
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _members(each)


def _strings(value: Any) -> Iterator[str]:
    """All the text in a value, such as the choices of a question or the turns of a chat."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _strings(each)


@frozen(eq=False)
class _Judge:
    files: list[Items]
    rule: Rule

    @cached_property
    def _index(self) -> Index:
        """Each worker makes its own, so a build that finds this step's results stored makes none."""
        return Index(self.files, self.rule)

    def __call__(self, texts: pa.Array) -> Verdicts:
        evidence, hits = defaultdict(list), [0] * len(self.files)
        for hit in self._index.search(texts.to_pylist()):
            passage = " ".join(hit.passage.split())
            quoted = passage if len(passage) <= _QUOTED_CHARACTERS else f"{passage[:_QUOTED_CHARACTERS]}…"
            evidence[hit.text].append(f'{self.files[hit.file].name}, row {hit.row + 1}: "{quoted}"')
            hits[hit.file] += 1
        failed, lines = np.full(len(texts), PASSED), [b""] * len(texts)
        for position, found in evidence.items():
            failed[position], lines[position] = 0, "; ".join(found).encode()
        details = arrays.from_bytes(lines, text=True)
        figures = {f"hits in {items.name}": count for items, count in zip(self.files, hits, strict=True)}
        return Verdicts(["contaminated"], failed, details, details, figures)
