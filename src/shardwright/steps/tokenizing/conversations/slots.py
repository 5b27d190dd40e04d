"""Where in a conversation's text each message's content stands, for templates that only fill it in.

Most print the same text around the contents, whatever they say. That text is found once for each order of roles.
"""

import re
from contextlib import suppress
from typing import Any

from shardwright.steps.tokenizing.batches import Unusable
from shardwright.steps.tokenizing.conversations.messages import Message
from shardwright.steps.tokenizing.conversations.rendering import STAND_IN, Renderer

Span = tuple[int, int]

_SLOT = re.compile(f"\ue000{STAND_IN}(\\d+)\ue000")
_REMEMBERED = 256


class Slots:
    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer
        self._surroundings: dict[tuple[str, ...], list[str] | None] = {}

    def contents(self, messages: list[Message], tools: Any, text: str) -> list[Span] | None:
        """None unless the messages are plain, and `text` is just their contents in the usual surroundings."""
        if not all(len(each) == 2 and type(each.get("content")) is str for each in messages):
            return None
        if (key := (repr(tools), *(each["role"] for each in messages))) not in self._surroundings:
            if len(self._surroundings) >= _REMEMBERED:
                self._surroundings.clear()
            self._surroundings[key] = self._around_contents(messages, tools)
        if (surroundings := self._surroundings[key]) is None:
            return None
        parts: list[str] = []
        spans, stop = [], 0
        for before, message in zip(surroundings, messages, strict=False):
            start = stop + len(before)
            stop = start + len(message["content"])
            spans.append((start, stop))
            parts += before, message["content"]
        return spans if "".join(parts) + surroundings[-1] == text else None

    def _around_contents(self, messages: list[Message], tools: Any) -> list[str] | None:
        """None unless the template prints each content once, in order."""
        numbered = [each | {"content": f"\ue000{STAND_IN}{number}\ue000"} for number, each in enumerate(messages)]
        with suppress(Unusable):
            parts = _SLOT.split(self._renderer.text(numbered, tools))
            if list(map(int, parts[1::2])) == list(range(len(messages))):
                return parts[::2]
        return None
