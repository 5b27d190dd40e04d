"""The fields that the `collate_fn` of llm-foundry's evaluation datasets reads from each row."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from shardwright.core.records import arrays
from shardwright.steps.tokenizing.tasks import QuestionKind, Questions


def collator_columns(
    task: QuestionKind, questions: Questions, made: Mapping[str, pa.Array], length: int, pad_id: int
) -> dict[str, pa.Array]:
    """From the columns that the step has `made`. The padded ids take the name of the question's text."""
    question = task.reads[0]
    if not task.scored:
        return {question: _padded(made[arrays.TOKENS], length, pad_id, left=True), "aliases": made["answers"]}
    sequences, spans = made[arrays.TOKENS], made["continuation_span"]
    if questions.choices:
        sequences, spans = sequences.flatten(), spans.flatten()
    start, stop = arrays.to_numpy(spans.flatten()).reshape(-1, 2).T
    places = np.arange(length, dtype=np.int32)
    _, indices = np.nonzero((start[:, None] <= places) & (places < stop[:, None]))
    columns = {
        question: _padded(sequences, length, pad_id, left=False),
        "continuation_indices": arrays.list_array(arrays.from_numpy(places[indices]), stop - start),
    }
    choices = questions.choices
    return {name: arrays.list_array(column, choices) for name, column in columns.items()} if choices else columns


def _padded(sequences: pa.Array, length: int, pad_id: int, left: bool) -> pa.Array:
    ids, lengths = arrays.list_parts(sequences)
    filled = np.arange(length) < lengths[:, None]
    rows = np.full(filled.shape, pad_id, np.int32)
    rows[filled[:, ::-1] if left else filled] = arrays.to_numpy(ids)
    return arrays.list_array(arrays.from_numpy(rows.ravel()), np.full(len(rows), length))
