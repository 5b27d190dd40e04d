"""A conversation as text, with the spans of it to train on."""

import re
from collections.abc import Collection, Hashable, Sequence
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple

from shardwright.steps.tokenizing.batches import Unusable
from shardwright.steps.tokenizing.conversations import templates
from shardwright.steps.tokenizing.conversations.forms import Forms
from shardwright.steps.tokenizing.conversations.losses import Losses
from shardwright.steps.tokenizing.conversations.messages import WEIGHTS, Doubts, Message, is_trained
from shardwright.steps.tokenizing.conversations.rendering import Renderer
from shardwright.steps.tokenizing.conversations.skeletons import outline
from shardwright.steps.tokenizing.conversations.slots import Span, content_spans, surroundings_of
from shardwright.steps.tokenizing.conversations.turns import Printed, Turns

_MOST_SKELETONS = 256


class _Findings(NamedTuple):
    """What holds for all the conversations that have one skeleton."""

    doubts: list[str]
    surroundings: list[str] | None


class _Rendered(NamedTuple):
    pieces: list[str]
    """The text, cut at the edges of its `{% generation %}` blocks."""
    surroundings: list[str] | None


class Printer:
    """A template with all that has been found out about it. It takes messages that `forms` has fitted."""

    def __init__(self, renderer: Renderer, controls: Sequence[str]) -> None:
        self._renderer, self.forms, self._losses = renderer, Forms(renderer), Losses(renderer)
        self._turns = Turns(renderer, self.forms, any_of(controls))
        self._findings: dict[Hashable, _Findings] = {}

    def prompt(self, messages: list[Message], tools: Any, doubts: Doubts) -> str:
        """The text that asks for the assistant's answer."""
        return "".join(self._checked(messages, tools, doubts, prompting=True).pieces)

    def answered(self, messages: list[Message], tools: Any, doubts: Doubts) -> str:
        pieces = self._checked(messages, tools, doubts).pieces
        return "".join(pieces) + self._missing_stop(pieces, messages, tools)

    def labelled(
        self, messages: list[Message], tools: Any, doubts: Doubts, prompt_length: int, train_on: str
    ) -> tuple[str, list[Span]]:
        rendered = self._checked(messages, tools, doubts)
        pieces = rendered.pieces
        turns = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
        doubts.update(_unheeded_weights(messages, trained=train_on == "all"))
        if train_on == "all":
            left_out = [turn for turn in turns if not is_trained(messages[turn])]
            printed = _printed(rendered, messages, tools, "")
            edges = chain(*self._spans(pieces, printed, turns, left_out)) if left_out else ()
            return printed.text, list(pairwise([0, *edges, len(printed.text)]))[::2]
        answers = [turn for turn in turns if turn >= prompt_length]
        if not answers:
            raise Unusable(
                "no message is the assistant's, so there is nothing to train on. If your data has another name for "
                "that role, tell the step, as in `roles: {bot: assistant}`"
            )
        wanted = [turn for turn in (answers[-1:] if train_on == "last" else answers) if is_trained(messages[turn])]
        if not wanted:
            raise Unusable("each turn to train on has the weight 0")
        printed = _printed(rendered, messages, tools, self._missing_stop(pieces, messages, tools))
        return printed.text, self._spans(pieces, printed, turns, wanted)

    def _checked(self, messages: list[Message], tools: Any, doubts: Doubts, prompting: bool = False) -> _Rendered:
        pieces = self._renderer.marked(messages, tools, prompting).split(templates.MARK)
        key = (repr(tools), prompting, *map(outline, messages))
        if (found := self._findings.get(key)) is None:
            if len(self._findings) >= _MOST_SKELETONS:
                self._findings.clear()
            losses = self._losses.check(messages, tools, prompting)
            found = self._findings[key] = _Findings(losses, surroundings_of(self._renderer, messages, tools))
        doubts.update(found.doubts)
        return _Rendered(pieces, found.surroundings)

    def _missing_stop(self, pieces: list[str], messages: list[Message], tools: Any) -> str:
        return "" if len(pieces) > 1 else self._turns.missing_stop(messages, tools)

    def _spans(self, pieces: list[str], printed: Printed, turns: list[int], wanted: list[int]) -> list[Span]:
        """The spans of some of the assistant's turns. The template's own marks decide, if it has any."""
        if len(pieces) == 1:
            return [span for turn in wanted for span in self._turns.spans(printed, turn)]
        marked = list(pairwise(accumulate(map(len, pieces))))[::2]
        if wanted == turns:
            return marked
        # A block belongs to the first turn that has not ended when it starts.
        stops = {turn: self._turns.spans(printed, turn)[-1][1] for turn in turns[:-1]}
        return [span for span in marked if next((each for each in stops if stops[each] > span[0]), turns[-1]) in wanted]


def _printed(rendered: _Rendered, messages: list[Message], tools: Any, added: str) -> Printed:
    text = "".join(rendered.pieces)
    contents = content_spans(rendered.surroundings, messages, text) if rendered.surroundings else None
    return Printed(messages, tools, text + added, added, contents)


def _unheeded_weights(messages: list[Message], trained: bool) -> list[str]:
    return [
        f"a message of the {message['role']} has a `{key}`, which only the assistant's messages can heed"
        for message in messages
        if len(message) > 2 and message["role"] != "assistant"
        for key in WEIGHTS
        if message.get(key, trained) != trained
    ]


def any_of(names: Collection[str]) -> re.Pattern[str]:
    """A pattern for the longest of these, which matches nothing if there are none."""
    return re.compile("|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)")
