"""The `quality` step."""

import os
import subprocess
import sys
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

from shardwright.core.errors import RecipeError
from shardwright.steps.curation.rules.base import Texts
from support.plain_quality import PROSE, RULE_SETS, generated, tokens_of
from support.steps import make_step, prepare, run_step

TEXTS = generated(300)


def judged(texts, batch_rows=None, **options):
    done = run_step({"quality": options | {"mark": "why"}}, [{"text": text} for text in texts], batch_rows=batch_rows)
    return [(record["why"], record["text"]) for record in done.records]


def plainly(text, step):
    edited = text
    for name in step.rules:
        edited, measures = RULE_SETS[name](edited, getattr(step, name))
        for rule, value in measures.items():
            limit = getattr(getattr(step, name), rule)
            if isinstance(limit, bool):
                broken = limit and value
            else:
                broken = limit is not None and (value < limit if rule.startswith("min_") else value > limit)
            if broken:
                return f"{name}.{rule}", text
    return "", edited


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("Don't pay $3.14, (ever)...", "Don't pay $ 3.14 , ( ever ) ..."),
        ("well-known and/or 1990-95 snake_case -- ==", "well - known and / or 1990-95 snake_case -- = ="),
        ("我们用GPU。 किताब।", "我 们 用 GPU 。 किताब ।"),
    ],
)
def test_what_a_token_is(text, tokens):
    found = Texts(pa.array([text], pa.large_string())).tokens
    assert [each.decode("utf-32-le") for each in found.strings.to_pylist()] == tokens.split()
    assert tokens_of(text) == tokens.split()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in RULE_SETS),
        ("gopher", {"stop_words": ["的", "а", "#"]}),
        ("c4", {"terminal_punctuation": False, "max_word_length": 12, "min_line_words": None}),
        ("c4", {"citations": False, "javascript": False, "policy": False, "max_word_length": None}),
        ("fineweb", {"short_line_length": 10}),
    ],
)
def test_every_measure_is_the_plain_versions(name, options):
    rule_set = getattr(make_step({"quality": {name: options}}), name)
    edited, measures = rule_set.measure(Texts(pa.array(TEXTS, pa.large_string())))
    texts, plain = zip(*(RULE_SETS[name](text, rule_set) for text in TEXTS), strict=True)
    measures = dict(measures)
    assert list(measures) == list(plain[0])
    for rule, values in measures.items():
        assert values.tolist() == [each[rule] for each in plain], rule
        assert np.count_nonzero(values) > 3, f"the texts hardly try {rule}"
    assert edited.strings.to_pylist() == list(texts)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {
            "rules": ["c4", "fineweb", "gopher_repetition", "gopher"],
            "c4": {"terminal_punctuation": False, "curly_bracket": False, "min_sentences": 2},
            "gopher": {"min_words": 5, "min_stop_words": None, "min_alphabetic": 0.5},
        },
    ],
)
def test_a_text_fails_at_its_first_broken_rule_in_any_batch(options):
    expected = [plainly(text, make_step({"quality": options})) for text in [*TEXTS, PROSE]]
    assert len({why for why, _ in expected}) > 8
    assert judged([*TEXTS, PROSE] * 3, **options) == expected * 3
    assert judged(TEXTS[:40], batch_rows=1, **options) == expected[:40]


@pytest.mark.parametrize("name", RULE_SETS)
def test_a_text_with_nothing_in_it_is_judged_alone_too(name):
    expected = [plainly(text, make_step({"quality": {"rules": name}})) for text in TEXTS[:6]]
    assert judged(TEXTS[:6], batch_rows=1, rules=name) == expected


def test_a_threshold_itself_passes():
    limits = [{"min_words": 75}, {"min_words": 76}, {"max_words": 75}, {"max_words": 74}]
    assert len(PROSE.split()) == 75
    assert [judged([PROSE], gopher=each)[0][0] for each in limits] == ["", "gopher.min_words", "", "gopher.max_words"]


@pytest.mark.parametrize("line_end", ["\r\n", "\r"])
def test_other_line_ends_give_the_same_verdicts(line_end):
    other = judged([text.replace("\n", line_end) for text in TEXTS], rules=["gopher_repetition", "fineweb"])
    assert [why for why, _ in other] == [why for why, _ in judged(TEXTS, rules=["gopher_repetition", "fineweb"])]
    assert [text for _, text in other] == [text.replace("\n", line_end) for text in TEXTS]


def test_without_mark_it_drops_what_it_would_mark_and_counts_each_rule():
    texts = [*TEXTS, f"Home | About\n{PROSE}[3]\nWe use cookies on this site.", PROSE]
    marked, done = judged(texts), run_step({"quality": {}}, pa.table({"text": texts}))
    assert done.records == [{"text": text} for why, text in marked if not why]
    assert done.records[-2:] == [{"text": PROSE}] * 2
    edited = sum(text != given for (_, text), given in zip(marked, texts, strict=True))
    assert done.scope.counts == Counter(why for why, _ in marked if why) + Counter({"texts edited": edited})


def test_only_a_step_that_changes_no_record_is_kept_as_a_mask():
    options = [{"rules": "gopher"}, {"rules": "gopher", "mark": "why"}, {"rules": "c4"}]
    assert [prepare({"quality": each}).filters for each in options] == [True, False, False]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rules": ["gofer"]}, r"rules\[0\]: it should be 'gopher', "),
        ({"gopher": {"min_word": 3}}, "gopher: unknown key 'min_word': did you mean 'min_words'"),
        ({"gopher": {"max_hashes": False}}, "gopher.max_hashes: it should be a valid number"),
        ({"fineweb": {"max_short_lines": 67}}, "fineweb.max_short_lines: it should be less than or equal to 1"),
        ({"rules": "gopher", "c4": {"policy": False}}, "`c4` has options, but is not among `rules`"),
        ({"mark": "text"}, "`mark` would overwrite the text"),
    ],
)
def test_a_mistaken_option_is_refused(options, message):
    with pytest.raises(RecipeError, match=message):
        make_step({"quality": options})


@pytest.mark.slow
def test_verdicts_are_the_same_without_the_processors_vector_instructions():
    program = (
        "from support.plain_quality import generated; from support.steps import run_step;"
        "done = run_step({'quality': {'mark': 'why'}}, [{'text': text} for text in generated(300)]);"
        "print([record['why'] for record in done.records])"
    )
    extras = " ".join(np.show_config("dicts")["SIMD Extensions"].get("found", []))
    plain = {
        "NPY_DISABLE_CPU_FEATURES": extras,
        "ARROW_USER_SIMD_LEVEL": "NONE",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    printed = subprocess.check_output([sys.executable, "-c", program], env=os.environ | plain, text=True)
    assert printed.strip() == str([why for why, _ in judged(TEXTS)])
