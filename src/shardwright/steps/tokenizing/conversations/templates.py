"""Chat templates: where a tokenizer keeps its own, and the sandbox in which they are rendered."""

import datetime
import functools
import json
from collections.abc import Callable, MutableMapping
from typing import Any, NoReturn

import jinja2
from jinja2 import ext, nodes, parser, sandbox

from shardwright.core.errors import RecipeError
from shardwright.steps.tokenizing.declared import read_json
from shardwright.steps.tokenizing.definition import SEAL
from shardwright.steps.tokenizing.files import TokenizerFiles

MARK = f"\0{SEAL}\0"
"""Stands on both sides of what a `{% generation %}` block wrote."""

_FILES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}


def own_templates(files: TokenizerFiles, config: dict[str, Any]) -> dict[str, str]:
    """The `default` template, and the one for conversations with tools if there is a `tool_use`."""
    listed = config.get("chat_template")
    if isinstance(listed, list):
        listed = {each.get("name"): each.get("template") for each in listed if isinstance(each, dict)}
    found: dict[str, Any] = listed if isinstance(listed, dict) else {"default": listed}
    for name, filename in _FILES.items():
        if (content := files.beside(filename)) is not None:
            # transformers does not look at the config's templates once there is a file.
            found = ({} if name == "default" else found) | {name: as_template(content, filename)}
    if not isinstance(found.get("default"), str):
        raise RecipeError(
            f"tokenizer {files.name!r} has no chat template: give one as `template`, "
            "or say `template: false` if the records are plain text"
        )
    return {name: found[name] for name in _FILES if isinstance(found.get(name), str)}


def as_template(content: bytes, name: str) -> str:
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise RecipeError(f"the chat template {name} is not UTF-8") from None


def named_tokens(files: TokenizerFiles, config: dict[str, Any]) -> dict[str, str]:
    """`bos_token` and its like, which templates use as variables. Older tokenizers name them in a file of its own."""
    if not config.get("eos_token"):
        config = config | read_json(files, "special_tokens_map.json")
    found = {key: value.get("content") if isinstance(value, dict) else value for key, value in config.items()}
    return {key: value for key, value in found.items() if key.endswith("_token") and isinstance(value, str)}


class _GenerationTag(ext.Extension):
    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: parser.Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_marked"), [], [], body).set_lineno(line)

    def _marked(self, caller: Callable[[], str]) -> str:
        return MARK + caller() + MARK


class _Sandbox(sandbox.ImmutableSandboxedEnvironment):
    """Jinja's sandbox with two of its costs remembered. They would take most of the time of a short template."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._is_safe: dict[tuple[type, str], bool] = {}

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """Jinja decides by the object's type and the attribute's name alone."""
        if (key := (type(obj), attr)) not in self._is_safe:
            self._is_safe[key] = super().is_safe_attribute(obj, attr, value)
        return self._is_safe[key]

    def make_globals(self, d: MutableMapping[str, Any] | None) -> MutableMapping[str, Any]:
        """Each rendering copies them, which is slow for Jinja's `ChainMap`."""
        return dict(super().make_globals(d))


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


@functools.lru_cache(maxsize=8)
def compiled(source: str, date: datetime.date | None) -> jinja2.Template:
    """The template with the settings and helpers that transformers gives it, but no clock and no dice."""
    environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, ext.loopcontrols])
    del environment.filters["random"], environment.globals["lipsum"]
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    if date is not None:
        environment.globals["strftime_now"] = date.strftime
    try:
        return environment.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise RecipeError(f"the chat template, line {error.lineno}: {error.message}") from None
