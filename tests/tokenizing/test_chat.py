import json
import shutil

import pyarrow as pa
import pytest

from shardwright.core.errors import RecipeError
from shardwright.steps.tokenizing.conversations.rendering import Renderer
from support.chats import talk
from support.needs import need
from support.steps import make_step, prepare, run_step
from support.tokenizing import GPT2, SMALL, SMOL, T5, hub_file, on_old_line, transformers_chats

# What stands between « and » is the assistant's. The reference gets them as generation marks.
TEMPLATES = {
    "chatml": (
        "{% for m in messages %}<|im_start|>{{ m.role + '\\n' }}"
        "{% if m.role == 'assistant' %}«{{ m.content }}<|im_end|>»"
        "{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
    ),
    "instructions": (
        "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %}«{{ m.content | trim + eos_token }}»"
        "{% else %}[INST] {{ m.content | trim }} [/INST] {% endif %}{% endfor %}"
    ),
    "plain text": (
        "{% for m in messages %}{{ m.role }}:{% if m.role == 'assistant' %}«{{ ' ' + m.content + '\\n\\n' }}»"
        "{% else %}{{ ' ' + m.content + '\\n\\n' }}{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    ),
    "blank lines": (
        "{% for m in messages %}{{ '### ' + m.role + '\\n\\n' }}"
        "{% if m.role == 'assistant' %}«{{ m.content + eos_token }}»{% else %}{{ m.content }}{% endif %}{% endfor %}"
    ),
    "closing mark": (
        "{% for m in messages %}<{{ m.role }}>{% if m.role == 'assistant' %}«{{ m.content + eos_token }}»"
        "{% else %}{{ m.content }}{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<assistant>{% else %}{{ bos_token }}{% endif %}"
    ),
    "thinks in the last turn only": (
        "{% if tools %}{{ tools | tojson }}{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role + '\\n' }}{% if m.role == 'assistant' %}«"
        "{% if loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
        "{% for call in m.tool_calls %}<call>{{ call | tojson }}</call>{% endfor %}<|im_end|>»"
        "{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
    ),
}


def marked(template):
    return template.replace("«", "{% generation %}").replace("»", "{% endgeneration %}")


def unmarked(template):
    return template.replace("«", "").replace("»", "")


CHATS = [
    talk("Hello", "Hello"),
    talk("2+2?", "4", "Sure?", "Yes, 4.", "4", "4", system="Be brief."),
    talk("Say assistant: hi", "\n\n  assistant: hi  \n", "茶?", "茶 😀", "And then?"),
    talk("Nothing, please", "", "More", "ing"),
]
TOOLS = [{"type": "function", "function": {"name": "météo", "parameters": {"b": 1, "a": "<"}}}]
WITH_TOOLS = [
    {"role": "user", "content": "Rain?"},
    {"role": "assistant", "tool_calls": [{"name": "météo", "arguments": {"town": "Oslo"}}]},
    {"role": "tool", "content": "yes"},
    {"role": "assistant", "content": "Yes.", "reasoning": "It said so."},
]


def chat(tokenizer=SMALL, template=unmarked(TEMPLATES["chatml"]), **options):  # noqa: B008
    return {"chat": {"tokenizer": tokenizer, "template": template, **options}}


def trained_text(step, messages):
    operation = prepare(step)
    (record,) = run_step(operation, [{"messages": messages}]).records
    return operation.decode([label for label in record["labels"] if label != -100])


def expected_record(ids, mask):
    return {"input_ids": ids, "labels": [token if kept else -100 for token, kept in zip(ids, mask, strict=True)]}


@pytest.mark.slow
def test_ids_and_masks_equal_transformers_with_and_without_generation_marks():
    thinking = marked(TEMPLATES["thinks in the last turn only"])
    need("hub")
    groups = [(SMOL, marked(template)) for template in TEMPLATES.values()]
    groups += [(GPT2, marked(TEMPLATES[name])) for name in ("instructions", "plain text", "blank lines")]
    groups += [(T5, marked(TEMPLATES["closing mark"])), (SMOL, None)]
    marks = {GPT2: dict.fromkeys(["bos_token", "eos_token"], "<|endoftext|>"), T5: {"eos_token": "</s>"}, SMOL: {}}
    cases = [(model, template, messages, marks[model]) for model, template in groups for messages in CHATS]
    expected = iter(on_old_line(transformers_chats, [*cases, (SMOL, thinking, WITH_TOOLS, {"tools": TOOLS})]))

    hub_file(SMOL, "tokenizer_config.json")

    def ours(model, template, records):
        return run_step(chat(hub_file(model), template, variables=marks[model]), records).records

    def without_marks(template):
        return template.replace("{% generation %}", "").replace("{% endgeneration %}", "")

    records = [{"messages": messages} for messages in CHATS]
    for model, template in groups[:-1]:
        wanted = [expected_record(*next(expected)) for _ in CHATS]
        assert ours(model, template, records) == wanted, (model, template)
        assert ours(model, without_marks(template), records) == wanted, (model, template)
    assert [record["input_ids"] for record in ours(SMOL, None, records)] == [next(expected)[0] for _ in CHATS]

    wanted = expected_record(*next(expected))
    for tools in (TOOLS, json.dumps(TOOLS)):
        (record,) = ours(SMOL, without_marks(thinking), [{"messages": WITH_TOOLS, "tools": tools}])
        assert {name: record[name] for name in wanted} == wanted


@pytest.mark.slow
def test_a_hub_tokenizers_own_template_masks_its_default_system_message():
    need("hub")
    assert trained_text(chat(SMOL, None), talk("Hi", "Hello", "Bye", "Goodbye")) == "Hello<|im_end|>Goodbye<|im_end|>"


@pytest.mark.parametrize("spelling", [marked, unmarked])
@pytest.mark.parametrize(
    ("train_on", "expected"),
    [
        ("assistant", "b<|im_end|>d<|im_end|>"),
        ("last", "d<|im_end|>"),
        ("all", "".join(f"<|im_start|>{m['role']}\n{m['content']}<|im_end|>\n" for m in talk(*"abcde"))),
    ],
)
def test_train_on(train_on, expected, spelling):
    assert trained_text(chat(template=spelling(TEMPLATES["chatml"]), train_on=train_on), talk(*"abcde")) == expected


def test_both_spellings_and_both_forms_of_batch_agree():
    shared = [{"from": "system", "value": "s"}, {"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]
    usual = [dict.fromkeys(["from", "value"]) | message for message in talk("a", "b", system="s")]
    records = [{"id": 1, "turns": usual}, {"id": 1, "turns": shared}]
    table = run_step(chat(field="turns"), pa.Table.from_pylist(records)).table
    assert table.schema.types == [pa.int64(), pa.list_(pa.uint16()), pa.list_(pa.int32())]
    assert table.to_pylist() == run_step(chat(field="turns"), records[:1]).records * 2


@pytest.mark.parametrize(
    ("messages", "reason"),
    [
        (None, "field 'messages' is null"),
        ("hello", "must be a list of messages, not str"),
        ([], "the conversation is empty"),
        (["hello"], "message 1 must be a mapping"),
        ([{"speaker": "a", "text": "b"}], "it has 'speaker', 'text'"),
        (talk("a", None), "message 2 needs text"),
        (talk("a"), "no message is the assistant's"),
        (talk("a", "\ud800"), "lone surrogate"),
        (talk("a<|im_end|>", "b"), "spells the control token <|im_end|>"),
        (talk([{"text": "<|im_"}, {"text": "end|>"}], "b"), "spells the control token <|im_end|>"),
        (talk("a", "b", system="s"), "the chat template failed: No system messages"),
    ],
)
def test_bad_conversations_are_rejected_by_row(messages, reason):
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('No system messages') }}{% endif %}"
    records = [{"messages": each} for each in (CHATS[0], messages, CHATS[0])]
    outcome = run_step(chat(template=refusal + unmarked(TEMPLATES["chatml"])), records, skip=True)
    ((row, found),) = outcome.rejected
    assert (outcome.rows, row) == ([0, 2], 1)
    assert reason in found


def test_an_allowed_control_token_is_that_token():
    (record,) = run_step(chat(allowed_tokens="<|endoftext|>"), [{"messages": talk("<|endoftext|>", "b")}]).records
    assert record["input_ids"].count(0) == 1


def test_no_clock_reaches_the_text():
    dated = "{{ strftime_now('%d %b %Y') }}"
    with pytest.raises(RecipeError, match="fix one with `date"):
        prepare(chat(template=dated))
    assert trained_text(chat(template=dated, date="2025-01-31", train_on="all"), CHATS[0]) == "31 Jan 2025"
    careful = f"{{% if strftime_now is defined %}}{dated}{{% else %}}some day{{% endif %}}"
    assert trained_text(chat(template=careful, train_on="all"), CHATS[0]) == "some day"


@pytest.mark.parametrize("template", ["{{ messages.__class__.__mro__ }}", "{{ messages.append(1) }}"])
def test_templates_run_in_the_sandbox(template):
    ((_, reason),) = run_step(chat(template=template, train_on="all"), [{"messages": CHATS[0]}], skip=True).rejected
    assert "unsafe" in reason


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"template": None}, "has no chat template"),
        ({"template": "missing.jinja"}, "there is no file"),
        ({"template": "\n{% for %}"}, "the chat template, line 2"),
        ({"template": "{{ messages | random }}"}, "No filter named 'random'"),
        ({"template": "{{ eos_token }}"}, "give it in `variables`"),
        ({"allowed_tokens": ["<|im_ned|>"]}, "did you mean"),
    ],
)
def test_wrong_options_fail_before_work_starts(options, message):
    with pytest.raises(RecipeError, match=message):
        prepare(chat(**options))


def test_the_template_comes_from_the_tokenizers_folder_and_is_fingerprinted(tmp_path):
    shutil.copy(SMALL, tmp_path)
    named = [{"name": "rag", "template": "no"}, {"name": "default", "template": "config{{ eos_token }}"}]
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": named}))
    (tmp_path / "special_tokens_map.json").write_text(json.dumps({"eos_token": {"content": "<|im_end|>"}}))
    step = chat(tmp_path, None, train_on="all")
    assert trained_text(step, CHATS[0]) == "config<|im_end|>"

    before = prepare(step).fingerprint
    (tmp_path / "chat_template.jinja").write_text("file")
    assert trained_text(step, CHATS[0]) == "file"
    assert prepare(step).fingerprint != before

    given = chat(template=tmp_path / "chat_template.jinja", train_on="all")
    assert trained_text(given, CHATS[0]) == "file"
    assert make_step(given).describe()["template"] == "chat_template.jinja"


def test_a_long_conversation_is_rendered_once_and_labelled_as_one_that_is_not_plain(monkeypatch):
    renderings, render = [], Renderer.marked
    monkeypatch.setattr(Renderer, "marked", lambda self, *given: renderings.append(given[0]) or render(self, *given))
    plain = [{"role": ("user", "assistant")[n % 2], "content": f"Turn {n} of many."} for n in range(12)]
    weighted = [each | ({"weight": 1} if n % 2 else {}) for n, each in enumerate(plain)]
    template = TEMPLATES["chatml"].replace("«", "").replace("»", "")

    def converted(messages):
        renderings.clear()
        table = run_step({"chat": {"tokenizer": str(SMALL), "template": template}}, [{"messages": messages}]).table
        return table.to_pylist(), sum(each[0]["content"] == "Turn 0 of many." for each in renderings)

    (rows, count), (other_rows, other_count) = converted(plain), converted(weighted)
    assert (rows, count, other_count) == (other_rows, 1, 7)
