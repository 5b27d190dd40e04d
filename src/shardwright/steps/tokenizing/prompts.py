"""A batch of few-shot prompts, as text and as tokens that fit a length."""

from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from shardwright.core.records import arrays, values
from shardwright.core.records.offsets import Numbers
from shardwright.steps.tokenizing.batches import Unusable
from shardwright.steps.tokenizing.preambles import Preambles
from shardwright.steps.tokenizing.runs import Runs
from shardwright.steps.tokenizing.tasks import QuestionKind, Questions
from shardwright.steps.tokenizing.tokenizer import Tokenizer

# The parts of a sequence. They are encoded apart, so no token spans two.
_OPENING, _PREAMBLE, _QUESTION, _ANSWER = range(4)


class _Sequences:
    """Runs of ids, and for each sequence the places of its four parts among them."""

    def __init__(self, count: int) -> None:
        self.parts = np.zeros((count, 4), np.int64)
        self._runs: list[Runs] = []

    def add(self, runs: Runs) -> Numbers:
        """Returns their places."""
        self._runs.append(runs)
        return np.arange(-len(runs), 0) + sum(map(len, self._runs))

    def replace(self, part: int, owners: Numbers, changed: Numbers, runs: Runs) -> None:
        """`owners` says whose part each sequence has, and `changed`, in order, whose these runs are."""
        own = np.isin(owners, changed)
        self.parts[own, part] = self.add(runs)[np.searchsorted(changed, owners[own])]
        # Dropping shots one by one would otherwise hold every longer preamble too.
        used, places = np.unique(self.parts, return_inverse=True)
        self._runs, self.parts = [Runs.joined(self._runs).take(used)], places.reshape(self.parts.shape)

    def lengths(self) -> Numbers:
        return np.concatenate([each.lengths for each in self._runs])[self.parts]

    def longer_than(self, length: int) -> Numbers:
        return np.flatnonzero(self.lengths().sum(axis=1) > length)

    def joined(self, sequences: Numbers | slice, parts: slice) -> Runs:
        chosen = self.parts[sequences, parts]
        return Runs.joined(self._runs).take(chosen.ravel()).merged(np.full(len(chosen), chosen.shape[1]))


class Prompts:
    """A question has one sequence for each of its choices, or just one. They share its preamble."""

    def __init__(self, task: QuestionKind, questions: Questions, preambles: Preambles) -> None:
        self.cut = 0
        """How many questions lost tokens as well as all their shots."""
        self.past_reserve = 0
        """How many have an answer that is longer than the reserve."""
        self.shortened: list[int] = []
        """The questions that lost shots or tokens."""
        self._task, self._questions, self._preambles = task, questions, preambles
        self._targets = task.targets(questions.answers)
        # For each sequence its question, context and answer; then for each context its question.
        self._all = np.arange(len(preambles.counts))
        self._question = np.repeat(self._all, questions.choices or 1)
        own = np.arange(len(self._question))
        self._context, self._answer = (own, self._question) if task.choices_are_contexts else (self._question, own)
        self._owners = self._question if task.choices_are_contexts else self._all
        self._asked = task.asked(questions.contexts, preambles.are_filled()[self._owners].tolist())

    def text_columns(self) -> dict[str, pa.Array]:
        questions = self._questions
        texts: dict[str, Any] = {"prompt": self._asked, "target": self._targets, "answers": questions.accepted}
        try:
            columns = {name: values.to_array(column, name) for name, column in texts.items() if column}
        except values.Unstorable as error:
            raise Unusable(str(error)) from None
        columns["prompt"] = self._preambles.before(columns["prompt"], self._owners)
        if questions.choices:
            listed = "prompt" if self._task.choices_are_contexts else "target"
            columns[listed] = arrays.list_array(columns[listed], questions.choices)
            columns["gold"] = arrays.from_numpy(np.array(questions.gold, np.int64))
        return columns | {"shots": arrays.from_numpy(self._preambles.counts)}

    def token_columns(self, tokenizer: Tokenizer, max_length: int | None, reserve: int | None) -> dict[str, pa.Array]:
        """With a `reserve`, each prompt leaves room for that many tokens, whatever its own answer takes."""
        tokens = self._encode(tokenizer)
        if reserve:
            self.past_reserve = int((tokens.lengths()[:, _ANSWER] > reserve).sum())
            tokens.parts[:, _ANSWER] = tokens.add(Runs.of([np.zeros(reserve)], tokenizer.definition.dtype))
        if max_length:
            self.shortened = np.unique(self._question[tokens.longer_than(max_length)]).tolist()
            self._drop_shots(tokens, tokenizer, max_length)
            self._cut_tokens(tokens, max_length)
        if not self._task.scored:
            return {arrays.TOKENS: tokens.joined(slice(None), slice(_ANSWER)).column()}

        bounds = tokens.lengths().cumsum(axis=1)[:, _QUESTION:].astype(np.int32)
        if not np.diff(bounds, prepend=0).all():
            raise Unusable("the question or an answer has no tokens, so it cannot be scored")
        columns = {
            arrays.TOKENS: tokens.joined(slice(None), slice(None)).column(),
            "continuation_span": arrays.list_array(arrays.from_numpy(bounds.ravel()), np.full(len(bounds), 2)),
        }
        choices = self._questions.choices
        return {name: arrays.list_array(column, choices) for name, column in columns.items()} if choices else columns

    def _encode(self, tokenizer: Tokenizer) -> _Sequences:
        answers = self._targets if _wants_spaces(tokenizer) else self._questions.answers
        tokens = _Sequences(len(self._question))
        opening = Runs.of([np.array(tokenizer.opening)], tokenizer.definition.dtype)
        tokens.parts[:, _OPENING] = tokens.add(opening)
        tokens.parts[:, _PREAMBLE] = tokens.add(self._preambles.tokens(tokenizer, self._all))[self._question]
        tokens.parts[:, _QUESTION] = tokens.add(tokenizer.encode(self._asked))[self._context]
        tokens.parts[:, _ANSWER] = tokens.add(tokenizer.encode(answers))[self._answer]
        return tokens

    def _drop_shots(self, tokens: _Sequences, tokenizer: Tokenizer, max_length: int) -> None:
        preambles = self._preambles
        while True:
            overlong = np.unique(self._question[tokens.longer_than(max_length)])
            questions = overlong[preambles.counts[overlong] > 0]
            if not len(questions):
                return
            preambles.counts[questions] -= 1
            tokens.replace(_PREAMBLE, self._question, questions, preambles.tokens(tokenizer, questions))
            # A question that now comes first loses its delimiter.
            bare = np.flatnonzero(np.isin(self._owners, questions[~preambles.are_filled()[questions]]))
            if len(bare):
                asked = self._task.asked([self._questions.contexts[each] for each in bare], [False] * len(bare))
                for context, text in zip(bare, asked, strict=True):
                    self._asked[context] = text
                tokens.replace(_QUESTION, self._context, bare, tokenizer.encode(asked))

    def _cut_tokens(self, tokens: _Sequences, max_length: int) -> None:
        if not len(overlong := tokens.longer_than(max_length)):
            return
        self.cut = len(np.unique(self._question[overlong]))
        answers = tokens.lengths()[overlong, _ANSWER]
        for length in answers[answers >= max_length].tolist():
            raise Unusable(f"an answer of {length} tokens leaves no room for its question in {max_length}")
        whole = tokens.joined(overlong, slice(_ANSWER))
        ends = [ids[answer - max_length :] for ids, answer in zip(whole, answers.tolist(), strict=True)]
        tokens.parts[overlong, _OPENING:_QUESTION] = tokens.add(Runs.of([whole.ids[:0]], whole.ids.dtype))
        tokens.parts[overlong, _QUESTION] = tokens.add(Runs.of(ends, whole.ids.dtype))


def longest_answer(task: QuestionKind, questions: Questions, tokenizer: Tokenizer) -> int:
    """In tokens. An alias counts as an answer."""
    answers = [*questions.answers, *chain.from_iterable(questions.accepted or [])]
    return int(tokenizer.encode(task.targets(answers) if _wants_spaces(tokenizer) else answers).lengths.max())


def _wants_spaces(tokenizer: Tokenizer) -> bool:
    """A SentencePiece tokenizer adds the space before an answer itself, and would make a token of a second one."""
    return len(tokenizer.encode([" a"]).ids) == 1
