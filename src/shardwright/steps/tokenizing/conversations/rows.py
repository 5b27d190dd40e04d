"""A record's tokens for each task, and what is left of them within a length."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import field, replace
from functools import cached_property, partial
from itertools import islice
from operator import getitem
from typing import Any, NamedTuple

import numpy as np

from shardwright.core.frozen import frozen
from shardwright.core.records.arrays import IGNORED_LABEL, LABELS, TOKENS
from shardwright.core.records.batch import halved
from shardwright.steps.tokenizing.batches import Unusable, attempted
from shardwright.steps.tokenizing.conversations import masks
from shardwright.steps.tokenizing.conversations.layouts import Conversation, PlainText, Task
from shardwright.steps.tokenizing.conversations.messages import Doubts, Message, texts_in
from shardwright.steps.tokenizing.conversations.printing import Printer
from shardwright.steps.tokenizing.conversations.rendering import Renderer
from shardwright.steps.tokenizing.conversations.slots import Span
from shardwright.steps.tokenizing.runs import Tokens
from shardwright.steps.tokenizing.tokenizer import Tokenizer

Row = dict[str, Tokens]
Example = Conversation | PlainText

PROMPT, CHOSEN, REJECTED = "prompt_ids", "chosen_ids", "rejected_ids"
_MOST_PRINTERS = 64


class Draft(NamedTuple):
    """A row that only lacks its texts' ids, so that those of a whole batch can be encoded in one call."""

    texts: list[str]
    finish: Callable[..., Row]
    """Takes each text's ids. Raises `Unusable` if they give no row."""


@frozen
class RowMaker:
    tokenizer: Tokenizer
    renderers: Mapping[str, Renderer]
    """By the template's name: `default`, and perhaps `tool_use`."""
    eos: Any
    forbidden: re.Pattern[str]
    train_on: str
    _printers: dict[tuple[str, str], Printer] = field(default_factory=dict)

    @cached_property
    def _labeller(self) -> masks.Labeller:
        return masks.Labeller(self.tokenizer)

    def draft(self, task: Task, examples: list[Conversation] | list[PlainText], doubts: Doubts) -> Draft:
        first = examples[0]
        if task != "supervised":
            answered = examples if task == "preference" else []
            texts = [self._prompt(first, doubts), *(self._answered(each, doubts) for each in answered)]
            return Draft(texts, partial(self._unlabelled, isinstance(first, PlainText)))
        if isinstance(first, PlainText):
            text = self._answered(first, doubts)
            return Draft([text], partial(self._labelled_text, text, len(first.prompt)))
        printer, messages = self._fitted(first)
        text, spans = printer.labelled(messages, first.tools, doubts, first.prompt_length, self.train_on)
        return Draft([text], partial(self._labelled_conversation, text, spans))

    def rows(self, drafts: Sequence[Draft]) -> Iterator[Row | Unusable]:
        for stretch, ids in halved(drafts, partial(attempted, self._encoded), getitem):
            if isinstance(ids, BaseException):  # the stretch is one draft
                yield Unusable(str(ids))
            else:
                yield from (attempted(finish, *islice(ids, len(texts))) for texts, finish in stretch)

    def _encoded(self, drafts: Sequence[Draft]) -> Iterator[Tokens]:
        return iter(self.tokenizer.encode([text for draft in drafts for text in draft.texts]))

    def _unlabelled(self, is_plain: bool, *each: Tokens) -> Row:
        prompt, *answered = map(self._opened, each) if is_plain else each
        if not answered:
            return {TOKENS: prompt}
        chosen, rejected = answered
        # The prompt alone may end in other tokens than it has before an answer.
        length = min(masks.shared_tokens(prompt, chosen), masks.shared_tokens(prompt, rejected))
        return {PROMPT: prompt[:length], CHOSEN: chosen[length:], REJECTED: rejected[length:]}

    def _labelled_text(self, text: str, prompt_length: int, ids: Tokens) -> Row:
        labels = self._labeller.labels(text, ids, [(prompt_length, len(text))])
        ids = self._opened(ids)
        labels = np.concatenate([np.full(len(ids) - len(labels), IGNORED_LABEL, np.int32), labels])
        return {TOKENS: ids, LABELS: ids.astype(np.int32) if self.train_on == "all" else labels}

    def _labelled_conversation(self, text: str, spans: list[Span], ids: Tokens) -> Row:
        labels = self._labeller.labels(text, ids, spans)
        if labels.max(initial=IGNORED_LABEL) == IGNORED_LABEL:
            raise Unusable("the chat template gives no token to train on")
        return {TOKENS: ids, LABELS: labels}

    def _prompt(self, example: Example, doubts: Doubts) -> str:
        if isinstance(example, PlainText):
            return self._screened(example.prompt)
        printer, messages = self._fitted(example)
        return printer.prompt(messages[: example.prompt_length], example.tools, doubts)

    def _answered(self, example: Example, doubts: Doubts) -> str:
        if isinstance(example, Conversation):
            printer, messages = self._fitted(example)
            return printer.answered(messages, example.tools, doubts)
        if not isinstance(self.eos, str):
            raise Unusable(
                "a text ends with eos_token, which the tokenizer's files do not name: give it in `variables`"
            )
        return self._screened(example.prompt + example.answer.removesuffix(self.eos)) + self.eos

    def _opened(self, ids: Tokens) -> Tokens:
        """A template prints its own BOS. Plain text gets the one that the tokenizer's file asks for."""
        return np.concatenate([np.array(self.tokenizer.opening, ids.dtype), ids])

    def _fitted(self, conversation: Conversation) -> tuple[Printer, list[Message]]:
        name = "tool_use" if conversation.tools and "tool_use" in self.renderers else "default"
        key = name, repr(conversation.variables)
        if (printer := self._printers.get(key)) is None:
            if len(self._printers) >= _MOST_PRINTERS:
                self._printers.clear()
            renderer = self.renderers[name]
            renderer = replace(renderer, variables={**renderer.variables, **conversation.variables})
            printer = self._printers[key] = Printer(renderer, self.tokenizer.controls)
        messages = list(map(printer.forms.fitted, conversation.messages))
        self._screened("\0".join(texts_in([*messages, conversation.tools, conversation.variables])))
        return printer, messages

    def _screened(self, text: str) -> str:
        if spelled := self.forbidden.search(text):
            raise Unusable(
                f"a message spells the control token {spelled[0]}, with which it could forge a turn; "
                "if that is meant, list it in `allowed_tokens`"
            )
        return text


def length_of(row: Row) -> int:
    """The tokens that a model would get at once."""
    return len(row[TOKENS]) if TOKENS in row else len(row[PROMPT]) + max(len(row[CHOSEN]), len(row[REJECTED]))


def truncated(row: Row, length: int) -> Row | None:
    """The row's first tokens. None if there is nothing to learn from them."""
    if LABELS in row:
        # Labels are unshifted, and nothing predicts the first token.
        teaches = (row[LABELS][1:length] != IGNORED_LABEL).any()
        return {name: tokens[:length] for name, tokens in row.items()} if teaches else None
    if PROMPT not in row:  # a prompt without its end asks for no answer
        return None
    room = max(length - len(row[PROMPT]), 0)
    chosen, rejected = row[CHOSEN][:room], row[REJECTED][:room]
    return None if np.array_equal(chosen, rejected) else row | {CHOSEN: chosen, REJECTED: rejected}
