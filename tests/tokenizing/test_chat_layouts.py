"""The layouts of OpenAI, ShareGPT, Alpaca, TRL and datasets, and all in them that must not be passed over."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardwright as sw
from shardwright.core.errors import RecipeError
from support.building import quick_build, write_jsonl
from support.chats import (
    TEMPLATE,
    WEATHER,
    answer,
    call,
    calling,
    chat_step,
    outcome_of,
    shown,
    talk,
    text_of,
    tool,
    user,
)
from support.steps import prepare

EOS = {"variables": {"eos_token": "<|im_end|>"}}
PLAIN = {"template": False, **EOS}
OSLO = {"city": "Oslo", "days": 2}
CALLED = '[user:q][assistant:«{"name": "weather", "arguments": {"city": "Oslo", "days": 2}}]»[tool:r][assistant:«a]»'
DECLARED = json.dumps([tool(WEATHER)])
MARKED = TEMPLATE.replace("{{ m.content }}", "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}"
    "{% endgeneration %}{% else %}{{ m.content }}{% endif %}")  # fmt: skip


def shared(*turns):
    return [{"from": speaker, "value": value} for speaker, value in turns]


def using(calls, role="tool"):
    return [user("q"), calls, {"role": role, "content": "r"}, answer("a")]


def shared_call(value):
    return shared(("human", "q"), ("function_call", value), ("observation", "r"), ("gpt", "a"))


FUNCTION = {"name": "weather", "arguments": OSLO}
AS_TEXT = {"name": "weather", "arguments": json.dumps(OSLO, separators=(",", ":"))}


@pytest.mark.parametrize(
    "record",
    [
        {"messages": using(calling(call(OSLO), content=None)), "tools": [tool(WEATHER)]},
        {"messages": using(calling(tool(AS_TEXT))), "tools": DECLARED, "parallel_tool_calls": False},
        {"messages": using({"role": "assistant", "function_call": AS_TEXT}, "function"), "functions": [WEATHER]},
        {"conversations": shared_call(json.dumps(FUNCTION)), "tools": json.dumps([WEATHER])},
        {"conversations": shared_call(json.dumps([FUNCTION])), "tools": DECLARED},
        {"messages": list(map(json.dumps, using(calling(call(OSLO))))), "tools": [json.dumps(tool(WEATHER))]},
    ],
    ids=["transformers", "OpenAI", "OpenAI's older", "ShareGPT", "ShareGPT's list", "JSON text"],
)
def test_every_spelling_of_a_tool_call_gives_one_text(record):
    assert text_of(record) == f"{DECLARED}\n{CALLED}"


@pytest.mark.parametrize(
    ("record", "options", "expected"),
    [
        (
            {"conversations": shared(("human", "q"), ("gpt", "a")), "system": "s"},
            {},
            "[system:s][user:q][assistant:«a]»",
        ),
        (
            {"conversations": shared(("system", "own"), ("human", "q"), ("gpt", "a")), "system": "s"},
            {},
            "[system:own][user:q][assistant:«a]»",
        ),
        (
            {"conversations": shared_call(f"<think>t</think>\n{json.dumps(FUNCTION)}")},
            {},
            CALLED.replace("«{", "«<think>t</think>\n{"),
        ),
        (
            {"messages": talk("q", "a"), "system": "s"},
            {"fields": {"system": "system"}},
            "[system:s][user:q][assistant:«a]»",
        ),
        ({"messages": talk("q", "a"), "system": "s"}, {"fields": {"system": None}}, "[user:q][assistant:«a]»"),
        ({"messages": talk("q", "a"), "prompt": "q"}, {}, "[user:q][assistant:«a]»"),
        (
            {"turns": shared(("me", "q"), ("bot", "a"))},
            {"field": "turns", "roles": {"me": "user", "bot": "assistant"}},
            "[user:q][assistant:«a]»",
        ),
        (
            {"messages": talk([{"type": "text", "text": "q"}, {"type": "text", "text": "?"}], "a")},
            {},
            "[user:q?][assistant:«a]»",
        ),
        ({"instruction": "q", "input": "", "output": "a"}, {}, "[user:q][assistant:«a]»"),
        (
            {"instruction": "q", "input": "i", "output": "a", "system": "s", "history": [["p", "b"]]},
            {},
            "[system:s][user:p][assistant:«b]»[user:q\ni][assistant:«a]»",
        ),
        ({"instruction": "q", "Input": "i", "OUTPUT": "a"}, {}, "[user:q\ni][assistant:«a]»"),
        ({"instruction": "q", "Input": "other", "input": "i", "output": "a"}, {}, "[user:q\ni][assistant:«a]»"),
        ({"instruction": "q", "Input": "i", "output": "a"}, {"fields": {"input": None}}, "[user:q][assistant:«a]»"),
        ({"q": "q", "a": "a"}, {"fields": {"instruction": "q", "output": "a"}}, "[user:q][assistant:«a]»"),
        (
            {"instruction": "q", "input": "i", "output": "a"},
            PLAIN,
            "Below is an instruction that describes a task, paired with an input that provides further context. Write "
            "a response that appropriately completes the request.\n\n### Instruction:\nq\n\n### Input:\ni\n\n"
            "### Response:\n«a]»",
        ),
        (
            {"prompt": talk("p", "b", "q"), "completion": [answer("a")]},
            {},
            "[user:p][assistant:b][user:q][assistant:«a]»",
        ),
        ({"prompt": "2 and", "completion": " 2"}, PLAIN, "2 and« 2]»"),
        (
            {"prompt": "q", "completion": "a"},
            {"fields": {"instruction": "prompt", "output": "completion"}},
            "[user:q][assistant:«a]»",
        ),
        ({"messages": talk("q", "a"), "functions": ["main"]}, {}, "[user:q][assistant:«a]»"),
        (
            talk("q", "a"),
            {"template": TEMPLATE.replace("m.content", "m.content | upper if loop.first else m.content")},
            "[user:Q][assistant:«a]»",
        ),
        (
            {"prompt": "2 and", "completion": " 2<|im_end|>"},
            {"train_on": "all", **PLAIN},
            "«2 and 2]»",
        ),
        (
            {"messages": talk("q", "a"), "chat_template_kwargs": {"mood": "own "}},
            {"template": "{{ mood }}" + TEMPLATE, "variables": {"mood": "usual "}},
            "own [user:q][assistant:«a]»",
        ),
    ],
)
def test_layouts(record, options, expected):
    assert text_of(record, **options) == expected


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": [user("q")], "chosen": [answer("a")], "rejected": [answer("b")]},
        {"chosen": talk("q", "a"), "rejected": talk("q", "b")},
        {"prompt": "q", "chosen": talk("q", "a"), "rejected": talk("q", "b"), "messages": talk("q", "a")},
        {"input": {"messages": [user("q")]}, "preferred_output": [answer("a")], "non_preferred_output": [answer("b")]},
        {
            "conversations": shared(("human", "q")),
            "chosen": shared(("gpt", "a"))[0],
            "rejected": shared(("gpt", "b"))[0],
        },
        {"instruction": "q", "input": "", "chosen": "a", "rejected": "b"},
    ],
    ids=["TRL", "TRL's implicit prompt", "UltraFeedback", "OpenAI", "ShareGPT", "Alpaca"],
)
def test_every_layout_of_a_preference_gives_one_row(record):
    assert text_of(record, task="preference") == ("[user:q][assistant:", "a]", "b]")


@pytest.mark.parametrize(
    "record", [{"messages": talk("q", "a")}, {"messages": talk("q")}, {"prompt": talk("q")}, {"instruction": "q"}]
)
def test_a_prompt_ends_where_the_answer_would_start(record):
    outcome = outcome_of([record | {"solution": 4}], task="prompt")
    assert (outcome.texts, outcome.table.column_names) == (["[user:q][assistant:"], ["solution", "input_ids"])


def test_each_record_loses_only_the_fields_of_its_own_layout():
    records = [{"messages": talk("q", "a"), "prompt": "q"}, {"prompt": talk("q"), "completion": "a", "id": 2}]
    assert [list(row)[:-2] for row in outcome_of(records).records] == [["prompt"], ["id"]]
    assert [list(row)[:-2] for row in outcome_of(records, keep=True).records] == list(map(list, records))


@pytest.mark.parametrize("key", ["weight", "train", "training"])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "[user:q][assistant:no][user:p][assistant:«a]»"),
        ({"template": MARKED}, "[user:q][assistant:no][user:p][assistant:«a»]"),
        ({"train_on": "all"}, "«[user:q][assistant:»no]«[user:p][assistant:a]»"),
    ],
)
def test_a_turn_of_weight_0_gets_no_labels(key, options, expected):
    assert (
        text_of([user("q"), answer("no", **{key: False}), user("p"), answer("a", **{key: 1.0})], **options) == expected
    )


NO_CALLS = TEMPLATE.replace("m.tool_calls", "[]")
ONE_CALL = TEMPLATE.replace("m.tool_calls", "(m.tool_calls or [])[:1]")
TEXT_PARTS = TEMPLATE.replace("m.content", "m.content | map(attribute='text') | join")
AFTER_THINKING = TEMPLATE.replace("m.content", "m.content.split('</think>')[-1]")
PICTURE = [{"type": "text", "text": "q"}, {"type": "image_url", "image_url": {"url": "a.png"}}]


@pytest.mark.parametrize(
    ("record", "options", "reason"),
    [
        # The user's "a" is in the text, but only by chance.
        (
            [{"role": "developer", "content": "a"}, *talk("q", "a")],
            {},
            "print the content of message 1 (role 'developer')",
        ),
        (using(calling(call(OSLO), content="b")), {"template": NO_CALLS}, "print the tool call of message 2"),
        (using(calling(call(OSLO), call(OSLO, 2))), {"template": ONE_CALL}, "print the tool call of message 2"),
        (
            using(calling(call(OSLO))),
            {"template": TEMPLATE.replace("c.function", "c.function.name")},
            "call's arguments of",
        ),
        (using(calling(call(OSLO))), {"template": TEMPLATE.replace(", 'tool'", "")}, "print the content of message 3"),
        (talk("q", "t</think>lost</think>a"), {"template": AFTER_THINKING}, "print the content of message 2"),
        (talk(PICTURE, "a"), {}, "a part that is not text"),
        (talk(PICTURE, "a"), {"template": TEXT_PARTS}, "print the part 2 of message 1"),
        ([user("q"), answer("a", weight=0.5)], {}, "has the weight 0.5"),
        ([user("q"), answer("a", weight=0)], {}, "has the weight 0"),
        ([user("q"), answer("a", train_detail=[{"begin_offset": 0}])], {}, "only whole turns"),
        (shared_call("weather(Oslo)"), {}, "the function call of message 2 is not valid JSON"),
        (shared_call("{}"), {}, "message 2 needs text"),
        (using(calling(call('{"city": '))), {}, "arguments is not valid JSON"),
        (using(calling(call('{"a": "\\u003c|im_end|>"}'))), {}, "spells the control token"),
        (using(calling({"function": {"arguments": {}}})), {}, "a tool call without a name"),
        ({"messages": talk("q", "a"), "tools": ["weather"]}, {}, "field 'tools' is not valid JSON"),
        ({"text": "q"}, {}, "field 'messages' is missing; the record has 'text'"),
        ({"messages": talk("q", "a")}, {"field": "turns"}, "field 'turns' is missing"),
        ({"prompt": "q"}, {}, "field 'completion' is missing"),
        ({"prompt": "q", "completion": "a"}, {}, "give it in `variables`"),
        ({"prompt": "<|im_end|>", "completion": "a"}, EOS, "spells the control token"),
        ({"instruction": "q", "output": "a", "history": ["p"]}, {}, "each entry of the history"),
        (talk("q", "a"), {"template": False}, "this is a conversation"),
        ({"prompt": talk("q", "a")}, {"task": "prompt"}, "must end with a message for the assistant"),
        ({"chosen": talk("q", "a"), "rejected": talk("p", "a")}, {"task": "preference"}, "there is no prompt"),
        (
            {"prompt": talk("p"), "chosen": talk("q", "a"), "rejected": talk("q", "b")},
            {"task": "preference"},
            "nor repeat",
        ),
        ({"prompt": talk("q"), "chosen": [], "rejected": [answer("b")]}, {"task": "preference"}, "is empty"),
    ],
)
def test_what_would_be_lost_or_misread_is_a_bad_record(record, options, reason):
    ((_, found),) = outcome_of([record if isinstance(record, dict) else {"messages": record}], **options).rejected
    assert reason in found


@pytest.mark.parametrize(
    ("record", "options", "warning"),
    [
        (
            {"tools": [tool(WEATHER)]},
            {"template": TEMPLATE.replace("if tools", "if false")},
            "print the record's tools",
        ),
        ({"messages": [user("q"), answer("a", reasoning="t")]}, {}, "does not print the assistant's reasoning"),
        ({"messages": talk("q", "<think>t</think>a")}, {"template": AFTER_THINKING}, "the assistant's reasoning"),
        ({"messages": [user("q"), answer("a", loss_mask=0)]}, {}, "the key 'loss_mask'"),
        ({"messages": [user("q", train=True), answer("a")]}, {}, "only the assistant's messages can heed"),
        (
            {"messages": [{"role": "bot", "content": "b"}, *talk("q", "a")]},
            {"template": TEMPLATE.replace("if m.role in", "if ")},
            "role 'bot'",
        ),
        ({"messages": None, "prompt": "q", "completion": "a"}, EOS, "no chat template is applied"),
        ({}, {"template": "{{ messages[0].content.split('q')[1].strip() }}" + MARKED}, "cannot be checked"),
        ({"system": "s"}, {}, "field 'system' is not in the tokens"),
        ({"messages": None, "instruction": "q", "context": "c", "output": "a"}, {}, "'context' is left out"),
        ({"messages": talk("q", "a", "r", "")}, {}, "an answer is empty"),
        ({"messages": None, "instruction": "q", "output": ""}, {}, "an answer is empty"),
        ({"messages": None, "prompt": "q", "completion": " "}, PLAIN, "an answer is empty"),
        ({"images": ["a.png"]}, {}, "field 'images' is not in the tokens"),
        ({"label": False}, {}, "marks a bad answer"),
        ({"label": 0}, {}, "marks a bad answer"),
        ({"chosen": "a", "rejected": "b"}, {}, "only with `task: preference`"),
        ({"messages": talk("q"), "chosen": "a", "rejected": "a"}, {"task": "preference"}, "are the same"),
        (
            {"messages": None, "chosen": "It is", "rejected": "It was"},
            {"task": "preference", **PLAIN},
            "there is no prompt",
        ),
    ],
)
def test_what_is_not_understood_gets_a_warning(record, options, warning):
    outcome = outcome_of([{"messages": talk("q", "a")} | record], **options)
    assert (len(outcome.texts), [warning in each for each in outcome.warnings]) == (1, [True])


@pytest.mark.parametrize(("fields", "prompt"), [({"input": "context"}, "q\nc"), ({"context": None}, "q")])
def test_the_warning_about_a_context_can_be_settled_either_way(fields, prompt):
    outcome = outcome_of([{"instruction": "q", "context": "c", "output": "a"}], fields=fields)
    assert f"[user:{prompt}]" in outcome.texts[0] and not outcome.warnings


def test_an_empty_answer_that_is_not_trained_on_gets_no_warning():
    assert not outcome_of([{"messages": [user("q"), answer("", weight=0), *talk("r", "a")]}]).warnings


def test_earlier_reasoning_may_be_dropped():
    template = TEMPLATE.replace("{{ m.content }}", "{{ m.content if loop.last else m.content.split('</think>')[-1] }}")
    found = text_of(talk("q", "<think>t</think>b", "p", "<think>u</think>a"), template=template)
    assert found == "[user:q][assistant:«b]»[user:p][assistant:«<think>u</think>a]»"


@pytest.mark.parametrize(
    ("printing", "arguments", "expected"),
    [
        ("'' + A", OSLO, json.dumps(OSLO)),
        ("A", '{"city":"Oslo"}', '{"city":"Oslo"}'),
        ("A if A is string else A | tojson", '{"city":"Oslo"}', '{"city":"Oslo"}'),
        ("A | tojson", '{"city":"Oslo","days":null}', '{"city": "Oslo", "days": null}'),
        ("A | tojson", "", "{}"),
    ],
)
def test_arguments_get_the_form_that_the_template_prints_rightly(printing, arguments, expected):
    printed = "c.function.name }}{{ " + printing.replace("A", "c.function.arguments")
    found = text_of([user("q"), calling(call(arguments))], template=TEMPLATE.replace("c.function | tojson", printed))
    assert found == f"[user:q][assistant:«weather{expected}]»"


ADD = {"name": "add", "parameters": {"type": "object", "properties": {"days": {"type": "number", "minimum": 0.5}}}}
VARIED = [
    {"messages": using(calling(call(OSLO))), "tools": [tool(WEATHER)]},
    {"messages": using(calling(call({"days": 0.5, "to": {"a": [{"b": 1}]}}, name="add"))), "tools": [tool(ADD)]},
    {"messages": using(calling(call({"to": {"a": [{"c": "x"}], "d": True}}, name="add"))), "tools": [tool(ADD)]},
]


def built_texts(folder, inputs, before=()):
    built = quick_build(
        folder, inputs=inputs, steps=[*before, chat_step(), {"select": {"fields": ["input_ids", "labels"]}}]
    )
    return [shown(row, prepare(chat_step()).decode) for row in sw.open(built.path)]


@pytest.mark.parametrize("before", [[], [{"map": {"function": "builtins:dict"}}]], ids=["a table", "after a function"])
def test_arguments_and_schemas_out_of_parquet_are_each_records_own(tmp_path, before, capsys):
    pq.write_table(pa.Table.from_pylist(VARIED), tmp_path / "a.parquet")
    assert built_texts(tmp_path, "a.parquet", before) == list(map(text_of, VARIED))
    assert "warning" not in capsys.readouterr().err


def test_a_number_that_a_struct_may_have_changed_gets_a_warning():
    outcome = outcome_of(pa.Table.from_pylist([{"messages": each["messages"]} for each in VARIED]))
    assert [row for row, message in outcome.scope.warnings if "may have been 2" in message] == [0]


def test_a_sample_of_json_keeps_its_nulls_its_order_and_its_integers(tmp_path):
    records = [*VARIED, {"messages": using(calling(call({"days": 2.0, "city": None})))}]
    write_jsonl(tmp_path / "a.jsonl", [record | {"id": 1} for record in records])
    found = built_texts(tmp_path, {"path": "a.jsonl", "sample": "all"}, [{"rename": {"fields": {"id": "n"}}}])
    assert sorted(found) == sorted(map(text_of, records))
    assert any('{"days": 2.0, "city": null}' in text for text in found)


@pytest.mark.slow
def test_the_json_feature_of_datasets_is_read_at_any_depth(tmp_path):
    import datasets
    from datasets import Json, List, Value

    text = Value("string")
    parameters = {"type": text, "properties": Json(), "required": List(text)}
    tools = List({"type": text, "function": {"name": text, "description": text, "parameters": parameters}})
    records = [*VARIED, {"messages": using(calling(call({"city": None}))), "tools": None}]
    datasets.Dataset.from_list(records, datasets.Features(messages=List(Json()), tools=tools)).save_to_disk(
        tmp_path / "a"
    )
    assert built_texts(tmp_path, "a") == list(map(text_of, records))

    mixed = [{"messages": talk([{"type": "text", "text": "q"}], "An answer")}]
    features = datasets.Features(messages=List({"role": text, "content": Json()}))
    datasets.Dataset.from_list(mixed, features).to_parquet(tmp_path / "b.parquet")
    assert built_texts(tmp_path, "b.parquet") == ["[user:q][assistant:«An answer]»"]


def test_a_second_step_overwrites_only_with_a_warning_which_a_build_from_the_cache_repeats(tmp_path, capsys):
    write_jsonl(tmp_path / "raw" / "a.jsonl", [{"good": talk("q", "a"), "bad": talk("q", "b")}] * 3)
    for rows in (1, 2):
        quick_build(tmp_path, steps=[chat_step(field="good"), chat_step(field="bad")], chunk={"rows": rows})
        warning = "step chat, 3 records (the first is a.jsonl, row 1): its field 'labels' is overwritten"
        assert warning in capsys.readouterr().err
    built = quick_build(tmp_path, steps=[chat_step(field="good"), chat_step(field="bad", prefix="bad_")])
    assert list(sw.open(built.path)[0]) == ["input_ids", "labels", "bad_input_ids", "bad_labels"]
    assert "warning" not in capsys.readouterr().err


def test_max_length_never_leaves_a_row_without_labels():
    records = [{"messages": talk("q " * words, "a " * 8, "p", "b")} for words in range(40)]
    whole = outcome_of(records).records
    for limit in (12, 30, 60):
        wanted = [{name: tokens[:limit] for name, tokens in row.items()} for row in whole]
        wanted = [row for row in wanted if set(row["labels"]) != {-100}]
        long, dropped = sum(len(row["labels"]) > limit for row in whole), len(whole) - len(wanted)
        outcome = outcome_of(records, max_length=limit)
        assert (outcome.records, len(outcome.scope.named_drops)) == (wanted, dropped)
        assert outcome.scope.counts["rows truncated"] == long - dropped
        assert len(outcome_of(records, max_length=limit, overlong="drop").records) == len(whole) - long
        assert len(outcome_of(records, max_length=limit, overlong="fail").rejected) == long


def test_a_row_that_max_length_drops_is_listed_and_gets_one_warning(tmp_path, capsys):
    write_jsonl(tmp_path / "raw" / "a.jsonl", [{"messages": talk(question, "a")} for question in ("q", "q " * 50)])
    built = quick_build(tmp_path, steps=[chat_step(max_length=30)])
    listed = json.loads((Path(built.path) / "dropped.jsonl").read_text())
    assert (listed["file"], listed["row"], len(sw.open(built.path))) == ("a.jsonl", 2, 1)
    assert listed["reason"].endswith("`max_length` is 30, which would leave nothing of use")
    said = capsys.readouterr().err
    assert said.count("warning") == 1 and listed["reason"] in said


def test_max_length_leaves_a_preference_and_cuts_no_prompt():
    pair = {"prompt": talk("q"), "chosen": "a a a b b b", "rejected": "a a a c c c"}
    (row,) = outcome_of([pair], task="preference").records
    same = len(row["prompt_ids"]) + 3
    assert outcome_of([pair], task="preference", max_length=same).texts == []
    assert text_of(pair, task="preference", max_length=same + 1)[1:] == ("a a a b", "a a a c")
    assert outcome_of([pair], task="prompt", max_length=len(row["prompt_ids"]) - 1).texts == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fields": {"promt": "q"}}, "did you mean"),
        ({"fields": {"messages": "turns"}}, "named by `field`"),
        ({"task": "prompt", "train_on": "last"}, "writes none"),
        ({"overlong": "drop"}, "needs a `max_length`"),
    ],
)
def test_options_that_cannot_work_are_refused(options, message):
    with pytest.raises(RecipeError, match=message):
        prepare(chat_step(**options))


def test_a_turn_without_a_stop_token_of_its_own_stops_with_the_next_messages_opening():
    template = "{% for m in messages %}<|im_start|>{{ m.role }}:{{ m.content }}{% endfor %}"
    assert text_of(talk("q", "b", "p", "a"), template=template) == "[user:q[assistant:«b[»user:p[assistant:«a[»"
    pair = {"chosen": talk("q", "a"), "rejected": talk("q", "b")}
    assert text_of(pair, template=template, task="preference") == ("[user:q", "[assistant:a[", "[assistant:b[")
