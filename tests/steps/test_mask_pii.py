"""The `mask_pii` step."""

import ipaddress
import random

import pytest

from shardwright.core.errors import RecipeError
from support.plain_masking import plainly_masked
from support.plain_quality import generated
from support.steps import make_step, run_step


def masked(texts, **options):
    done = run_step({"mask_pii": {"email": "E", "ip": "IP"} | options}, [{"text": text} for text in texts])
    return [record["text"] for record in done.records]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Write to ann.o'neil+news@mail.example.co.uk.", "Write to E."),
        ("<A_B@EXAMPLE.ORG>, 'c@d.io';mailto:e@f.de?subject=x\r\n", "<E>, 'E';mailto:E?subject=x\r\n"),
        ("josé.garcía@bücher.example, иван@пример.рф, a@b.xn--p1ai", "E, E, E"),
        ("请联系li@example.cn获取，或者8.8.8.8。", "请联系E获取，或者IP。"),
        ("mailto:a@b.org%2Cc@d.org-e@f.org'g@h.org", "mailto:EEE'E"),
        ("more...ann@example.com", "more...E"),
        ("From 8.8.4.4. Or http://1.1.1.1:80/a, 9.9.9.0/24, ip_8.8.8.8", "From IP. Or http://IP:80/a, IP/24, ip_IP"),
        ("8.8.8.8-8.8.8.9", "IP-IP"),
        ("[2606:4700:4700::1111]:53, 2a00:1450::/32, 2A00:1:2:3:4:5:6:7: down", "[IP]:53, IP/32, IP: down"),
        ("2a00:1:2:3:4:5:6:7:8080 2a00::8.8.8.8 ::ffff:8.8.8.8", "IP:8080 IP ::ffff:IP"),
    ],
)
def test_what_it_finds(text, expected):
    assert masked([text]) == [expected]


def test_what_it_leaves():
    texts = [
        "@handle, root@localhost, a @ b.com, ann at example dot com, react@18.2.0, +1 202 555 0100",
        "127.0.0.1 10.1.2.3 192.168.0.1 255.255.255.0 ::1 fe80::1 2001:db8::1",
        "1.2.3 v1.2.3.4 1.2.3.4.5 1.2.3.400 1.000.000.000 2024:10:05 20:15:00 std::vector",
        "",
    ]
    assert masked(texts) == texts


def test_addresses_planted_in_any_script_are_all_that_changes():
    chance, given, expected = random.Random(0), [], []
    for text in generated(200):
        at = chance.randint(0, len(text))
        address, mask = chance.choice(
            [
                (f"user{at}@example.com", "E"),
                (ipaddress.IPv4Address(8 << 24 | chance.getrandbits(24)), "IP"),
                (
                    ipaddress.IPv6Address(0x2A00 << 112 | chance.getrandbits(112) & chance.choice([0, 2**20 - 1, -1])),
                    "IP",
                ),
            ]
        )
        given.append(f"{text[:at]} {address} {text[at:]}")
        expected.append(f"{text[:at]} {mask} {text[at:]}")
    assert masked(given) == expected


@pytest.mark.slow
def test_it_equals_a_plain_version_on_scraps_of_addresses_among_any_script():
    scraps = [
        *[
            "ann",
            "Bö",
            "иван",
            "é",
            "中",
            "ไ",
            "ع",
            "@",
            "@",
            ".",
            ".",
            ".",
            ":",
            "::",
            "'",
            "-",
            "_",
            "%",
            "+",
            "1",
            "8",
            "255",
            "256",
            "08",
            "2a00",
            "2A0F",
            "ffff",
            "org",
            "xn--p1ai",
        ],
        *["ann@river.org", "@b.de", "8.8.8.8", "10.0.0.1", "2a00:1450::1", "2a00:1:2:3:4:5:6"],
        *" \n\r\u00a0",
    ]
    chance = random.Random(0)
    texts = [f"{text[:20]}{''.join(chance.choices(scraps, k=25))}" for text in generated(200) * 2]
    expected = list(map(plainly_masked, texts))
    assert masked(texts) == expected
    assert min(sum(mask in text for text in expected) for mask in ("E", "IP")) > 50


@pytest.mark.slow
def test_long_runs_that_nearly_match_are_left():
    texts = [f"{run * 50_000} @a@b." for run in ("a", "a.", "1.", "2000:12345:", "a@", "a'")] + ["a@" + "b1." * 50_000]
    assert masked([f"a@b.org{'-a' * 50_000}"]) == [f"E{'-a' * 50_000}"]
    assert masked(texts) == texts


def test_the_defaults_are_counted_and_either_kind_can_be_left():
    done = run_step({"mask_pii": {}}, [{"text": "a@b.org c@d.org\n8.8.8.8"}])
    assert done.records == [{"text": "email@example.com email@example.com\n192.0.2.1"}]
    assert done.scope.counts == {"e-mail addresses": 2, "IP addresses": 1}
    assert masked(["a@b.org 8.8.8.8"], email=None) == ["a@b.org IP"]
    assert masked(["a@b.org 8.8.8.8"], ip=None, email=r"\1") == [r"\1 8.8.8.8"]
    with pytest.raises(RecipeError, match="nothing to mask"):
        make_step({"mask_pii": {"email": None, "ip": None}})
