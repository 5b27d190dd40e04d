"""Batches that keep documents apart."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import numpy.typing as npt

from shardwright.core.errors import RecipeError
from shardwright.formats.shared.tokens import TokenFormat
from shardwright.loaders.arguments import whole
from shardwright.loaders.stream import BatchReader, JoinedStreams, TokenReader, widened

IGNORED = -100
"""The label that torch's cross entropy leaves out."""

# A source that shows no boundary token in so many tokens very likely has another.
_SUSPICIOUS_TOKENS = 1 << 20

Tokens = npt.NDArray[np.int64]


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


def document_fields(begins: npt.NDArray[np.bool_], labels: Tokens) -> dict[str, Any]:
    """What attention needs to keep the runs of a batch apart. It also blanks each run's first label.

    `begins` marks the first token of each run, and so of each row.
    """
    starts = np.flatnonzero(begins)
    edges = np.append(starts, begins.size).astype(np.int32)
    lengths = edges[1:] - edges[:-1]
    # Each position is one more than the last, except where a run's length is taken back.
    positions = widened(np.broadcast_to(1, begins.shape))
    flat = positions.reshape(-1)
    flat[0], flat[starts[1:]] = 0, 1 - lengths[:-1]
    np.cumsum(flat, out=flat)
    labels.reshape(-1)[starts] = IGNORED
    return {"labels": labels, "position_ids": positions, "cu_seqlens": edges, "max_seqlen": int(lengths.max())}


def as_tensors(batch: dict[str, Any], from_numpy: Callable[[Any], Any] | None) -> dict[str, Any]:
    if from_numpy is None:
        return batch
    return {name: from_numpy(value) if isinstance(value, np.ndarray) else value for name, value in batch.items()}


class DocumentReader:
    """Reads a batch, and finds where documents begin in it: by the shards' indexes, by the edges of packed rows,
    and by the boundary token."""

    def __init__(self, streams: JoinedStreams, shape: tuple[int, int], token: BoundaryToken | None) -> None:
        for stream in streams.parts:
            _check_boundaries_are_known(stream, token)
        self._streams, self._token = streams, token
        self._reader = BatchReader(streams, shape, shape[0])
        self._without_token = {stream: 0 for stream in streams.parts if _needs_token(stream)}
        """The tokens read of each stream that has not shown the boundary token yet."""

    def read(self, firsts: Sequence[int], from_numpy: Callable[[Any], Any] | None) -> dict[str, Any]:
        x, y = self._reader.read(firsts, None)
        tokens = self._reader.tokens
        begins, width = np.zeros(tokens.shape, np.bool_), tokens.shape[1]
        if self._token is not None:
            found = tokens == self._token.id
            begins[:, 1:] = found[:, :-1] if self._token.ends else found[:, 1:]
            if self._without_token:
                self._watch(firsts, found.any(axis=1).tolist(), width)
        stored: list[int] = []
        for row, (stream, first) in enumerate(map(self._streams.locate, firsts)):
            stored += [row * width + start - first for start in stream.document_starts(first + 1, first + width)]
        begins.reshape(-1)[stored] = True
        y[begins[:, 1:]] = IGNORED
        begins[:, 0] = True
        fields = document_fields(begins[:, :-1], widened(tokens[:, :-1]))
        return as_tensors({"input_ids": x, "shift_labels": y, **fields}, from_numpy)

    def _watch(self, firsts: Sequence[int], found: list[bool], width: int) -> None:
        for (stream, _), has_token in zip(map(self._streams.locate, firsts), found, strict=True):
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


def _needs_token(stream: TokenReader) -> bool:
    # The index of packed rows lists the rows, and not the documents in them.
    return cast(type[TokenFormat], stream.split.format).token_stream or stream.split.pack is not None


def _check_boundaries_are_known(stream: TokenReader, token: BoundaryToken | None) -> None:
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
