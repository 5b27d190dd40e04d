"""A reader's position, and the state that saves it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

from shardwright.core.errors import DataError, RecipeError
from shardwright.core.frozen import frozen

STATE_VERSION = 1


@frozen
class Cursor:
    """One number, `position`: the epoch times an epoch's items, plus the items that all ranks took of it.

    Neither the rank nor the world size enters it, which is why a state resumes on any other.
    """

    sizes: Mapping[str, int]
    """How many items each edition of the data has. The last is the present one."""
    stride: int
    """The items in one global batch."""
    settings: Mapping[str, Any]
    """What else decides the order. A state must agree with each."""
    keep_remainder: bool = False
    edition: str = ""
    position: int = 0

    @property
    def size(self) -> int:
        return self.sizes[self.edition]

    @property
    def epoch(self) -> int:
        return self.position // self.size

    @property
    def place(self) -> int:
        return self.position % self.size

    @property
    def batches_left(self) -> int:
        """In this epoch."""
        return self._batches_in(self.size - self.place)

    @property
    def batches_per_epoch(self) -> int:
        return self._batches_in(self.size)

    def at_batch(self, batch: int) -> Self:
        """After so many global batches of the present data."""
        return self._at_epoch(0).skip(batch)

    def skip(self, batches: int) -> Self:
        """So many global batches on, through any number of epochs."""
        if batches < self.batches_left:
            return self.after(batches)
        following = self._at_epoch(self.epoch + 1)
        epochs, rest = divmod(batches - self.batches_left, following.batches_per_epoch)
        return self._at_epoch(following.epoch + epochs).after(rest)

    def after(self, batches: int) -> Self:
        """So many global batches on, but no further than the next epoch's start."""
        if batches >= self.batches_left:
            return self._at_epoch(self.epoch + 1)
        return replace(self, position=self.position + batches * self.stride)

    def state(self) -> dict[str, Any]:
        return {"version": STATE_VERSION, "data": self.edition, **self.settings, "position": self.position}

    def restored(self, state: Mapping[str, Any], source: str) -> Self:
        """Where `state` was saved. `source` names the data in messages."""
        self._check(state, source)
        saved = replace(self, edition=state["data"], position=state["position"])
        # An epoch that has not begun takes in what was appended since.
        return self._at_epoch(saved.epoch) if saved.place == 0 else saved.after(0)

    def _batches_in(self, items: int) -> int:
        return -(-items // self.stride) if self.keep_remainder else items // self.stride

    def _at_epoch(self, epoch: int) -> Self:
        present = list(self.sizes)[-1]
        return replace(self, edition=present, position=epoch * self.sizes[present])

    def _check(self, state: Mapping[str, Any], source: str) -> None:
        check_version(state)
        for name, value in self.settings.items():
            if name not in state:
                raise RecipeError(f"the state has no {name}: it is damaged, or from another kind of loader")
            if state[name] != value:
                raise RecipeError(f"the state was saved with {name}={state[name]!r}, and here it is {value!r}")
        position, edition = state.get("position"), state.get("data")
        if type(position) is not int or position < 0 or not isinstance(edition, str):
            raise RecipeError("the state is damaged: it needs its data and a whole position of 0 or more")
        if not self.sizes.get(edition):
            raise DataError(
                f"the state is from other data than {source}: open the version that it was saved on, "
                "or start from a step instead"
            )


def check_version(state: Mapping[str, Any]) -> None:
    if not isinstance(state, Mapping):
        raise RecipeError(f"a state from state_dict() is a dict, and this is a {type(state).__name__}")
    if type(state.get("version")) is not int:
        raise RecipeError("this is not a state from state_dict(): it has no version")
    if state["version"] != STATE_VERSION:
        raise RecipeError(
            f"the state has version {state['version']}, and this release reads version {STATE_VERSION}: "
            "upgrade Shardwright"
        )
