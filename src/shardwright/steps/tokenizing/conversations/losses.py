"""Whether all of a conversation reaches its text. Templates pass over what they do not know, without a word.

Looking for the messages' own words would not do: templates trim and escape them, and a short one is found by
chance. So the check renders the conversation's skeleton.
"""

import re
from collections.abc import Iterator
from typing import Any

from shardwright.steps.tokenizing.batches import Unusable
from shardwright.steps.tokenizing.conversations.messages import THOUGHTS, WEIGHTS, Message, function_of
from shardwright.steps.tokenizing.conversations.rendering import Renderer
from shardwright.steps.tokenizing.conversations.skeletons import REASONING, Skeleton

_ROLES = ("system", "developer", "user", "assistant", "tool")
_KEYS = {"role", "content", "tool_calls", "tool_call_id", *THOUGHTS, *WEIGHTS}


class Losses:
    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer
        self._words = set(re.findall(r"\w+", renderer.source))

    def check(self, messages: list[Message], tools: Any, prompting: bool) -> list[str]:
        """Raises if a message, or a part of one, is lost. Returns warnings about lesser losses."""
        return [*self._unknown(messages), *self._lost(Skeleton(messages), tools, prompting)]

    def _unknown(self, messages: list[Message]) -> Iterator[str]:
        for message in messages:
            role = message["role"]
            if role not in _ROLES and role not in self._words:
                yield f"the chat template does not know the role {role!r}: say in `roles` which role it stands for"
            for key in sorted(message.keys() - _KEYS - self._words, key=str):
                if (role, key) != ("tool", "name"):
                    yield f"a message has the key {key!r}, which neither this step nor the chat template reads"

    def _lost(self, skeleton: Skeleton, tools: Any, prompting: bool) -> Iterator[str]:
        if "messages" not in self._words:  # no record is to blame
            yield "the chat template prints no message at all"
            return
        messages = skeleton.messages
        try:
            text = self._text(messages, tools, prompting)
        except Unusable:
            yield "the chat template depends on the messages' words, so it cannot be checked for printing them all"
            return
        for number, kind, stand_in in skeleton.texts:
            role = messages[number]["role"]
            # What is printed while the turn is the newest, the template has dropped on purpose.
            if stand_in in text or (
                role == "assistant" and self._was_reasoning(skeleton, number, kind, stand_in, tools)
            ):
                continue
            if kind != REASONING:
                raise _loss(kind, number, role)
            yield "the chat template does not print the assistant's reasoning, even in the newest turn"
        for number, place in skeleton.media:
            parts = [part for at, part in enumerate(messages[number]["content"]) if at != place]
            without = [*messages[:number], messages[number] | {"content": parts}, *messages[number + 1 :]]
            if self._text(without, tools, prompting) == text:
                raise _loss(f"part {place + 1}", number, messages[number]["role"])
        if not all(str(function_of(tool).get("name", "")).lower() in text for tool in tools or ()):
            yield "the chat template does not print the record's tools; if that is meant, say `fields: {tools: null}`"

    def _text(self, messages: list[Message], tools: Any, prompting: bool = False) -> str:
        """In lower case, as stand-ins are: a template may change the case of what it prints."""
        return self._renderer.text(messages, tools, prompting).lower()

    def _was_reasoning(self, skeleton: Skeleton, number: int, kind: str, stand_in: str, tools: Any) -> bool:
        """Some templates take the words that go with a call for reasoning too."""
        may_be = kind == REASONING or (kind == "content" and "tool_calls" in skeleton.messages[number])
        return may_be and stand_in in self._text(skeleton.messages[: number + 1], tools)


def _loss(kind: str, number: int, role: str) -> Unusable:
    advice = "" if role in ("user", "assistant") else ", or rename the role with `roles`"
    return Unusable(
        f"the chat template does not print the {kind} of message {number + 1} (role {role!r}): "
        f"give a `template` that does{advice}"
    )
