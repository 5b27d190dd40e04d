"""All that stands before each question of a batch: the step's prompt, and the question's shots."""

from itertools import product

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from shardwright.core.records import arrays, measures
from shardwright.core.records.flat_columns import FlatColumn
from shardwright.core.records.offsets import Numbers, offsets_of, ranges
from shardwright.steps.tokenizing.batches import Unusable
from shardwright.steps.tokenizing.encoded_shots import ShotIds
from shardwright.steps.tokenizing.runs import Runs
from shardwright.steps.tokenizing.shapes import DelimiterParts
from shardwright.steps.tokenizing.shots import Drawn, Pools, Solved
from shardwright.steps.tokenizing.tasks import QuestionKind
from shardwright.steps.tokenizing.tokenizer import Tokenizer


class Preambles:
    """Each reads: `task.opening`, then its shots with `task.between` between them. Without shots it is the prompt."""

    def __init__(self, task: QuestionKind, pools: Pools, drawn: Drawn) -> None:
        self._task, self._pools, self._drawn = task, pools, drawn
        self.counts = drawn.counts.copy()
        """How many shots each still has. Lowering one drops that question's first shots."""

    def are_filled(self) -> npt.NDArray[np.bool_]:
        """Whether each has any text."""
        if self._pools.solved.are_trimmed:  # then no shot is empty
            return (self.counts > 0) | bool(self._task.prompt)
        return measures.value_sizes(self._texts(np.arange(len(self.counts)))) > 0

    def before(self, asked: pa.Array, questions: Numbers) -> pa.Array:
        """Each text after the preamble of its question."""
        whole = self._texts(questions, asked).view(pa.large_string())
        return whole.cast(pa.string()) if whole.nbytes < 2**31 else whole

    def tokens(self, tokenizer: Tokenizer, questions: Numbers) -> Runs:
        """The ids that each whole text has."""
        between = _parts_between(self._task, self._pools.solved, tokenizer)
        if between is None or not len(questions) or not self.counts[questions].all():
            return tokenizer.encode_utf8(self._texts(questions).to_pylist())
        return self._from_shots(tokenizer, questions, between)

    def _texts(self, questions: Numbers, following: pa.Array | None = None) -> pa.Array:
        """In UTF-8. Each is made of pairs of parts: a delimiter with each shot, and then one with `following`."""
        task, counts, shots = self._task, self.counts[questions], self._shots(questions)
        fixed = FlatColumn.of_texts(arrays.from_texts(["", task.prompt, task.opening, task.between]))
        nothing, prompt, opening, between = range(4)
        ends = fixed.take(np.full(len(counts), nothing)) if following is None else FlatColumn.of_texts(following)
        parts = FlatColumn.joined([fixed, self._pools.solved.texts.take(shots), ends])

        edges = offsets_of(counts + 1)
        pairs, lasts = np.full((edges[-1], 2), between), edges[1:] - 1
        pairs[edges[:-1], 0] = opening
        pairs[lasts, 0] = np.where(counts > 0, nothing, prompt)
        pairs[np.concatenate([ranges(edges[:-1], counts), lasts]), 1] = len(fixed.entries) + np.arange(len(pairs))
        return parts.take(pairs.ravel()).concatenated(2 * (counts + 1))

    def _shots(self, questions: Numbers) -> Numbers:
        """The rows in the pools of these questions' shots, one question after another."""
        stops = self._drawn.counts[questions, None]
        columns = np.arange(self._drawn.shots.shape[1])
        return self._drawn.shots[questions][(stops - self.counts[questions, None] <= columns) & (columns < stops)]

    def _from_shots(self, tokenizer: Tokenizer, questions: Numbers, between: DelimiterParts) -> Runs:
        """`tokens`, put together from the ids of each shot with its share of the text on both sides.

        That share differs only at a prompt's ends, so a shot is encoded once for the middle, and once for each end.
        """
        encoded, shots, counts = self._pools.encoded, self._shots(questions), self.counts[questions]
        edges, (is_first, is_last) = offsets_of(counts), np.zeros((2, len(shots)), np.bool_)
        is_first[edges[:-1]], is_last[edges[1:] - 1] = self._task.opening != between.right, bool(between.left)
        # The middle follows every shot but a prompt's last.
        places = np.full((len(shots), 2), encoded.place(tokenizer, between.middle))
        places[edges[1:] - 1, 1] = encoded.place(tokenizer, "")
        for first, last in product((False, True), repeat=2):
            if len(own := np.flatnonzero((is_first == first) & (is_last == last))):
                start, end = _texts_around(self._task, between, first, last)
                places[own, 0] = encoded.places(tokenizer, start, shots[own], end)
        return encoded.take(places.ravel()).merged(2 * counts)


def with_ids(task: QuestionKind, solved: Solved, tokenizer: Tokenizer, shots: int) -> Solved:
    """The shots with the ids that a prompt of so many needs most often, if `Preambles` can use any."""
    if (between := _parts_between(task, solved, tokenizer)) is None:
        return solved
    # Those are the ids for the middle of a prompt. One or two shots have no middle, so then they are the last one's.
    start, end = _texts_around(task, between, first=shots == 1, last=shots <= 2)
    try:
        return solved._replace(ids=ShotIds.of(tokenizer, start, solved.texts, end))
    except Unusable:  # the questions that draw such a shot are rejected in their turn
        return solved


def _parts_between(task: QuestionKind, solved: Solved, tokenizer: Tokenizer) -> DelimiterParts | None:
    """The text between two shots in parts, if shots may be encoded apart."""
    return tokenizer.shape.parts_of(task.between) if tokenizer.shape and solved.are_trimmed else None


def _texts_around(task: QuestionKind, between: DelimiterParts, first: bool, last: bool) -> tuple[str, str]:
    """The texts that are encoded with a shot: before it, and after it."""
    return task.opening if first else between.right, "" if last else between.left
