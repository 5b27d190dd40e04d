"""The names that scripts written for LitData use beside `optimize`, so that they run with only the import changed."""

from typing import Any

from shardwright.core.errors import require


class TokensLoader:
    """As `optimize`'s `item_loader`, it says that the function gives flat arrays of tokens.

    With a `block_size` it is for reading, and the call gives litdata's own.
    """

    def __new__(cls, block_size: int | None = None) -> Any:
        return super().__new__(cls) if block_size is None else of_litdata("TokensLoader")(block_size)


def of_litdata(name: str) -> Any:
    """Reading stays litdata's own business."""
    return getattr(require("litdata", f"reading with `{name}`", "litdata"), name)
