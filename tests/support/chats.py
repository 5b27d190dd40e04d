"""Conversations for tests, and what the `chat` step makes of them, as text."""

from itertools import groupby

from support.steps import prepare, run_step
from support.tokenizing import SMALL

TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}\n{% endif %}"
    "{% for m in messages if m.role in ['system', 'user', 'assistant', 'tool'] %}"
    "<|im_start|>{{ m.role }}:{{ m.content }}{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}<|im_end|>"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
)
WEATHER = {
    "name": "weather",
    "description": "The forecast.",
    "parameters": {
        "type": "object",
        "properties": {
            "city": {"type": "string", "description": "Where."},
            "days": {"type": "integer", "description": "How long.", "minimum": 1},
        },
        "required": ["city"],
    },
}


def talk(*contents, system=None):
    turns = [{"role": ("user", "assistant")[n % 2], "content": content} for n, content in enumerate(contents)]
    return [{"role": "system", "content": system}, *turns] if system else turns


def user(content, **more):
    return {"role": "user", "content": content, **more}


def answer(content, **more):
    return {"role": "assistant", "content": content, **more}


def tool(function):
    return {"type": "function", "function": function}


def call(arguments, number=1, name="weather"):
    return {"id": f"call0000{number}"} | tool({"name": name, "arguments": arguments})


def calling(*calls, **more):
    return {"role": "assistant", "tool_calls": list(calls), **more}


def result(content, number=1):
    return {"role": "tool", "name": "weather", "tool_call_id": f"call0000{number}", "content": content}


def chat_step(**options):
    return {"chat": {"tokenizer": SMALL, "template": TEMPLATE, **options}}


def shown(row, decode):
    """A row as short text: `[user:Hi]` is a message, and what stands between « and » is trained on."""
    if "prompt_ids" in row:
        return tuple(shown({"input_ids": row[f"{name}_ids"]}, decode) for name in ("prompt", "chosen", "rejected"))
    pairs = zip(row["input_ids"], row.get("labels", [-100] * len(row["input_ids"])), strict=True)
    runs = [(kept, decode([token for token, _ in run])) for kept, run in groupby(pairs, lambda each: each[1] != -100)]
    text = "".join(f"«{text}»" if kept else text for kept, text in runs)
    return text.replace("<|im_start|>", "[").replace("<|im_end|>", "]")


def outcome_of(data, **options):
    """The step's outcome, with each row `shown` in `texts` and the messages alone in `warnings`."""
    operation = prepare(chat_step(**options))
    outcome = run_step(operation, data, skip=True)
    outcome.texts = [shown(row, operation.decode) for row in outcome.records]
    outcome.warnings = [message for _, message in outcome.scope.warnings]
    return outcome


def text_of(record, **options):
    """One record, `shown`. It must get no warning."""
    outcome = outcome_of([record if isinstance(record, dict) else {"messages": record}], **options)
    assert (outcome.rejected, outcome.warnings) == ([], [])
    return outcome.texts[0]
