"""The tokens that transformers adds to a `tokenizer.json`, because the files beside it declare them."""

from collections.abc import Iterator
from typing import Any

from shardwright.core.errors import RecipeError
from shardwright.core.frozen import frozen
from shardwright.steps.tokenizing.files import TokenizerFiles, parse_object

Token = dict[str, Any]

_USUAL = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
"""In the order in which transformers gives them new ids."""


@frozen
class Declared:
    numbered: list[Token]
    """In the order of their ids. These replace the file's tokens of the same content."""
    named: list[Token]
    """`eos_token` and its like. These are added only if they are missing."""

    def add_to(self, file: dict[str, Any]) -> list[Token]:
        """Change the content of a `tokenizer.json`. Returns the tokens that are new or different."""
        tokens = {token["content"]: token for token in file.get("added_tokens") or []}
        before = dict(tokens)
        for token in self.numbered:
            own = tokens.get(token["content"], {})
            # The format of tokenizers 1 has other flags, which stay as they are.
            tokens[token["content"]] = own | {key: token[key] for key in own if key in token} or dict(token)
        for token in self.named:
            tokens.setdefault(token["content"], dict(token))
        if changed := [dict(token) for name, token in tokens.items() if token != before.get(name)]:
            file["added_tokens"] = list(tokens.values())
        return changed


def read_json(files: TokenizerFiles, filename: str) -> dict[str, Any]:
    return parse_object(files.beside(filename) or b"{}", f"{filename} of {files.name!r}")


def declared_tokens(files: TokenizerFiles, config: dict[str, Any]) -> Declared:
    """`config` is `tokenizer_config.json`. Older tokenizers have two more files in place of its list of tokens."""
    try:
        if "added_tokens_decoder" in config:
            numbered = sorted(config["added_tokens_decoder"].items(), key=lambda each: int(each[0]))
            names = {token["content"] for token in _named(config, others=False)}
            tokens = [_token(given, given.get("special") or given["content"] in names) for _, given in numbered]
            return Declared(tokens, list(_named(config)))
        named = list(_named(config | read_json(files, "special_tokens_map.json")))
        names, ids = {token["content"] for token in named}, read_json(files, "added_tokens.json")
        return Declared([], [*(_token(name, name in names) for name in sorted(ids, key=ids.__getitem__)), *named])
    except (AttributeError, LookupError, TypeError, ValueError):
        raise RecipeError(f"tokenizer {files.name!r} declares tokens in a way that transformers cannot read") from None


def _named(config: dict[str, Any], others: bool = True) -> Iterator[Token]:
    keys = [*_USUAL, *(key for key in config if key.endswith("_token") and key not in _USUAL)]
    more = config.get("extra_special_tokens") or config.get("additional_special_tokens") or []
    given = [*map(config.get, keys), *(more.values() if isinstance(more, dict) else more if others else [])]
    return (_token(each, special=True) for each in given if each and isinstance(each, str | dict))


def _token(given: str | dict[str, Any], special: Any) -> Token:
    given = {"content": given} if isinstance(given, str) else given
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": not special}
    flags = {key: bool(given.get(key, default)) for key, default in flags.items()}
    return {"content": given["content"], **flags, "special": bool(special)}
