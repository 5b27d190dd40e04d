"""Cutting rows, in their final order, into chunks."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, pairwise

import numpy as np

from shardwright.core.records.arrays import offsets_of, under_ceiling
from shardwright.engine.plan.ledgers import Numbers
from shardwright.recipe.sections import Chunk


@dataclass(frozen=True)
class Cut:
    start: int
    stop: int
    """The rows that it reads."""
    rows: int
    """How many of them begin in it."""
    skip: int = 0
    """Tokens of its first row that earlier chunks hold."""
    tokens: int | None = None


class Cutter:
    """Takes chunks from the front, so that counted splits and the rest follow each other."""

    def __init__(self, rule: Chunk, rows: int, sizes: Numbers, tokens: Numbers | None, stream: bool) -> None:
        self._rule, self._total = rule, rows
        self._sizes = offsets_of(sizes)
        self._tokens = None if tokens is None else offsets_of(tokens)
        self._through_documents = stream and rule.tokens is not None
        self._row = self._token = 0

    def take(self, rows: int | None = None, chunks: int | None = None) -> list[Cut]:
        """The chunks of the next `rows` rows, the next `chunks` chunks, or with neither all that is left."""
        stop = min(self._row + rows, self._total) if rows else self._total
        return list(islice(self._exact_tokens(stop) if self._through_documents else self._whole_rows(stop), chunks))

    def _whole_rows(self, stop: int) -> Iterator[Cut]:
        for start, end in pairwise(self._edges(self._row, stop)):
            self._row = end
            tokens = None if self._tokens is None else int(self._tokens[end] - self._tokens[start])
            yield Cut(start, end, end - start, tokens=tokens)

    def _edges(self, start: int, stop: int) -> Iterator[int]:
        rule = self._rule
        if rule.rows:
            yield from range(start, stop, rule.rows)
            yield stop
        elif rule.count:
            each, extra = divmod(stop - start, rule.count)
            yield from (start + n * each + min(n, extra) for n in range(min(rule.count, stop - start) + 1))
        else:
            offsets = self._tokens if rule.tokens else self._sizes
            assert offsets is not None
            yield from under_ceiling(offsets, rule.tokens or rule.bytes or 0, start, stop)

    def _exact_tokens(self, stop: int) -> Iterator[Cut]:
        offsets, size = self._tokens, self._rule.tokens
        assert offsets is not None and size
        end = int(offsets[stop])
        while self._token < end or self._row < stop:
            row, token = self._row, self._token
            self._token = min(token + size, end)
            # Records without tokens at the very end go with the last chunk, and start none.
            self._row = stop if self._token == end else max(row, int(np.searchsorted(offsets, self._token)))
            first = row - 1 if offsets[row] > token else row
            yield Cut(first, self._row, self._row - row, token - int(offsets[first]), self._token - token)
