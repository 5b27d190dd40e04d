"""Tokenizer folders as transformers reads them, and our rows in the hands of trl's and transformers' own code."""

import json
import shutil
from itertools import chain

import pytest

import shardwright as sw
from shardwright.core import digests
from support import trl
from support.building import quick_build, write_jsonl
from support.chats import TEMPLATE, WEATHER, answer, chat_step, talk, tool
from support.steps import make_step, prepare, run_step
from support.tokenizing import SMALL, added_token, on_old_line, saved, small_file

pytestmark = pytest.mark.slow

DECLARING = "{{ bos_token }}{% for m in messages %}<turn> {{ m.content }} <end> <pad><more>sou{% endfor %}"
FOR_TOOLS = "tools: {{ tools | tojson }}" + TEMPLATE
FOLDERS = {
    "listed tokens": {
        "tokenizer_config.json": {
            "chat_template": DECLARING,
            "added_tokens_decoder": {
                "9001": added_token("<end>", special=True, lstrip=True),
                "9000": added_token("<turn>", rstrip=True),
                "0": added_token("<|endoftext|>", special=True, rstrip=True),
            },
            "pad_token": "<pad>",
            "bos_token": {"__type": "AddedToken", "content": "<start>"},
            "additional_special_tokens": ["<more>", "ou"],
        }
    },
    "older files": {
        "tokenizer_config.json": {"chat_template": DECLARING},
        "special_tokens_map.json": {"bos_token": "<start>", "eos_token": {"content": "<end>", "lstrip": True}},
        "added_tokens.json": {"<more>": 9001, "<turn>": 9000},
    },
    "listed templates": {
        "tokenizer_config.json": {
            "chat_template": [{"name": "tool_use", "template": FOR_TOOLS}, {"name": "default", "template": TEMPLATE}]
        }
    },
    "template files": {
        "tokenizer_config.json": {"chat_template": "unused"},
        "chat_template.jinja": TEMPLATE,
        "additional_chat_templates/tool_use.jinja": FOR_TOOLS,
    },
}
CHATS = [{"messages": talk("Rain?", "No.")}, {"messages": talk("Rain?", "No."), "tools": [tool(WEATHER)]}]
FOR_TRAINERS = [
    ("sft", [{"prompt": talk("Rain?", "No.", "Snow?"), "completion": [answer("Yes.")]}]),
    ("sft", [{"prompt": "The sky is", "completion": " blue."}, {"prompt": "The ", "completion": "end"}]),
    ("dpo", [{"prompt": talk("Rain?"), "chosen": [answer("No.")], "rejected": [answer("No, never.")]}]),
    ("dpo", [{"chosen": talk("Rain?", "No.", "Snow?", "Yes."), "rejected": talk("Rain?", "No.", "Snow?", "No.")}]),
    ("dpo", [{"prompt": "The sky is", "chosen": " blue.", "rejected": " green."}]),
    ("dpo", [{"chosen": "The sky is blue.", "rejected": "The sky is green."}]),
]
PACK = {"length": 48, "strategy": "best_fit", "pad_id": 0}
BUILDS = {
    "rows": ({}, {}, ["sft", "padding-free"]),
    "packed": ({}, {"pack": PACK | {"pad_id": None}}, ["sft", "padding-free"]),
    "padded": ({}, {"pack": PACK | {"seq_lengths": "with_padding"}}, ["sft", "padding-free"]),
    "rectangular": ({}, {"pack": PACK | {"seq_lengths": "omit"}}, ["default"]),
    "pairs": ({"task": "preference"}, {}, ["dpo"]),
}
PAIRS = [{"prompt": talk("q " * n), "completion": "a " * n, "chosen": "a", "rejected": "b b"} for n in range(1, 9)]


def tokenizer_folder(folder, files):
    (folder / "additional_chat_templates").mkdir(parents=True)
    shutil.copy(SMALL, folder)
    for name, content in files.items():
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return str(folder)


def with_bos(folder):
    start = {"SpecialToken": {"id": "<|endoftext|>", "type_id": 0}}
    one, two = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    tokens = {"<|endoftext|>": {"id": "<|endoftext|>", "ids": [0], "tokens": ["<|endoftext|>"]}}
    processor = {"type": "TemplateProcessing", "single": [start, one], "pair": [one, two], "special_tokens": tokens}
    path = tokenizer_folder(folder, {"tokenizer_config.json": {"chat_template": TEMPLATE, "eos_token": "<|im_end|>"}})
    saved(small_file() | {"post_processor": processor}, folder)
    return path


class Answers:
    def __init__(self, folder):
        self.folders = [tokenizer_folder(folder / name, files) for name, files in FOLDERS.items()]
        self.with_bos = with_bos(folder / "bos")
        write_jsonl(folder / "raw" / "a.jsonl", PAIRS)
        self.rows = {
            name: list(sw.open(quick_build(folder, steps=[chat_step(**options)], output={"path": name}, **keys).path))
            for name, (options, keys, _) in BUILDS.items()
        }
        jobs = [(name, collator) for name, (*_, collators) in BUILDS.items() for collator in collators]
        calls = [
            (trl.chat_ids, self.folders, CHATS),
            (trl.prepared, self.with_bos, FOR_TRAINERS),
            (trl.collated, [(collator, self.rows[name]) for name, collator in jobs]),
        ]
        self.ids, self.prepared, batches = on_old_line(trl.all_of, calls)
        self.batches = dict(zip(jobs, batches, strict=True))


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    return Answers(tmp_path_factory.mktemp("trainers"))


def test_declared_tokens_and_tool_use_templates_give_the_ids_of_transformers(answers):
    for folder, expected in zip(answers.folders, answers.ids, strict=True):
        assert run_step({"chat": {"tokenizer": folder}}, CHATS).table["input_ids"].to_pylist() == expected, folder


def test_what_the_first_release_did_not_read_is_fingerprinted_and_its_datasets_still_take_appends(answers):
    for folder, template in ((answers.folders[0], DECLARING), (answers.folders[3], TEMPLATE)):
        step = make_step({"chat": {"tokenizer": folder}})
        variables = {"pad_token": "<pad>", "bos_token": "<start>"} if template == DECLARING else {}
        first = digests.of_json(digests.of_bytes(SMALL.read_bytes()), template, variables)
        assert prepare(step).fingerprint != step.previous_fingerprint(".") == first


def test_pairs_and_preferences_equal_what_the_trainers_prepare(answers):
    for (trainer, records), expected in zip(FOR_TRAINERS, answers.prepared, strict=True):
        task = {"sft": "supervised", "dpo": "preference"}[trainer]
        ours = run_step({"chat": {"tokenizer": answers.with_bos, "task": task}}, records).records
        assert ours == [{name: row[name] for name in ours[0]} for row in expected]


def test_the_collators_take_our_rows_as_they_are(answers):
    for (name, collator), batch in answers.batches.items():
        rows = answers.rows[name]
        if collator == "dpo":
            lengths = [len(row[side]) for side in ("chosen_ids", "rejected_ids") for row in rows]
            assert list(map(sum, batch["completion_mask"])) == lengths
            continue
        for key in {"input_ids", "labels", "position_ids"} & rows[0].keys():
            own = [row[key] for row in rows]
            own = [list(chain(*own))] if collator == "padding-free" else own
            assert [found[: len(each)] for found, each in zip(batch[key], own, strict=True)] == own, (name, collator)
        assert (
            len({str(list(map(len, batch[key]))) for key in {"input_ids", "labels", "position_ids"} & batch.keys()})
            == 1
        )
    assert {sum(row["seq_lengths"]) for row in answers.rows["padded"]} == {48}
    assert any(row["input_ids"][-1] == 0 for row in answers.rows["padded"])


def test_padding_that_the_collators_cannot_take_gets_a_warning(tmp_path, capsys):
    write_jsonl(tmp_path / "raw" / "a.jsonl", PAIRS)
    for choice, warned in (({}, True), ({"seq_lengths": "without_padding"}, False)):
        rows = sw.open(quick_build(tmp_path, steps=[chat_step()], pack=PACK | choice).path)
        assert min(sum(row["seq_lengths"]) for row in rows) < 48
        assert ("Set `pack.seq_lengths`" in capsys.readouterr().err) == warned
