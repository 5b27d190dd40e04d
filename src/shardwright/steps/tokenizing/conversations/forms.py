"""Messages in the form that one template prints rightly.

Content may be text or a list of parts, and a call's arguments an object or JSON text. Given the form that it does
not expect, a template may fail, print nothing, or print Python's or JSON's spelling of the value.
"""

import json
import re
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from shardwright.steps.tokenizing.batches import Unusable
from shardwright.steps.tokenizing.conversations.messages import Message, function_of, parsed, with_function
from shardwright.steps.tokenizing.conversations.rendering import GREETING, OPENINGS, STAND_IN, Renderer

_CALL_ID = "a1b2c3d4e"  # Mistral's templates insist on nine letters and digits
_PRINTED_PART = re.compile(rf"""text\\?['"]: ?\\?['"]{STAND_IN}""")


class _Calls(NamedTuple):
    takes_objects: bool
    takes_text: bool
    no_content: Message
    """How a message that only calls says that it has no content."""


class Forms:
    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer
        self._contents: dict[tuple[str, bool], bool] = {}

    def fitted(self, message: Message) -> Message:
        """A message that the template takes as it is stays as it is."""
        role, content = message["role"], message.get("content")
        if "tool_calls" in message:
            message = message | {"tool_calls": list(map(self._fitted_call, message["tool_calls"]))}
            if content is None:
                return message | self._calls.no_content
        in_parts = isinstance(content, list)
        if self._prints(role, in_parts) or not self._prints(role, not in_parts):
            return message
        if not isinstance(content, list):
            return message | {"content": _parts(content)}
        if all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            return message | {"content": "".join(part["text"] for part in content)}
        if role == "tool":  # a result that is a list of its own
            return message
        raise Unusable(f"a message of the {role} has a part that is not text, and the chat template takes only text")

    def _fitted_call(self, call: Any) -> Any:
        arguments = function_of(call).get("arguments")
        if isinstance(arguments, str) and self._calls.takes_text:
            return call
        arguments = parsed(arguments, "the text of a tool call's arguments")
        if not isinstance(arguments, dict | None):
            raise Unusable(f"a tool call's arguments must be an object, not {type(arguments).__name__}")
        if self._calls.takes_text and not self._calls.takes_objects:
            return with_function(call, arguments=_as_text(arguments or {}))
        return with_function(call, arguments=arguments or {})

    def _prints(self, role: str, in_parts: bool) -> bool:
        if (role, in_parts) not in self._contents:
            self._contents[role, in_parts] = self._tried_content(role, in_parts)
        return self._contents[role, in_parts]

    def _tried_content(self, role: str, in_parts: bool) -> bool:
        message: Message = {"role": role, "content": STAND_IN}
        if role in ("system", "developer"):
            conversations = [[message, GREETING]]
        elif role == "user":
            conversations = [[*opening[:-1], message] for opening in OPENINGS]
        elif role == "tool":
            call = self.fitted(_calling({}))
            conversations = [[*opening, call, message | {"tool_call_id": _CALL_ID}] for opening in OPENINGS]
        else:
            conversations = [[*opening, message] for opening in OPENINGS]
        if in_parts:
            conversations = [
                [each | {"content": _parts(each["content"])} if each.get("content") else each for each in messages]
                for messages in conversations
            ]
        text = self._printed(conversations)
        return bool(text) and not _PRINTED_PART.search(text)

    @cached_property
    def _calls(self) -> _Calls:
        arguments = {"key": STAND_IN}
        no_content: Message
        for no_content in ({}, {"content": None}, {"content": ""}):
            of_object, of_text = (
                self._printed([[*map(self.fitted, opening), _calling(form) | no_content] for opening in OPENINGS])
                for form in (arguments, _as_text(arguments))
            )
            # A template with a syntax of its own for arguments may print text too, but not in that syntax.
            alike = not of_object or re.sub("['\" ]", "", of_object) == re.sub("['\" ]", "", of_text)
            if (takes_text := _as_text(arguments) in of_text and alike) or of_object:
                return _Calls(bool(of_object), takes_text, no_content)
        return _Calls(True, True, {})

    def _printed(self, conversations: list[list[Message]]) -> str:
        """The text of the first that the template takes, if the stand-in is in it."""
        for messages in conversations:
            with suppress(Unusable):
                return text if STAND_IN in (text := self._renderer.text(messages)) else ""
        return ""


def _calling(arguments: Any) -> Message:
    call = {"id": _CALL_ID, "type": "function", "function": {"name": "greet", "arguments": arguments}}
    return {"role": "assistant", "tool_calls": [call]}


def _parts(text: Any) -> list[Any]:
    return [{"type": "text", "text": text}]


def _as_text(arguments: Any) -> str:
    try:
        return json.dumps(arguments, ensure_ascii=False)
    except TypeError as error:
        raise Unusable(f"a tool call's arguments are not JSON: {error}") from None
