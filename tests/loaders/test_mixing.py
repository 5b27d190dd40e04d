import json
import pickle
from collections import Counter
from fractions import Fraction
from itertools import chain, count, islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardwright as sw
from support.building import TOKENIZER, quick_build
from support.loading import plain_llmc, plain_npy

SEQ_LEN = 3
NAMES = "abcd"
# Each source counts from its own ten thousand, so a token says where it is from.
FIRST = {name: 10_000 * number for number, name in enumerate(NAMES)}
WEIGHTS = st.dictionaries(st.sampled_from(NAMES), st.sampled_from([0, 0.03, 0.5, 1, 3, 20]), min_size=1).filter(
    lambda weights: any(weights.values())
)


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    return {
        "a": plain_npy(folder / "a", [100, 0, 57]),
        "b": plain_llmc(folder / "b", [31, 40], FIRST["b"]),
        "c": plain_npy(folder / "c", [17], FIRST["c"], dtype="int32"),
        "d": plain_npy(folder / "d", [2, 300], FIRST["d"]),
    }


def mixed(paths, weights, batch_size=4, **options):
    entries = weights.values() if 0 in weights else [weights]
    sources = {name: paths[name] for entry in entries for name in entry}
    return sw.MixedLoader(sources, weights, batch_size, SEQ_LEN, check_tokenizers=False, **options)


def take(ranks, batches):
    """The first token of each sequence, in the order of the global batches."""
    firsts = []
    for _ in range(batches):
        for x, y in map(next, ranks):
            assert np.array_equal(x, x[:, :1] + np.arange(SEQ_LEN)) and np.array_equal(y, x + 1)
            firsts += x[:, 0].tolist()
    return firsts


def state_of(ranks):
    (text,) = {json.dumps(each.state_dict()) for each in ranks}
    return json.loads(text)


def worst_error(names, weights_of_steps):
    """How far any source ever is from what the weights owe it, after any sequence."""
    owed, worst, per_step = Counter(), 0, len(names) // len(weights_of_steps)
    for place, chosen in enumerate(names):
        weights = weights_of_steps[place // per_step]
        assert weights[chosen] > 0
        total = sum(weights.values())
        owed.update({name: weight / total for name, weight in weights.items()})
        owed[chosen] -= 1
        worst = max(worst, *map(abs, owed.values()))
    return worst


@pytest.mark.slow
@settings(max_examples=30)
@given(st.lists(st.tuples(WEIGHTS, st.integers(1, 7)), min_size=1, max_size=4), st.none() | st.just(5), st.data())
def test_runs_that_restart_under_new_weights_and_worlds_equal_one_schedule_and_each_source_alone(
    paths, runs, seed, data
):
    accumulation = data.draw(st.integers(1, 2))
    options = {"seed": seed, "tokens_per_step": 6 * SEQ_LEN * accumulation}

    def any_world(weights, **more):
        size = data.draw(st.sampled_from([1, 2, 3]))
        return [mixed(paths, weights, 6 // size, rank=rank, world_size=size, **options, **more) for rank in range(size)]

    read, state, schedule, by_step = [], None, {}, []
    for weights, steps in runs:
        schedule[len(by_step)] = weights
        by_step += [weights] * steps
        # Each run is also broken off once, perhaps in the middle of a step.
        stop = data.draw(st.integers(0, steps * accumulation))
        for batches in (stop, steps * accumulation - stop):
            ranks = any_world(weights)
            for loader in ranks if state else ():
                loader.load_state_dict(state)
            read += take(ranks, batches)
            state = state_of(ranks)

    names = [NAMES[first // 10_000] for first in read]
    assert worst_error(names, by_step) < 3
    unbroken = any_world(schedule)
    assert take(unbroken, len(by_step) * accumulation) == read
    assert state_of(unbroken) == state
    for name, progress in unbroken[0].progress().items():
        own = [first for first in read if NAMES[first // 10_000] == name]
        alone = sw.TokenLoader(paths[name], 1, SEQ_LEN, seed=seed)
        assert own == take([alone], len(own))
        assert progress == {"tokens": len(own) * SEQ_LEN, "epochs": len(own) / alone.batches_per_epoch}

    step = data.draw(st.integers(0, len(by_step) - 1))
    expected = read[step * 6 * accumulation :][: 6 * accumulation]
    assert take(any_world(schedule, start_step=step), accumulation) == expected
    assert [FIRST[each.source] + each.start for each in unbroken[0]._ranges_of(step)] == expected


@pytest.mark.slow
@settings(max_examples=30)
@given(st.lists(st.floats(0.001, 1) | st.sampled_from([1, 30]), min_size=1, max_size=40))
def test_under_fixed_weights_no_source_is_ever_two_off_its_share(numbers):
    weights = {str(number): weight for number, weight in enumerate(numbers)}
    rows = next(iter(sw.RowSampler(dict.fromkeys(weights, 1000), 300, weights=weights)))
    assert worst_error([str(row // 1000) for row in rows], [weights]) < 2


def test_a_schedule_that_changes_at_every_step_starves_no_small_source():
    by_step = [{"0": 1 - step / 500, "1": step / 500, "2": 0.01, "3": 0.3 * (step % 2)} for step in range(500)]
    sampler = sw.RowSampler(dict.fromkeys("0123", 1000), 2, weights=dict(enumerate(by_step)))
    assert worst_error([str(row // 1000) for row in chain(*islice(sampler, 500))], by_step) < 2


def test_a_far_step_is_reached_at_once_with_the_shares_kept(paths):
    loader = mixed(paths, {0: {"a": 1, "b": 3}, 10**9: {"a": 1, "c": 7}}, start_step=10**10, seed=1)
    expected = {"a": Fraction(1, 4) + Fraction(9, 8), "b": Fraction(3, 4), "c": Fraction(63, 8)}
    for name, progress in loader.progress().items():
        assert abs(progress["tokens"] / SEQ_LEN - expected[name] * 4 * 10**9) < 2
    ahead = loader.progress(10**10 + 3)
    take([loader], 3)
    assert (loader.step, loader.progress()) == (10**10 + 3, ahead)


def test_one_rank_of_a_huge_world_gets_the_rows_of_its_places():
    sizes, weights, world_size = {"a": 10**15, "b": 10**15}, {"a": 0.7, "b": 0.31}, 10**9
    sampler = sw.RowSampler(sizes, 1, 12345, world_size, weights=weights)
    for step, batch in enumerate(islice(sampler, 20)):
        assert batch == next(iter(sw.RowSampler(sizes, 1, weights=weights, start_step=step * world_size + 12345)))


def test_the_order_is_that_of_the_release_however_the_weights_are_written(paths):
    pinned = [12, 10060, 138, 30180, 54, 10027, 90, 30051, 30, 10012, 96, 10006]
    for weights in ({"a": 5, "b": 3, "d": 2}, {"d": 0.2, "c": 0, "b": np.float64(0.3), "a": 0.5}):
        assert take([mixed(paths, weights, seed=1)], 3) == pinned
    sources = {name: paths[name] for name in "abd"}
    from_json = {"0": {"a": 5, "b": 3, "d": 2}, "2": {"a": 50, "b": 30, "d": 20}}
    assert take([sw.MixedLoader(sources, from_json, 4, SEQ_LEN, seed=1, check_tokenizers=False)], 3) == pinned


def test_under_another_global_batch_each_source_goes_on_and_the_schedule_keeps_its_steps(paths):
    schedule, options = {0: {"a": 1}, 2: {"d": 1}}, {"tokens_per_step": 12 * SEQ_LEN}
    before, after = mixed(paths, schedule, 2, **options), mixed(paths, schedule, 6, **options)
    read = take([before], 7)
    after.load_state_dict(before.state_dict())
    after = pickle.loads(pickle.dumps(after))
    assert read + take([after], 2) == [*range(0, 60, 3), *range(30_000, 30_018, 3)]


def test_a_source_takes_in_an_append_with_its_next_epoch(tmp_path):
    def appended(number, tokens):
        (tmp_path / "raw").mkdir(exist_ok=True)
        (tmp_path / f"raw/{number}.jsonl").write_text(json.dumps({"input_ids": list(tokens)}))
        quick_build(tmp_path, output={"format": "npy", "mode": "append"})
        return mixed({"a": tmp_path / "out"}, {"a": 1}, 2)

    before, after = appended(0, range(10)), appended(1, range(10, 16))
    read = take([before], 1)
    after.load_state_dict(before.state_dict())
    assert read + take([after], 4) == [0, 3, 6, 0, 3, 6, 9, 12, 0, 3]
    assert after.progress() == {"a": {"tokens": 30, "epochs": 2.4}}


def test_a_step_before_a_loaded_state_is_known_only_under_the_weights_that_led_to_it(paths):
    first = mixed(paths, {"a": 1, "b": 1})
    take([first], 4)
    changed, scheduled = mixed(paths, {"a": 1, "b": 3}), mixed(paths, {0: {"a": 1, "b": 1}, 4: {"a": 1, "b": 3}})
    for loader in (changed, scheduled):
        loader.load_state_dict(first.state_dict())
    assert scheduled.progress(2) == first.progress(2)
    assert changed.progress(9) == scheduled.progress(9)
    with pytest.raises(sw.RecipeError, match="step 2 lies before the state"):
        changed.progress(2)


def test_a_run_on_a_token_loader_goes_on_as_a_mix(paths):
    alone = sw.TokenLoader(paths["a"], 4, SEQ_LEN, seed=1, start_step=15)
    state, loader = alone.state_dict(), mixed(paths, {0: {"a": 1}, 16: {"a": 1, "d": 1}}, seed=1)
    loader.load_state_dict(state, step=15)
    read = take([loader], 3)
    assert [first for first in read if first < FIRST["d"]] == take([alone], 2)
    assert [first for first in read if first >= FIRST["d"]] == take([sw.TokenLoader(paths["d"], 4, SEQ_LEN, seed=1)], 1)
    assert loader.step == 18
    for other, given_state, message in [
        (mixed(paths, {"b": 1}, seed=1), state, "one source must have its data, and 0 have"),
        (mixed(paths, {"a": 1}), state, "saved with seed=1"),
        (loader, sw.TokenLoader(paths["a"], 4, SEQ_LEN, seed=1, tails="drop").state_dict(), "drops no tails"),
        (loader, loader.state_dict(), "step is 15, and the state was saved at step 18"),
    ]:
        with pytest.raises(sw.ShardwrightError, match=message):
            other.load_state_dict(given_state, step=15)


def test_states_that_do_not_fit_are_refused(paths):
    loader = mixed(paths, {"a": 1, "b": 1})
    take([loader], 1)
    state = loader.state_dict()
    for other, given_state, message in [
        (mixed(paths, {"a": 1}, seed=1), state, "source 'a': the state was saved with seed=None"),
        (mixed({"a": paths["d"]}, {"a": 1}), state, "source 'a': the state is from other data"),
        (mixed({"web": paths["a"]}, {"web": 1}), state, "knows the data of source 'web' as 'a'"),
        (loader, sw.TokenLoader(paths["a"], 1, SEQ_LEN).state_dict(), "counts no steps"),
        (loader, sw.RowSampler(9, 1).state_dict(), "a loader that does not mix"),
        (sw.TokenLoader(paths["a"], 1, SEQ_LEN), state, "another kind of loader"),
        (sw.RowSampler({"a": 9}, 1, weights={"a": 1}), state, "another kind of loader"),
        (loader, state | {"step": -1}, "damaged"),
        (loader, state | {"blend": {"shares": {"a": 1}, "owed": {}, "dealt": 4}}, "damaged"),
        (loader, state | {"sources": []}, "damaged"),
    ]:
        with pytest.raises(sw.ShardwrightError, match=message):
            other.load_state_dict(given_state)
    assert loader.state_dict() == state


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, 1], "weights must map sources to numbers"),
        ({"web": 1}, "never names the source 'code'"),
        ({"web": 1, "cod": 1}, "did you mean 'code'"),
        ({"web": 1, "code": -1}, "the weight of 'code' must be a finite number"),
        ({"web": 1, "code": float("nan")}, "finite number"),
        ({"web": 1, "code": "1"}, "finite number"),
        ({0: {"web": 1}, 5: {"code": 0}}, r"weights\[5\] gives no source a weight"),
        ({5: {"web": 1, "code": 1}}, "needs an entry for step 0"),
        ({0: {"web": 1}, "0": {"code": 1}}, "two entries for one step"),
        ({0: {"web": 1}, "code": 1}, "a step in weights must be a whole number"),
    ],
)
def test_bad_weights_are_named(weights, message):
    with pytest.raises(sw.RecipeError, match=message):
        sw.MixedLoader({"web": "web", "code": "code"}, weights)


def test_bad_sources_are_named(paths):
    with pytest.raises(sw.RecipeError, match="sources must map one or more names"):
        sw.MixedLoader([paths["a"]], {"a": 1})
    with pytest.raises(sw.DataError, match=r"source 'c': .* has 17 tokens, less than one sequence"):
        sw.MixedLoader({"c": paths["c"]}, {"c": 1}, seq_len=17)
    with pytest.raises(sw.DataError, match="source 'b' has no rows"):
        sw.RowSampler({"a": 1, "b": []}, 1, weights={"a": 1, "b": 1})
    with pytest.raises(sw.RecipeError, match="takes no weights"):
        sw.RowSampler({"a": 1}, 1, weights={"a": 1}, evaluation=True)


@pytest.mark.filterwarnings("error")
def test_different_tokenizers_are_refused_and_an_unknown_one_is_told(tmp_path, paths):
    file = json.loads(TOKENIZER.read_text())
    vocabulary = file["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (tmp_path / "swapped.json").write_text(json.dumps(file))
    built = {}
    for name, tokenizer in [("one", TOKENIZER), ("same", TOKENIZER), ("other", tmp_path / "swapped.json")]:
        steps, output = [{"tokenize": {"tokenizer": str(tokenizer)}}], {"path": name, "format": "megatron"}
        built[name] = quick_build(tmp_path, inputs=[{"text": f"{name} " * 9}], steps=steps, output=output).path

    def loader(sources, **options):
        return sw.MixedLoader(sources, dict.fromkeys(sources, 1), 1, SEQ_LEN, **options)

    loader({name: built[name] for name in ("one", "same")})
    loader(built, check_tokenizers=False)
    with pytest.raises(sw.DataError, match=r"'one' was made with tokenizer\.json .* but 'other' was made with swapped"):
        loader(built)
    with pytest.raises(sw.DataError, match="different tokenizers"):
        sw.RowSampler({name: sw.open(path) for name, path in built.items()}, 1, weights=dict.fromkeys(built, 1))
    with pytest.warns(UserWarning, match="cannot be checked .* no manifest names that of 'plain'"):
        loader({"one": built["one"], "plain": paths["a"]})


@settings(max_examples=20)
@given(st.lists(st.tuples(WEIGHTS, st.integers(1, 9), st.sampled_from([1, 2, 3])), min_size=1, max_size=3), st.data())
def test_rows_mix_as_tokens_do(runs, data):
    sizes, seed = {"c": 5, "a": 40, "d": 1, "b": 17}, data.draw(st.none() | st.just(2))
    joined = [(name, row) for name, size in sizes.items() for row in range(size)]
    read, state, schedule, by_step = [], None, {}, []
    for weights, steps, size in runs:
        schedule[len(by_step)] = weights = dict.fromkeys(sizes, 0) | weights
        by_step += [weights] * steps
        ranks = [sw.RowSampler(sizes, 6 // size, rank, size, seed=seed, weights=weights) for rank in range(size)]
        for sampler in ranks if state else ():
            sampler.load_state_dict(state)
        # Two more batches are drawn, as by a DataLoader's workers.
        batches = list(islice(zip(*ranks, strict=True), steps + 2))
        read += [joined[row] for batch in batches[:steps] for row in chain(*batch)]
        state = json.loads(json.dumps(ranks[-1].state_dict(consumed=steps)))

    assert worst_error([name for name, _ in read], by_step) < 3
    unbroken = sw.RowSampler(sizes, 6, seed=seed, weights=schedule)
    assert [joined[row] for row in chain(*islice(unbroken, len(by_step)))] == read
    for name, size in sizes.items():
        own, alone = [row for source, row in read if source == name], sw.RowSampler(size, 1, seed=seed)
        assert own == list(islice((row for _ in count() for (row,) in alone), len(own)))
        assert unbroken.progress()[name] == {"rows": len(own), "epochs": len(own) / size}
