"""The `language` step."""

import sys

import pycld2
import pytest

from shardwright.core.errors import RecipeError
from support.steps import prepare, run_step

SAMPLES = {
    "en": "The children walked home from school together, and talked about what they would do in the holidays.",
    "de": "Die Kinder gingen von der Schule nach Hause und sprachen darüber, was sie in den Ferien tun wollten.",
    "ru": "Дети вместе шли домой из школы и говорили о том, что они будут делать во время летних каникул.",
    "he": "הילדים הלכו יחד הביתה מבית הספר ודיברו על מה שהם יעשו בחופשה הגדולה של הקיץ.",
    "ja": "子どもたちは学校から一緒に歩いて帰りながら、休みに何をするかを話していました。",
    "zh": "孩子們放學後一起走路回家，談論著他們在假期裡要做些什麼事情。",
    "und": "12345 67890",
}
RECORDS = [{"text": text} for text in SAMPLES.values()]


def detected(texts, **options):
    done = run_step({"language": {"mark": "language"} | options}, [{"text": text} for text in texts])
    return [record["language"] for record in done.records]


def test_mark_writes_standard_codes_and_keeps_all():
    assert detected([*SAMPLES.values(), ""]) == [*SAMPLES, "und"]
    assert detected(SAMPLES.values(), keep="en") == list(SAMPLES)


def test_it_keeps_the_named_languages_and_counts_the_others():
    done = run_step({"language": {"keep": ["en", "zh", "und"]}}, RECORDS * 2)
    assert [record["text"] for record in done.records] == [SAMPLES["en"], SAMPLES["zh"], SAMPLES["und"]] * 2
    assert done.scope.counts == {"de": 2, "ru": 2, "he": 2, "ja": 2}


def test_a_mixed_text_needs_min_share_in_one_language():
    mixed = [" ".join([SAMPLES["en"]] * 2 + [SAMPLES["de"]])]
    assert (detected(mixed), detected(mixed, min_share=0.9)) == (["en"], ["und"])


def test_no_character_makes_it_fail():
    everything = "".join(chr(code) for code in range(sys.maxunicode + 1) if not 0xD800 <= code < 0xE000)
    assert detected([everything, f"\0\x85{SAMPLES['en']}\uffff"])[1] == "en"


def test_text_is_not_read_as_html():
    assert detected([f"<{SAMPLES['de']}>"]) == ["de"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "give `keep`"),
        ({"keep": ["English"]}, "no language has the code 'English': write 'en'"),
        ({"keep": "eng"}, "did you mean 'en'"),
        ({"keep": ["sv", False]}, 'for Norwegian, write "no" in quotes'),
    ],
)
def test_a_mistaken_option_is_refused(options, message):
    with pytest.raises(RecipeError, match=message):
        prepare({"language": options})


def test_without_the_library_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "pycld2", None)
    with pytest.raises(RecipeError, match=r"install shardwright\[language\]"):
        prepare({"language": {"keep": "en"}})


def test_another_model_has_another_fingerprint(monkeypatch):
    before = prepare({"language": {"keep": "en"}}).fingerprint
    monkeypatch.setattr(pycld2, "VERSION", "V3")
    assert prepare({"language": {"keep": "en"}}).fingerprint != before
