"""A batch of few-shot prompts, as text and as tokens that fit a length."""

from itertools import chain
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from shardwright.core.records import arrays, values
from shardwright.steps.tokenizing.batches import Unusable
from shardwright.steps.tokenizing.reference import Tokens
from shardwright.steps.tokenizing.tasks import QuestionKind, Questions
from shardwright.steps.tokenizing.tokenizer import Tokenizer, lengths_of

Numbers = npt.NDArray[np.int64]

# The parts of a sequence. They are encoded apart, so no token spans two.
_OPENING, _PREAMBLE, _QUESTION, _ANSWER = range(4)


class Prompts:
    """A question has one sequence for each of its choices, or just one. They share its preamble."""

    def __init__(self, task: QuestionKind, questions: Questions, shots: list[list[str]]) -> None:
        self.shots = shots
        self.cut = 0
        """How many questions lost tokens as well as all their shots."""
        self.past_reserve = 0
        """How many have an answer that is longer than the reserve."""
        self.shortened: list[int] = []
        """The questions that lost shots or tokens."""
        self._task, self._questions = task, questions
        self._preambles = list(map(task.preamble, shots))
        self._targets = list(map(task.target, questions.answers))
        # For each sequence its question, context and answer; then for each context its question.
        self._question = np.repeat(np.arange(len(shots)), questions.choices or 1)
        own = np.arange(len(self._question))
        self._context, self._answer = (own, self._question) if task.choices_are_contexts else (self._question, own)
        self._owners: list[int] = self._question.tolist() if task.choices_are_contexts else list(range(len(shots)))

    def text_columns(self) -> dict[str, pa.Array]:
        questions = self._questions
        texts: dict[str, Any] = {
            "prompt": [self._preambles[owner] + self._asked(number) for number, owner in enumerate(self._owners)],
            "target": self._targets,
            "answers": questions.accepted,
        }
        try:
            columns = {name: values.to_array(column, name) for name, column in texts.items() if column}
        except values.Unstorable as error:
            raise Unusable(str(error)) from None
        if questions.choices:
            listed = "prompt" if self._task.choices_are_contexts else "target"
            columns[listed] = arrays.list_array(columns[listed], questions.choices)
            columns["gold"] = arrays.from_numpy(np.array(questions.gold, np.int64))
        return columns | {"shots": arrays.from_numpy(lengths_of(self.shots))}

    def token_columns(self, tokenizer: Tokenizer, max_length: int | None, reserve: int | None) -> dict[str, pa.Array]:
        """With a `reserve`, each prompt leaves room for that many tokens, whatever its own answer takes."""
        runs, parts = self._encode(tokenizer)
        if reserve:
            self.past_reserve = int((lengths_of(runs)[parts[:, _ANSWER]] > reserve).sum())
            parts[:, _ANSWER] = len(runs)
            runs.append(np.zeros(reserve, np.uint32))
        if max_length:
            self.shortened = np.unique(self._question[lengths_of(runs)[parts].sum(axis=1) > max_length]).tolist()
            self._drop_shots(runs, parts, tokenizer, max_length)
            self._cut_tokens(runs, parts, max_length)
        if not self._task.scored:
            return {arrays.TOKENS: _joined(tokenizer.column(runs), parts[:, :_ANSWER])}

        bounds = lengths_of(runs)[parts].cumsum(axis=1)[:, _QUESTION:].astype(np.int32)
        if not np.diff(bounds, prepend=0).all():
            raise Unusable("the question or an answer has no tokens, so it cannot be scored")
        columns = {
            arrays.TOKENS: _joined(tokenizer.column(runs), parts),
            "continuation_span": arrays.list_array(arrays.from_numpy(bounds.ravel()), np.full(len(bounds), 2)),
        }
        choices = self._questions.choices
        return {name: arrays.list_array(column, choices) for name, column in columns.items()} if choices else columns

    def _asked(self, context: int) -> str:
        return self._task.ask(self._questions.contexts[context], bool(self._preambles[self._owners[context]]))

    def _encode(self, tokenizer: Tokenizer) -> tuple[list[Tokens], Numbers]:
        """The ids of each text, and for each sequence the places of its four parts among them."""
        answers = _to_encode(self._task, self._questions.answers, tokenizer)
        texts = [*self._preambles, *map(self._asked, range(len(self._owners))), *answers]
        runs = [*tokenizer.encode(texts), np.array(tokenizer.opening, np.uint32)]
        contexts_start, answers_start = len(self._preambles), len(texts) - len(answers)
        opening = np.full(len(self._question), len(texts))
        parts = [opening, self._question, contexts_start + self._context, answers_start + self._answer]
        return runs, np.column_stack(parts)

    def _drop_shots(self, runs: list[Tokens], parts: Numbers, tokenizer: Tokenizer, max_length: int) -> None:
        lengths = lengths_of(runs)
        while True:
            overlong = np.unique(self._question[lengths[parts].sum(axis=1) > max_length]).tolist()
            questions = [question for question in overlong if self.shots[question]]
            if not questions:
                return
            for question in questions:
                del self.shots[question][0]
                self._preambles[question] = self._task.preamble(self.shots[question])
            texts = {question: self._preambles[question] for question in questions}
            # A question that now comes first loses its delimiter.
            bare = np.isin(self._owners, [question for question in questions if not texts[question]])
            texts |= {len(self.shots) + context: self._asked(context) for context in np.flatnonzero(bare).tolist()}
            for place, run in zip(texts, tokenizer.encode(list(texts.values())), strict=True):
                runs[place], lengths[place] = run, len(run)

    def _cut_tokens(self, runs: list[Tokens], parts: Numbers, max_length: int) -> None:
        overlong = np.flatnonzero(lengths_of(runs)[parts].sum(axis=1) > max_length)
        self.cut = len(np.unique(self._question[overlong]))
        for sequence in overlong:
            *before, answer = (runs[place] for place in parts[sequence])
            if len(answer) >= max_length:
                raise Unusable(f"an answer of {len(answer)} tokens leaves no room for its question in {max_length}")
            parts[sequence, [_OPENING, _PREAMBLE, _QUESTION]] = len(runs), len(runs), len(runs) + 1
            runs += [answer[:0], np.concatenate(before)[len(answer) - max_length :]]


def longest_answer(task: QuestionKind, questions: Questions, tokenizer: Tokenizer) -> int:
    """In tokens. An alias counts as an answer."""
    answers = [*questions.answers, *chain.from_iterable(questions.accepted or [])]
    return max(map(len, tokenizer.encode(_to_encode(task, answers, tokenizer))))


def _to_encode(task: QuestionKind, answers: list[str], tokenizer: Tokenizer) -> list[str]:
    # A SentencePiece tokenizer adds the space itself, and would make a token of a second one.
    return list(map(task.target, answers)) if len(tokenizer.encode([" a"])[0]) == 1 else answers


def _joined(runs: pa.Array, parts: Numbers) -> pa.Array:
    """For each row of `parts`, those runs end to end."""
    ids, lengths = arrays.list_parts(arrays.take(runs, arrays.from_numpy(parts.ravel())))
    return arrays.list_array(ids, lengths.reshape(parts.shape).sum(axis=1))
