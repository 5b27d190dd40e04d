"""The `few_shot` step: each question gets solved examples before it, and what a scorer needs."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from numbers import Integral
from typing import Literal, NamedTuple, Self

import numpy as np
from pydantic import Field, PositiveInt, model_validator

from shardwright import sources
from shardwright.core import digests
from shardwright.core.errors import DataError, suggest
from shardwright.core.frozen import frozen
from shardwright.core.options import PathText
from shardwright.core.records import arrays
from shardwright.core.records.batch import Batch, Scope, in_batches_of
from shardwright.sources.options import ReadOptions
from shardwright.steps.base import Operation, PoolByParts, PoolingOperation
from shardwright.steps.tokenizing.batches import as_utf8, converted, required, with_columns
from shardwright.steps.tokenizing.files import TokenizerFiles
from shardwright.steps.tokenizing.llm_foundry import collator_columns
from shardwright.steps.tokenizing.options import TOKENIZER, TokenizingStep
from shardwright.steps.tokenizing.preambles import Preambles, with_ids
from shardwright.steps.tokenizing.prompts import Prompts, longest_answer
from shardwright.steps.tokenizing.shots import Pools, Solved, keys_of
from shardwright.steps.tokenizing.tasks import TASKS, QuestionKind, Questions
from shardwright.steps.tokenizing.tokenizer import Tokenizer

_PADDED_ROWS = 256
"""Padded questions take far more memory than their text, so few are made at once."""


class FewShot(TokenizingStep):
    """Put solved examples before each question. They depend on the seed and the record's id alone."""

    name = "few_shot"
    paths = ("tokenizer", "pool")

    task: Literal["language_modeling", "multiple_choice", "schema", "generation_task_with_answers"] = Field(
        description="The kind of question."
    )
    shots: int = Field(0, ge=0, description="How many solved examples go before each question.")
    pool: PathText | None = Field(None, description="A file, folder or glob of shots. Default: the record's own file.")
    category: str | None = Field(None, description="A field whose value each shot shares with its question.")
    fields: dict[str, str] = Field({}, description="Other names for the task's fields: {context: question}.")
    prompt: str = Field("", description="Text before all else.")
    prelimiter: str = Field("", description="Text before each question.")
    example_delimiter: str = Field("\n", description="Text between examples.")
    continuation_delimiter: str = Field(" ", description="Text between a question and its answer.")
    cot_delimiter: str = Field(" ", description="Text between a chain of thought and its answer.")
    strip: bool = Field(True, description="With `false`, as for code, no whitespace is removed or added.")
    tokenizer: PathText | None = Field(None, description=f"{TOKENIZER} Without it, only text is written.")
    max_length: int | None = Field(None, gt=1, description="The most tokens in a prompt with its answer.")
    reserve: PositiveInt | Literal["longest"] | None = Field(
        None, description="In generation, the tokens that every prompt leaves free; or its file's longest answer."
    )
    collator: Literal["llm-foundry"] | None = Field(None, description="Add the padded fields that it reads.")
    pad_id: int | None = Field(None, ge=0, lt=2**31, description="What `collator` pads with.")

    @model_validator(mode="after")
    def _options_agree(self) -> Self:
        reads = TASKS[self.task].reads
        for name in self.fields:
            if name not in reads:
                raise ValueError(f"fields: task {self.task} reads no {name!r}: {suggest(name, reads)}")
        generates = not TASKS[self.task].scored
        if self.reserve and not generates:
            raise ValueError("`reserve` goes with the task generation_task_with_answers")
        needs = {option: ["tokenizer"] for option in ("max_length", "revision", "reserve")}
        needs |= {"collator": ["max_length", "pad_id", *(["reserve"] if generates else [])], "pad_id": ["collator"]}
        for option, others in needs.items():
            for other in others:
                if getattr(self, option) is not None and getattr(self, other) is None:
                    raise ValueError(f"`{option}` needs a `{other}`")
        if isinstance(self.reserve, int) and self.max_length and self.reserve >= self.max_length:
            raise ValueError("`reserve` leaves no room for a question in `max_length`")
        return self

    def prepare(self, folder: str) -> Operation:
        delimiters = (self.prelimiter, self.example_delimiter, self.continuation_delimiter, self.cot_delimiter)
        task = TASKS[self.task](self.fields, self.prompt, *delimiters, self.strip)
        tokenizer = Tokenizer.load(TokenizerFiles(self.tokenizer, self.revision, folder)) if self.tokenizer else None
        files = (
            sources.discover(ReadOptions.model_validate(self.pool), folder).files if self.pool and self.shots else []
        )
        pool = [(file.name, sources.scan(file).digest) for file in files]
        prompter = _Prompter(self, task, files, tokenizer)
        return PoolingOperation(
            apply=prompter,
            fingerprint=digests.of_json(tokenizer and tokenizer.digest, pool),
            details={"tokenizer": tokenizer.digest if tokenizer else "", "pool": digests.of_json(pool)},
            environment=tokenizer.environment if tokenizer else {},
            warnings=tokenizer.entry.doubts_about(self.pad_id) if tokenizer else (),
            named_fields=list(self.fields.values()),
            uses_seed=self.shots > 0,
            reads_whole_file=prompter.draws_from_own_file or self.reserve == "longest",
            own_pool=prompter.own_pool,
            largest_token=tokenizer.largest_id if tokenizer else None,
            tokenizer=tokenizer.entry if tokenizer else None,
            decode=tokenizer.decode if tokenizer else None,
        )


class _Examples(NamedTuple):
    questions: Questions
    in_utf8: list[bytes]
    """Their `shots`."""
    categories: Sequence[Hashable]

    def solved(self) -> Solved:
        return Solved.of(self.questions.shots, self.in_utf8, self.categories)


class _BatchSummary(NamedTuple):
    solved: Solved
    longest_answer: int


class _FileSummary(NamedTuple):
    pools: Pools
    longest_answer: int
    """In tokens. Only measured for `reserve: longest`."""

    @classmethod
    def of(cls, parts: Iterable[list[_BatchSummary]]) -> Self:
        found = list(chain.from_iterable(parts))
        return cls(Pools([each.solved for each in found]), max((each.longest_answer for each in found), default=0))


@frozen(eq=False)
class _Prompter:
    step: FewShot
    task: QuestionKind
    files: list[sources.InputFile]
    """Those of `pool`."""
    tokenizer: Tokenizer | None

    @property
    def draws_from_own_file(self) -> bool:
        return self.step.shots > 0 and not self.files

    @property
    def own_pool(self) -> PoolByParts[list[_BatchSummary], _FileSummary]:
        return PoolByParts(self._summarize, _FileSummary.of)

    def __call__(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        first = next(batches, None)
        if first is not None:
            scope, own_file = first.scope, int(first.origins.file[0])
            batches = chain([first], batches)
            convert = partial(self._convert, self._pools(scope, own_file), self._reserve(scope, own_file))
            yield from converted(convert, in_batches_of(_PADDED_ROWS, batches) if self.step.collator else batches)

    def _pools(self, scope: Scope, own_file: int) -> Pools:
        if not self.step.shots:
            return Pools([])
        if not self.files:
            return scope.pool(own_file, self.own_pool).pools
        pools = [scope.pool(file, self._read_pool) for file in self.files]
        if not any(len(each.solved.keys) for each in pools):
            raise DataError(f"the few-shot pool {self.files[0].name} has no records")
        return pools[0].joined(*pools[1:])

    def _reserve(self, scope: Scope, own_file: int) -> int | None:
        if self.step.reserve != "longest":
            return self.step.reserve
        reserve = max(scope.pool(own_file, self.own_pool).longest_answer, 1)
        if self.step.max_length and reserve >= self.step.max_length:
            raise DataError(
                f"{scope.file_name(own_file) or 'the input'} has an answer of {reserve:,} tokens, which leaves no room "
                f"for a question in {self.step.max_length:,}: give `reserve` as a number"
            )
        return reserve

    def _read_pool(self, batches: Iterable[Batch]) -> Pools:
        def refuse(batch: Batch, reason: str) -> None:
            raise DataError(f"{batch.place(0)}, in the few-shot pool: {reason}")

        return Pools([each.solved() for each in converted(self._examples, batches, refuse)])

    def _summarize(self, batches: Iterable[Batch], for_all_workers: bool) -> list[_BatchSummary]:
        step, tokenizer = self.step, self.tokenizer

        def summary(batch: Batch) -> _BatchSummary:
            examples = self._examples(batch)
            solved, longest = examples.solved(), 0
            if tokenizer and step.reserve == "longest":
                longest = longest_answer(self.task, examples.questions, tokenizer)
            # Otherwise each worker would encode nearly every shot, as it comes to draw it.
            if tokenizer and for_all_workers and self.draws_from_own_file:
                solved = with_ids(self.task, solved, tokenizer, step.shots)
            return _BatchSummary(solved, longest)

        # A bad record is reported when its own turn comes.
        return list(converted(summary, batches, lambda batch, reason: None))

    def _examples(self, batch: Batch) -> _Examples:
        questions, field = self.task.questions(batch), self.step.category
        in_utf8 = as_utf8(questions.shots)
        categories = required(batch, field, str | Integral, "text or an integer") if field else [None] * len(batch)
        return _Examples(questions, in_utf8, categories)

    def _convert(self, pools: Pools, reserve: int | None, batch: Batch) -> Batch:
        step, (questions, in_utf8, categories) = self.step, self._examples(batch)
        shots = pools.draw(keys_of(in_utf8), categories, batch.origins.id, step.shots, batch.scope.seed)
        drawn, preambles = int(shots.counts.sum()), Preambles(self.task, pools, shots)
        prompts = Prompts(self.task, questions, preambles)
        # Tokens first, since fitting them to the length decides which shots the text keeps.
        tokens = prompts.token_columns(self.tokenizer, step.max_length, reserve) if self.tokenizer else {}
        columns = prompts.text_columns() | tokens
        if reserve:
            columns["reserve"] = arrays.from_numpy(np.full(len(batch), reserve))
        if step.max_length and step.pad_id is not None:
            columns |= collator_columns(self.task, questions, columns, step.max_length - (reserve or 0), step.pad_id)
        result = with_columns(batch, columns)

        figures = {
            "shots the pool lacked": step.shots * len(batch) - drawn,
            "shots dropped": drawn - int(preambles.counts.sum()),
            "prompts cut": prompts.cut,
            f"prompts with a reserve of {reserve} tokens": len(batch) if reserve else 0,
            "answers longer than the reserve": prompts.past_reserve,
        }
        for label, amount in figures.items():
            if amount:
                batch.scope.count(label, amount)
        for position in np.flatnonzero(shots.counts == 0).tolist() if self.files and step.category else []:
            batch.warn(position, f"the pool has no shot with this {step.category!r}: is the field's type the same?")
        for position in [] if reserve or self.task.scored else prompts.shortened:
            batch.warn(
                position, "the prompt was shortened to fit its own answer, whose length it gives away: set `reserve`"
            )
        return result
