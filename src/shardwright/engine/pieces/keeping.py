"""Keeping a step's results in a checkpoint when that is worth it, and replaying them.

The next step must not be able to tell the difference. So a checkpoint holds each batch in the form that it had,
Arrow or Python, with its edges and origins. A filter's holds only a mask over the records that it was given.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from shardwright.core import digests, ids, usercode
from shardwright.core.records import objects
from shardwright.core.records.batch import Batch, Scope
from shardwright.engine.cache.checkpoints import Checkpoint

# What storing is taken to cost, in seconds. It is several times the time that writing takes, because space
# has a price too.
_FILE_COST, _RECORD_COST, _BYTE_COST = 1e-3, 2e-5, 4e-8
_TRIAL_COST, _SHORT_TRIAL_COST = 0.5, 0.05
"""How much is written, on the chance that a step turns out slow, before giving up."""


class Unkeepable(Exception):
    """Results that would not come back from a checkpoint as they are."""


class Judge:
    """Weighs what a step's results for one group cost to make against what they cost to store.

    Results must be stored before the next step may change them, which is before their whole cost is known.
    So storing starts on trial. The trial is short if the step was cheap last time.
    """

    def __init__(self, was_cheap: bool) -> None:
        self._was_cheap = was_cheap
        self._cost = _FILE_COST

    def add(self, records: int, size: int = 0) -> None:
        self._cost += records * _RECORD_COST + size * _BYTE_COST

    def is_cheap(self, seconds: float) -> bool:
        return seconds < self._cost

    def gives_up(self, seconds: float) -> bool:
        return self.is_cheap(seconds) and self._cost > (_SHORT_TRIAL_COST if self._was_cheap else _TRIAL_COST)


def size_of(batch: Batch) -> int:
    return objects.weigh(batch.data) if isinstance(batch.data, list) else batch.data.nbytes


def encode(batch: Batch, files: Sequence[int]) -> bytes:
    """`files` are the numbers of the group's files, which are stored as places in that list."""
    data = batch.data
    if not isinstance(data, list):  # the pickle of a slice would hold its whole table
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, data.schema) as writer:
            writer.write_table(data)
        data = sink.getvalue()
    origins = replace(batch.origins, file=np.searchsorted(files, batch.origins.file))
    try:
        return usercode.dumps_data((data, origins, batch.earlier, batch.drawn_from))
    except usercode.HoldsUserCode as error:
        # The next build's copy of the class would be another class, and `isinstance` would tell.
        raise Unkeepable(f"they hold {error}, which is your own code") from None
    except Exception as error:
        raise Unkeepable(f"they cannot be pickled ({error})") from None


def replay(checkpoint: Checkpoint, files: Sequence[int], scope: Scope) -> Iterator[Batch]:
    for entry in checkpoint.entries():
        try:
            data, origins, earlier, drawn_from = usercode.loads(entry)
        except Exception:  # some objects pickle and do not load
            raise checkpoint.damaged() from None
        data = data if isinstance(data, list) else pa.ipc.open_stream(data).read_all()
        yield Batch(data, replace(origins, file=np.asarray(files)[origins.file]), scope, earlier, drawn_from)


def encode_mask(given: list[ids.Ids], kept: list[ids.Ids]) -> bytes:
    before, after = (np.concatenate([np.empty(0, np.uint64), *each]) for each in (given, kept))
    mask = np.isin(before, after)
    if mask.sum() != len(after):
        raise Unkeepable("an earlier step gave several records one id")
    return digests.of_bytes(before).encode() + np.packbits(mask).tobytes()


def replay_mask(checkpoint: Checkpoint, given: Iterable[Batch]) -> Iterator[Batch]:
    (entry,) = checkpoint.entries()
    mask, seen, start = np.unpackbits(np.frombuffer(entry, np.uint8, offset=32)), digests.Hasher(), 0
    for batch in given:
        seen.update(batch.origins.id.tobytes())
        kept = np.flatnonzero(mask[start : (start := start + len(batch))])
        if len(kept):
            yield batch if len(kept) == len(batch) else batch.take(kept)
    if seen.hexdigest().encode() != entry[:32]:  # a repair has brought rejected records back
        raise checkpoint.damaged()
