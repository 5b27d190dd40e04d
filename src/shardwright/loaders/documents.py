"""Batches that keep documents apart."""

import warnings
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from shardwright.core.errors import RecipeError
from shardwright.core.records.arrays import IGNORED_LABEL
from shardwright.loaders.arguments import whole
from shardwright.loaders.batch_reader import BatchReader
from shardwright.loaders.stream import ShardStream

# A source that shows no boundary token in so many tokens very likely has another.
_SUSPICIOUS_TOKENS = 1 << 20


class BoundaryToken(NamedTuple):
    id: int
    ends: bool
    """Whether it is a document's last token, and not its first."""


def boundary_token(boundaries: bool, bos: int | None, eos: int | None) -> BoundaryToken | None:
    if not isinstance(boundaries, bool):
        raise RecipeError(f"boundaries must be True or False, not {boundaries!r}: give a token's id as bos or eos")
    if bos is None and eos is None:
        return None
    if not boundaries:
        raise RecipeError("bos and eos say where documents begin, which only boundaries=True uses: give that too")
    if bos is not None and eos is not None:
        raise RecipeError("give bos or eos, not both: either one tells where a document begins")
    return BoundaryToken(whole("bos", bos, 0), False) if eos is None else BoundaryToken(whole("eos", eos, 0), True)


def document_fields(begins: npt.NDArray[np.bool_], labels: npt.NDArray[np.int64]) -> dict[str, Any]:
    """What attention needs to keep the runs of a batch apart. It also blanks each run's first label.

    `begins` marks the first token of each run, and so of each row.
    """
    edges = np.append(np.flatnonzero(begins), begins.size)
    starts, lengths = edges[:-1], edges[1:] - edges[:-1]
    positions = np.repeat(starts, lengths)
    np.subtract(_counting(begins.size), positions, out=positions)
    labels.reshape(-1)[starts] = IGNORED_LABEL
    return {
        "labels": labels,
        "position_ids": positions.reshape(begins.shape),
        "cu_seqlens": edges.astype(np.int32),
        "max_seqlen": int(lengths.max()),
    }


@lru_cache(1)
def _counting(size: int) -> npt.NDArray[np.int64]:
    return np.arange(size)


def as_tensors(batch: dict[str, Any], from_numpy: Callable[[Any], Any] | None) -> dict[str, Any]:
    if from_numpy is None:
        return batch
    return {name: from_numpy(value) if isinstance(value, np.ndarray) else value for name, value in batch.items()}


class DocumentReader:
    """Reads a batch, and finds where documents begin in it: by the shards' indexes, by the edges of packed rows,
    and by the boundary token."""

    def __init__(self, streams: Sequence[ShardStream], shape: tuple[int, int], token: BoundaryToken | None) -> None:
        for stream in streams:
            _check_boundaries_are_known(stream, token)
        self._token = token
        self._reader = BatchReader(streams, shape, shape[0])
        self._without_token = {stream: 0 for stream in streams if _needs_token(stream)}
        """The tokens read of each stream that has not shown the boundary token yet."""

    def read(self, firsts: Sequence[int], from_numpy: Callable[[Any], Any] | None) -> dict[str, Any]:
        stored: list[int] = []
        x, y = self._reader.read(firsts, None, stored)
        tokens = self._reader.tokens
        begins, width = np.zeros(tokens.shape, np.bool_), tokens.shape[1]
        if self._token is not None:
            found = tokens == self._token.id
            begins[:, 1:] = found[:, :-1] if self._token.ends else found[:, 1:]
            if self._without_token:
                self._watch(firsts, found.any(axis=1).tolist(), width)
        begins.reshape(-1)[stored] = True
        y[begins[:, 1:]] = IGNORED_LABEL
        begins[:, 0] = True
        fields = document_fields(begins[:, :-1], self._reader.widened(tokens[:, :-1]))
        return as_tensors({"input_ids": x, "shift_labels": y, **fields}, from_numpy)

    def _watch(self, firsts: Sequence[int], found: list[bool], width: int) -> None:
        for stream, has_token in zip(map(self._reader.stream_at, firsts), found, strict=True):
            if (read := self._without_token.pop(stream, None)) is None or has_token:
                continue
            if read < _SUSPICIOUS_TOKENS:
                self._without_token[stream] = read + width
            else:
                warnings.warn(
                    f"the boundary token is in none of the {read:,} tokens read so far of {stream.split}, so its "
                    "documents are not kept apart: check the id that bos or eos gives",
                    stacklevel=4,
                )


def _needs_token(stream: ShardStream) -> bool:
    # The index of packed rows lists the rows, and not the documents in them.
    return stream.split.format.token_stream or stream.split.pack is not None


def _check_boundaries_are_known(stream: ShardStream, token: BoundaryToken | None) -> None:
    split = stream.split
    if token is None:
        if _needs_token(stream):
            raise RecipeError(
                f"{split} is {'packed' if split.pack else split.format.name}, and does not store where documents "
                "begin: give the id of the token that starts each as bos, or of the one that ends each as eos"
            )
    elif split.pack and split.pack.get("pad_id") not in (None, token.id):
        raise RecipeError(
            f"{split} is padded with the id {split.pack['pad_id']}, which {split.format.name} cannot tell from text: "
            "pad with the boundary token, or pack into a format that stores position_ids and use collate_packed"
        )
