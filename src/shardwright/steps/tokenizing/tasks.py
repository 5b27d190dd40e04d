"""The four kinds of few-shot task: which fields each reads, and how its text is put together."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from numbers import Integral
from operator import getitem
from typing import Any, ClassVar, NamedTuple

from shardwright.core.frozen import frozen
from shardwright.core.records.batch import Batch
from shardwright.steps.tokenizing.batches import Unusable, required


class Questions(NamedTuple):
    """A batch of questions, as columns."""

    shots: list[str]
    """Each question with its right answer, as it reads among the shots of another."""
    contexts: list[str]
    answers: list[str]
    """One of these two has a member for each choice, and the other for each question."""
    choices: list[int] | None = None
    """How many each question has."""
    gold: list[int] | None = None
    accepted: list[list[str]] | None = None


@frozen
class QuestionKind(ABC):
    reads: ClassVar[tuple[str, ...]]
    """The first holds the question."""
    choices_are_contexts: ClassVar[bool] = False
    scored: ClassVar[bool] = True
    """The model is shown the answer, and not asked to write it."""

    fields: Mapping[str, str]
    """The record's name for each field that it does not call as `reads` does."""
    prompt: str
    prelimiter: str
    example_delimiter: str
    continuation_delimiter: str
    cot_delimiter: str
    strip: bool

    @abstractmethod
    def questions(self, batch: Batch) -> Questions: ...

    @property
    def opening(self) -> str:
        """What stands before the first shot."""
        return self.prompt + self._lead(bool(self.prompt))

    @property
    def between(self) -> str:
        """What stands between two shots."""
        return self._lead(True)

    def asked(self, contexts: Iterable[str], follow: Iterable[bool]) -> list[str]:
        """The questions, given whether each follows other text. The space before an answer belongs to the answer."""
        starts, ends = zip(*map(self._around_question, (False, True)), strict=True)
        texts = [starts[follows] + text + ends[follows] for text, follows in zip(contexts, follow, strict=True)]
        return list(map(str.rstrip, texts)) if self.strip else texts

    def targets(self, answers: list[str]) -> list[str]:
        """The answers as they follow their questions. Each gets back the space that `asked` stripped."""
        return [" " + answer.removeprefix(" ") for answer in answers] if self.strip else answers

    def _stripped(self, text: str) -> str:
        return text.strip() if self.strip else text

    def _around_question(self, follows: bool) -> tuple[str, str]:
        return self._lead(follows), self.continuation_delimiter

    def _lead(self, follows: bool) -> str:
        return self.example_delimiter + self.prelimiter if follows else self.prelimiter

    def _name(self, field: str) -> str:
        return self.fields.get(field, field)

    def _texts(self, batch: Batch, field: str) -> list[str]:
        texts = required(batch, self._name(field), str, "text")
        return list(map(str.strip, texts)) if self.strip else texts

    def _solved(self, contexts: Iterable[str], answers: Iterable[str]) -> list[str]:
        return list(map(self.continuation_delimiter.join, zip(contexts, answers, strict=True)))

    def _flat(self, lists: list[Any], field: str) -> list[str]:
        if all(issubclass(kind, list | tuple) for kind in set(map(type, lists))):
            texts = list(chain.from_iterable(lists))
            if all(issubclass(kind, str) for kind in set(map(type, texts))):
                return texts
        raise Unusable(f"field {self._name(field)!r} must be a list of texts")

    def _choices(self, batch: Batch, field: str) -> tuple[list[str], list[str], list[int], list[int]]:
        """All choices, the right ones, how many each question has, and the right ones' numbers."""
        lists = required(batch, self._name(field), Sequence, "a list of texts")
        texts, counts = self._flat(lists, field), list(map(len, lists))
        golds = required(batch, self._name("gold"), Integral, "the number of the right choice, from 0")
        for count, gold in zip(counts, golds, strict=True):
            if not 0 <= gold < count:
                raise Unusable(f"field {self._name('gold')!r} is {gold}, but there are {count} choices, from 0")
        return texts, list(map(getitem, lists, golds)), counts, golds


class LanguageModeling(QuestionKind):
    reads = ("context", "continuation")

    def questions(self, batch: Batch) -> Questions:
        contexts, ends = self._texts(batch, "context"), self._texts(batch, "continuation")
        return Questions(self._solved(contexts, ends), contexts, ends)


class MultipleChoice(QuestionKind):
    reads = ("query", "choices", "gold")

    def questions(self, batch: Batch) -> Questions:
        queries = self._texts(batch, "query")
        answers, right, counts, golds = self._choices(batch, "choices")
        return Questions(self._solved(queries, right), queries, answers, counts, golds)


class Schema(QuestionKind):
    reads = ("context_options", "continuation", "gold")
    choices_are_contexts = True

    def questions(self, batch: Batch) -> Questions:
        contexts, right, counts, golds = self._choices(batch, "context_options")
        ends = self._texts(batch, "continuation")
        return Questions(self._solved(right, ends), contexts, ends, counts, golds)

    # Both oddities are llm-foundry's, kept so that scores compare.
    def _around_question(self, follows: bool) -> tuple[str, str]:
        return self._lead(follows), self.continuation_delimiter if follows else ""

    def _lead(self, follows: bool) -> str:
        return self.prelimiter + self.example_delimiter if follows else self.prelimiter


class Generation(QuestionKind):
    reads = ("context", "answer", "aliases", "chain_of_thought")
    scored = False

    def questions(self, batch: Batch) -> Questions:
        contexts, answers = self._texts(batch, "context"), self._texts(batch, "answer")
        aliases = [() if each is None else each for each in batch.column(self._name("aliases"))]
        self._flat(aliases, "aliases")
        thoughts = batch.column(self._name("chain_of_thought"))
        if not all(isinstance(thought, str | None) for thought in thoughts):
            raise Unusable(f"field {self._name('chain_of_thought')!r} must be text")
        worked = [
            self._stripped(thought) + self.cot_delimiter + answer if thought else answer
            for thought, answer in zip(thoughts, answers, strict=True)
        ]
        accepted = [list(dict.fromkeys([answer, *others])) for answer, others in zip(answers, aliases, strict=True)]
        return Questions(self._solved(contexts, worked), contexts, worked, accepted=accepted)


TASKS: dict[str, type[QuestionKind]] = {
    "language_modeling": LanguageModeling,
    "multiple_choice": MultipleChoice,
    "schema": Schema,
    "generation_task_with_answers": Generation,
}
