"""The `few_shot` step: each question gets solved examples before it, and what a scorer needs."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa
from pydantic import Field, model_validator

from shardwright import digests, sources
from shardwright.errors import DataError, suggest
from shardwright.recipe.inputs import Input
from shardwright.recipe.sections import PathText
from shardwright.records import arrays, values
from shardwright.records.batch import Batch, Scope
from shardwright.steps.base import Operation
from shardwright.tokenizing import prompts
from shardwright.tokenizing.batches import Unusable, converted, with_columns
from shardwright.tokenizing.files import TokenizerFiles
from shardwright.tokenizing.options import TOKENIZER, TokenizingStep
from shardwright.tokenizing.prompts import Prompt
from shardwright.tokenizing.shots import Pool
from shardwright.tokenizing.tasks import TASKS, Generation, MultipleChoice, Schema, Task
from shardwright.tokenizing.tokenizer import Tokenizer


class FewShot(TokenizingStep):
    """Put solved examples before each question. They depend on the seed and the record's id alone."""

    name = "few_shot"
    paths = ("tokenizer", "pool")

    task: Literal["language_modeling", "multiple_choice", "schema", "generation_task_with_answers"] = Field(
        description="The kind of question."
    )
    shots: int = Field(0, ge=0, description="How many solved examples go before each question.")
    pool: PathText | None = Field(None, description="A file, folder or glob of shots. Default: the record's own file.")
    fields: dict[str, str] = Field({}, description="Other names for the task's fields: {context: question}.")
    prompt: str = Field("", description="Text before all else.")
    prelimiter: str = Field("", description="Text before each question.")
    example_delimiter: str = Field("\n", description="Text between examples.")
    continuation_delimiter: str = Field(" ", description="Text between a question and its answer.")
    cot_delimiter: str = Field(" ", description="Text between a chain of thought and its answer.")
    tokenizer: PathText | None = Field(None, description=f"{TOKENIZER} Without it, only text is written.")
    max_length: int | None = Field(None, gt=1, description="The most tokens in a prompt with its answer.")

    @model_validator(mode="after")
    def _options_agree(self) -> Self:
        reads = TASKS[self.task].reads
        for name in self.fields:
            if name not in reads:
                raise ValueError(f"fields: task {self.task} reads no {name!r}: {suggest(name, reads)}")
        if self.tokenizer is None and (self.max_length or self.revision):
            raise ValueError(f"`{'max_length' if self.max_length else 'revision'}` needs a `tokenizer`")
        return self

    def prepare(self, folder: str) -> Operation:
        delimiters = (self.prelimiter, self.example_delimiter, self.continuation_delimiter, self.cot_delimiter)
        task = TASKS[self.task](self.fields, self.prompt, *delimiters)
        tokenizer = Tokenizer.load(TokenizerFiles(self.tokenizer, self.revision, folder)) if self.tokenizer else None
        files = sources.discover(Input.model_validate(self.pool), folder).files if self.pool and self.shots else []
        return Operation(
            apply=_Prompter(task, self.shots, files, tokenizer, self.max_length),
            fingerprint=digests.of_json(
                tokenizer and tokenizer.digest, [(file.name, sources.scan(file).digest) for file in files]
            ),
            environment=tokenizer.environment if tokenizer else {},
            uses_seed=self.shots > 0,
            reads_whole_file=self.shots > 0 and not files,
            largest_token=tokenizer.largest_id if tokenizer else None,
            decode=tokenizer.decode if tokenizer else None,
        )


@dataclass(frozen=True, eq=False)
class _Prompter:
    task: Task
    shots: int
    files: list[sources.InputFile]
    tokenizer: Tokenizer | None
    max_length: int | None

    def __call__(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        first = next(batches, None)
        if first is not None:
            pool = self._pool(first.scope, int(first.origins.file[0]))
            yield from converted(partial(self._convert, pool), chain([first], batches))

    def _pool(self, scope: Scope, own_file: int) -> Pool:
        if not self.shots:
            return Pool([])
        if not self.files:
            return scope.pool(own_file, self._read_pool)
        pools = [scope.pool(file, self._read_pool) for file in self.files]
        if not any(pool.shots for pool in pools):
            raise DataError(f"the few-shot pool {self.files[0].name} has no records")
        return pools[0] if len(pools) == 1 else Pool(shot for pool in pools for shot in pool.shots)

    def _read_pool(self, batches: Iterable[Batch]) -> Pool:
        def refuse(batch: Batch, reason: str) -> None:
            # A bad record of the input itself is reported when its own turn comes.
            if self.files:
                raise DataError(f"{batch.place(0)}, in the few-shot pool: {reason}")

        return Pool(chain.from_iterable(converted(self._shots_of, batches, refuse)))

    def _shots_of(self, batch: Batch) -> list[str]:
        shots = [question.shot for question in self.task.questions(batch)]
        Unusable.unless_unicode("".join(shots))
        return shots

    def _convert(self, pool: Pool, batch: Batch) -> Batch:
        questions = self.task.questions(batch)
        drawn = pool.draw([question.shot for question in questions], batch.origins.id, self.shots, batch.scope.seed)
        count = sum(map(len, drawn))
        written = [Prompt(question, shots).write(self.task) for question, shots in zip(questions, drawn, strict=True)]
        columns = {}
        if self.tokenizer:
            prompts.tokenize(written, self.task, self.tokenizer, self.max_length)
            columns = self._token_columns(written, self.tokenizer)
        result = with_columns(batch, self._text_columns(written) | columns)

        figures = {
            "shots the pool lacked": self.shots * len(batch) - count,
            "shots dropped": count - sum(len(prompt.shots) for prompt in written),
            "prompts cut": sum(prompt.cut for prompt in written),
        }
        for label, amount in figures.items():
            if amount:
                batch.scope.count(label, amount)
        return result

    def _text_columns(self, written: list[Prompt]) -> dict[str, pa.Array]:
        texts = [[prompt.preamble + asked for asked in prompt.asked] for prompt in written]
        targets = [list(map(prompts.spaced, prompt.question.answers)) for prompt in written]
        columns: dict[str, list[Any]] = {
            "prompt": texts if isinstance(self.task, Schema) else [each[0] for each in texts],
            "target": targets if isinstance(self.task, MultipleChoice) else [each[0] for each in targets],
            "shots": [len(prompt.shots) for prompt in written],
        }
        if isinstance(self.task, Generation):
            columns["answers"] = [prompt.question.aliases for prompt in written]
        if "gold" in self.task.reads:
            columns["gold"] = [prompt.question.gold for prompt in written]
        try:
            return {name: values.to_array(column, name) for name, column in columns.items()}
        except values.Unstorable as error:
            raise Unusable(str(error)) from None

    def _token_columns(self, written: list[Prompt], tokenizer: Tokenizer) -> dict[str, pa.Array]:
        sequences = [sequence for prompt in written for sequence in prompt.sequences]
        if isinstance(self.task, Generation):
            return {arrays.TOKENS: tokenizer.column([run for *before, _ in sequences for run in before], 3)}

        tokens = tokenizer.column(list(chain.from_iterable(sequences)), 4)
        stops = arrays.list_parts(tokens)[1]
        starts = stops - [len(sequence[-1]) for sequence in sequences]
        if not starts.all() or (starts == stops).any():
            raise Unusable("the question or an answer has no tokens, so it cannot be scored")
        bounds = np.column_stack([starts, stops]).astype(np.int32).ravel()
        spans = arrays.list_array(arrays.from_numpy(bounds), np.full(len(sequences), 2))
        columns = {arrays.TOKENS: tokens, "continuation_span": spans}
        if "gold" not in self.task.reads:
            return columns
        choices = [len(prompt.sequences) for prompt in written]
        return {name: arrays.list_array(column, choices) for name, column in columns.items()}
