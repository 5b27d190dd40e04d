"""Recipe files: YAML as people save it, with the environment and overrides applied."""

import json
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from shardwright.core.errors import RecipeError

_VARIABLE = re.compile(r"\$(\$?)\{(\w+)(?::-([^}]*))?\}")
_STEP = re.compile(r"(inputs\.(\d+\.)?)?steps\.\d+")
# To YAML, 010 is octal and 1:30 is in base 60.
_NOT_DECIMAL = re.compile(r"[-+]?(0[0_]*[1-7][0-7_]+|[\d_]+:[\d_:.]+)")
_MAX_DEPTH = 100
_TOO_DEEP = f"lists and mappings are nested more than {_MAX_DEPTH} deep"
_MAX_REPEATED = 1_000_000
# Work on a long text grows with its length, so it counts as several values.
_CHARACTERS_PER_VALUE = 100


def _refusal(mark: Any, cause: str) -> RecipeError:
    return RecipeError(f"line {mark.line + 1}: {cause}")


class _Loader(yaml.SafeLoader):
    """Measures the document as if its aliases were written out, before anything writes them out."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = self._repeated = 0
        self._measured: dict[Any, tuple[int, int]] = {}
        """The size and the height of each node that is complete."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()
        if self._depth > _MAX_DEPTH:
            raise _refusal(event.start_mark, _TOO_DEEP)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        if not isinstance(event, yaml.AliasEvent):
            self._measured[node] = self._measure(node)
            return node
        if node not in self._measured:
            raise _refusal(event.start_mark, f"the alias *{event.anchor} is inside the value that it stands for")
        size, height = self._measured[node]
        self._repeated += size
        if self._repeated > _MAX_REPEATED:
            cause = f"with *{event.anchor}, the aliases repeat more than {_MAX_REPEATED:,} values"
            raise _refusal(event.start_mark, cause)
        if self._depth + height > _MAX_DEPTH:
            raise _refusal(event.start_mark, _TOO_DEEP)
        return node

    def _measure(self, node: Any) -> tuple[int, int]:
        if isinstance(node, yaml.ScalarNode):
            return 1 + len(node.value) // _CHARACTERS_PER_VALUE, 0
        children = chain.from_iterable(node.value) if isinstance(node, yaml.MappingNode) else node.value
        inner = [self._measured[child] for child in children]
        return 1 + sum(size for size, _ in inner), 1 + max((height for _, height in inner), default=0)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            value = super().construct_object(node, deep)
        except RecipeError:
            raise
        except (ValueError, LookupError, AttributeError):  # as for the date 2024-13-45
            kind = node.tag.rpartition(":")[2]
            raise _refusal(node.start_mark, f"not a valid {kind}; if it is text, put quotes around it") from None
        if isinstance(value, int | float) and _NOT_DECIMAL.fullmatch(node.value):
            logging.getLogger("shardwright").warning(
                f"The recipe has {node.value}, which YAML reads as the number {value}. "
                "Write the number that you mean, or put quotes around it if it is text"
            )
        return value

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """YAML would let the last of two equal keys win in silence."""
        seen = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise _refusal(key.start_mark, f"the key {key.value!r} is given twice")
                seen.add(key.value)
        return super().construct_mapping(node, deep)


@contextmanager
def naming_file(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except RecipeError as error:
        raise RecipeError(*(f"{os.fspath(path)}: {line}" for line in error.lines)) from None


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
        raise RecipeError(f"not valid YAML: {' '.join(str(error).split())}") from None


def _text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except IsADirectoryError:
        raise RecipeError("this is a folder, not a recipe; `shardwright init` writes one for raw data") from None
    except OSError as error:
        raise RecipeError(f"cannot read the recipe: {error.strerror}") from None
    try:
        return data.decode(json.detect_encoding(data))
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
        for depth, name in enumerate(names[:-1]):
            is_step = _STEP.fullmatch(".".join(names[:depth])) and isinstance(section, dict) and len(section) == 1
            if is_step and name != (step := next(iter(section))):
                raise RecipeError(f"cannot set {dotted}: step {names[depth - 1]} is {step}, counting from 0")
            place: Any = int(name) if isinstance(section, list) else name
            # A copy, or the value would also change wherever an alias repeats this section.
            section[place] = copy(section[place] if isinstance(section, list) else section.get(name, {}))
            section = section[place]
        section[int(names[-1]) if isinstance(section, list) else names[-1]] = value
    except RecipeError:
        raise
    except (AttributeError, IndexError, TypeError, ValueError):
        cause = "the recipe has no such section"
        if isinstance(section, list):
            cause = f"pick from the list by a number below {len(section)}, as in {names[0]}.0"
        raise RecipeError(f"cannot set {dotted}: {cause}") from None


def _expanded(value: Any, depth: int = 0) -> Any:
    """Variables are expanded after parsing, so their text can never become YAML structure."""
    if depth > _MAX_DEPTH:  # the file was measured, but an override may have added to it
        raise RecipeError(_TOO_DEEP)
    if isinstance(value, dict):
        return {key: _expanded(each, depth + 1) for key, each in value.items()}
    if isinstance(value, list):
        return [_expanded(each, depth + 1) for each in value]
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
