"""A conversation with a numbered stand-in in place of each text.

Many conversations have the same skeleton, so what a template does with it needs finding out only once.
"""

import re
from collections.abc import Hashable
from typing import Any, NamedTuple

from shardwright.steps.tokenizing.conversations.messages import THOUGHTS, Message, function_of, with_function
from shardwright.steps.tokenizing.conversations.rendering import STAND_IN

REASONING = "reasoning"
_THINK_TAG = re.compile(r"(</?think>)")


class _Text(NamedTuple):
    message: int
    kind: str
    stand_in: str


def outline(message: Message) -> Hashable:
    """Equal for messages that have the same skeleton. For a role and one text, that is the role."""
    content = message.get("content")
    if len(message) == 2 and type(content) is str and content and not content.isspace() and "</think>" not in content:
        return message["role"]
    return (repr(Skeleton([message]).messages),)  # in a tuple, so that no role equals it


class Skeleton:
    def __init__(self, messages: list[Message]) -> None:
        self.texts: list[_Text] = []
        self.media: list[tuple[int, int]] = []
        """The parts that hold no text, each by its message and its place there."""
        self.messages: list[Message] = []
        for message in messages:
            self.messages.append(self._message(message))

    def _stand_in(self, kind: str) -> str:
        stand_in = f"{STAND_IN}{len(self.texts)}x"
        self.texts.append(_Text(len(self.messages), kind, stand_in))
        return stand_in

    def _message(self, message: Message) -> Message:
        bare, content = dict(message), message.get("content")
        if isinstance(content, str):
            bare["content"] = self._text(content, message["role"])
        elif content:
            bare["content"] = [self._part(part, place, message["role"]) for place, part in enumerate(content)]
        if message.get("reasoning_content"):
            bare |= dict.fromkeys([key for key in THOUGHTS if key in message], self._stand_in(REASONING))
        if "tool_calls" in message:
            bare["tool_calls"] = list(map(self._call, message["tool_calls"]))
        return bare

    def _text(self, text: str, role: str) -> str:
        if role != "assistant" or "</think>" not in text:
            return self._stand_in("content") if text and not text.isspace() else ""
        # Templates cut the content at these tags, so the skeleton keeps them.
        pieces = _THINK_TAG.split(text)
        thinking = range(pieces.index("</think>"))
        for place in range(0, len(pieces), 2):
            if pieces[place].strip():
                pieces[place] = self._stand_in(REASONING if place in thinking else "content")
        return "".join(pieces)

    def _part(self, part: Any, place: int, role: str) -> Any:
        if isinstance(part, dict) and isinstance(part.get("text"), str):
            return part | {"text": self._text(part["text"], role)}
        if isinstance(part, dict) and isinstance(part.get("thinking"), str):
            return part | {"thinking": self._stand_in(REASONING)}
        self.media.append((len(self.messages), place))
        return {key: value if key == "type" else "" for key, value in part.items()} if isinstance(part, dict) else part

    def _call(self, call: Any) -> Any:
        arguments, name = function_of(call)["arguments"], self._stand_in("tool call")
        kind = "tool call's arguments"
        if isinstance(arguments, str):
            return with_function(call, name=name, arguments=arguments and self._stand_in(kind))
        bare = {key: None if value is None else self._stand_in(kind) for key, value in arguments.items()}
        return with_function(call, name=name, arguments=bare)
