"""Finding the records that a step left out without saying so, as a user's filter does."""

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from shardwright.core.records.batch import Origins
from shardwright.core.records.offsets import Numbers

_ROW_BITS = 40


def place_of(file: npt.ArrayLike, row: npt.ArrayLike) -> Numbers:
    """A file and a row as one number, which sorts as the pair does."""
    return (np.asarray(file, np.int64) << _ROW_BITS) + np.asarray(row, np.int64)


def unnamed_drops(given: Origins, made: Sequence[Origins], named: Numbers) -> Origins:
    """Those of `given` that left no trace in `made`, and whose places are not among the `named`."""
    places = place_of(given.file, given.row)
    accounted = np.concatenate([named, *(place_of(each.file, each.row) for each in made)])
    if not made or made[0].id[0] in given.id:  # the step passes records on, rather than making new ones of them
        return given.take(_surplus(places, accounted))
    spans = np.concatenate([np.ones_like(named), *(each.spans() for each in made)])
    if not spans.all():  # a result may come from any of them
        return given.take(slice(0))
    order = np.argsort(accounted)
    reach = np.concatenate([[places.min()], np.maximum.accumulate((accounted + spans)[order])])
    return given.take(places >= reach[np.searchsorted(accounted[order], places, "right")])


def _surplus(places: Numbers, accounted: Numbers) -> Numbers:
    """The positions of the places that are left over. After a `flat_map`, several records share a place."""
    if len(places) == len(accounted):
        return places[:0]
    order, accounted = np.argsort(places, kind="stable"), np.sort(accounted)
    repeat = np.arange(len(accounted)) - np.searchsorted(accounted, accounted)
    matches = order.take(np.searchsorted(places[order], accounted) + repeat, mode="clip")
    left = np.ones(len(places), np.bool_)
    left[matches[places[matches] == accounted]] = False
    return np.flatnonzero(left)
