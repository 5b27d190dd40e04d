"""The check that the sources of a mix mean the same by their token ids."""

import warnings
from collections.abc import Mapping

from shardwright.core.errors import DataError
from shardwright.loaders.split import PinnedSplit


def check_same_tokenizer(sources: Mapping[str, PinnedSplit]) -> None:
    known: dict[frozenset[str], str] = {}
    unknown = []
    for name, split in sources.items():
        if entries := split.tokenizers:
            used = " and ".join(f"{each.name} ({each.vocab_size:,} ids, SHA-256 {each.sha256[:8]})" for each in entries)
            known.setdefault(frozenset(each.sha256 for each in entries), f"{name!r} was made with {used}")
        else:
            unknown.append(repr(name))
    if len(known) > 1:
        raise DataError(
            f"the sources have different tokenizers: {', but '.join(known.values())}. Build them with one, or pass "
            "check_tokenizers=False if you know that their ids mean the same"
        )
    if unknown and len(sources) > 1:
        warnings.warn(
            f"it cannot be checked that the sources share a tokenizer, since no manifest names that of "
            f"{', '.join(unknown)}: if you know that they do, pass check_tokenizers=False",
            stacklevel=3,
        )
