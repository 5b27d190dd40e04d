"""The `few_shot` step: each question gets solved examples before it, and what a scorer needs."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, filterfalse
from typing import Literal, Self

from pydantic import Field, model_validator

from shardwright import sources
from shardwright.core import digests
from shardwright.core.errors import DataError, suggest
from shardwright.core.options import PathText
from shardwright.core.records.batch import Batch, Scope
from shardwright.sources.options import ReadOptions
from shardwright.steps.base import Operation
from shardwright.steps.tokenizing.batches import Unusable, converted, with_columns
from shardwright.steps.tokenizing.files import TokenizerFiles
from shardwright.steps.tokenizing.options import TOKENIZER, TokenizingStep
from shardwright.steps.tokenizing.prompts import Prompts
from shardwright.steps.tokenizing.shots import Pool
from shardwright.steps.tokenizing.tasks import TASKS, QuestionKind
from shardwright.steps.tokenizing.tokenizer import Tokenizer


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
        files = (
            sources.discover(ReadOptions.model_validate(self.pool), folder).files if self.pool and self.shots else []
        )
        pool = [(file.name, sources.scan(file).digest) for file in files]
        return Operation(
            apply=_Prompter(task, self.shots, files, tokenizer, self.max_length),
            fingerprint=digests.of_json(tokenizer and tokenizer.digest, pool),
            details={"tokenizer": tokenizer.digest if tokenizer else "", "pool": digests.of_json(pool)},
            environment=tokenizer.environment if tokenizer else {},
            uses_seed=self.shots > 0,
            reads_whole_file=self.shots > 0 and not files,
            largest_token=tokenizer.largest_id if tokenizer else None,
            decode=tokenizer.decode if tokenizer else None,
        )


@dataclass(frozen=True, eq=False)
class _Prompter:
    task: QuestionKind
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
        if not any(len(pool.shots) for pool in pools):
            raise DataError(f"the few-shot pool {self.files[0].name} has no records")
        return pools[0] if len(pools) == 1 else Pool(shot for pool in pools for shot in pool.shots)

    def _read_pool(self, batches: Iterable[Batch]) -> Pool:
        def refuse(batch: Batch, reason: str) -> None:
            # A bad record of the input itself is reported when its own turn comes.
            if self.files:
                raise DataError(f"{batch.place(0)}, in the few-shot pool: {reason}")

        return Pool(chain.from_iterable(converted(self._shots_of, batches, refuse)))

    def _shots_of(self, batch: Batch) -> list[str]:
        shots = self.task.questions(batch).shots
        Unusable.unless_unicode("".join(filterfalse(str.isascii, shots)))
        return shots

    def _convert(self, pool: Pool, batch: Batch) -> Batch:
        questions = self.task.questions(batch)
        shots = pool.draw(questions.shots, batch.origins.id, self.shots, batch.scope.seed)
        drawn, prompts = sum(map(len, shots)), Prompts(self.task, questions, shots)
        # Tokens first, since fitting them to the length decides which shots the text keeps.
        tokens = prompts.token_columns(self.tokenizer, self.max_length) if self.tokenizer else {}
        result = with_columns(batch, prompts.text_columns() | tokens)

        figures = {
            "shots the pool lacked": self.shots * len(batch) - drawn,
            "shots dropped": drawn - sum(map(len, prompts.shots)),
            "prompts cut": prompts.cut,
        }
        for label, amount in figures.items():
            if amount:
                batch.scope.count(label, amount)
        return result
