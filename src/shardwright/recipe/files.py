"""Recipe files: YAML as people save it, with the environment and overrides applied."""

import codecs
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from shardwright.core.errors import RecipeError

_VARIABLE = re.compile(r"\$(\$?)\{(\w+)(?::-([^}]*))?\}")


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """YAML would let the last of two equal keys win in silence."""
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise RecipeError(f"line {key.start_mark.line + 1}: the key {key.value!r} is given twice")
                seen.add(key.value)
        return super().construct_mapping(node, deep)


@contextmanager
def naming_file(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except RecipeError as error:
        raise RecipeError("\n".join(f"{os.fspath(path)}: {line}" for line in str(error).splitlines())) from None


def read_keys(path: str | os.PathLike[str], overrides: dict[str, Any]) -> dict[str, Any]:
    keys = parse_yaml(_text(Path(path)))
    if not isinstance(keys, dict):
        raise RecipeError("a recipe is a mapping with at least `inputs` and `output`")
    keys = {"name": Path(path).stem} | {str(key): value for key, value in keys.items()}
    for dotted, value in overrides.items():
        _override(keys, dotted, value)
    return _expanded(keys)


def parse_yaml(text: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        shown = "".join(text.splitlines()[line : line + 1])
        hint = "; inside {...} or [...], put quotes around a value with ${VAR}" if "${" in shown else ""
        raise RecipeError(f"line {line + 1}: not valid YAML: {error.problem}{hint}") from None
    except yaml.YAMLError as error:
        raise RecipeError(f"not valid YAML: {error}") from None


def _text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except IsADirectoryError:
        raise RecipeError("this is a folder, not a recipe; `shardwright init` writes one for raw data") from None
    except OSError as error:
        raise RecipeError(f"cannot read the recipe: {error.strerror}") from None
    try:
        return data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise RecipeError(f"line {line}: not valid UTF-8; save the file as UTF-8") from None


def _override(keys: dict[str, Any], dotted: str, value: Any) -> None:
    names = dotted.split(".")
    if names[0] == "chunk" and len(names) == 2:  # its keys exclude each other
        keys["chunk"] = {}
    if names[0] == "inputs" and len(names) > 1 and isinstance(keys.get("inputs"), str):
        keys["inputs"] = {"path": keys["inputs"]}
    section: Any = keys
    try:
        for name in names[:-1]:
            section = section[int(name)] if isinstance(section, list) else section.setdefault(name, {})
        section[int(names[-1]) if isinstance(section, list) else names[-1]] = value
    except (AttributeError, IndexError, TypeError, ValueError):
        cause = "the recipe has no such section"
        if isinstance(section, list):
            cause = f"pick from the list by a number below {len(section)}, as in {names[0]}.0"
        raise RecipeError(f"cannot set {dotted}: {cause}") from None


def _expanded(value: Any) -> Any:
    """Variables are expanded after parsing, so their text can never become YAML structure."""
    if isinstance(value, dict):
        return {key: _expanded(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_expanded(each) for each in value]
    return _VARIABLE.sub(_variable, value) if isinstance(value, str) else value


def _variable(match: re.Match[str]) -> str:
    escaped, name, default = match.groups()
    if escaped:
        return match[0][1:]
    if default is not None:
        return os.environ.get(name) or default
    if name not in os.environ:
        raise RecipeError(f"the environment variable {name} is not set; set it, or write ${{{name}:-default}}")
    return os.environ[name]
