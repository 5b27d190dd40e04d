"""A conversation as text, and the stretches of that text that the assistant wrote."""

import bisect
import datetime
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from shardwright.core.errors import RecipeError
from shardwright.steps.tokenizing import templates
from shardwright.steps.tokenizing.batches import Unusable
from shardwright.steps.tokenizing.definition import SEAL

Message = dict[str, Any]
Span = tuple[int, int]

_ROLES = {"human": "user", "gpt": "assistant"}
_THOUGHTS = ("reasoning_content", "thinking", "reasoning")
_STAND_IN = {"role": "assistant", "content": f"\ue000{SEAL}\ue000"}
_GREETING = {"role": "user", "content": "Hello"}


def messages_of(turns: Sequence[Any]) -> list[Message]:
    """Messages in the role/content spelling, from either that or from/value."""
    if not turns:
        raise Unusable("the conversation is empty")
    messages = []
    for number, turn in enumerate(turns):
        if not isinstance(turn, Mapping):
            raise Unusable(f"message {number} must be a mapping, not {type(turn).__name__}")
        # In a table, each message has the keys of all, and templates test whether a key is there.
        message = {key: value for key, value in turn.items() if value is not None}
        if "role" not in message and isinstance(speaker := message.pop("from", None), str):
            message["role"] = _ROLES.get(speaker, speaker)
        if "content" not in message and "value" in message:
            message["content"] = message.pop("value")
        if thought := next((message[key] for key in _THOUGHTS if key in message), None):
            message = {"thinking": thought} | message | {"reasoning_content": thought}
        has_content = isinstance(message.get("content"), str | list) or message.get("tool_calls")
        if not isinstance(message.get("role"), str) or not has_content:
            keys = ", ".join(repr(key) for key, value in turn.items() if value is not None) or "nothing"
            raise Unusable(f"message {number} needs text in role and content, or in from and value; it has {keys}")
        messages.append(message)
    return messages


def tools_of(given: Any) -> Any:
    """Tools differ too much for one table's schema, so datasets often hold them as JSON text."""
    try:
        return (json.loads(given) if given and isinstance(given, str) else given) or None
    except ValueError as error:
        raise Unusable(f"field 'tools' is not valid JSON: {error}") from None


def texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for member in value.items() if isinstance(value, Mapping) else value:
            yield from texts_in(member)
    if isinstance(value, list):  # templates print the parts of a message side by side
        yield "".join(str(part.get("text", "")) for part in value if isinstance(part, Mapping))


@dataclass(frozen=True)
class Renderer:
    source: str
    variables: Mapping[str, Any]
    date: datetime.date | None
    controls: tuple[str, ...]

    def check(self) -> None:
        """Raise what would go wrong with any conversation."""
        templates.compiled(self.source, self.date)
        if "eos_token" in self.source and "eos_token" not in self.variables:
            raise RecipeError(
                "the chat template uses eos_token, which the tokenizer's files do not name: give it in `variables`"
            )
        try:
            self._render([_GREETING, _STAND_IN])
        except Unusable as error:  # a template may well refuse this conversation, and take the real ones
            if "'strftime_now' is undefined" in str(error):
                raise RecipeError("the chat template prints today's date: fix one with `date: 2025-01-31`") from None

    def render(self, messages: list[Message], tools: Any, train_on: str) -> tuple[str, list[Span]]:
        """The text, and the spans of it to train on."""
        pieces = self._render(messages, tools).split(templates.MARK)
        text = "".join(pieces)
        if train_on == "all":
            return text, [(0, len(text))]
        turns = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
        if not turns:
            raise Unusable("no message is the assistant's, so there is nothing to train on")
        marked = _marked_spans(pieces)
        if marked and train_on == "assistant":
            return text, marked
        spans = [self._span_of(turn, messages, tools, text) for turn in (turns[-1:] if train_on == "last" else turns)]
        if marked:
            return text, [span for span in marked if span[1] > spans[0][0]]
        return text, spans

    def _render(self, messages: list[Message], tools: Any = None, prompting: bool = False) -> str:
        given = {"messages": messages, "tools": tools, "add_generation_prompt": prompting}
        template = templates.compiled(self.source, self.date)
        try:
            return template.render({"documents": None, **self.variables, **given})
        except MemoryError:
            raise
        except Exception as error:  # a template's expressions can raise anything
            raise Unusable(f"the chat template failed: {error}") from None

    def _plain(self, messages: list[Message], tools: Any = None, prompting: bool = False) -> str:
        return self._render(messages, tools, prompting).replace(templates.MARK, "")

    def _span_of(self, turn: int, messages: list[Message], tools: Any, text: str) -> Span:
        """A turn's span is what changes when a stand-in takes its place, with the mark that ends it.

        Rendering ever longer beginnings would not do: many templates treat the last turn differently.
        """
        changed = self._plain([*messages[:turn], _STAND_IN, *messages[turn + 1 :]], tools)
        before, found, after = changed.partition(_STAND_IN["content"])
        if not found:
            raise Unusable(f"the chat template does not print message {turn}, so its tokens cannot be told")
        start = _shared(text, before)
        stop = len(text) - _shared(text[start:][::-1], after[::-1])
        header, lead, ending = self._frame
        # What the template puts between the header and the content, the model must write too.
        if header and (place := text.rfind(header, max(start - len(header + lead), 0), start)) >= 0:
            start = place + len(header)
        return start, stop + _shared(text[stop:], ending)

    @cached_property
    def _frame(self) -> tuple[str, str, str]:
        """Around an answer: the header that prompts it, what leads into it, and its ending.

        The ending stops at the first control token, since that is where generation stops.
        """
        for opening in ([_GREETING], [{"role": "system", "content": "Hello"}, _GREETING]):
            with suppress(Unusable):
                asked, prompted = self._plain(opening), self._plain(opening, prompting=True)
                before, _, ending = self._plain([*opening, _STAND_IN]).partition(_STAND_IN["content"])
                lead = before[len(prompted) :] if before.startswith(prompted) else ""
                control = re.search(any_of(self.controls), ending)
                return prompted[_shared(asked, prompted) :], lead, ending[: control.end()] if control else ending
        raise RecipeError(
            "the chat template refuses a plain conversation, so the assistant's turns cannot be found: "
            "mark them with {% generation %}, or use `train_on: all`"
        )


def any_of(names: Sequence[str]) -> str:
    """A pattern for the longest of these, which matches nothing if there are none."""
    return "|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)"


def _marked_spans(pieces: list[str]) -> list[Span]:
    spans, place = [], 0
    for number, piece in enumerate(pieces):
        if number % 2:
            spans.append((place, place + len(piece)))
        place += len(piece)
    return spans


def _shared(one: str, other: str) -> int:
    """The length of the beginning that two texts have in common."""
    if one.startswith(other):
        return len(other)
    return bisect.bisect(range(len(other)), False, key=lambda place: not one.startswith(other[: place + 1]))
