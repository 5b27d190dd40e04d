import json
import pickle
import traceback
import warnings
from itertools import islice

import numpy as np
import pytest

import shardwright as sw
from shardwright.loaders import token_batches
from support.building import quick_build
from support.loading import plain_npy
from support.needs import need

need("torch")
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, get_worker_info  # noqa: E402
from torchdata.stateful_dataloader import StatefulDataLoader  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:'set_vital' is deprecated")

SCHEDULE = {0: {"a": 3, "b": 1}, 6: {"a": 1, "b": 2}}


@pytest.fixture(params=["alone", "mixed"])
def make(request, tmp_path, monkeypatch):
    monkeypatch.setattr(token_batches, "_PLANNED_SEQUENCES", 10)
    paths = {"a": plain_npy(tmp_path / "a", [30, 21]), "b": plain_npy(tmp_path / "b", [40], 1000)}

    def make(weights=SCHEDULE, batch_size=2, **options):
        if request.param == "alone":
            return sw.TokenLoader(paths["a"], batch_size, 3, seed=1, **options)
        return sw.MixedLoader(paths, weights, batch_size, 3, seed=1, check_tokenizers=False, **options)

    return make


only_mixed = pytest.mark.parametrize("make", ["mixed"], indirect=True)


def take(batches, count):
    return [np.asarray(x).tolist() for x, _ in islice(batches, count)]


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1, 3])
def test_any_number_of_workers_gives_the_loaders_batches_and_a_state_that_resumes(make, workers):
    expected, dataset = take(make(), 25), make().as_dataset()
    batches = DataLoader(dataset, batch_size=None, num_workers=workers)
    assert take(batches, 20) == expected[:20]
    assert take(batches, 5) == expected[:5]

    # As for spawned workers, through a pickle.
    state, resumed = json.loads(json.dumps(dataset.state_dict(5))), make().as_dataset()
    resumed.load_state_dict(state)
    assert take(DataLoader(pickle.loads(pickle.dumps(resumed)), batch_size=None, num_workers=2), 20) == expected[5:]
    alone = make()
    alone.load_state_dict(resumed.state_dict(4))
    assert take(alone, 3) == expected[9:12]


@only_mixed
@pytest.mark.slow
def test_spawned_workers_resume_too(make):
    dataset = make().as_dataset()
    dataset.load_state_dict(make(start_step=5).state_dict())
    batches = DataLoader(dataset, batch_size=None, num_workers=2, multiprocessing_context="spawn")
    assert take(batches, 9) == take(make(), 14)[5:]


def test_a_data_loader_that_is_given_the_loader_itself_is_told_of_the_dataset(make):
    with pytest.raises(TypeError, match=r"DataLoader\(loader\.as_dataset\(\), batch_size=None\)"):
        next(iter(DataLoader(make())))
    assert make()


@pytest.mark.slow
@pytest.mark.parametrize(("workers", "every"), [(0, 1), (1, 1), (3, 1), (2, 3)])
def test_a_stateful_data_loader_resumes_exactly_again_and_again(make, workers, every):
    read, state = [], {}
    for count in (0, 1, 4, 6, 5):
        batches = StatefulDataLoader(
            make().as_dataset(), batch_size=None, num_workers=workers, snapshot_every_n_steps=every
        )
        batches.load_state_dict(state)
        read += take(batches, count)
        state = pickle.loads(pickle.dumps(batches.state_dict()))
    assert read == take(make(), 16)


@only_mixed
def test_workers_states_take_a_later_change_of_weights_and_refuse_one_at_once(make):
    def batches(weights, state):
        loader = StatefulDataLoader(make(weights).as_dataset(), batch_size=None, num_workers=2)
        loader.load_state_dict(state)
        return loader

    first = batches(SCHEDULE[0], {})
    read = take(first, 3)
    assert read + take(batches(SCHEDULE, first.state_dict()), 9) == take(make(), 12)
    with pytest.raises(sw.RecipeError, match="cannot resume under other weights") as refusal:
        take(batches(SCHEDULE[6], first.state_dict()), 1)
    traceback.clear_frames(refusal.tb)  # left to the garbage collector, each worker takes five seconds to end


@only_mixed
def test_a_state_that_would_miss_the_workers_batches_is_not_given_in_silence(make):
    loader = make()
    with pytest.raises(sw.RecipeError, match="pass state_dict the number that the loop has taken"):
        loader.as_dataset().state_dict()
    with pytest.warns(UserWarning, match=r"leaves out what was read through as_dataset\(\)"):
        loader.state_dict()


class Warned(IterableDataset):
    """Gives what its worker was warned of while it read a batch."""

    def __init__(self, loader_of):
        self.loader_of = loader_of

    def __iter__(self):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            next(self.loader_of(get_worker_info()))
        yield from (str(each.message) for each in caught)


@pytest.mark.slow
def test_copies_of_one_loader_in_several_workers_are_warned_of(make):
    def warned(loader_of, workers=2):
        return list(DataLoader(Warned(loader_of), batch_size=None, num_workers=workers))

    fresh, used, dataset = make(world_size=2), make(), make().as_dataset()
    next(used)
    for loader_of in (lambda _: fresh, lambda _: used, lambda _: make()):
        (message,) = warned(loader_of)
        assert "every batch arrives 2 times" in message
    assert not warned(lambda _: fresh, workers=1)
    assert not warned(lambda worker: make(rank=worker.id, world_size=2))
    assert not warned(lambda _: iter(dataset))


def test_mixed_packed_rows_resume_under_a_stateful_data_loader(tmp_path):
    rows = {}
    for name, first in [("a", 100), ("b", 200)]:
        inputs = [{"input_ids": list(range(start, start + 3))} for start in range(first, first + 30, 3)]
        rows[name] = sw.open(quick_build(tmp_path, inputs=inputs, pack={"length": 5}, output={"path": name}).path)
    joined = ConcatDataset(rows.values())

    def sampler():
        return sw.RowSampler(rows, 2, seed=1, weights=SCHEDULE, check_tokenizers=False)

    read, state = [], {}
    for count in (3, 7):
        batches = StatefulDataLoader(joined, batch_sampler=sampler(), collate_fn=sw.collate_packed, num_workers=2)
        batches.load_state_dict(state)
        read += [batch["input_ids"].tolist() for batch in islice(batches, count)]
        state = batches.state_dict()
    assert read == [[list(joined[row]["input_ids"]) for row in batch] for batch in islice(sampler(), 10)]


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("taken", [3, 10, None], ids=["within an epoch", "at its last batch", "after its loop"])
def test_a_stateful_loader_with_a_row_sampler_goes_on_as_the_unbroken_one_does(workers, taken):
    def make():
        return StatefulDataLoader(range(20), batch_sampler=sw.RowSampler(20, 2, seed=1), num_workers=workers)

    def rows(batches):
        return [row for batch in batches for row in batch.tolist()]

    unbroken, resumed = make(), make()
    rows(islice(batches := iter(unbroken), taken))
    resumed.load_state_dict(unbroken.state_dict())
    expected = [rows(batches if taken else unbroken), rows(unbroken)]
    assert [rows(resumed), rows(resumed)] == expected and sorted(expected[1]) == list(range(20))
