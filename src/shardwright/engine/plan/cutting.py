"""Cutting rows, in their final order, into chunks."""

from collections.abc import Iterator
from itertools import islice, pairwise, takewhile

from shardwright.core.frozen import frozen
from shardwright.core.records.offsets import under_ceiling
from shardwright.engine.plan.order import FinalOrder
from shardwright.recipe.sections import Chunk


@frozen
class Cut:
    start: int
    stop: int
    """The rows that it reads."""
    size: int
    """About how many bytes those take."""
    rows: int
    """How many of them begin in it."""
    skip: int = 0
    """Tokens of its first row that earlier chunks hold."""
    tokens: int | None = None


class Cutter:
    """Takes chunks from the front, so that counted splits and the rest follow each other."""

    def __init__(self, rule: Chunk, order: FinalOrder, rows: range, stream: bool, rows_to_come: int) -> None:
        self._rule, self._total, self._to_come = rule, rows.stop, rows_to_come
        self._sizes, self._tokens = order.sizes, order.tokens
        self._through_documents = stream and rule.tokens is not None
        self._row, self._token = rows.start, order.tokens[rows.start] if order.tokens is not None else 0

    def take(self, rows: int | None = None, chunks: int | None = None) -> list[Cut]:
        """The chunks of the next `rows` rows, the next `chunks` chunks, or with neither all that is left."""
        stop = min(self._row + rows, self._total) if rows else self._total
        return list(islice(self._exact_tokens(stop) if self._through_documents else self._whole_rows(stop), chunks))

    def _whole_rows(self, stop: int) -> Iterator[Cut]:
        for start, end in pairwise(self._edges(self._row, stop)):
            self._row = end
            tokens = None if self._tokens is None else self._tokens[end] - self._tokens[start]
            yield Cut(start, end, self._sizes[end] - self._sizes[start], end - start, tokens=tokens)

    def _edges(self, start: int, stop: int) -> Iterator[int]:
        rule = self._rule
        if rule.rows:
            yield from range(start, stop, rule.rows)
            yield stop
        elif rule.count:
            each, extra = divmod(stop - start + self._to_come, rule.count)
            yield from takewhile(
                lambda edge: edge < stop, (start + n * each + min(n, extra) for n in range(rule.count))
            )
            yield stop
        else:
            offsets = self._tokens if rule.tokens else self._sizes
            assert offsets is not None
            yield from under_ceiling(offsets, rule.tokens or rule.bytes or 0, start, stop)

    def _exact_tokens(self, stop: int) -> Iterator[Cut]:
        offsets, most = self._tokens, self._rule.tokens
        assert offsets is not None and most
        end = offsets[stop]
        while self._token < end or self._row < stop:
            row, token = self._row, self._token
            self._token = min(token + most, end)
            # Records without tokens at the very end go with the last chunk, and start none.
            self._row = stop if self._token == end else max(row, offsets.searchsorted(self._token, "left"))
            first = row - 1 if offsets[row] > token else row
            size = self._sizes[self._row] - self._sizes[first]
            yield Cut(first, self._row, size, self._row - row, token - offsets[first], self._token - token)
