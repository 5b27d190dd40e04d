"""Where a record keeps its conversation: the layouts of OpenAI, ShareGPT, Alpaca and TRL."""

from collections.abc import Iterator, Mapping
from itertools import compress, count
from typing import Any, Literal

from shardwright.core.frozen import frozen
from shardwright.core.records import nesting
from shardwright.core.records.batch import Batch
from shardwright.steps.tokenizing.batches import Unusable
from shardwright.steps.tokenizing.conversations.columns import own_values
from shardwright.steps.tokenizing.conversations.masks import shared_length
from shardwright.steps.tokenizing.conversations.messages import (
    Doubts,
    Message,
    is_empty_answer,
    messages_of,
    parsed,
    tools_of,
    with_integers,
)

Task = Literal["supervised", "preference", "prompt"]

FIELDS = {
    "messages": ("messages", "conversations", "conversation", "input.messages"),
    "chosen": ("chosen", "preferred_output"),
    "rejected": ("rejected", "non_preferred_output"),
    "tools": ("tools", "functions", "input.tools"),
    "kto_tag": ("kto_tag", "label"),
    "images": ("images", "videos", "audios"),
    "context": ("context",),
} | {
    name: (name,)
    for name in ("prompt", "completion", "instruction", "input", "output", "history", "system", "chat_template_kwargs")
}
"""What is read, and the names that the layouts have for it. The first that a record has a value for counts."""

_PASSED_ON = ("tools", "system", "chat_template_kwargs", "kto_tag", "images")
_SOURCES = ("messages", "prompt", "instruction")
_OTHER_SYSTEM = "system_prompt"
"""No layout reads this field, but many datasets have it."""
_ALPACA = "Below is an instruction that describes a task{}. Write a response that appropriately completes the request."
_EMPTY_ANSWER = "an answer is empty, which teaches the model to say nothing: drop such records with a `filter`"


@frozen
class Conversation:
    messages: list[Message]
    prompt_length: int
    """How many of the messages are only there to be answered."""
    tools: Any
    variables: Mapping[str, Any]


@frozen
class PlainText:
    """A prompt and its answer that no template is applied to."""

    prompt: str
    answer: str


class Record:
    """One record's values by their meaning in `FIELDS`. It notes which were taken, so that the step removes them."""

    def __init__(self, found: dict[str, tuple[str, Any]], batch: Batch, position: int) -> None:
        self.found, self._batch, self._position = found, batch, position
        self.taken: list[str] = []
        self.doubts: Doubts = set()

    def take(self, meaning: str, kind: Any = object, wanted: str = "") -> Any:
        if meaning not in self.found:
            return None
        name, value = self.found[meaning]
        if not isinstance(value, kind):
            raise Unusable(f"field {name!r} must be {wanted}, not {type(value).__name__}")
        if meaning not in _PASSED_ON:
            self.taken.append(name)
        return value

    def lacks(self, name: str) -> Unusable:
        names = self._batch.take([self._position]).field_names()
        return Unusable(
            f"field {name!r} is {'null' if name in names else 'missing'}; the record has "
            f"{', '.join(map(repr, names)) or 'no fields'}. If your data has other names for its fields, "
            "tell the step, as in `field: dialog` or `fields: {instruction: question, output: answer}`"
        )


@frozen
class Layouts:
    task: Task
    given: Mapping[str, str | None]
    """The recipe's own names for `FIELDS`. None says not to read one."""
    roles: Mapping[str, str]
    has_template: bool

    def main_fields(self) -> list[str]:
        """Those by which a record's layout is known."""
        return [name for meaning in (*_SOURCES, "chosen") for name in self._names(meaning)]

    def records(self, batch: Batch) -> Iterator[Record]:
        present = set(batch.field_names())
        if _OTHER_SYSTEM in present - set(self.given.values()) and "system" not in self.given:
            for position in compress(count(), batch.column(_OTHER_SYSTEM)):
                batch.warn(position, _unused_system(_OTHER_SYSTEM, fits=True))
        columns = [
            (meaning, name, own_values(batch, name))
            for meaning in FIELDS
            for name in reversed(self._spellings(meaning, present))
            if present & nesting.roots([name])
        ]
        for at in range(len(batch)):
            found = {meaning: (name, column[at]) for meaning, name, column in columns if column[at] is not None}
            yield Record(found, batch, at)

    def _spellings(self, meaning: str, present: set[str]) -> list[str]:
        """The layouts' own names count in any letter case, since spreadsheets have headers such as `Input`."""
        names = self._names(meaning)
        others = set() if meaning in self.given else present.difference(names, self.given.values())
        return [*names, *sorted(name for name in others if name.lower() in names)]

    def _names(self, meaning: str) -> tuple[str, ...]:
        if meaning in self.given:
            return (name,) if (name := self.given[meaning]) else ()
        # A recipe that names the field of one layout does not fall back on another.
        if meaning in _SOURCES and any(map(self.given.get, _SOURCES)):
            return ()
        return tuple(name for name in FIELDS[meaning] if name not in self.given.values())

    def read(self, record: Record) -> list[Conversation] | list[PlainText]:
        """The record's one conversation, or for a preference the chosen one and the rejected one."""
        self._note_unread(record)
        # Preference datasets often have the chosen conversation in `messages`, beside the prompt.
        order = _SOURCES[::-1] if self.task == "preference" else _SOURCES
        source = next((each for each in order if each in record.found), None)
        prompt = self._prompt(record, source)
        if self.task == "preference":
            prompt, answers = self._pair(record, prompt)
        elif prompt is None:
            raise record.lacks(next((name for each in _SOURCES for name in self._names(each)), "messages"))
        elif self.task == "prompt" or source == "messages":
            answers = [""] if isinstance(prompt, str) else [[]]
        else:
            answers = [self._answer(record, "completion" if source == "prompt" else "output")]

        if isinstance(prompt, str) and all(isinstance(each, str) for each in answers):
            if self.task == "supervised" and not all(map(str.strip, answers)):
                record.doubts.add(_EMPTY_ANSWER)
            self._system(record, belongs=source == "instruction", fits=source == "instruction")
            if self.has_template:
                record.doubts.add(
                    "the prompt is text, so no chat template is applied, as in TRL: confirm this with "
                    "`template: false`, or make it the user's message by naming it in `fields` as `instruction`"
                )
            return [PlainText(prompt, answer) for answer in answers]
        if not self.has_template:
            raise Unusable("this is a conversation, and the recipe says `template: false`")
        return [
            self._conversation(record, source, _turns(prompt, "user"), _turns(each, "assistant")) for each in answers
        ]

    def _prompt(self, record: Record, source: str | None) -> Any:
        if source == "messages":
            return list(record.take("messages", list | tuple, "a list of messages"))
        if source != "instruction":
            return record.take("prompt", str | list | tuple, "text or a list of messages")
        instruction, query = (record.take(meaning, str, "text") for meaning in ("instruction", "input"))
        history = record.take("history", list | tuple, "a list of pairs") or []
        if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in history):
            raise Unusable("each entry of the history must be an instruction and its response")
        if not (self.has_template or history):
            return _alpaca_prompt(instruction, query, record.take("system", str, "text"))
        said = [*(text for pair in history for text in pair), "\n".join(filter(None, (instruction, query)))]
        return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(said)]

    def _answer(self, record: Record, meaning: str) -> Any:
        if meaning not in record.found:
            raise record.lacks(self.given.get(meaning) or meaning)
        return record.take(meaning, str | list | tuple | Mapping, "text, a message or a list of messages")

    def _pair(self, record: Record, prompt: Any) -> tuple[Any, list[Any]]:
        answers = [self._answer(record, meaning) for meaning in ("chosen", "rejected")]
        if answers[0] == answers[1]:
            record.doubts.add("the chosen and the rejected answer are the same")
        if prompt is None and all(isinstance(each, str) for each in answers):
            if "prompt" not in self.given:
                record.doubts.add(
                    "there is no prompt, so it is taken to be the text that both answers start with: "
                    "name its field in `fields`, or confirm this with `fields: {prompt: null}`"
                )
            shared = answers[0][: shared_length(*answers)].removesuffix(" ")
        else:
            turns = [_turns(each, "assistant") for each in answers]
            if prompt is not None and messages_of(turns[0][:1], self.roles)[0]["role"] == "assistant":
                return prompt, answers
            # Each is a whole conversation.
            answers, shared = turns, []
            for one, other in zip(turns[0][:-1], turns[1][:-1], strict=False):
                if one != other:
                    break
                shared.append(one)
            if isinstance(prompt, list) and prompt[: len(shared)] != shared[: len(prompt)]:
                raise Unusable("the answers neither start with the assistant's message nor repeat the prompt")
        if not shared:
            raise Unusable("there is no prompt, and the chosen and the rejected answer do not start with one")
        return shared, [each[len(shared) :] for each in answers]

    def _conversation(self, record: Record, source: str | None, prompt: list[Any], answer: list[Any]) -> Conversation:
        messages = messages_of([*prompt, *answer], self.roles)
        first = [*prompt, *answer][0]
        is_sharegpt = isinstance(first, (dict, Mapping)) and first.get("role") is None
        has_system = messages[0]["role"] == "system"
        if not has_system and (system := self._system(record, belongs=is_sharegpt or source == "instruction")):
            messages.insert(0, {"role": "system", "content": system})

        length = len(messages) - len(answer)
        if self.task == "supervised":
            length = length if source == "prompt" else 0
        elif self.task == "prompt" and source == "messages":
            while length and messages[length - 1]["role"] == "assistant":
                length -= 1
        if self.task != "supervised" and (not length or messages[length - 1]["role"] == "assistant"):
            raise Unusable("the prompt must end with a message for the assistant to answer")
        if self.task == "preference" and (not answer or messages[length]["role"] != "assistant"):
            raise Unusable("the chosen and the rejected answer must each start with the assistant's message")

        if self.task == "supervised" and any(map(is_empty_answer, messages[length:])):
            record.doubts.add(_EMPTY_ANSWER)
        if self.task == "supervised" and source == "messages" and messages[-1]["role"] == "user":
            for meaning in record.found.keys() & {"completion", "output"}:
                record.doubts.add(
                    f"the messages end with the user's, and field {record.found[meaning][0]!r} is not in the tokens: "
                    "to make it the answer, name the messages' field as `prompt` and it as `completion` in `fields`; "
                    f"to leave it out say `fields: {{{meaning}: null}}`"
                )

        name, given = record.found.get("tools", ("", None))
        is_older_form = name.lower() == "functions"
        if is_older_form and "tools" not in self.given and not _are_functions(given):
            given = None  # a dataset of code may have a field of this name
        tools = tools_of(given, bare=is_sharegpt or is_older_form)
        if tools or any("tool_calls" in message for message in messages):
            messages, tools = with_integers(messages, tools, record.doubts)
        variables = parsed(record.take("chat_template_kwargs"), "field 'chat_template_kwargs'") or {}
        if not isinstance(variables, dict):
            raise Unusable(f"field 'chat_template_kwargs' must be an object, not {type(variables).__name__}")
        return Conversation(messages[:length] if self.task == "prompt" else messages, length, tools, variables)

    def _system(self, record: Record, belongs: bool, fits: bool = True) -> str | None:
        """Only ShareGPT and Alpaca have this field. In other layouts it may be anything, such as a model's name."""
        name, text = record.found.get("system", ("", ""))
        if not isinstance(text, str) or not text:
            return None
        if fits and (belongs or "system" in self.given):
            return text
        record.doubts.add(_unused_system(name, fits))
        return None

    def _note_unread(self, record: Record) -> None:
        """Fields that change what a conversation means, and that this task has no use for."""
        for meaning, (name, value) in record.found.items():
            if meaning == "images" and isinstance(value, list) and value:
                found = "is not in the tokens, which have at most a placeholder for each file"
            elif meaning == "context" and isinstance(value, str) and value and "instruction" in record.found:
                found = f"is left out of the prompt (`fields: {{input: {name}}}` would add it)"
            elif self.task != "supervised":
                continue
            elif meaning == "kto_tag" and isinstance(value, int | float) and not value:
                found = "is false or 0, which marks a bad answer, and the answer is trained on all the same"
            elif meaning == "chosen" and "rejected" in record.found:
                found = "is read only with `task: preference`"
            else:
                continue
            record.doubts.add(f"field {name!r} {found}; if that is meant, say `fields: {{{meaning}: null}}`")


def _unused_system(name: str, fits: bool) -> str:
    use = f"to make it the system message say `fields: {{system: {name}}}`, and " if fits else ""
    return f"field {name!r} is not in the tokens: {use}to leave it out say `fields: {{system: null}}`"


def _are_functions(given: Any) -> bool:
    """Whether a value is in OpenAI's older form for tools."""
    return isinstance(given, list) and all(isinstance(each, dict) and "parameters" in each for each in given)


def _turns(given: Any, role: str) -> list[Any]:
    if isinstance(given, str):
        return [{"role": role, "content": given}]
    return list(given) if isinstance(given, list | tuple) else [given]


def _alpaca_prompt(instruction: str, query: str | None, system: str | None) -> str:
    """The text that the Alpaca model was trained on, which axolotl uses for this layout."""
    opening = system or _ALPACA.format(", paired with an input that provides further context" if query else "")
    middle = f"### Input:\n{query}\n\n" if query else ""
    return f"{opening}\n\n### Instruction:\n{instruction}\n\n{middle}### Response:\n"
