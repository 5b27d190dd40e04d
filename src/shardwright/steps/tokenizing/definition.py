"""A `tokenizer.json`, edited once so that every engine reads the same thing from it."""

import re
import secrets
from collections.abc import Mapping
from typing import Any

import numpy as np
import orjson

from shardwright.core.frozen import frozen

SEAL = f"sealed{secrets.token_hex(16)}"
"""Appended to the name of a control token, so that no text can spell it. No id depends on it.

The library's own switch is not enough: a Unigram or WordLevel model still finds `</s>` in its vocabulary.
"""

_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_FEW_NAMES = 50


@frozen(eq=False)
class Definition:
    """The two large tables stay JSON, so that they travel quickly and only an engine parses them."""

    settings: dict[str, Any]
    """The file without those tables."""
    vocab: bytes
    merges: bytes | None
    seal: str
    size: int
    """One more than the largest id that it gives, or that its post-processor asked for."""

    @classmethod
    def of(cls, file: dict[str, Any], size: int) -> "Definition":
        model = dict(file["model"])
        vocab, merges = model.pop("vocab"), model.pop("merges", None)
        tables = orjson.dumps(vocab), None if merges is None else orjson.dumps(merges)
        return cls(file | {"model": model}, *tables, SEAL, size)

    @property
    def dtype(self) -> type[np.unsignedinteger[Any]]:
        """The narrowest that holds every id."""
        return np.uint16 if self.size <= 2**16 else np.uint32

    def spellable_tokens(self) -> list[dict[str, Any]]:
        return [token for token in self.settings["added_tokens"] if not token["content"].endswith(self.seal)]

    def to_json(self) -> bytes:
        tables = {"vocab": self.vocab, "merges": self.merges}
        fragments = {name: orjson.Fragment(table) for name, table in tables.items() if table is not None}
        return orjson.dumps(self.settings | {"model": self.settings["model"] | fragments})


def is_control(added_token: Mapping[str, Any]) -> bool:
    return bool(added_token.get("special") or added_token.get("control"))


def model_ids(file: dict[str, Any]) -> dict[str, int]:
    vocab = file["model"]["vocab"]
    return vocab if isinstance(vocab, dict) else {piece: number for number, (piece, _) in enumerate(vocab)}


def number_added_tokens(file: dict[str, Any], ids: Mapping[str, int]) -> dict[str, int]:
    """Give added tokens the ids that the library gives them: it does not heed those in the file."""
    added: dict[str, int] = {}
    free = len(file["model"]["vocab"])
    file["added_tokens"] = [token for token in file.get("added_tokens") or [] if token["content"]]
    for token in file["added_tokens"]:
        name = token["content"]
        token["id"] = added.setdefault(name, ids.get(name, free))
        free = max(free, token["id"] + 1)
    return added


def opening_ids(processor: dict[str, Any] | None) -> list[int]:
    """The tokens, such as BOS, that a post-processor puts before a text."""
    if not processor:
        return []
    if "processors" in processor:
        return [number for each in reversed(processor["processors"]) for number in opening_ids(each)]
    if "cls" in processor:
        return [processor["cls"][1]]
    opening = []
    for piece in processor.get("single", []):
        if "SpecialToken" in piece:
            opening += processor["special_tokens"][piece["SpecialToken"]["id"]]["ids"]
        elif "ids" in piece:
            opening += piece["ids"]
        else:
            break
    return opening


def drop_extras(file: dict[str, Any]) -> None:
    """Leave out whatever would add tokens, lose them, or pick them at random."""
    file.update(padding=None, truncation=None, post_processor=None)
    file.pop("role_to_token", None)
    file["model"].pop("dropout", None)


def seal_control_tokens(file: dict[str, Any], ids: Mapping[str, int]) -> None:
    """Put the control tokens out of the reach of text. They keep their ids."""
    sealed = set()
    for token in file["added_tokens"]:
        name = token["content"]
        # A letter or a byte of the model's alphabet has no other spelling.
        in_alphabet = name in ids and (len(name) == 1 or _BYTE_TOKEN.fullmatch(name))
        if is_control(token) and not in_alphabet:
            token["content"] += SEAL
            sealed.add(name)

    model, known = file["model"], {name for name in sealed if name in ids}
    if not known:
        return
    if isinstance(vocab := model["vocab"], dict):
        vocab.update({name + SEAL: vocab.pop(name) for name in known})
    else:
        model["vocab"] = [[piece + SEAL if piece in known else piece, score] for piece, score in vocab]
    if model.get("unk_token") in known:
        model["unk_token"] += SEAL
    prefix = model.get("continuing_subword_prefix") or ""
    if (merges := model.get("merges")) and (prefix or _may_touch(merges, known)):
        model["merges"] = [merge for merge in merges if not _touches(merge, known, prefix)]


def _may_touch(merges: list[Any], names: set[str]) -> bool:
    """Hardly any tokenizer's merges do, and one search of them all is several times quicker than `_touches`."""
    if len(names) > _FEW_NAMES:
        return True
    products = "".join(merges if isinstance(merges[0], str) else map("".join, merges)).replace(" ", "")
    return any(name.replace(" ", "") in products for name in names)


def _touches(merge: str | list[str], names: set[str], prefix: str) -> bool:
    left, right = merge.split(" ") if isinstance(merge, str) else merge
    return left in names or right in names or left + right.removeprefix(prefix) in names
