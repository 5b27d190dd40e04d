import json
from itertools import chain, islice

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import shardwright as sw
from shardwright.loaders import sampler as module

SHAPES = (st.integers(1, 60), st.integers(1, 4), st.integers(1, 4), st.none() | st.integers(0, 9))


def world(rows, batch_size, world_size, **options):
    return [sw.RowSampler(rows, batch_size, rank, world_size, **options) for rank in range(world_size)]


def take(samplers, count):
    """Global batches, across epochs."""
    endless = [chain.from_iterable(iter(lambda each=each: each, None)) for each in samplers]
    return [list(chain(*batches)) for batches in islice(zip(*endless, strict=True), count)]


@settings(max_examples=30)
@given(*SHAPES)
def test_ranks_get_equally_many_disjoint_batches(rows, batch_size, world_size, seed):
    assume(rows >= batch_size * world_size)
    seen = []
    for sampler in world(rows, batch_size, world_size, seed=seed):
        batches = list(sampler)
        assert len(batches) == len(sampler) == rows // (batch_size * world_size)
        assert {len(batch) for batch in batches} == {batch_size}
        seen += chain(*batches)
    assert len(set(seen)) == len(seen) and set(seen) <= set(range(rows))


@settings(max_examples=30)
@given(*SHAPES)
def test_evaluation_yields_each_row_exactly_once_in_every_pass(rows, batch_size, world_size, seed):
    samplers = world(rows, batch_size, world_size, seed=seed, evaluation=True)
    for _ in range(2):
        passes = [list(sampler) for sampler in samplers]
        assert [len(batches) for batches in passes] == [len(sampler) for sampler in samplers]
        assert all(chain(*passes))
        assert sorted(chain(*chain(*passes))) == list(range(rows))


def test_an_evaluation_that_was_broken_off_starts_over_unless_resumed():
    sampler = sw.RowSampler(5, 2, evaluation=True)
    next(iter(sampler))
    state = sampler.state_dict()
    assert list(sampler) == [[0, 1], [2, 3], [4]]
    sampler.load_state_dict(state)
    assert list(sampler) == [[2, 3], [4]]


@settings(max_examples=30)
@given(*SHAPES, st.integers(0, 12), st.integers(0, 12))
def test_resuming_on_another_world_size_continues_the_unbroken_run(rows, batch_size, world_size, seed, first, second):
    assume(rows >= batch_size * world_size)
    expected = take(world(rows, batch_size, world_size, seed=seed), first + second + 5)
    batches, state = [], None
    for shape, count in [
        ((batch_size, world_size), first),
        ((world_size, batch_size), second),
        ((batch_size * world_size, 1), 5),
    ]:
        samplers = world(rows, *shape, seed=seed)
        for sampler in samplers if state else ():
            sampler.load_state_dict(state)
        batches += take(samplers, count)
        (text,) = {json.dumps(sampler.state_dict()) for sampler in samplers}
        state = json.loads(text)
    assert batches == expected
    assert take(world(rows, batch_size, world_size, seed=seed, start_step=first), 5) == expected[first : first + 5]


def test_a_window_keeps_nearby_batches_on_few_rows(monkeypatch):
    monkeypatch.setattr(module, "_PLANNED_ROWS", 50)
    rows = list(chain(*sw.RowSampler(3200, 8, seed=1, window=320)))
    assert sorted(rows) == list(range(3200))
    assert len({row // 20 for row in rows[:320]}) == 16


def test_the_state_can_be_that_of_a_loop_that_lags():
    sampler, expected = sw.RowSampler(20, 2, seed=3, start_step=1), list(sw.RowSampler(20, 2, seed=3))
    assert list(sampler) == expected[1:]
    resumed = sw.RowSampler(20, 2, seed=3)
    resumed.load_state_dict(sampler.state_dict(consumed=6))
    assert list(resumed) == expected[7:]
    assert resumed.epoch == 1 and list(resumed) != expected
    with pytest.raises(sw.RecipeError, match="consumed is 10, but this pass has only 9"):
        sampler.state_dict(consumed=10)


def test_bad_input_is_named():
    with pytest.raises(sw.DataError, match="7 rows, less than one global batch of 8"):
        sw.RowSampler(7, 4, 0, 2)
    with pytest.raises(sw.RecipeError, match="rank 2 is outside"):
        sw.RowSampler(70, 4, 2, 2)
    with pytest.raises(sw.RecipeError, match="give a seed too"):
        sw.RowSampler(70, 4, window=10)
    with pytest.raises(sw.DataError, match="from other data than these 71 rows"):
        sw.RowSampler(71, 4).load_state_dict(sw.RowSampler(70, 4).state_dict())
