"""The stretches of a conversation's text that the assistant wrote, each through the token that it stops with.

A turn is found by what changes when a stand-in takes its place. Rendering ever longer beginnings would not do:
many templates print a turn differently once another follows it.
"""

import re
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from shardwright.core.errors import RecipeError
from shardwright.steps.tokenizing.batches import Unusable
from shardwright.steps.tokenizing.conversations.forms import Forms
from shardwright.steps.tokenizing.conversations.masks import shared_length
from shardwright.steps.tokenizing.conversations.messages import Message, with_function
from shardwright.steps.tokenizing.conversations.rendering import GREETING, OPENINGS, STAND_IN, Renderer
from shardwright.steps.tokenizing.conversations.slots import Span

_CONTENT = f"\ue000{STAND_IN}\ue000"
"""No real content starts or ends as this does."""
_OTHER_CONTENT = f"\ue001{STAND_IN[::-1]}"
_OPEN_TAG = re.compile(r"<[^<>\s]*\Z")


class Printed(NamedTuple):
    messages: list[Message]
    tools: Any
    text: str
    added: str
    """The end of `text` that the template did not print; see `Turns.missing_stop`."""
    contents: list[Span] | None
    """Where each message's content is, if `slots.py` can tell."""


class _Frame(NamedTuple):
    """What the template prints around an answer."""

    opening: list[Message]
    """A start of a conversation that it takes."""
    header: str
    """What prompts the answer."""
    lead: str
    """What stands between the header and the content. The model must write that too."""
    ending: str
    """What follows the content, through the token that stops generation."""
    stop: str | None
    """That token."""
    is_open: bool
    """The turn has no stop token of its own: the model stops with the one that opens the next message."""


class Turns:
    def __init__(self, renderer: Renderer, forms: Forms, controls: re.Pattern[str]) -> None:
        self._renderer, self._forms, self._controls = renderer, forms, controls

    def spans(self, printed: Printed, turn: int) -> list[Span]:
        """The spans of one assistant message, in order."""
        message = printed.messages[turn]
        if "tool_calls" not in message:
            return [self._content_span(printed, turn, self._answer)]
        _, after = self._around(printed, turn, self._stand_in(message))
        stop = _place(printed.text, after, self._length(after, self._call_ending(message, printed.tools)), turn)
        spans = [(self._call_start(printed, turn), stop)]
        # Gemma prints a call's results inside its turn, and the turn's content after them.
        if message.get("content") and str(message["content"]).strip() not in printed.text[slice(*spans[0])]:
            with suppress(Unusable):
                later = self._content_span(printed, turn, self._forms.fitted(message | {"content": _CONTENT}))
                spans += [later] if later[0] >= stop else []
        return spans

    def missing_stop(self, messages: list[Message], tools: Any) -> str:
        """The stop token of the last turn, if the template leaves it to a message that would follow."""
        last = messages[-1]
        if last["role"] != "assistant" or not self._frame.is_open:
            return ""
        is_call = "tool_calls" in last
        ending = self._call_ending(last, tools) if is_call else self._frame.ending
        printed = self._tail([*self._frame.opening, self._stand_in(last) if is_call else self._answer], tools)
        return ending[len(printed) :]

    def _content_span(self, printed: Printed, turn: int, stand_in: Message) -> Span:
        text, (before, after) = printed.text, self._around(printed, turn, stand_in)
        stop = _place(text, after, self._length(after, self._frame.ending), turn)
        return self._back_to_header(text, shared_length(text, before)), stop

    def _back_to_header(self, text: str, start: int) -> int:
        header, lead = self._frame.header, self._frame.lead
        place = text.rfind(header, max(start - len(header + lead), 0), start) if header else -1
        return start if place < 0 else place + len(header)

    def _call_start(self, printed: Printed, turn: int) -> int:
        """A call starts where an answer would. An answer cannot stand in for it, as results must follow a call."""
        messages, tools, text, *_ = printed
        answered = self._forms.fitted({"role": "assistant", "content": _OTHER_CONTENT})
        if turn == 0:
            return self._header_length(text, self._renderer.text([answered], tools))
        previous = self._stand_in(messages[turn - 1])
        earlier = next((at for at in reversed(range(turn)) if messages[at]["role"] == "assistant"), None)
        context = messages[:turn] if earlier is None else [*self._frame.opening, *messages[earlier:turn]]
        _, after = self._around(printed, turn - 1, previous)
        between = self._tail([*context[:-1], previous, answered], tools)
        return _place(text, after, self._header_length(after, between), turn)

    def _header_length(self, text: str, answered: str) -> int:
        """How much of `text` comes before the turn, given a text that has an answer in the turn's place."""
        before = answered.partition(_OTHER_CONTENT)[0]
        header = before[: self._back_to_header(before, len(before))]
        if text.startswith(header):
            return len(header)
        # The answer's <think> and the call's <tool_call> start alike.
        return len(_OPEN_TAG.sub("", header[: shared_length(text, header)]))

    def _call_ending(self, message: Message, tools: Any) -> str:
        """What follows the last call's arguments, through the token that stops generation."""
        frame = self._frame
        alone = [*frame.opening, self._stand_in(message)]
        ending = self._tail(alone, tools)
        if frame.is_open:
            result = {"role": "tool", "content": "Hello", "tool_call_id": message["tool_calls"][-1].get("id")}
            with suppress(Unusable):
                return self._through_first(self._tail([*alone, self._forms.fitted(result)], tools), len(ending))
        if frame.stop and frame.stop in ending:
            return ending[: ending.index(frame.stop) + len(frame.stop)]
        return self._through_last(ending)

    @cached_property
    def _frame(self) -> _Frame:
        for messages in OPENINGS:
            with suppress(Unusable):
                return self._frame_after(list(map(self._forms.fitted, messages)))
        raise RecipeError(
            "the chat template refuses a plain conversation, so the assistant's turns cannot be found: "
            "mark them with {% generation %}, or use `train_on: all`"
        )

    def _frame_after(self, opening: list[Message]) -> _Frame:
        render = self._renderer.text
        asked, prompted = render(opening), render(opening, prompting=True)
        before, _, last = render([*opening, self._answer]).partition(_CONTENT)
        lead = before[len(prompted) :] if before.startswith(prompted) else ""
        followed = ""
        with suppress(Unusable):
            followed = self._tail([*opening, self._answer, self._forms.fitted(GREETING)]).partition("Hello")[0]

        is_open = not last.strip() and followed.startswith(last) and bool(self._controls.match(followed.lstrip()))
        if is_open:
            ending = self._through_first(followed)
        elif followed.startswith(last) and self._renderer.variables.get("eos_token") != self._first_control(last):
            ending = self._through_last(last)
        else:  # what else follows the first closes the whole conversation
            ending = self._through_first(last)
        stop = next(reversed(self._controls.findall(ending)), None)
        return _Frame(opening, prompted[shared_length(asked, prompted) :], lead, ending, stop, is_open)

    @cached_property
    def _answer(self) -> Message:
        return self._forms.fitted({"role": "assistant", "content": _CONTENT})

    def _stand_in(self, message: Message) -> Message:
        """The message with a stand-in for the last thing that it says."""
        if "tool_calls" not in message:
            return self._forms.fitted(message | {"content": _CONTENT})
        *others, last = message["tool_calls"]
        return self._forms.fitted(message | {"tool_calls": [*others, with_function(last, arguments={"key": STAND_IN})]})

    def _around(self, printed: Printed, number: int, stand_in: Message) -> tuple[str, str]:
        """The text before and after a stand-in that takes one message's place."""
        if printed.contents:
            start, stop = printed.contents[number]
            return printed.text[:start], printed.text[stop:]
        changed = [*printed.messages[:number], stand_in, *printed.messages[number + 1 :]]
        text = self._renderer.text(changed, printed.tools) + printed.added
        if STAND_IN not in text:
            raise Unusable(f"the chat template does not print message {number + 1}, so it cannot be labelled")
        return text.partition(STAND_IN)[0].removesuffix("\ue000"), _after_stand_in(text)

    def _tail(self, messages: list[Message], tools: Any = None) -> str:
        return _after_stand_in(self._renderer.text(messages, tools))

    def _length(self, after: str, ending: str) -> int:
        """How much of `after` is the turn's ending. Its stop token may be another one, depending on what follows."""
        shared = shared_length(after, ending)
        if shared == len(ending):
            return shared
        control = next((each for each in self._controls.finditer(after) if each.end() > shared), None)
        if control is None or control.start() > shared:
            return shared
        opens_answer = self._frame.header and after.startswith(self._frame.header, control.start())
        return control.start() if opens_answer else control.end()

    def _first_control(self, text: str) -> str | None:
        return found[0] if (found := self._controls.search(text)) else None

    def _through_first(self, text: str, start: int = 0) -> str:
        return text[: found.end()] if (found := self._controls.search(text, start)) else text

    def _through_last(self, text: str) -> str:
        return text[: max((found.end() for found in self._controls.finditer(text)), default=len(text))]


def _after_stand_in(text: str) -> str:
    return text.rpartition(STAND_IN)[2].removeprefix("\ue000")


def _place(text: str, after: str, offset: int, turn: int) -> int:
    """A place in what follows a stand-in, as a place in the real text. The two end alike."""
    if not text.endswith(after[offset:]):
        raise Unusable(
            f"the chat template's later text depends on message {turn + 1}, so that one cannot be labelled: "
            "mark the assistant's turns with {% generation %}"
        )
    return len(text) - len(after) + offset
