"""Which source each place of a mix falls to, computed for any place without visiting those before it.

The sources are the leaves of a Huffman tree. Each fork deals its places to its two sides as evenly as whole
numbers allow, so it is never more than half a place off. A source inherits from each fork above it only its
own share of that error, and in a Huffman tree those shares shrink so fast that the sum stays under 2.

Saved states point into this order, so it never changes. All of it is in integers, to be the same everywhere.
"""

import heapq
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from shardwright.core.frozen import frozen
from shardwright.loaders.order import Places

ONE = 1 << 40
"""Shares and debts are whole multiples of 1 / ONE."""
_HALF = 1 << 20


class _Node(NamedTuple):
    share: int
    name: str
    """A leaf's source. A fork takes a name from below, which settles ties between equal shares."""
    owed: int
    sides: tuple["_Node", ...] = ()

    def to_left(self, places: int, more: Any = 0) -> Any:
        """How many of this fork's first `places + more` go left, before that is held between none and all."""
        left = self.sides[0]
        # What the left is owed beyond its share of the fork's debt, and a half to round with.
        lead = (left.owed * self.share - self.owed * left.share + self.share * ONE // 2) // ONE
        count, rest = divmod(places * left.share + lead, self.share)
        # `more` may be an array, whose product with a share could pass 64 bits. So it takes half the bits at a time.
        high, low = divmod(left.share, _HALF)
        upper, carry = divmod(more * high, self.share)
        return count + upper * _HALF + (carry * _HALF + more * low + rest) // self.share

    def counts(self, places: int) -> dict[str, int]:
        if not self.sides:
            return {self.name: places}
        left = min(max(self.to_left(places), 0), places)
        return self.sides[0].counts(left) | self.sides[1].counts(places - left)

    def deal(self, places: Places, where: Places) -> Iterator[tuple[str, Places, Places]]:
        if not len(places):
            return
        if not self.sides:
            yield self.name, where, places
            return
        edges = np.stack([places, places + 1])
        before, after = self.to_left(int(places[0]), edges - places[0]).clip(0, edges)
        left = after > before
        yield from self.sides[0].deal(before[left], where[left])
        yield from self.sides[1].deal((places - before)[~left], where[~left])


@frozen
class Blend:
    """Places from 0 on, dealt by fixed shares."""

    shares: Mapping[str, int]
    """Each is above 0, and together they make `ONE`."""
    owed: Mapping[str, int]
    """How far earlier blends left each source short of its share. Without this, a source whose share of each
    entry of a schedule is under half a place would never be read."""

    def counts(self, places: int) -> dict[str, int]:
        """How many of the first so many places each source gets."""
        return self._root.counts(places) if places else dict.fromkeys(self.shares, 0)

    def deal(self, places: Places) -> Iterator[tuple[str, Places, Places]]:
        """For each source that gets any: which of `places` it gets, and how many it got before each of them."""
        return self._root.deal(places, np.arange(len(places)))

    def followed_by(self, shares: Mapping[str, int], places: int) -> "Blend":
        """The blend that takes over after so many places."""
        owed = dict(self.owed)
        for name, count in self.counts(places).items():
            owed[name] = owed.get(name, 0) + places * self.shares[name] - count * ONE
        return Blend(shares, owed)

    @cached_property
    def _root(self) -> _Node:
        nodes = sorted(_Node(share, name, self.owed.get(name, 0)) for name, share in self.shares.items())
        while len(nodes) > 1:
            left, right = heapq.heappop(nodes), heapq.heappop(nodes)
            heapq.heappush(nodes, _Node(left.share + right.share, left.name, left.owed + right.owed, (left, right)))
        return nodes[0]
