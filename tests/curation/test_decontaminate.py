import gzip
import json
import random
import re
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardwright as sw
from support.building import manifest_of, quick_build, write_jsonl
from support.steps import prepare, run_step
from support.wording import chinese, mixed_text, plain_words, prose

QUESTION = "Janet’s well-fed ducks lay 1,600 eggs per day, and she doesn't eat 2+2 of them. How many are left?"
TEMPLATE = "The following is a multiple choice question about general knowledge, so choose the one best answer below."


def verdicts(folder, items, texts, **options):
    write_jsonl(folder / "evals" / "test.jsonl", [{"question": each} if type(each) is str else each for each in items])
    step = {"decontaminate": {"against": "evals", "mark": "hit"} | options}
    return [each["hit"] for each in run_step(step, [{"text": text} for text in texts], folder=folder).records]


def hits(*arguments, **options):
    return list(map(bool, verdicts(*arguments, **options)))


def within(text):
    return f"{prose(1, 30)} {text} {prose(2, 30)}"


@pytest.mark.parametrize("item", [QUESTION, "Who wrote the well-known “Émile”?"])
@pytest.mark.parametrize(
    "change",
    [
        str.upper,
        lambda text: text.replace(" ", " \n\t"),
        lambda text: re.sub(r"[^\w\s]", "", text),
        lambda text: re.sub(r"[^\w\s]", r" \g<0> ", text),
        lambda text: text.replace(" ", "", 3).replace("É", "E\u0301"),
    ],
)
def test_a_hit_survives_changes_of_case_spacing_and_punctuation(tmp_path, item, change):
    assert hits(tmp_path, [item], [within(change(item)), within("")]) == [True, False]


def test_a_hit_takes_as_many_whole_words_as_the_option_says_all_in_one_text(tmp_path):
    words = prose(3, 40).split()
    twelve, thirteen = " ".join(words[9:21]), " ".join(words[9:22])
    texts = [within(thirteen), within(twelve), twelve, words[21], f"x{thirteen}", f"{thirteen}x"]
    assert hits(tmp_path, [" ".join(words)], texts) == [True] + [False] * 5
    assert hits(tmp_path, [" ".join(words)], texts, words=12) == [True, True, True, False, True, True]


def test_a_short_item_must_be_there_whole_and_a_tiny_one_must_be_the_whole_text(tmp_path):
    items = ["What is the capital of France?", "Yes", "1 2 3 4 5", "?"]
    texts = [within(items[0]), within("What is the capital of Spain?"), within("yes 1 2 3 4 5"), "YES!", "", "?"]
    assert hits(tmp_path, items, texts) == [True, False, False, True, False, False]
    assert hits(tmp_path, items, [within("yes")], min_words=1) == [True]


def test_text_without_spaces(tmp_path):
    long, short = chinese(1, 60), chinese(2, 9)
    texts = [chinese(3, 50) + each + chinese(4, 50) for each in (long[10:36], f"{short[:4]}，{short[4:]}", long[:13])]
    assert hits(tmp_path, [long, short], texts) == [True, True, False]


def test_boilerplate_is_no_hit_but_the_items_that_have_it_still_are(tmp_path):
    own = [prose(10 + n, length) for n, length in enumerate([20, 8, 2, 20, 20, 20])]
    items = [f"{TEMPLATE} {each}" for each in own]
    texts = [TEMPLATE, f"{TEMPLATE} {own[0].split()[0]}", own[2], own[0], own[1], items[2]]
    assert hits(tmp_path, items, map(within, texts)) == [False] * 3 + [True] * 3
    assert hits(tmp_path, items, [within(TEMPLATE)], max_shared=6) == [True]


@pytest.mark.parametrize("shared", [TEMPLATE, "Which of the following is true?"])
def test_a_field_that_many_items_have_alike_is_boilerplate(tmp_path, shared):
    items = [{"question": shared, "choices": [prose(10 + n, 3), prose(30 + n, 3)]} for n in range(9)]
    assert hits(tmp_path, items, [within(shared), within("\n".join(items[4]["choices"]))]) == [False, True]


def test_an_item_that_its_file_repeats_is_still_found(tmp_path):
    assert hits(tmp_path, [QUESTION] * 9, [within(QUESTION)]) == [True]


def test_a_short_question_that_its_file_repeats_gets_a_warning_whose_advice_finds_it(tmp_path):
    question = "Which river runs through the old town of Prague?"
    assert hits(tmp_path, [question] * 6, [within(question), question]) == [False, True]
    (warning,) = prepare({"decontaminate": {"against": "evals"}}, tmp_path).warnings
    assert f"6 items have the text {question!r}" in warning and "raise `max_shared`" in warning
    assert hits(tmp_path, [question] * 6, [within(question)], max_shared=6) == [True]
    assert not prepare({"decontaminate": {"against": "evals", "max_shared": 6}}, tmp_path).warnings


@pytest.mark.parametrize(
    "nested",
    [
        lambda text: [{"role": "user", "content": text}, {"role": "assistant", "content": "Vltava"}],
        lambda text: {"stem": text, "choices": ["Vltava", "Elbe"]},
        lambda text: [{"context": prose(5, 40), "qas": [{"question": text, "id": "q1"}]}],
    ],
)
def test_a_short_question_inside_an_object_is_found(tmp_path, nested):
    question, phrase = "Which river runs through old Prague?", "I do not know."
    items = [{"item": nested(question)}, {"item": nested(phrase)}]
    assert hits(tmp_path, items, [within(question), within(phrase)]) == [True, False]


@pytest.mark.parametrize("seed", range(3))
def test_hits_are_those_of_a_plain_search_in_many_scripts(tmp_path, seed):
    chance = random.Random(seed)
    items = [mixed_text(chance, chance.choice([2, 5, 12])) for _ in range(15)]
    cuts = [item[chance.randrange(9) : -chance.randrange(9) or None] for item in items * 4]
    texts = [mixed_text(chance, 2) + cut + mixed_text(chance, 2) for cut in cuts]

    def runs(words, least=0):
        found = ((a, b) for a in range(len(words)) for b in range(a + max(least, 1), len(words) + 1))
        return [(a, letters) for a, b in found if len(letters := "".join(words[a:b])) >= 2 * least]

    passages = set()
    for words in map(plain_words, items):
        shortest = set(dict(reversed(runs(words, 6))).values())
        passages |= shortest or ({"".join(words)} if runs(words, 4) else set())
    expected = [any(letters in passages for _, letters in runs(plain_words(text))) for text in texts]
    assert hits(tmp_path, items, texts, words=6) == expected
    assert 5 < sum(expected) < 55


def test_a_build_counts_hits_for_each_file_of_any_format_and_quotes_them(tmp_path):
    a, b, c = (prose(n, 13) for n in (10, 11, 12))
    write_jsonl(tmp_path / "evals" / "clean.jsonl", [{"question": prose(13, 13)}])
    pq.write_table(pa.table({"meta": [{"q": "none"}, {"q": a}]}), tmp_path / "evals" / "one.parquet")
    (tmp_path / "two.csv").write_bytes(f"\ufeffid;question\r\n1;{b}\r\n2;{a}\r\n".encode())
    (tmp_path / "three.jsonl.gz").write_bytes(gzip.compress(json.dumps({"question": b, "answer": c}).encode()))
    write_jsonl(tmp_path / "raw" / "a.jsonl", [{"text": within(each)} for each in (a.upper(), c, b, b)])
    against = ["evals/*", {"path": "two.csv", "delimiter": ";"}, tmp_path / "three.jsonl.gz"]
    step = {"against": against, "fields": ["question", "meta.q"]}

    built = quick_build(tmp_path, steps=[{"decontaminate": step | {"report": True}}])
    report = [json.loads(line) for line in Path(built.path, "dropped.jsonl").read_text().splitlines()]
    assert [each["row"] for each in report] == [1, 3, 4]
    assert report[1]["reason"] == f'two.csv, row 1: "{b}"; three.jsonl.gz, row 1: "{b}"'
    assert [each["text"] for each in sw.open(built.path)] == [within(c)]
    assert str(tmp_path) not in json.dumps(manifest := manifest_of(built.path))
    assert manifest["counts"][1]["figures"] == {
        "contaminated": 3,
        "hits in clean.jsonl": 0,
        "hits in one.parquet": 1,
        "hits in three.jsonl.gz": 2,
        "hits in two.csv": 3,
    }
    marked = sw.open(quick_build(tmp_path, steps=[{"decontaminate": step | {"mark": "hit"}}]).path)
    assert [marked[0]["hit"], marked[1]["hit"]] == [
        f'one.parquet, row 2: "{a.upper()}"; two.csv, row 2: "{a.upper()}"',
        "",
    ]

    write_jsonl(tmp_path / "evals" / "clean.jsonl", [{"question": c}])
    write_jsonl(tmp_path / "raw" / "b.jsonl", [{"text": "clean"}])
    assert list(sw.open(quick_build(tmp_path, steps=[{"decontaminate": step}]).path)) == [{"text": "clean"}]


@pytest.mark.parametrize(
    ("name", "content", "warning", "remedy"),
    [
        ("e.txt", "{0}\r\n{1}\r\n", "is read as one item", {"by": "line"}),
        ("e.json", '{{"examples": [{{"q": "{0}"}}, {{"q": "{1}"}}]}}', "records: examples", {"records": "examples"}),
        ("e.csv", "{0},A\n{1},B\nWho else?,A\n", "columns", {"columns": ["question", "answer"]}),
    ],
)
def test_a_file_whose_questions_may_be_misread_gets_a_warning(tmp_path, capsys, name, content, warning, remedy):
    questions = ["What is the capital of France?", "Who wrote the novel Middlemarch?"]
    (tmp_path / name).write_text(content.format(*questions))
    write_jsonl(tmp_path / "raw" / "a.jsonl", [{"text": within(each)} for each in (*questions, "")])
    assert quick_build(tmp_path, steps=[{"decontaminate": {"against": name}}]).rows > 1
    assert re.search(f"warning: step decontaminate: .*{name}: .*{warning}", capsys.readouterr().err)
    assert quick_build(tmp_path, steps=[{"decontaminate": {"against": {"path": name} | remedy}}]).rows == 1
    assert "warning" not in capsys.readouterr().err


def test_an_evaluation_file_that_is_passed_over_is_named_even_if_nothing_else_has_changed(tmp_path, capsys):
    write_jsonl(tmp_path / "evals" / "a.jsonl", [{"question": QUESTION}])
    write_jsonl(tmp_path / "raw" / "a.jsonl", [{"text": "Clean."}])
    quick_build(tmp_path, steps=[{"decontaminate": {"against": "evals"}}])
    write_jsonl(tmp_path / "evals" / "b.test", [{"question": TEMPLATE}])
    quick_build(tmp_path, steps=[{"decontaminate": {"against": "evals"}}])
    assert "1 file of `against` not read: b.test" in capsys.readouterr().err


def test_files_of_one_name_are_counted_apart(tmp_path):
    for folder, seed in (("a", 10), ("b", 11)):
        write_jsonl(tmp_path / folder / "test.jsonl", [{"question": prose(seed, 9)}])
    counts = run_step(
        {"decontaminate": {"against": ["a", "b"]}}, [{"text": prose(11, 9)}], folder=tmp_path
    ).scope.counts
    assert (counts["hits in test.jsonl of against[0]"], counts["hits in test.jsonl of against[1]"]) == (0, 1)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ('{"question": "a"}\n', {"fields": "questoin"}, r"e.jsonl has no item with text in 'questoin'.*question"),
        ('{"question": "a"}\n', {"fields": ["question", "anser"]}, "no evaluation item has text in 'anser'"),
        ('{"question": ""}\n', {"fields": "question"}, "has no item with text in 'question'$"),
        ("", {}, "e.jsonl has no item with text"),
        ('{"question": "a"}\n{"quest\n{"question": "a"}\n', {}, "e.jsonl, row 2, an evaluation item"),
        ("", {"against": "none/*.jsonl"}, "no file matches"),
        ("", {"against": [["some text"]]}, "expected the path"),
    ],
)
def test_evaluation_files_that_would_protect_nothing_are_refused(tmp_path, content, options, message):
    (tmp_path / "e.jsonl").write_text(content)
    with pytest.raises(sw.ShardwrightError, match=message):
        prepare({"decontaminate": {"against": "e.jsonl"} | options}, tmp_path)
