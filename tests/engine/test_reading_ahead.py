"""Workers share the reading of a file from which `few_shot` draws its shots, and no byte depends on that."""

import inspect
import os
import signal
from collections import Counter
from enum import StrEnum
from pathlib import Path

import pytest

import shardwright as sw
from shardwright.engine.cache import stored_values
from shardwright.sources import base as source_base
from shardwright.sources import memory
from shardwright.sources.shared import lines
from shardwright.steps.tokenizing.shapes import PATTERNS
from shardwright.steps.tokenizing.tokenizer import Tokenizer
from support.building import quick_build, shardwright, write_jsonl, write_recipe
from support.tokenizing import SMALL, saved, small_file

QUESTIONS = [{"context": f"After {n % 70} comes", "continuation": f"{n % 70 + 1}.", "kind": n % 2} for n in range(80)]


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(source_base, "PART_BYTES", 1000)
    monkeypatch.setattr(lines, "RUN_BYTES", 300)


@pytest.fixture
def loaded(small_parts, monkeypatch):
    """The stored results that were loaded without damage."""
    found, load = [], stored_values.load

    def noting(root, block):
        value = load(root, block)
        found.append(block)
        return value

    monkeypatch.setattr(stored_values, "load", noting)
    return found


def few_shot(**options):
    return {"few_shot": {"task": "language_modeling", "shots": 3, "tokenizer": str(SMALL), **options}}


def build_on_three(folder, run=(), **keys):
    """With one thread, which the build takes for three workers."""
    return quick_build(folder, run={"workers": 3, **dict(run)}, **keys)


def assert_as_on_one_worker(folder, **keys):
    shared = build_on_three(folder, **keys)
    alone = quick_build(folder, **keys | {"output": {"path": "alone"}})
    assert shared.digest == alone.digest
    assert list(sw.open(shared)) == list(sw.open(alone))
    assert shared.pieces_built > 3
    return shared


@pytest.mark.parametrize(
    "options",
    [
        {"shots": 1, "prompt": "Go on."},
        {"shots": 2, "example_delimiter": "\n\n"},
        {"category": "kind", "max_length": 30},
        {"example_delimiter": "|"},
        {"tokenizer": None},
    ],
    ids=str,
)
def test_the_prompts_are_those_of_one_worker(options, tmp_path, loaded):
    write_jsonl(tmp_path / "raw" / "a.jsonl", QUESTIONS)
    write_jsonl(tmp_path / "raw" / "b.jsonl", QUESTIONS[:5])
    result = assert_as_on_one_worker(tmp_path, steps=[few_shot(**options)])
    assert len(loaded) == result.pieces_built - 1


@pytest.mark.parametrize("shots", [1, 2, 3])
def test_so_they_are_where_a_shot_is_encoded_with_the_line_break_after_it(shots, tmp_path, loaded):
    file = small_file()
    split = {"type": "Split", "pattern": {"Regex": PATTERNS["llama3"]}, "behavior": "Isolated", "invert": False}
    file["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [split, file["pre_tokenizer"] | {"use_regex": False}]}
    write_jsonl(tmp_path / "raw" / "a.jsonl", QUESTIONS)
    assert_as_on_one_worker(tmp_path, steps=[few_shot(shots=shots, tokenizer=saved(file, tmp_path), prelimiter="Q: ")])
    assert loaded


def test_so_they_are_with_bad_records_and_one_shot_that_ends_in_a_space(tmp_path, loaded):
    odd = [*[{"context": None, "continuation": "x" * 50}] * 30, {"context": "Blank", "continuation": ""}]
    write_jsonl(tmp_path / "raw" / "a.jsonl", [*QUESTIONS[:40], *odd, *QUESTIONS[40:]])
    result = assert_as_on_one_worker(tmp_path, steps=[few_shot(shots=20)], on_bad_record="skip")
    assert (result.rows, result.rejected) == (81, 30)
    assert loaded


def test_each_shot_is_encoded_before_the_pieces_and_never_again(tmp_path, monkeypatch, loaded):
    seen, encode = Counter(), Tokenizer.encode_utf8

    def counting(self, texts, *marks):
        seen.update((text.decode(), bool(loaded)) for text in texts if text.startswith(b"After"))
        return encode(self, texts, *marks)

    monkeypatch.setattr(Tokenizer, "encode_utf8", counting)
    write_jsonl(tmp_path / "raw" / "a.jsonl", QUESTIONS[:70])
    build_on_three(tmp_path, steps=[few_shot()])
    assert seen == {(f"After {n} comes {n + 1}.", False): 1 for n in range(70)}


def logged(record, log):
    with open(log, "a") as stream:
        stream.write(f"{record['n']}\n")
    return record


@pytest.mark.slow
@pytest.mark.parametrize("checkpoint", [True, False])
def test_an_earlier_step_runs_once_for_the_pool_however_many_processes_there_are(checkpoint, tmp_path):
    count, log = 900, tmp_path / "log"
    records = [{"n": n, "context": f"Why {n}?", "continuation": "So.", "room": "x" * 20_000} for n in range(count)]
    earlier = {"map": {"function": logged, "kwargs": {"log": str(log)}, "checkpoint": checkpoint}}
    keys = {"inputs": str(write_jsonl(tmp_path / "a.jsonl", records)), "steps": [earlier, few_shot()]}
    result = sw.build(sw.Recipe(**keys, output={"path": str(tmp_path / "out")}), workers=3)
    assert result.pieces_built == 3
    assert Counter(map(int, log.read_text().split())) == dict.fromkeys(range(count), 1 if checkpoint else 2)


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(path.read_bytes().replace(b"A", b"B"))])
def test_a_damaged_result_is_not_used(damage, tmp_path, monkeypatch, loaded):
    save = stored_values.save

    def damaging(root, file, value):
        block = save(root, file, value)
        if file.endswith("-1"):
            damage(Path(root.url, file))
        return block

    monkeypatch.setattr(stored_values, "save", damaging)
    write_jsonl(tmp_path / "raw" / "a.jsonl", QUESTIONS)
    result = assert_as_on_one_worker(tmp_path, steps=[few_shot()])
    assert len(loaded) == result.pieces_built - 1


class Kind(StrEnum):
    EVEN, ODD = "even", "odd"


def with_kind(record):
    return record | {"kind": list(Kind)[record["kind"]]}


def test_categories_of_the_users_own_class_are_left_to_each_worker(tmp_path, loaded):
    write_jsonl(tmp_path / "raw" / "a.jsonl", QUESTIONS)
    assert_as_on_one_worker(tmp_path, steps=[{"map": {"function": with_kind}}, few_shot(category="kind")])
    assert not loaded


@pytest.mark.slow
def test_records_in_memory_are_read_ahead_too(tmp_path, loaded):
    assert_as_on_one_worker(tmp_path, inputs=QUESTIONS, steps=[few_shot()])
    assert loaded


@pytest.mark.parametrize("workers", [1, 3])
def test_records_in_memory_do_not_all_travel_with_each_piece(tmp_path, small_parts, monkeypatch, workers):
    packed, pack = [], memory.pack

    def noting(data, start, stop):
        packed.extend(range(start, stop))
        return pack(data, start, stop)

    monkeypatch.setattr(memory, "pack", noting)
    result = quick_build(tmp_path, inputs=QUESTIONS, steps=[few_shot()], run={"workers": workers})
    assert result.pieces_built > 10
    # For its own piece, for the pool, and to be read ahead.
    assert max(Counter(packed).values()) <= 3


def test_the_longest_answer_is_read_ahead_too(tmp_path, loaded):
    write_jsonl(tmp_path / "raw" / "a.jsonl", QUESTIONS)
    task = {"task": "generation_task_with_answers", "fields": {"answer": "continuation"}}
    assert_as_on_one_worker(tmp_path, steps=[few_shot(**task, shots=0, reserve="longest")])
    assert loaded


@pytest.mark.slow
def test_a_second_step_does_not_get_the_shots_of_the_first(tmp_path, loaded):
    write_jsonl(tmp_path / "raw" / "a.jsonl", QUESTIONS)
    result = assert_as_on_one_worker(tmp_path, steps=[few_shot(), few_shot(shots=1, fields={"context": "prompt"})])
    assert len(loaded) == result.pieces_built


def test_nothing_is_read_ahead_where_room_is_short(tmp_path, loaded):
    write_jsonl(tmp_path / "raw" / "a.jsonl", QUESTIONS)
    assert build_on_three(tmp_path, {"keep_pieces": False}, steps=[few_shot()]).pieces_built > 3
    assert not loaded


def test_a_failed_build_names_the_record_and_leaves_no_result_behind(tmp_path, loaded):
    write_jsonl(tmp_path / "raw" / "a.jsonl", [*QUESTIONS, {"context": 7, "continuation": "x"}])
    with pytest.raises(sw.DataError, match=r"a\.jsonl, row 81: .*'context' must be text"):
        build_on_three(tmp_path, steps=[few_shot()])
    assert loaded
    assert not [path for path in (tmp_path / "out" / ".work" / "scattered").rglob("*") if path.is_file()]


def broken_at(path, line):
    content = write_jsonl(path, QUESTIONS).read_text().splitlines(keepends=True)
    path.write_text("".join([*content[: line - 1], "{broken\n", *content[line:]]))


def test_the_error_is_that_of_the_first_piece_though_a_later_file_fails_to_be_read_ahead(tmp_path, loaded):
    write_jsonl(tmp_path / "raw" / "a.jsonl", [QUESTIONS[0], {"context": 7, "continuation": "x"}])
    broken_at(tmp_path / "raw" / "b.jsonl", 70)
    with pytest.raises(sw.DataError, match=r"a\.jsonl, row 2: "):
        build_on_three(tmp_path, steps=[few_shot()])


@pytest.mark.slow
def test_a_bad_line_that_no_question_needs_does_not_fail_the_build(tmp_path, loaded):
    broken_at(tmp_path / "a.jsonl", 70)
    write_jsonl(tmp_path / "b.jsonl", QUESTIONS)
    inputs = [{"path": "a.jsonl", "limit": 50, "steps": [{"filter": {"function": lambda _: False}}]}, "b.jsonl"]
    assert assert_as_on_one_worker(tmp_path, inputs=inputs, steps=[few_shot()]).rows == len(QUESTIONS)


def test_nothing_is_read_for_a_step_that_a_later_checkpoint_spares(tmp_path, loaded):
    write_jsonl(tmp_path / "raw" / "a.jsonl", [each | {"n": n} for n, each in enumerate(QUESTIONS)])
    earlier = {"map": {"function": logged, "kwargs": {"log": str(log := tmp_path / "log")}, "checkpoint": False}}
    steps = [earlier, few_shot(), {"select": {"fields": ["context", "prompt"], "checkpoint": True}}]
    build_on_three(tmp_path, steps=steps)
    log.unlink()
    assert build_on_three(tmp_path, steps=steps, dedup={"field": "context"}).pieces_built > 3
    assert not log.exists()


def dying_once(record, flag):
    if os.path.exists(flag):
        os.unlink(flag)
        os.kill(os.getppid(), signal.SIGKILL)
    return record


@pytest.mark.slow
def test_the_next_build_removes_what_a_killed_one_has_read_ahead(tmp_path):
    records = [{"context": f"Why {n}?", "continuation": "So.", "room": "x" * 20_000} for n in range(900)]
    write_jsonl(tmp_path / "raw" / "a.jsonl", records)
    (tmp_path / "kill.py").write_text(f"import os, signal\n\n{inspect.getsource(dying_once)}")
    (flag := tmp_path / "flag").touch()
    later = {"map": {"function": "kill:dying_once", "kwargs": {"flag": str(flag)}}}
    recipe = write_recipe(tmp_path, steps=[few_shot(), later], run={"workers": 2})
    scattered = tmp_path / "out" / ".work" / "scattered"
    shardwright("build", recipe, status=-signal.SIGKILL)
    assert len(list(scattered.glob("*/*/*"))) == 3
    shardwright("build", recipe)
    assert not list(scattered.iterdir())
