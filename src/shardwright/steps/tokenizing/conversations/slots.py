"""Where in a conversation's text each message's content stands, for templates that only fill it in.

Most print the same text around the contents, whatever they say.
"""

import re
from contextlib import suppress
from typing import Any

from shardwright.steps.tokenizing.batches import Unusable
from shardwright.steps.tokenizing.conversations.messages import Message
from shardwright.steps.tokenizing.conversations.rendering import STAND_IN, Renderer

Span = tuple[int, int]

_SLOT = re.compile(f"\ue000{STAND_IN}(\\d+)\ue000")


def surroundings_of(renderer: Renderer, messages: list[Message], tools: Any) -> list[str] | None:
    """The text around the contents. None unless the messages are plain, and each is printed once, in order."""
    if not all(len(each) == 2 and type(each.get("content")) is str for each in messages):
        return None
    numbered = [each | {"content": f"\ue000{STAND_IN}{number}\ue000"} for number, each in enumerate(messages)]
    with suppress(Unusable):
        parts = _SLOT.split(renderer.text(numbered, tools))
        if list(map(int, parts[1::2])) == list(range(len(messages))):
            return parts[::2]
    return None


def content_spans(surroundings: list[str], messages: list[Message], text: str) -> list[Span] | None:
    """None unless `text` is just the messages' contents in these surroundings."""
    parts: list[str] = []
    spans, stop = [], 0
    for before, message in zip(surroundings, messages, strict=False):
        start = stop + len(before)
        stop = start + len(message["content"])
        spans.append((start, stop))
        parts += before, message["content"]
    parts.append(surroundings[-1])
    return spans if "".join(parts) == text else None
