"""A loader as a torch dataset. Only `as_dataset()` imports this, since it imports torch."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from shardwright.core.errors import RecipeError
from shardwright.loaders.arguments import whole
from shardwright.loaders.token_batches import TokenBatches


class LoaderDataset(IterableDataset[Any]):
    """Whole batches, without end. Worker *w* of *n* reads every *n*-th from the *w*-th on, and a `DataLoader` asks
    its workers in turn, so the loop gets the loader's own order.

    Each pass reads a copy of the loader, and so begins where the loader stands.
    """

    def __init__(self, loader: TokenBatches[Any]) -> None:
        self._loader = loader
        self._pass: _Pass | None = None
        self._resumed: _Pass | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pass": None}

    def __iter__(self) -> Iterator[Any]:
        worker = get_worker_info()
        number, workers = (worker.id, worker.num_workers) if worker else (0, 1)
        self._pass, self._resumed = self._resumed or _Pass(self._loader, number, workers), None
        return self._pass

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        """The loader's state after the `consumed` batches that the loop has taken in this pass.

        `StatefulDataLoader` leaves `consumed` out, and asks in each worker.
        """
        if consumed is not None:
            return self._loader._cursor.skip(whole("consumed", consumed, 0)).state()
        if self._pass is None:
            raise RecipeError(
                "this process has read no batch, and cannot know how many its workers have given: "
                "pass state_dict the number that the loop has taken in this pass"
            )
        return self._pass.state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass begin where `state` was saved."""
        self._pass = None
        if isinstance(state, Mapping) and "worker" in state:
            self._resumed = _Pass.restored(self._loader, state)
        else:
            self._loader.load_state_dict(state)


class _Pass:
    """One worker's batches."""

    def __init__(self, loader: TokenBatches[Any], gap: int, workers: int) -> None:
        self._loader = copy.copy(loader)
        self._loader._dealt = True
        self._gap, self._workers = gap, workers
        """`gap` is how many of the loader's next batches are other workers'."""

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        self._loader._skip(self._gap)
        self._gap = 0  # so a batch that fails is still the next one
        batch = self._loader.next_batch()
        self._gap = self._workers - 1
        return batch

    def state(self) -> dict[str, Any]:
        cursor = self._loader._cursor
        if self._workers == 1:
            return cursor.skip(self._gap).state()
        worker = {"of": self._workers, "gap": self._gap}
        return {"worker": worker, "last": cursor.state(), "next": cursor.skip(self._gap).state()}

    @classmethod
    def restored(cls, loader: TokenBatches[Any], state: Mapping[str, Any]) -> "_Pass":
        resumed = cls(loader, state["worker"]["gap"], state["worker"]["of"])
        resumed._loader.load_state_dict(state["last"])
        # No worker knows where in its gap the loop stood, so each would make a change at another batch.
        if resumed.state()["next"] != state["next"]:
            raise RecipeError(
                "the state is that of a StatefulDataLoader's workers, which cannot resume under other weights, sources "
                "or batches, or take in an append just then: resume from the dataset's state_dict(consumed)"
            )
        return resumed
