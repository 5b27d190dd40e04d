"""Whether all of a conversation reaches its text. Templates pass over what they do not know, without a word.

Looking for the messages' own words would not do: templates trim and escape them, and a short one is found by
chance. So the check renders a skeleton, which has a numbered stand-in in place of each text.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from shardwright.steps.tokenizing.batches import Unusable
from shardwright.steps.tokenizing.conversations.messages import THOUGHTS, WEIGHTS, Message, function_of, with_function
from shardwright.steps.tokenizing.conversations.rendering import STAND_IN, Renderer

_ROLES = ("system", "developer", "user", "assistant", "tool")
_KEYS = {"role", "content", "tool_calls", "tool_call_id", *THOUGHTS, *WEIGHTS}
_THINK_TAG = re.compile(r"(</?think>)")
_REASONING = "reasoning"
_REMEMBERED = 256


class _Text(NamedTuple):
    message: int
    kind: str
    stand_in: str


class Losses:
    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer
        self._words = set(re.findall(r"\w+", renderer.source))
        self._verdicts: dict[Any, list[str]] = {}

    def check(self, messages: list[Message], tools: Any, prompting: bool) -> list[str]:
        """Raises if a message, or a part of one, is lost. Returns warnings about lesser losses."""
        # Most conversations have the skeleton of an earlier one.
        skeleton = _Skeleton(messages)
        key = repr((skeleton.messages, tools, prompting))
        if (doubts := self._verdicts.get(key)) is None:
            if len(self._verdicts) >= _REMEMBERED:
                self._verdicts.clear()
            doubts = self._verdicts[key] = [*self._unknown(messages), *self._lost(skeleton, tools, prompting)]
        return doubts

    def _unknown(self, messages: list[Message]) -> Iterator[str]:
        for message in messages:
            role = message["role"]
            if role not in _ROLES and role not in self._words:
                yield f"the chat template does not know the role {role!r}: say in `roles` which role it stands for"
            for key in sorted(message.keys() - _KEYS - self._words, key=str):
                if (role, key) != ("tool", "name"):
                    yield f"a message has the key {key!r}, which neither this step nor the chat template reads"

    def _lost(self, skeleton: "_Skeleton", tools: Any, prompting: bool) -> Iterator[str]:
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
            if kind != _REASONING:
                raise _loss(kind, number, role)
            yield "the chat template does not print the assistant's reasoning, even in the newest turn"
        for number, place in skeleton.media:
            parts = [part for at, part in enumerate(messages[number]["content"]) if at != place]
            without = [*messages[:number], messages[number] | {"content": parts}, *messages[number + 1 :]]
            if self._text(without, tools, prompting) == text:
                raise _loss(f"part {place}", number, messages[number]["role"])
        if not all(str(function_of(tool).get("name", "")).lower() in text for tool in tools or ()):
            yield "the chat template does not print the record's tools; if that is meant, say `fields: {tools: null}`"

    def _text(self, messages: list[Message], tools: Any, prompting: bool = False) -> str:
        """In lower case, as stand-ins are: a template may change the case of what it prints."""
        return self._renderer.text(messages, tools, prompting).lower()

    def _was_reasoning(self, skeleton: "_Skeleton", number: int, kind: str, stand_in: str, tools: Any) -> bool:
        """Some templates take the words that go with a call for reasoning too."""
        may_be = kind == _REASONING or (kind == "content" and "tool_calls" in skeleton.messages[number])
        return may_be and stand_in in self._text(skeleton.messages[: number + 1], tools)


def _loss(kind: str, number: int, role: str) -> Unusable:
    advice = "" if role in ("user", "assistant") else ", or rename the role with `roles`"
    return Unusable(
        f"the chat template does not print the {kind} of message {number} (role {role!r}): "
        f"give a `template` that does{advice}"
    )


class _Skeleton:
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
            bare |= dict.fromkeys([key for key in THOUGHTS if key in message], self._stand_in(_REASONING))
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
                pieces[place] = self._stand_in(_REASONING if place in thinking else "content")
        return "".join(pieces)

    def _part(self, part: Any, place: int, role: str) -> Any:
        if isinstance(part, dict) and isinstance(part.get("text"), str):
            return part | {"text": self._text(part["text"], role)}
        if isinstance(part, dict) and isinstance(part.get("thinking"), str):
            return part | {"thinking": self._stand_in(_REASONING)}
        self.media.append((len(self.messages), place))
        return {key: value if key == "type" else "" for key, value in part.items()} if isinstance(part, dict) else part

    def _call(self, call: Any) -> Any:
        arguments, name = function_of(call)["arguments"], self._stand_in("tool call")
        kind = "tool call's arguments"
        if isinstance(arguments, str):
            return with_function(call, name=name, arguments=arguments and self._stand_in(kind))
        bare = {key: None if value is None else self._stand_in(kind) for key, value in arguments.items()}
        return with_function(call, name=name, arguments=bare)
