"""What packing needs to know about the fields beside `input_ids`."""

from typing import NamedTuple

import pyarrow as pa

from shardwright.core.records import arrays, measures


class TokenFields(NamedTuple):
    """Of any number of records. The default is that of none."""

    uneven: tuple[str, ...] = ()
    """Fields that, in some record, do not hold one value for each token."""
    padded: bool = False
    """Whether some record's attention mask, as transformers' tokenizers give it, has a zero."""

    @classmethod
    def of(cls, table: pa.Table, tokens: measures.Counts) -> "TokenFields":
        uneven = tuple(name for name in table.column_names if (measures.lengths(table, name) != tokens).any())
        return cls(uneven, arrays.ATTENTION in table.column_names and _has_padding(table, tokens))

    def joined(self, other: "TokenFields") -> "TokenFields":
        return TokenFields(tuple(sorted({*self.uneven, *other.uneven})), self.padded or other.padded)


def _has_padding(table: pa.Table, tokens: measures.Counts) -> bool:
    """A mask of another length is left over from earlier ids."""
    fits = (measures.lengths(table, arrays.ATTENTION) == tokens) & (tokens > 0)
    if not fits.any():
        return False
    masks = measures.token_lists(table[arrays.ATTENTION]).filter(arrays.from_numpy(fits)).flatten().drop_null()
    is_numeric = arrays.is_number(masks.type) or pa.types.is_boolean(masks.type)
    if not is_numeric:
        return False
    values = arrays.to_numpy(masks)
    return bool((values == 0).any() and (values == 1).any())  # a mask that is added to the scores has no ones
