"""Messages and tools in the one spelling that chat templates read, from OpenAI's and ShareGPT's."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from shardwright.steps.tokenizing.batches import Unusable
from shardwright.steps.tokenizing.conversations.columns import WholeFloat

Message = dict[str, Any]
Doubts = set[str]
"""The warnings about one record."""

THOUGHTS = ("reasoning_content", "thinking", "reasoning")
WEIGHTS = ("weight", "train", "training")
"""Whether a turn is trained on, as OpenAI and axolotl say it."""

# A union that is written in a call of `isinstance` is made anew for each message.
_MAPPINGS, _LISTS, _CONTENTS = (dict, Mapping), (list, tuple), (str, list)
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}
_RESULT_ROLES = ("tool", "function", "observation")
_THOUGHT_AND_CALL = re.compile(r"(\s*<think>.*</think>\s*)?(.*)", re.DOTALL)


def messages_of(turns: Sequence[Any], roles: Mapping[str, str]) -> list[Message]:
    """One message for each turn. `roles` has the recipe's own names for roles."""
    if not turns:
        raise Unusable("the conversation is empty")
    messages: list[Message] = []
    awaits_results = False
    for number, turn in enumerate(turns):
        message = _message(turn, roles, f"message {number + 1}")
        if awaits_results and message["role"] in _RESULT_ROLES:
            message["role"] = "tool"
        else:
            awaits_results = "tool_calls" in message
        messages.append(message)
    return messages


def _message(turn: Any, roles: Mapping[str, str], what: str) -> Message:
    if isinstance(turn, str) and turn.startswith("{"):
        turn = parsed(turn, what)
    if not isinstance(turn, _MAPPINGS):
        raise Unusable(f"{what} must be a mapping, not {type(turn).__name__}")
    # Templates test whether a key is there.
    message = {key: value for key, value in turn.items() if value is not None}
    if "role" not in message and isinstance(speaker := message.pop("from", None), str):
        speaker = roles.get(speaker, speaker)
        message["role"] = _SHAREGPT_ROLES.get(speaker, speaker)
    elif isinstance(message.get("role"), str):
        message["role"] = roles.get(message["role"], message["role"])
    if "content" not in message and "value" in message:
        message["content"] = message.pop("value")
    if len(message) > 2 or "content" not in message or message.get("role") == "function_call":
        message = _with_extras(message, what)
    has_content = isinstance(message.get("content"), _CONTENTS) or (
        "tool_calls" in message and "content" not in message
    )
    if not isinstance(message.get("role"), str) or not has_content:
        keys = ", ".join(repr(key) for key, value in turn.items() if value is not None) or "nothing"
        raise Unusable(f"{what} needs text in role and content, or in from and value; it has {keys}")
    return message


def _with_extras(message: Message, what: str) -> Message:
    """Reasoning under each name that templates use, and calls as `tool_calls`."""
    if thought := next((message[key] for key in THOUGHTS if key in message), None):
        message = {"thinking": thought} | message | {"reasoning_content": thought}
    for key in WEIGHTS:
        if message.get(key, 1) not in (0, 1):
            raise Unusable(f"{what} has the {key} {message[key]!r}, and a label can only say 0 or 1")
    if message.get("train_detail") or message.get("training_detail"):
        raise Unusable(f"{what} has a `train_detail`, and only whole turns can be masked")

    functions = message.pop("function_call", None)
    if message.get("role") == "function_call" and isinstance(message.get("content"), str):
        thought, functions = _THOUGHT_AND_CALL.findall(message.pop("content"))[0]
        message |= {"role": "assistant"} | ({"content": thought} if thought else {})
    calls = _listed(message.get("tool_calls"), f"the tool calls of {what}")
    calls += map(_wrapped, _listed(functions, f"the function call of {what}"))
    if not all(isinstance(function_of(call).get("name"), str) for call in calls):
        raise Unusable(f"{what} has a tool call without a name")
    if calls:
        return message | {"tool_calls": calls}
    return {key: value for key, value in message.items() if key != "tool_calls"}


def tools_of(given: Any, bare: bool) -> list[Any] | None:
    """With `bare`, the layout lists the functions themselves, where templates expect each inside a tool."""
    tools = _listed(given, "field 'tools'")
    return [_wrapped(tool) if bare and "function" not in tool and "name" in tool else tool for tool in tools] or None


def _listed(given: Any, what: str) -> list[Any]:
    """Calls and tools differ too much for one table's schema, so datasets often hold them as JSON text."""
    given = parsed(given, what)
    members = [parsed(each, what) for each in given] if isinstance(given, _LISTS) else [given] if given else []
    if not all(isinstance(each, Mapping) for each in members):
        raise Unusable(f"{what} must be a list of objects")
    return members


def parsed(given: Any, what: str) -> Any:
    """What JSON text holds, None for empty text, and any other value as it is."""
    if not isinstance(given, str):
        return given
    try:
        return json.loads(given) if given.strip() else None
    except (ValueError, RecursionError) as error:
        raise Unusable(f"{what} is not valid JSON: {error}") from None


def _wrapped(function: Mapping[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": function}


def function_of(call: Mapping[str, Any]) -> Mapping[str, Any]:
    """The part of a call or a tool that has its name."""
    inner = call.get("function")
    return inner if isinstance(inner, Mapping) else call


def with_function(call: Mapping[str, Any], **changes: Any) -> dict[str, Any]:
    function = function_of(call)
    return {**call, **changes} if function is call else {**call, "function": {**function, **changes}}


def is_trained(message: Message) -> bool:
    return all(message.get(key, 1) for key in WEIGHTS)


def is_empty_answer(message: Message) -> bool:
    """Whether the model would learn to end this turn without a word, a thought or a call."""
    if message["role"] != "assistant" or "tool_calls" in message or "reasoning_content" in message:
        return False
    content = message["content"]
    return not (content.strip() if isinstance(content, str) else content) and is_trained(message)


def with_integers(messages: list[Message], tools: Any, doubts: Doubts) -> tuple[list[Message], Any]:
    """Where a table has made 2.0 of 2, the tool's schema tells."""

    def restored(value: Any, schema: Any) -> Any:
        schema = schema if isinstance(schema, Mapping) else {}
        if isinstance(value, WholeFloat):
            if schema.get("type") == "integer":
                return int(value)
            doubts.add(
                "a tool's number such as 2.0 comes from a column of floats, and may have been 2: "
                "store the arguments and the tools as JSON text"
            )
        if isinstance(value, list):
            return [restored(each, schema.get("items", schema)) for each in value]
        if isinstance(value, Mapping):
            members = found if isinstance(found := schema.get("properties"), Mapping) else {}
            # A schema is also the schema of its own `minimum`, `default` and `enum`.
            return {key: restored(each, members.get(key, value)) for key, each in value.items()}
        return value

    def call_with_integers(call: Any) -> Any:
        name = function_of(call)["name"]
        declared = next((each for each in map(function_of, tools or ()) if each.get("name") == name), {})
        function = {"properties": {"arguments": declared.get("parameters")}}
        return restored(call, function if function_of(call) is call else {"properties": {"function": function}})

    calls = (each.get("tool_calls") for each in messages)
    messages = [
        message | {"tool_calls": list(map(call_with_integers, own))} if own else message
        for message, own in zip(messages, calls, strict=True)
    ]
    return messages, restored(tools, None)


def texts_in(values: Iterable[Any]) -> list[str]:
    texts: list[str] = []
    _add_texts(values, texts)
    return texts


def _add_texts(values: Iterable[Any], texts: list[str]) -> None:
    side_by_side = ""  # as templates print the parts of a message
    for value in values:
        if isinstance(value, _MAPPINGS):
            for key, member in value.items():
                texts.append(str(key))
                if type(member) is str:
                    texts.append(member)
                else:
                    _add_texts([member], texts)
            side_by_side += str(value.get("text", ""))
        elif isinstance(value, _LISTS):
            _add_texts(value, texts)
        elif isinstance(value, str):
            texts.append(value)
    texts.append(side_by_side)
