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
        uneven = (name for name in table.column_names if (measures.lengths(table, name) != tokens).any())
        return cls(tuple(uneven), _has_padding(table))

    def joined(self, other: "TokenFields") -> "TokenFields":
        return TokenFields(tuple(sorted({*self.uneven, *other.uneven})), self.padded or other.padded)


def _has_padding(table: pa.Table) -> bool:
    lists = measures.token_type(table[arrays.ATTENTION].type) if arrays.ATTENTION in table.column_names else None
    if lists is None or not (pa.types.is_integer(lists.value_type) or pa.types.is_boolean(lists.value_type)):
        return False
    return not arrays.to_numpy(measures.token_lists(table[arrays.ATTENTION]).flatten().drop_null()).all()
