"""`collate_packed`: packed rows as one batch that keeps their documents apart."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import numpy.typing as npt

from shardwright.core.errors import DataError
from shardwright.core.records.arrays import ATTENTION, IGNORED_LABEL
from shardwright.loaders.arguments import tensor_maker, whole
from shardwright.loaders.documents import as_tensors, document_fields

# Given an attention mask, transformers lets every document attend to those before it.
_NOT_PASSED_ON = ("seq_lengths", ATTENTION)
_SUSPICIOUS_REPEATS = 8


def collate_packed(
    rows: Sequence[Mapping[str, Any]], *, pad_id: int | None = None, tensors: Literal["numpy", "torch"] = "torch"
) -> dict[str, Any]:
    """A `DataLoader`'s `collate_fn` for the rows of a recipe with `pack`, in any format that stores their fields.

    The batch has the fields that a loader gives with `boundaries=True`, and any other with a number for each token.
    Short rows are filled to the longest. Give the recipe's `pad_id` if the rows have no `labels` and their
    `seq_lengths` do not leave the padding out: nothing else then tells the padding from a document.
    """
    from_numpy, pad_id = tensor_maker(tensors), None if pad_id is None else whole("pad_id", pad_id, 0)
    if not rows or not all("input_ids" in row and "position_ids" in row for row in rows):
        raise DataError(
            "collate_packed takes rows with input_ids and position_ids, which a recipe's `pack` writes. For npy, "
            "llmc and megatron, which store only tokens, use TokenLoader with boundaries=True"
        )
    lengths = np.array([len(row["input_ids"]) for row in rows])
    inside = np.arange(lengths.max()) < lengths[:, None]
    batch = {}
    for name in dict.fromkeys(name for row in rows for name in row if name not in (*_NOT_PASSED_ON, "labels")):
        if (values := _per_token([row.get(name) for row in rows], lengths)) is not None:
            batch[name] = np.full(inside.shape, pad_id or 0 if name == "input_ids" else 0, values.dtype)
            batch[name][inside] = values
    given = _per_token([row.get("labels", row["input_ids"]) for row in rows], lengths)
    if given is None or not {"input_ids", "position_ids"} <= batch.keys():
        raise DataError("in each row, input_ids, position_ids and any labels must be equally long lists of numbers")

    labels = np.full(inside.shape, IGNORED_LABEL, np.int64)
    labels[inside] = given
    for number, row in enumerate(rows):
        labels[number, _unpadded_length(row, pad_id) :] = IGNORED_LABEL
    # What fills a short row is one more run.
    begins = (inside & (batch["position_ids"] == 0)) | (np.arange(inside.shape[1]) == lengths[:, None])
    begins[:, 0] = True
    batch |= document_fields(begins, labels)
    batch["shift_labels"] = np.roll(labels, -1, axis=1)  # each row's first label is blank
    return as_tensors(batch, from_numpy)


def _per_token(values: list[Any], lengths: npt.NDArray[Any]) -> npt.NDArray[Any] | None:
    """All rows' values joined, with integers as int64. None unless the field has one number for each token."""
    if not all(hasattr(value, "__len__") and not isinstance(value, str | bytes | Mapping) for value in values):
        return None
    try:
        arrays = [np.asarray(value) for value in values]
    except ValueError:  # lists of uneven lists
        return None
    if any(array.shape != (n,) or array.dtype.kind not in "biuf" for array, n in zip(arrays, lengths, strict=True)):
        return None
    joined = np.concatenate(arrays)
    return joined.astype(np.int64, copy=False) if joined.dtype.kind in "iu" else joined


def _unpadded_length(row: Mapping[str, Any], pad_id: int | None) -> int:
    length = len(row["input_ids"])
    if "seq_lengths" in row and (filled := int(sum(row["seq_lengths"]))) < length:
        return filled
    if "labels" in row:  # a row's own labels already ignore its padding
        return length
    last = np.asarray(row["input_ids"][-1 - int(row["position_ids"][-1]) :])
    if pad_id is not None:
        return length - len(last) if (last == pad_id).all() else length
    if len(last) >= _SUSPICIOUS_REPEATS and (last == last[0]).all():
        warnings.warn(
            f"a row ends in a document that only repeats the id {last[0]}, and is trained on: if that is padding, "
            f"use functools.partial(collate_packed, pad_id={last[0]})",
            stacklevel=3,
        )
    return length
