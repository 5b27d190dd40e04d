"""The four kinds of few-shot task: which fields each reads, and how its text is put together."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from shardwright.records.batch import Batch
from shardwright.tokenizing.batches import Unusable, required


class Question(NamedTuple):
    shot: str
    """The question with its right answer, as it reads among the shots of another."""
    contexts: Sequence[str]
    answers: Sequence[str]
    """At most one of the two has several members: those are the choices."""
    gold: int = 0
    aliases: Sequence[str] = ()


@dataclass(frozen=True)
class Task(ABC):
    reads: ClassVar[tuple[str, ...]]

    fields: Mapping[str, str]
    """The record's name for each field that it does not call as `reads` does."""
    prompt: str
    prelimiter: str
    example_delimiter: str
    continuation_delimiter: str
    cot_delimiter: str

    @abstractmethod
    def questions(self, batch: Batch) -> list[Question]: ...

    def preamble(self, shots: Sequence[str]) -> str:
        """All that comes before the question."""
        if not shots:
            return self.prompt
        return self.prompt + self._lead(bool(self.prompt)) + self._lead(True).join(shots)

    def ask(self, context: str, follows: bool) -> str:
        """The question. The space before its answer belongs to the answer's first token."""
        return (self._lead(follows) + context + self.continuation_delimiter).rstrip()

    def _lead(self, follows: bool) -> str:
        return self.example_delimiter + self.prelimiter if follows else self.prelimiter

    def _name(self, field: str) -> str:
        return self.fields.get(field, field)

    def _texts(self, batch: Batch, field: str) -> list[str]:
        return [text.strip() for text in required(batch, self._name(field), str, "text")]

    def _lists(self, lists: list[Any], field: str) -> list[Sequence[str]]:
        if not all(isinstance(each, list | tuple) for each in lists) or not all(
            isinstance(text, str) for each in lists for text in each
        ):
            raise Unusable(f"field {self._name(field)!r} must be a list of texts")
        return lists

    def _choices(self, batch: Batch, field: str) -> list[tuple[Sequence[str], int]]:
        lists = self._lists(required(batch, self._name(field), Sequence, "a list of texts"), field)
        golds = required(batch, self._name("gold"), int, "the number of the right choice, from 0")
        for choices, gold in zip(lists, golds, strict=True):
            if not 0 <= gold < len(choices):
                raise Unusable(f"field {self._name('gold')!r} is {gold}, but there are {len(choices)} choices, from 0")
        return list(zip(lists, golds, strict=True))


class LanguageModeling(Task):
    reads = ("context", "continuation")

    def questions(self, batch: Batch) -> list[Question]:
        rows = zip(self._texts(batch, "context"), self._texts(batch, "continuation"), strict=True)
        return [Question(context + self.continuation_delimiter + end, [context], [end]) for context, end in rows]


class MultipleChoice(Task):
    reads = ("query", "choices", "gold")

    def questions(self, batch: Batch) -> list[Question]:
        rows = zip(self._texts(batch, "query"), self._choices(batch, "choices"), strict=True)
        return [
            Question(query + self.continuation_delimiter + choices[gold], [query], choices, gold)
            for query, (choices, gold) in rows
        ]


class Schema(Task):
    reads = ("context_options", "continuation", "gold")

    def questions(self, batch: Batch) -> list[Question]:
        rows = zip(self._choices(batch, "context_options"), self._texts(batch, "continuation"), strict=True)
        return [
            Question(contexts[gold] + self.continuation_delimiter + end, contexts, [end], gold)
            for (contexts, gold), end in rows
        ]

    # Both oddities are llm-foundry's, kept so that scores compare.
    def ask(self, context: str, follows: bool) -> str:
        return super().ask(context, follows) if follows else (self.prelimiter + context).rstrip()

    def _lead(self, follows: bool) -> str:
        return self.prelimiter + self.example_delimiter if follows else self.prelimiter


class Generation(Task):
    reads = ("context", "answer", "aliases", "chain_of_thought")

    def questions(self, batch: Batch) -> list[Question]:
        contexts, answers = self._texts(batch, "context"), self._texts(batch, "answer")
        aliases = self._lists([() if each is None else each for each in batch.column(self._name("aliases"))], "aliases")
        thoughts = batch.column(self._name("chain_of_thought"))
        if not all(isinstance(thought, str | None) for thought in thoughts):
            raise Unusable(f"field {self._name('chain_of_thought')!r} must be text")
        questions = []
        for context, answer, others, thought in zip(contexts, answers, aliases, thoughts, strict=True):
            worked = thought.strip() + self.cot_delimiter + answer if thought else answer
            accepted = list(dict.fromkeys([answer, *others]))
            questions.append(Question(context + self.continuation_delimiter + worked, [context], [worked], 0, accepted))
        return questions


TASKS: dict[str, type[Task]] = {
    "language_modeling": LanguageModeling,
    "multiple_choice": MultipleChoice,
    "schema": Schema,
    "generation_task_with_answers": Generation,
}
