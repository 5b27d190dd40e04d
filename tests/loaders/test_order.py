import tracemalloc
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardwright.loaders.order import Shuffled, permute


@pytest.mark.parametrize("size", [1, 2, 3, 4, 5, 16, 17, 1000, 4097])
def test_the_permutation_is_a_bijection(size):
    assert sorted(permute(np.arange(size), size, "test", 3)) == list(range(size))


def test_orders_never_change():
    assert Shuffled(10, 100, seed=0, epoch=0).items(np.arange(10)).tolist() == [7, 8, 1, 0, 6, 5, 4, 3, 2, 9]
    assert Shuffled(1000, 100, seed=42, epoch=3).items(np.arange(96, 104)).tolist() == [
        183,
        655,
        338,
        116,
        986,
        552,
        976,
        784,
    ]
    assert Shuffled(10**10, 2**21, seed=-1, epoch=1).items(np.array([0, 10**10 - 1])).tolist() == [
        781164836,
        4640406858,
    ]


@given(st.integers(1, 400), st.integers(1, 500), st.integers(-5, 2**70))
def test_a_shuffle_has_each_item_once_and_each_place_can_be_asked_alone(size, window, seed):
    order = Shuffled(size, max(window, size // 8), seed, epoch=1)
    items = order.items(np.arange(size))
    assert sorted(items) == list(range(size))
    assert order.items(np.array([size // 2])) == items[size // 2]
    assert any(items[size // 2] in run for run in order.windows(size // 2)[0])


def test_a_window_draws_from_a_few_runs_all_over_the_data():
    order = Shuffled(64_000, 1600, seed=5, epoch=0)
    first, second = order.windows(0)
    assert sorted(order.items(np.arange(1600))) == sorted(item for run in first for item in run)
    assert sorted(order.items(np.arange(1600, 3200))) == sorted(item for run in second for item in run)
    assert len(first) == 16
    assert len({run.start // 8000 for run in first}) >= 5


def test_every_item_is_as_likely_to_come_first():
    firsts = Counter(int(Shuffled(6, 100, seed, 0).items(np.array([0]))[0]) for seed in range(600))
    assert sum((firsts[item] - 100) ** 2 / 100 for item in range(6)) < 20.5  # chi-squared at p = 0.001


def test_neighbours_are_unrelated_and_epochs_differ():
    places = np.arange(20_000)
    one, other = (Shuffled(20_000, 10**6, 1, epoch).items(places) for epoch in (0, 1))
    for pair in ((one, places), (one, other), (one[1:], one[:-1])):
        assert abs(np.corrcoef(*pair)[0, 1]) < 0.03


def test_ten_trillion_tokens_need_no_large_table():
    tracemalloc.start()
    Shuffled(10**13 // 1024, 2**31 // 1024, seed=0, epoch=0).items(np.arange(4096))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 20e6
