import json
import re
from collections import Counter
from enum import Enum

import numpy as np
import pyarrow as pa
import pytest

from shardwright.core import ids
from shardwright.core.errors import DataError, RecipeError
from shardwright.sources import base as source_base
from shardwright.sources.shared import lines
from shardwright.steps.tokenizing.shapes import PATTERNS
from shardwright.steps.tokenizing.tokenizer import Tokenizer
from support.building import manifest_of, quick_build, write_jsonl
from support.eval_sets import records_of
from support.steps import make_step, prepare, run_step
from support.tokenizing import BERT, GPT2, SMALL, T5, hub_file, library_encoder, saved, small_file

encode = library_encoder(SMALL)
GENERATION = "generation_task_with_answers"
RECORDS = {
    "language_modeling": lambda n: {"context": f" After {n} comes ", "continuation": f"{n + 1}\n"},
    "multiple_choice": lambda n: {"query": f"Is {n} odd? ", "choices": ["no", " yes", "who knows"], "gold": n % 2},
    "schema": lambda n: {"context_options": [f"{n} cups", f"{n} old pans"], "continuation": "broke.", "gold": n % 2},
    GENERATION: lambda n: {"context": f"Twice {n}?", "answer": str(2 * n), "chain_of_thought": f"{n}+{n}" * (n % 2)},
}


def few_shot(task="language_modeling", **options):
    return {"few_shot": {"task": task, **options}}


def numbered(count, task="language_modeling"):
    return [RECORDS[task](n) for n in range(count)]


def shots_in(record):
    return [int(line.split()[1]) for line in record["prompt"].split("\n")[:-1]]


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def reference(task, records, row, record_id, shots, encode, prompt="", before="", between="\n", joint=" "):
    """The ids of each choice's prompt and answer, worked out for one record at a time."""

    def parts(record):
        if task == "multiple_choice":
            return [record["query"].strip()], record["choices"], record["gold"]
        if task == "schema":
            return record["context_options"], [record["continuation"].strip()], record["gold"]
        answer = record["answer" if task == GENERATION else "continuation"].strip()
        return [record["context"].strip()], [f"{record.get('chain_of_thought', '')} {answer}".lstrip()], 0

    def lead(text):
        return (before + between if task == "schema" else between + before) if text else before

    def solved(record):
        contexts, answers, gold = parts(record)
        return contexts[gold % len(contexts)] + joint + answers[gold % len(answers)]

    others = list(dict.fromkeys(map(solved, records)))
    others.remove(solved(records[row]))
    for number in range(min(shots, len(others))):
        draw = int(ids.draw(ids.child(np.uint64(record_id), number), "few_shot", 7)[0])
        prompt += lead(prompt) + others.pop(draw % len(others))
    contexts, answers, _ = parts(records[row])
    joint = "" if task == "schema" and not prompt else joint
    return [
        (encode(prompt) + encode((lead(prompt) + context + joint).rstrip()), encode(" " + answer.removeprefix(" ")))
        for context in contexts
        for answer in answers
    ]


def assert_equals_reference(task, record, expected):
    if task == GENERATION:
        assert record["input_ids"] == expected[0][0]
        return
    sequences, spans = record["input_ids"], record["continuation_span"]
    if task == "language_modeling":
        sequences, spans = [sequences], [spans]
    assert sequences == [prompt + answer for prompt, answer in expected]
    assert spans == [[len(prompt), len(prompt + answer)] for prompt, answer in expected]


@pytest.mark.parametrize("task", RECORDS)
@pytest.mark.parametrize("shots", [0, 3, 20])
@pytest.mark.parametrize("texts", [("", "", "\n", " "), ("Answer well.", "Q: ", "\n\n", "\nA: ")])
def test_each_task_equals_the_reference(task, shots, texts):
    options = dict(zip(["prompt", "prelimiter", "example_delimiter", "continuation_delimiter"], texts, strict=True))
    records = numbered(9, task)
    outcome = run_step(few_shot(task, shots=shots, tokenizer=SMALL, **options), records, seed=7, batch_rows=4)
    assert len(outcome.records) == 9
    for row, (record, record_id) in enumerate(zip(outcome.records, outcome.ids, strict=True)):
        assert_equals_reference(task, record, reference(task, records, row, record_id, shots, encode, *texts))
        assert record["shots"] == min(shots, 8)
    assert outcome.scope.counts == Counter({"shots the pool lacked": 9 * max(shots - 8, 0)})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "task", "fields"),
    [
        ("arc_easy", "multiple_choice", {}),
        ("winogrande", "schema", {}),
        ("gsm8k_test", GENERATION, {"context": "question"}),
    ],
)
def test_public_sets_equal_the_reference(name, task, fields):
    records = records_of(name)
    outcome = run_step(few_shot(task, shots=5, tokenizer=hub_file(GPT2), fields=fields), records, seed=7)
    found, record_ids, encode = outcome.records, outcome.ids, library_encoder(hub_file(GPT2))
    assert len(found) == len(records)
    records = [record | {ours: record[theirs] for ours, theirs in fields.items()} for record in records]
    for row in range(0, len(records), 13):
        assert_equals_reference(task, found[row], reference(task, records, row, record_ids[row], 5, encode))


@pytest.mark.parametrize(
    ("task", "added"),
    [
        ("language_modeling", {"prompt": "After 0 comes 1\nAfter 1 comes", "target": " 2"}),
        ("multiple_choice", {"prompt": "Is 0 odd? no\nIs 1 odd?", "target": [" no", " yes", " who knows"]}),
        ("schema", {"prompt": ["0 cups broke.\n1 cups", "0 cups broke.\n1 old pans"], "target": " broke."}),
        (GENERATION, {"prompt": "Twice 0? 0\nTwice 1?", "target": " 1+1 2", "answers": ["2"]}),
    ],
)
def test_text_is_added_to_the_records_own_fields(task, added):
    records = numbered(2, task)
    assert run_step(few_shot(task, shots=1), records).records[1] == records[1] | added | {"shots": 1}


def test_aliases_follow_the_answer_in_order():
    records = [{"context": "Tea?", "answer": "yes", "aliases": ["aye", "yes", "please", "aye"]}]
    assert run_step(few_shot(GENERATION), records).records[0]["answers"] == ["yes", "aye", "please"]


def test_shots_follow_the_seed_and_not_the_batches():
    records, step = numbered(50), few_shot(shots=4)
    whole = run_step(step, records).records
    assert run_step(step, pa.Table.from_pylist(records), batch_rows=7).records == whole
    assert run_step(step, records, seed=1).records != whole
    # Published prompts depend on these draws, so they never change.
    assert shots_in(whole[0]) == [26, 49, 21, 17]
    assert [shots_in(each)[:4] for each in run_step(few_shot(shots=6), records).records] == list(map(shots_in, whole))


def test_shots_are_distinct_evenly_drawn_and_never_a_copy_of_the_record():
    drawn = list(map(shots_in, run_step(few_shot(shots=3), numbered(10) * 200).records))
    assert all(len(set(shots) - {row % 10}) == 3 for row, shots in enumerate(drawn))
    counts = Counter(shot for shots in drawn for shot in shots)
    assert all(520 < counts[shot] < 680 for shot in range(10))


def test_an_explicit_pool_is_read_and_fingerprinted(tmp_path):
    write_lines(tmp_path / "a.jsonl", numbered(4)[2:])
    write_lines(tmp_path / "b.jsonl", numbered(1))
    operation = prepare(few_shot(shots=3, pool="*.jsonl"), tmp_path)
    assert [sorted(shots_in(each)) for each in run_step(operation, numbered(2)).records] == [[2, 3], [0, 2, 3]]
    assert operation.uses_seed and not operation.reads_whole_file
    assert prepare(few_shot(shots=3)).reads_whole_file
    assert make_step(few_shot(pool=tmp_path / "a.jsonl")).describe()["pool"] == "a.jsonl"

    write_lines(tmp_path / "b.jsonl", [{"context": "no answer"}])
    changed = prepare(few_shot(shots=3, pool="*.jsonl"), tmp_path)
    assert changed.fingerprint != operation.fingerprint
    with pytest.raises(DataError, match="row 0, in the few-shot pool: field 'continuation' is missing"):
        run_step(changed, numbered(2), skip=True)


@pytest.mark.parametrize("max_length", [8, 12, 30, 45, 200])
def test_an_overlong_prompt_loses_whole_shots_first_and_never_the_answer(max_length):
    records = numbered(12, "multiple_choice")
    step = few_shot("multiple_choice", shots=4, tokenizer=SMALL)
    full = run_step(step, records).records
    outcome = run_step(few_shot(**step["few_shot"], max_length=max_length), records)
    for whole, fitted in zip(full, outcome.records, strict=True):
        *shots, question = whole["prompt"].split("\n")
        answers = list(map(encode, whole["target"]))
        prompts = [encode("\n".join(shots[n:])) + encode("\n" + question) for n in range(4)] + [encode(question)]
        dropped = next((n for n in range(4) if len(prompts[n]) + max(map(len, answers)) <= max_length), 4)
        assert fitted["input_ids"] == [(prompts[dropped] + answer)[-max_length:] for answer in answers]
        assert (fitted["shots"], fitted["prompt"]) == (4 - dropped, "\n".join([*shots[dropped:], question]))
        pairs = zip(fitted["input_ids"], fitted["continuation_span"], strict=True)
        assert [sequence[start:stop] for sequence, (start, stop) in pairs] == answers
    assert outcome.scope.counts["shots dropped"] == sum(4 - record["shots"] for record in outcome.records)
    assert bool(outcome.scope.counts["prompts cut"]) == (max_length == 8)


def test_generation_leaves_room_for_its_answer():
    records = [{"context": "Which way does the river bend here?", "answer": "to the left"}]
    (record,) = run_step(few_shot(GENERATION, tokenizer=SMALL, max_length=8), records).records
    assert record["input_ids"] == encode(records[0]["context"])[len(encode(" to the left")) - 8 :]


@pytest.mark.slow
def test_only_the_opening_marks_of_a_tokenizer_are_added():
    records = [{"context": "green", "continuation": "tea"}]
    for model, opening in ((BERT, [101]), (T5, [])):
        (record,) = run_step(few_shot(tokenizer=hub_file(model)), records).records
        assert record["input_ids"] == opening + library_encoder(hub_file(model))("green tea")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"query": None}, "field 'query' is null"),
        ({"query": " "}, "has no tokens"),
        ({"query": "\ud800"}, "lone surrogate"),
        ({"choices": "ab"}, "field 'choices' must be a list of texts"),
        ({"choices": ["a", None]}, "field 'choices' must be a list of texts"),
        ({"choices": ["a", "b " * 40]}, "leaves no room for its question"),
        ({"gold": 3}, "field 'gold' is 3, but there are 3 choices"),
        ({"gold": -1}, "field 'gold' is -1"),
        ({"gold": "A"}, "must be the number of the right choice, from 0, not str"),
        ({"gold": True}, "not bool"),
    ],
)
def test_bad_questions_are_rejected_by_row(change, reason):
    records = numbered(3, "multiple_choice")
    records[1] |= change
    outcome = run_step(few_shot("multiple_choice", tokenizer=SMALL, max_length=30), records, skip=True)
    ((row, found),) = outcome.rejected
    assert (outcome.rows, row) == ([0, 2], 1)
    assert reason in found


def test_a_record_with_two_faults_is_rejected_for_its_text_before_its_category():
    records = [each | {"topic": "sums"} for each in numbered(3)]
    records[1] = {"context": "\ud800", "continuation": "so"}
    ((_, reason),) = run_step(few_shot(shots=1, category="topic"), records, skip=True).rejected
    assert "lone surrogate" in reason


def test_a_bad_record_is_rejected_once_and_is_nobodys_shot():
    outcome = run_step(few_shot(shots=5), [*numbered(2), {"context": "\ud800", "continuation": "b"}, {}], skip=True)
    assert [row for row, _ in outcome.rejected] == [2, 3]
    assert list(map(shots_in, outcome.records)) == [[1], [0]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fields": {"contxt": "q"}}, "did you mean 'context'"),
        ({"max_length": 10}, "needs a `tokenizer`"),
        ({"reserve": 5, "tokenizer": SMALL}, "`reserve` goes with the task generation"),
        ({"task": GENERATION, "reserve": 5, "max_length": 5, "tokenizer": SMALL}, "`reserve` leaves no room"),
        ({"collator": "llm-foundry", "max_length": 9, "tokenizer": SMALL}, "`collator` needs a `pad_id`"),
        ({"pad_id": 0}, "`pad_id` needs a `collator`"),
        ({"task": "essay"}, "multiple_choice"),
        ({"shots": 1, "pool": "absent.jsonl"}, "absent.jsonl"),
    ],
)
def test_wrong_options_fail_before_work_starts(options, message, tmp_path):
    with pytest.raises(RecipeError, match=message):
        prepare(few_shot(**options), tmp_path)


def test_shots_come_from_the_questions_own_category(tmp_path):
    records = [record | {"about": {"topic": n % 3 if n < 30 else "alone"}} for n, record in enumerate(numbered(31))]
    step = few_shot(shots=4, category="about.topic")
    outcome = run_step(step, [*records, numbered(40)[-1]], batch_rows=7, skip=True)
    assert outcome.records == run_step(step, records).records
    for n, record in enumerate(outcome.records[:30]):
        assert len(set(shots_in(record)) & (set(range(n % 3, 30, 3)) - {n})) == 4
    assert (outcome.records[30]["shots"], outcome.scope.counts["shots the pool lacked"]) == (0, 4)
    assert [(row, "'about.topic' is missing" in reason) for row, reason in outcome.rejected] == [(31, True)]

    write_lines(tmp_path / "a.jsonl", records[3:5])
    write_lines(tmp_path / "b.jsonl", records[6:7])
    pooled = run_step(few_shot(**step["few_shot"], pool="*.jsonl"), records[:3], folder=tmp_path)
    assert [sorted(shots_in(record)) for record in pooled.records] == [[3, 6], [4], []]


@pytest.mark.parametrize(("task", "answer"), [("language_modeling", "continuation"), (GENERATION, "answer")])
def test_without_strip_code_keeps_its_whitespace_and_gains_none(task, answer):
    pairs = [("def f():\n    ", "return 1\n"), ("\nif x:\n", "    pass\n")]
    step = few_shot(task, shots=1, strip=False, continuation_delimiter="", example_delimiter="#", tokenizer=SMALL)
    records = run_step(step, [{"context": context, answer: end} for context, end in pairs]).records
    for record, (context, end), shot in zip(records, pairs, map("".join, pairs[::-1]), strict=True):
        assert (record["prompt"], record["target"]) == (f"{shot}#{context}", end)
        assert record["input_ids"] == encode(shot) + encode("#" + context) + ([] if task == GENERATION else encode(end))


def test_a_question_that_is_a_string_enum_is_asked_by_its_value():
    question = Enum("Question", {"SKY": "The sky is"}, type=str).SKY
    made = run_step(few_shot(strip=False), [{"context": question, "continuation": "blue"}]).table
    assert made["prompt"].to_pylist() == ["The sky is "]


def test_with_a_reserve_a_prompt_says_nothing_of_its_answer(tmp_path):
    write_lines(tmp_path / "pool.jsonl", numbered(6, GENERATION))
    question, long = "Which way does the river bend here?", "first to the left and then to the right"
    room = len(encode(" " + long))

    def run(answers, **options):
        step = few_shot(GENERATION, shots=4, pool="pool.jsonl", tokenizer=SMALL, max_length=room + 30, **options)
        outcome = run_step(step, [{"context": question} | each for each in answers], folder=tmp_path, batch_rows=1)
        return [record["input_ids"] for record in outcome.records], outcome

    answers = [{"answer": "left"}, {"answer": long}]
    (before, warned), (swapped, _) = run(answers), run(answers[::-1])
    assert before != swapped
    assert "set `reserve`" in dict(warned.scope.warnings)[1]

    prompts, outcome = run(answers, reserve="longest")
    assert prompts == run(answers[::-1], reserve="longest")[0] == run(answers, reserve=room)[0]
    assert prompts == run([{"answer": "left"}, {"answer": "up", "aliases": [long]}], reserve="longest")[0]
    assert max(map(len, prompts)) <= 30
    assert [record["reserve"] for record in outcome.records] == [room, room]
    assert (outcome.scope.counts[f"prompts with a reserve of {room} tokens"], outcome.scope.warnings) == (2, [])
    assert "answers longer than the reserve" not in outcome.scope.counts
    assert run(answers, reserve=room - 1)[1].scope.counts["answers longer than the reserve"] == 1
    with pytest.raises(DataError, match="give `reserve` as a number"):
        run([{"answer": long * 9}], reserve="longest")


def test_the_longest_answer_is_that_of_the_whole_file_and_the_manifest_has_it(tmp_path, monkeypatch):
    monkeypatch.setattr(source_base, "PART_BYTES", 200)
    monkeypatch.setattr(lines, "RUN_BYTES", 100)
    write_jsonl(tmp_path / "raw" / "a.jsonl", [*numbered(20, GENERATION), {"context": "?", "answer": "so " * 20}])
    result = quick_build(tmp_path, steps=[few_shot(GENERATION, tokenizer=str(SMALL), reserve="longest")])
    room = len(encode(" so" * 20))
    assert result.pieces_built > 1
    assert manifest_of(result.path)["counts"][1]["figures"] == {f"prompts with a reserve of {room} tokens": 21}


@pytest.mark.parametrize("task", RECORDS)
def test_rows_for_llm_foundrys_collator_are_padded_under_its_names(task):
    options = {"shots": 2, "tokenizer": SMALL, "max_length": 40} | ({"reserve": 10} if task == GENERATION else {})
    plain = run_step(few_shot(task, **options), numbered(5, task)).records
    padded = run_step(few_shot(task, collator="llm-foundry", pad_id=70000, **options), numbered(5, task)).records
    for record, row in zip(plain, padded, strict=True):
        tokens, spans = record["input_ids"], record.get("continuation_span")
        if task == GENERATION:
            added = {"context": [70000] * (30 - len(tokens)) + tokens, "aliases": record["answers"]}
        elif task == "language_modeling":
            added = {"context": (tokens + [70000] * 40)[:40], "continuation_indices": list(range(*spans))}
        else:
            added = {
                "context_options" if task == "schema" else "query": [(each + [70000] * 40)[:40] for each in tokens],
                "continuation_indices": [list(range(*span)) for span in spans],
            }
        assert row == record | added


@pytest.mark.parametrize("prompt", ["", "Go on."])
@pytest.mark.parametrize("delimiter", ["\n", "\n\n", "\nQ: ", "\n ", "\t", " ", "|", ".\n"])
@pytest.mark.parametrize("pattern", [None, "llama3"])
def test_a_preamble_has_the_ids_of_its_whole_text_though_shots_are_encoded_once(pattern, delimiter, prompt, tmp_path):
    file = small_file()
    if pattern:
        split = {"type": "Split", "pattern": {"Regex": PATTERNS[pattern]}, "behavior": "Isolated", "invert": False}
        stages = [split, file["pre_tokenizer"] | {"use_regex": False}]
        file["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": stages}
    path, records = saved(file, tmp_path), [{"context": f"The {n} planes", "continuation": "cut."} for n in range(9)]
    step = few_shot(shots=4, tokenizer=path, example_delimiter=delimiter, prompt=prompt)
    for record, made in zip(records, run_step(step, records).table.to_pylist(), strict=True):
        asked = delimiter + record["context"]
        parts = (made["prompt"].removesuffix(asked), asked, " cut.")
        assert made["input_ids"] == [number for part in parts for number in library_encoder(path)(part)]


@pytest.fixture
def encoded_shots(monkeypatch):
    """How often each text that holds a shot has gone to the tokenizer."""
    seen, encode_all = Counter(), Tokenizer.encode_utf8

    def counting(self, texts, *marks):
        seen.update(text for text in map(bytes.decode, texts) if re.search(r"comes \d", text))
        return encode_all(self, texts, *marks)

    monkeypatch.setattr(Tokenizer, "encode_utf8", counting)
    return seen


@pytest.mark.parametrize("prelimiter", ["", "Q: "])
def test_each_shot_is_encoded_once_wherever_it_stands(prelimiter, encoded_shots):
    run_step(few_shot(shots=5, tokenizer=str(SMALL), prelimiter=prelimiter), numbered(30))
    assert encoded_shots == {f"{prelimiter}After {n} comes {n + 1}": 1 for n in range(30)}


@pytest.mark.slow
def test_a_pool_of_several_files_is_encoded_once_for_all_pieces_and_once_more_to_follow_the_prompt(
    encoded_shots, tmp_path, monkeypatch
):
    monkeypatch.setattr(source_base, "PART_BYTES", 500)
    monkeypatch.setattr(lines, "RUN_BYTES", 100)
    write_jsonl(tmp_path / "raw" / "a.jsonl", [{"context": f"Why {n}?", "continuation": "So."} for n in range(200)])
    write_jsonl(tmp_path / "pool" / "a.jsonl", numbered(6)[:3])
    write_jsonl(tmp_path / "pool" / "b.jsonl", numbered(6)[3:])
    step = few_shot(shots=3, tokenizer=str(SMALL), pool=str(tmp_path / "pool"), prompt="Go on.")
    assert quick_build(tmp_path, steps=[step]).pieces_built > 1
    assert encoded_shots == {f"{start}After {n} comes {n + 1}": 1 for start in ("", "Go on.\n") for n in range(6)}
