"""A position in a mix of sources, and the state that saves it. Its items are sequences of tokens, or rows."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import field, replace
from typing import Any, Self

import numpy as np

from shardwright.core.errors import DataError, RecipeError
from shardwright.core.frozen import frozen
from shardwright.loaders.blend import ONE, Blend
from shardwright.loaders.cursor import STATE_VERSION, Cursor, check_version
from shardwright.loaders.order import Order, Places
from shardwright.loaders.weights import Schedule


@frozen
class MixCursor:
    """Each source is an endless run of epochs with a cursor of its own. The weights decide only whose next item
    comes next, which is why they can change without anything being repeated or skipped."""

    schedule: Schedule
    sources: Mapping[str, Cursor]
    """Each has a stride of 1, so no epoch leaves a remainder out."""
    stride: int
    """The items in one global batch."""
    batches_per_step: int = 1
    batch: int = 0
    """The global batches so far, which are the schedule's clock."""
    blend: Blend = field(default_factory=lambda: Blend({}, {}))
    """That of the batch before. So a position says nothing of the weights to come."""
    dealt: int = 0
    """The places of `blend` that are used."""
    taken: Counter[str] = field(default_factory=Counter)
    """The items that each source has given."""
    dropped: Mapping[str, Any] = field(default_factory=dict)
    """The states of sources that an earlier run had, kept for the day that they return."""

    def skip(self, batches: int) -> Self:
        cursor, counts = self, Counter[str]()
        while batches:
            cursor = cursor._turned()
            count = cursor._until_change(batches)
            dealt = cursor.dealt + count * self.stride
            counts.update(cursor.blend.counts(dealt))
            counts.subtract(cursor.blend.counts(cursor.dealt))
            cursor = replace(cursor, batch=cursor.batch + count, dealt=dealt)
            batches -= count
        sources = {name: source.skip(counts[name]) for name, source in self.sources.items()}
        return replace(cursor, sources=sources, taken=self.taken + counts)

    def batches_to_plan(self, most: int) -> int:
        """How many `items` can give at once: all under the same weights, and about an epoch of a source at most."""
        shares = self._turned().blend.shares
        epoch = min(self.sources[name].size * ONE // (share * self.stride) for name, share in shares.items())
        return self._until_change(max(min(most, epoch), 1))

    def items(self, places: Places, order: Callable[[Cursor], Order]) -> Iterator[tuple[str, Places, Places]]:
        """For each source that gets any of these places, counted from here: which it gets, and its items there."""
        cursor = self._turned()
        before = cursor.blend.counts(cursor.dealt)
        for name, where, numbers in cursor.blend.deal(cursor.dealt + places):
            source, ahead, items = self.sources[name], numbers - before[name], []
            while len(ahead):
                source, ahead = source.skip(int(ahead[0])), ahead - ahead[0]
                this_epoch, ahead = np.split(ahead, [np.searchsorted(ahead, source.batches_left)])
                items.append(order(source).items(source.place + this_epoch))
            yield name, where, np.concatenate(items)

    def progress(self, unit: str, per_item: int = 1) -> dict[str, dict[str, float]]:
        return {
            name: {unit: self.taken[name] * per_item, "epochs": source.position / source.size}
            for name, source in self.sources.items()
        }

    def state(self) -> dict[str, Any]:
        step, batches = divmod(self.batch, self.batches_per_step)
        sources = {name: source.state() | {"taken": self.taken[name]} for name, source in self.sources.items()}
        return {
            "version": STATE_VERSION,
            "step": step,
            "within_step": batches * self.stride,
            "blend": {"shares": dict(self.blend.shares), "owed": dict(self.blend.owed), "dealt": self.dealt},
            "sources": {name: dict(each) for name, each in sorted({**self.dropped, **sources}.items())},
        }

    def restored(self, state: Mapping[str, Any], labels: Mapping[str, str]) -> Self:
        """Where `state` was saved. Call it on the cursor of step 0. `labels` name the sources' data in messages."""
        _check(state)
        saved, sources, taken = dict(state["sources"]), dict(self.sources), Counter[str]()
        for name, source in self.sources.items():
            if name in saved:
                own = saved.pop(name)
                try:
                    sources[name], taken[name] = source.restored(own, labels[name]), own["taken"]
                except (DataError, RecipeError) as error:
                    raise type(error)(*error.at(f"source {name!r}")) from None
        for name in self.sources.keys() - state["sources"].keys():
            for old, own in saved.items():
                # Rows that are known only by their number may well be other rows.
                if own["data"] in sources[name].sizes and own["data"] != str(sources[name].size):
                    raise RecipeError(
                        f"the state knows the data of source {name!r} as {old!r}: use that name, or it is read again"
                    )
        # With another global batch size this may fall inside a batch. Round the batch count up, not the cursors.
        within = min(-(-state["within_step"] // self.stride), self.batches_per_step)
        blend = state["blend"]
        return replace(
            self,
            sources=sources,
            batch=state["step"] * self.batches_per_step + within,
            blend=Blend(dict(blend["shares"]), dict(blend["owed"])),
            dealt=blend["dealt"],
            taken=taken,
            dropped=saved,
        )

    def _turned(self) -> Self:
        """With the blend of the next batch."""
        shares = self.schedule.shares_at(self.batch // self.batches_per_step)
        if shares == self.blend.shares:
            return self
        return replace(self, blend=self.blend.followed_by(shares, self.dealt), dealt=0)

    def _until_change(self, batches: int) -> int:
        change = self.schedule.change_after(self.batch // self.batches_per_step)
        return batches if change is None else min(batches, change * self.batches_per_step - self.batch)


def _check(state: Mapping[str, Any]) -> None:
    check_version(state)
    if "sources" not in state:
        raise RecipeError("the state has no sources: it is damaged, or from a loader that does not mix")
    try:
        blend, sources = state["blend"], state["sources"].values()
        counts = [state["step"], state["within_step"], blend["dealt"], *blend["shares"].values()]
        counts += [source["taken"] for source in sources]
        sound = (
            all(type(number) is int for number in (*counts, *blend["owed"].values()))
            and min(counts) >= 0
            and sum(blend["shares"].values()) == (ONE if blend["dealt"] else 0)
            and all(isinstance(source["data"], str) for source in sources)
        )
    except (KeyError, TypeError, AttributeError):
        sound = False
    if not sound:
        raise RecipeError("the state is damaged: its step, its blend or a source is not as state_dict() wrote it")
