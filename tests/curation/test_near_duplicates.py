import random
import shutil
from collections import defaultdict
from itertools import pairwise

import numpy as np
import pytest

import shardwright as sw
from shardwright.core.text import minhash
from support.building import TOKENIZER, manifest_of, quick_build, shardwright, tree, write_jsonl, write_recipe
from support.tracing import traced
from support.wording import chinese, prose

NEAR = {"field": "text", "near": True}
SMALL_PARTITIONS = {"memory": 1000}


def write(folder, name, texts, start=0, **fields):
    records = [
        {"n": n, "text": text} | {k: v[n - start] for k, v in fields.items()} for n, text in enumerate(texts, start)
    ]
    write_jsonl(folder / "raw" / f"{name}.jsonl", records)


def survivors(folder, dedup=NEAR, **keys):
    return [record["n"] for record in sw.open(quick_build(folder, dedup=dedup, **keys).path)]


def changed(chance, text, share):
    return " ".join(f"x{chance.getrandbits(40)}" if chance.random() < share else word for word in text.split())


def families(seed, count):
    """Texts that each come from an earlier one, so that clusters are chains and trees, in random order."""
    chance, texts = random.Random(seed), [prose(seed, 60)]
    for n in range(count - 1):
        texts.append(changed(chance, chance.choice(texts[-9:]), 0.015) if chance.random() < 0.9 else prose(f"{n}", 60))
    chance.shuffle(texts)
    return texts


def plain_firsts(texts, near=True):
    """For each text, the first of its cluster, by the manual's rule."""
    width, differences = {True: (8, 112), 0.8: (7, 21)}[near]
    signatures, buckets, firsts = minhash.sign(texts), defaultdict(list), list(range(len(texts)))

    def first(n):
        while firsts[n] != n:
            n = firsts[n]
        return n

    for n, signature in enumerate(signatures.tolist()):
        for start in range(0, 112, width):
            bucket = buckets[start, *signature[start : start + width]]
            for other in {*bucket[:1], *bucket[-16:]}:
                one, two = sorted((first(n), first(other)))
                if one != two and (signatures[n] >> 12 != signatures[other] >> 12).sum() <= differences:
                    firsts[two] = one
            bucket.append(n)
    return list(map(first, range(len(texts))))


@pytest.mark.slow
@pytest.mark.parametrize("near", [True, 0.8])
def test_the_first_of_each_cluster_stays_in_partitions_of_any_size(tmp_path, near):
    texts = families(1, 1200)
    for start in range(0, len(texts), 100):
        write(tmp_path, f"{start:04d}", texts[start : start + 100], start)
    expected = sorted(set(plain_firsts(texts, near)))
    assert 100 < len(expected) < 700
    assert survivors(tmp_path, NEAR | {"near": near}) == expected
    assert survivors(tmp_path, NEAR | {"near": near}, run=SMALL_PARTITIONS, output={"path": "small"}) == expected
    assert manifest_of(tmp_path / "small" / "latest")["counts"][-1]["figures"] == {"similar text": 1200 - len(expected)}


@pytest.mark.slow
@pytest.mark.parametrize("near", [True, 0.8])
def test_a_cluster_that_is_larger_than_a_partition(tmp_path, near):
    chance, page = random.Random(0), prose(0, 60)
    texts = [changed(chance, page, 0.03 * (n % 5 == 0)) for n in range(1200)]
    for start in range(0, len(texts), 100):
        write(tmp_path, f"{start:04d}", texts[start : start + 100], start)
    assert survivors(tmp_path, NEAR | {"near": near}, run=SMALL_PARTITIONS) == sorted(set(plain_firsts(texts, near)))


@pytest.mark.slow
def test_any_workers_give_the_same_bytes(tmp_path):
    texts = families(2, 300)
    for start in range(0, len(texts), 100):
        write(tmp_path, f"{start:04d}", texts[start : start + 100], start)
    one = quick_build(tmp_path, dedup=NEAR, output={"path": "one"})
    shardwright("build", write_recipe(tmp_path, dedup=NEAR, run=SMALL_PARTITIONS | {"workers": 3}))
    assert tree(tmp_path / "out" / "latest") == tree(one.path)


@pytest.mark.slow
def test_recall_follows_theory_and_a_threshold_spares_what_is_less_similar(tmp_path):
    chance, texts, similarity = random.Random(0), [], []
    for n in range(2000):
        pair = (text := prose(n, 80)), changed(chance, text, chance.random() * 0.1)
        one, other = ({tuple(words[n : n + 5]) for n in range(76)} for words in map(str.split, pair))
        similarity.append(len(one & other) / len(one | other))
        texts += pair
    write(tmp_path, "a", texts)
    similarity = np.array(similarity)

    removed = ~np.isin(range(4000), survivors(tmp_path))
    assert not removed[::2].any()
    for low, high in pairwise([0, 0.5, 0.6, 0.7, 0.8, 0.9, 1]):
        chosen = (low < similarity) & (similarity <= high)
        theory = 1 - (1 - similarity[chosen] ** 8) ** 14
        assert abs(removed[1::2][chosen].sum() - theory.sum()) <= 3 * np.sqrt((theory * (1 - theory)).sum()) + 1

    for threshold in (0.5, 0.8, 0.95):
        removed = ~np.isin(range(4000), survivors(tmp_path, NEAR | {"near": threshold}))
        assert not removed[::2].any()
        assert not removed[1::2][similarity < threshold - 0.17].any()
        assert removed[1::2][similarity > min(threshold + 0.15, 0.99)].all()


def test_text_without_spaces_and_changes_of_form(tmp_path):
    page, english = chinese(1, 400), prose(1, 50)
    texts = [page, chinese(2, 400), f"{page[:200]}，变{page[201:]}", english, english.upper().replace(" ", ",\n")]
    write(tmp_path, "a", texts)
    assert survivors(tmp_path) == [0, 1, 3]


def test_short_texts_are_removed_only_if_they_are_the_same(tmp_path):
    distinct = [
        "",
        "C",
        "C++",
        "C#",
        ":-)",
        ":-(",
        "😀",
        "你好",
        "您好",
        "a b",
        "b a",
        "ab",
        "1 + 2 is 3 now ok",
        "4 + 5 is 9 now ok",
    ]
    write(tmp_path, "a", [*distinct, " ", "c++", "你好", "A\nb"])
    assert survivors(tmp_path) == list(range(len(distinct)))


def test_rules_apply_in_order(tmp_path):
    a, b = prose(1, 50), prose(2, 50)
    write(tmp_path, "a", [a, b, f"{b} more", f"{a} more"], url=["1", "1", "2", "3"])
    assert survivors(tmp_path, [{"field": "url"}, NEAR]) == [0, 2]
    count = manifest_of(tmp_path / "out" / "latest")["counts"][-1]
    assert (count["rows_in"], count["rows_out"], count["figures"]) == (4, 2, {"same url": 1, "similar text": 1})
    assert survivors(tmp_path, [NEAR, {"field": "url"}]) == [0]


def test_a_list_of_one_rule_is_that_rule(tmp_path):
    write(tmp_path, "a", ["a", "a"])
    assert manifest_of(quick_build(tmp_path, dedup=[{"field": "text"}]).path)["recipe"]["dedup"] == {"field": "text"}


@pytest.mark.parametrize(("given", "meant"), [("true", "True"), ("0.8", "0.8"), (1, "1.0")])
def test_near_may_come_from_a_variable_and_1_is_a_threshold(given, meant):
    assert repr(sw.Recipe(inputs="raw", output={"path": "out"}, dedup=NEAR | {"near": given}).dedup.near) == meant


def halves(record):
    return [record, record]


def test_the_text_is_signed_before_tokenize_removes_it_even_if_its_results_were_kept(tmp_path):
    write(tmp_path, "a", [prose(1, 50), prose(2, 50), f"{prose(1, 50)} more"])
    steps = [{"tokenize": {"tokenizer": str(TOKENIZER), "checkpoint": True}}]
    assert survivors(tmp_path, {"field": "text"}, steps=steps) == [0, 1, 2]
    assert survivors(tmp_path, steps=steps) == [0, 1]
    assert survivors(tmp_path, steps=[*steps, {"flat_map": {"function": halves}}]) == [0, 0, 1, 1]


def test_only_a_new_file_is_signed_and_a_new_threshold_signs_none(tmp_path, monkeypatch):
    signed, sign = [], minhash.sign
    monkeypatch.setattr(minhash, "sign", lambda texts: signed.extend(texts) or sign(texts))
    write(tmp_path, "b", [prose(1, 50), prose(2, 50)])
    assert survivors(tmp_path) == [0, 1]
    signed.clear()
    write(tmp_path, "a", [new := f"{prose(2, 50)} more"], 2)
    assert survivors(tmp_path) == survivors(tmp_path, NEAR | {"near": 0.8}) == [2, 0]
    assert signed == [new]


def stayed_for(out, starts):
    """For each removed record, the one that it names."""
    fates = (each for start in starts for each in traced(out, "--file", f"{start:03d}.jsonl") if "step" in each)
    number = lambda origin: int(origin["file"][:3]) + origin["row"] - 1  # noqa: E731
    return {number(each): number(each["kept"]) for each in fates}


@pytest.mark.slow
@pytest.mark.parametrize(("run", "origins_from"), [({}, 300), (SMALL_PARTITIONS, 0)])
def test_an_append_removes_what_one_build_would_and_names_who_stayed(tmp_path, run, origins_from):
    texts, expected = families(3, 450), []
    # One in nine has the URL of a record from its own file, or from the one before.
    same_url = [n - 103 if n % 9 == 0 and n > 103 else n for n in range(450)]
    for start in range(0, 450, 150):
        write(tmp_path, f"{start:03d}", texts[start : start + 150], start, url=same_url[start : start + 150])
        left = [n for n in range(start + 150) if same_url[n] == n]
        firsts = dict(zip(left, (left[each] for each in plain_firsts([texts[n] for n in left])), strict=True))
        expected += sorted({n for n in firsts.values() if n >= start})
        if start:
            shutil.rmtree(tmp_path / "out.work")
        output = {"mode": "append", "origins": start >= origins_from}
        assert survivors(tmp_path, [{"field": "url"}, NEAR], run=run, output=output) == expected

    named = stayed_for(tmp_path / "out", range(0, 450, 150))
    assert sorted([*named, *expected]) == list(range(450))
    assert set(named.values()) <= set(expected)
    assert all(firsts[same_url[removed]] == firsts[kept] for removed, kept in named.items())


def test_each_removed_record_names_the_first_of_its_cluster(tmp_path):
    write(tmp_path, "000", texts := families(4, 200))
    built = quick_build(tmp_path, dedup=NEAR, run=SMALL_PARTITIONS, output={"origins": True})
    assert stayed_for(built.path, [0]) == {n: first for n, first in enumerate(plain_firsts(texts)) if first != n}


def test_appends_of_nothing_new_and_a_repair_of_their_signatures(tmp_path):
    keys = {"dedup": [{"field": "n"}, NEAR], "output": {"mode": "append", "origins": True}, "on_bad_record": "skip"}
    for number, text in enumerate([prose(1, 50), None, f"{prose(1, 50)} more"]):
        write(tmp_path, str(number), [text], number)
        assert survivors(tmp_path, **keys) == [0]
    whole = tree(tmp_path / "out")
    (tmp_path / "out" / "dedup-00000-2.minhash").write_bytes(bytes(224))
    write(tmp_path, "3", [f"{prose(1, 50)} again"], 3)
    with pytest.raises(sw.DataError, match=r"dedup-00000-2.minhash is missing or damaged: build with --repair"):
        survivors(tmp_path, **keys)
    assert survivors(tmp_path, repair=True, **keys) == [0]
    assert tree(tmp_path / "out")["dedup-00000-2.minhash"] == whole["dedup-00000-2.minhash"]


def test_damaged_signatures_in_the_cache_are_made_again(tmp_path):
    write(tmp_path, "a", texts := [prose(1, 50), prose(2, 50), f"{prose(1, 50)} more"])
    assert survivors(tmp_path) == [0, 1]
    (blocks,) = tmp_path.rglob("pieces/*.extras")
    first, second, _ = (each.tobytes() for each in minhash.sign(texts))
    blocks.write_bytes(blocks.read_bytes().replace(second, first))
    assert survivors(tmp_path, NEAR | {"near": 0.8}) == [0, 1]


def test_a_record_without_text_is_a_bad_record(tmp_path):
    write(tmp_path, "a", ["a", 5, None])
    with pytest.raises(sw.DataError, match=r"a.jsonl, row 3: .*needs the field 'text'"):
        survivors(tmp_path)
    assert survivors(tmp_path, on_bad_record="skip") == [0]
    assert "needs text in the field 'text'" in (tmp_path / "out" / "latest" / "rejected.jsonl").read_text()


@pytest.mark.parametrize(
    ("dedup", "message"),
    [
        (NEAR | {"near": 80}, "dedup.near: expected `true`, or a Jaccard threshold from 0.3 to 1"),
        (NEAR | {"near": 0}, "dedup.near: expected"),
        (NEAR | {"near": "80%"}, "dedup.near: expected `true`"),
        ([NEAR, {"feild": "url"}], r"dedup\[1\]: unknown key 'feild'"),
        ("text", r"dedup: expected a mapping, such as \{field: ...\}"),
    ],
)
def test_a_mistake_in_a_rule_is_named(dedup, message):
    with pytest.raises(sw.RecipeError, match=message):
        sw.Recipe(inputs="raw", output={"path": "out"}, dedup=dedup)
