"""What packing needs to know about the fields beside `input_ids`."""

from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from shardwright.core.records import arrays, measures
from shardwright.core.records.arrays import ATTENTION


class TokenFields(NamedTuple):
    """Of any number of records. The default is that of none."""

    uneven: frozenset[str] = frozenset()
    """Fields that, in some record, do not hold one value for each token."""
    padded: bool = False
    """Whether some record's attention mask, as transformers' tokenizers give it, has a zero."""

    @classmethod
    def of(cls, table: pa.Table, tokens: measures.Counts) -> "TokenFields":
        fits = {name: measures.lengths(table, name) == tokens for name in table.column_names}
        uneven = frozenset(name for name, own in fits.items() if not own.all())
        # A mask of another length is left over from earlier ids.
        padded = ATTENTION in fits and _has_padding(table[ATTENTION], fits[ATTENTION] & (tokens > 0))
        return cls(uneven, padded)

    def joined(self, other: "TokenFields") -> "TokenFields":
        return TokenFields(self.uneven | other.uneven, self.padded or other.padded)


def _has_padding(column: pa.ChunkedArray, rows: npt.NDArray[np.bool_]) -> bool:
    if not rows.any():
        return False
    masks = measures.token_lists(column).filter(arrays.from_numpy(rows)).flatten().drop_null()
    if not (arrays.is_number(masks.type) or pa.types.is_boolean(masks.type)):
        return False
    values = arrays.to_numpy(masks)
    return bool((values == 0).any() and (values == 1).any())  # a mask that is added to the scores has no ones
