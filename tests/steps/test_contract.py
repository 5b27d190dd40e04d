"""What every registered step owes the engine. A new step needs one line in `EXAMPLES`.

A plug-in brings its example as the fixture `<name>_options`.
"""

import json
import shutil

import pyarrow as pa
import pytest

from shardwright.core.errors import RecipeError
from shardwright.steps import STEPS
from support.building import TOKENIZER
from support.steps import batch_of, make_step, prepare, run_step

EXAMPLES = {
    "map": {"function": "mine:shout", "depends_on": "tokenizer.json"},
    "flat_map": {"function": "mine:words"},
    "filter": {"function": "mine:lucky"},
    "select": {"fields": ["text", "score"]},
    "rename": {"fields": {"text": "body"}},
    "cast": {"fields": {"score": "float32"}},
    "drop_nonfinite": {"fields": "score"},
    "decontaminate": {"against": "questions.jsonl"},
    "extract_text": {"field": "text", "into": "body"},
    "language": {"mark": "language"},
    "quality": {"rules": ["c4"], "c4": {"terminal_punctuation": False, "min_sentences": 1}},
    "mask_pii": {},
    "tokenize": {"tokenizer": "tokenizer.json"},
    "chat": {
        "tokenizer": "tokenizer.json",
        "template": "{% for m in messages %}{{ m.role }}: {% generation %}{{ m.content }}{% endgeneration %}\n"
        "{% endfor %}",
    },
    "few_shot": {"task": "language_modeling", "shots": 2},
}
MINE = """
def shout(record): return record | {"text": record["text"].upper()}
def words(record): return [{"word": word} for word in record["text"].split()]
def lucky(record, rng): return rng.random() < 0.5
"""


def records():
    return [
        {
            "text": f"the number {n}",
            "score": n / 2 if n % 5 else float("inf"),
            "messages": [{"role": "user", "content": f"{n}?"}, {"role": "assistant", "content": "yes"}],
            "context": f"after {n} comes",
            "continuation": str(n + 1),
        }
        for n in range(20)
    ]


def project(folder):
    folder.mkdir()
    shutil.copy(TOKENIZER, folder / "tokenizer.json")
    (folder / "mine.py").write_text(MINE)
    (folder / "questions.jsonl").write_text('{"question": "The number 3?"}\n')
    return folder


@pytest.fixture(params=STEPS.names())
def name(request):
    return request.param


@pytest.fixture
def given(name, request):
    return {name: EXAMPLES[name] if name in EXAMPLES else request.getfixturevalue(f"{name}_options")}


@pytest.fixture
def operation(given, tmp_path):
    return prepare(given, project(tmp_path / "one"))


def test_it_knows_its_name_and_describes_its_options(name):
    step = STEPS.get(name)
    assert step.name == name
    assert all(each.get("description") for each in step.model_json_schema()["properties"].values())


def test_it_refuses_an_unknown_option(name, given):
    with pytest.raises(RecipeError, match="unknown key 'colour'"):
        make_step({name: given[name] | {"colour": 1}})


def test_its_identity_does_not_depend_on_the_folder(given, operation, tmp_path):
    assert prepare(given, project(tmp_path / "two")).fingerprint == operation.fingerprint
    assert str(tmp_path) not in json.dumps([make_step(given).describe(), dict(operation.environment)])


@pytest.mark.parametrize(
    "url", ["https://me:hush@host.test", "https://me:hush?x@host.test/a.json", "https://host.test/a.json#key=hush"]
)
@pytest.mark.parametrize(
    "step",
    [
        lambda url: {"tokenize": {"tokenizer": url}},
        lambda url: {"chat": {"tokenizer": "tokenizer.json", "template": url}},
        lambda url: {"few_shot": {"task": "schema", "pool": url}},
        lambda url: {"map": {"function": "mine:shout", "kwargs": {"place": url}, "depends_on": url}},
        lambda url: {"decontaminate": {"against": url}},
    ],
    ids=["tokenize", "chat", "few_shot", "map", "decontaminate"],
)
def test_a_description_shows_no_credential_of_a_url(step, url):
    assert "hush" not in json.dumps(make_step(step(url)).describe())


def test_its_results_depend_on_neither_the_batches_nor_their_form(operation):
    whole = run_step(operation, records())
    assert whole.rows == sorted(whole.rows)
    assert len(set(whole.ids)) == len(whole.ids) == whole.table.num_rows > 0
    for data in (records(), pa.Table.from_pylist(records())):
        for size in (1, 7):
            cut = run_step(operation, data, batch_rows=size)
            assert (cut.table, cut.ids) == (whole.table, whole.ids)


def test_no_records_give_no_results(operation):
    assert run_step(operation, []).batches == []


def test_what_it_claims_is_true(operation):
    done = run_step(operation, records())
    assert (done.records != run_step(operation, records(), seed=1).records) == operation.uses_seed
    if operation.one_to_one:
        assert done.ids == batch_of(records()).origins.id.tolist()
    if operation.replaces:
        assert operation.replaces not in done.table.column_names
    if operation.largest_token is not None and "input_ids" in done.table.column_names:
        assert max(max(each) for each in done.table["input_ids"].to_pylist()) <= operation.largest_token


def test_an_empty_record_is_kept_dropped_or_rejected_by_its_row(name, operation):
    done = run_step(operation, [*records()[:3], {}, *records()[3:]], skip=True)
    assert [row for row, _ in done.rejected] == ([] if name == "filter" else [3])
    assert not set(done.rows) & {row for row, _ in done.rejected}
