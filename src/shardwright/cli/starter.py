"""`shardwright init`: a commented recipe for raw data."""

import os
import re
import textwrap
from collections.abc import Iterator
from itertools import count
from typing import Any

import yaml
from rich import filesize

from shardwright.cli.survey import GUESS, Findings, survey
from shardwright.core.errors import RecipeError, escaped
from shardwright.core.progress import Progress
from shardwright.core.records import arrays, schemas
from shardwright.core.storage import globs, names

_TEXT_FIELDS = ("text", "content", "document", "body", "txt")
_CHAT_FIELDS = ("messages", "conversations", "conversation")
_MOST_WARNINGS = 5


def write_recipe(path: str, recipe_file: str | None = None) -> str:
    """Look at the data at `path` and write a recipe that builds as it stands. Returns the recipe's file name."""
    recipe_file = recipe_file or f"{_name_for(path)}.yaml"
    taken = RecipeError(f"{recipe_file} exists already, and is left as it is: name another file with --recipe")
    if os.path.lexists(recipe_file):
        raise taken
    splits = survey(path)
    text = _recipe(splits, _name_for(path), recipe_file)
    try:
        with open(recipe_file, "x", encoding="utf-8") as stream:
            stream.write(text)
    except FileExistsError:
        raise taken from None
    except OSError as error:
        raise RecipeError(f"cannot write {recipe_file}: {error.strerror}") from None
    for warning in dict.fromkeys(each for found in splits.values() for each in _warnings(found)):
        Progress().warn(warning)
    return recipe_file


def _warnings(found: Findings) -> Iterator[str]:
    yield from (
        f"`{key}` is {found.reasons[key]}" for key in found.keys if found.reasons.get(key, "").startswith(GUESS)
    )
    yield from found.warnings[:_MOST_WARNINGS]
    if found.first_bad:
        unread = f"{found.bad_rows:,} of the {found.rows + found.bad_rows:,} records looked at cannot be read"
        yield f"{unread}, and the recipe skips them. The first is in {found.first_bad}"


def _name_for(path: str) -> str:
    fixed = path if os.path.exists(path) else (globs.split(path, os.path.isdir) or [path])[0]
    last = os.path.basename(os.path.abspath(fixed.partition("?")[0] if "://" in fixed else fixed))
    letters = "".join(
        each if each.isalpha() or each.isdecimal() else " " for each in last.lstrip(".").partition(".")[0]
    )
    return "_".join(letters.split())[:60] or "dataset"


def _recipe(splits: dict[str | None, Findings], name: str, recipe_file: str) -> str:
    folder = os.path.dirname(os.path.abspath(recipe_file))
    stem = f"{names.stem(os.path.basename(recipe_file))}-shards"
    outputs = (stem if number == 1 else f"{stem}-{number}" for number in count(1))
    output = next(each for each in outputs if not os.path.lexists(os.path.join(folder, each)))
    found, *others = splits.values()
    lines = [
        *(line for split, each in splits.items() for line in _summary(each, split)),
        "",
        "inputs:",
        *(line for split, each in splits.items() for line in _input(each, split or name, folder, bool(others))),
        "",
        *_suggested_steps(found),
        _splits(list(splits)) if others else "# splits: {val: {fraction: 0.01}, train: rest}",
        "",
        _line("shuffle: false", "true shuffles all records, by `seed`"),
        _line("chunk: {bytes: 256MB}", "or rows: 1000, tokens: 100M, count: 8"),
        "output:",
        f"  path: {_flow(output)}",
        _line("  format: parquet", "or jsonl, hf, litdata, webdataset, mds; for tokens npy, llmc, megatron"),
        _line("  origins: true", "for `shardwright trace`: where each row came from, in a few bytes"),
    ]
    if any(arrays.holds(field.type, arrays.array_kind) for field in found.schema):
        lines.append(_line("  arrays: lists", "for parquet only: plain lists, as pandas and datasets expect them"))
    if bad := [each for each in splits.values() if each.first_bad]:
        unread = sum(each.bad_rows for each in bad)
        lines += [
            "",
            _comment(f"Records that cannot be read: {unread:,}. The first is in {bad[0].first_bad}"),
            _line("on_bad_record: skip", "lists them in rejected.jsonl; `fail` stops at the first"),
        ]
    return "\n".join(lines) + "\n"


def _input(found: Findings, name: str, folder: str, in_list: bool) -> Iterator[str]:
    start, indent = ("  - ", "    ") if in_list else ("  ", "  ")
    yield _line(f"{start}name: {_flow(name)}", "part of its records' ids: keep it, and other inputs can come and go")
    for key, value in (found.keys | {"path": _relative(found.keys["path"], folder)}).items():
        yield _line(f"{indent}{key}: {_flow(value)}", found.reasons.get(key))


def _splits(names: list[Any]) -> str:
    """The first is the `rest`, so that a fraction can be taken from it, and further inputs join it."""
    return f"splits: {_flow({names[0]: 'rest'} | {name: {'inputs': name} for name in names[1:]})}"


def _summary(found: Findings, split: str | None) -> list[str]:
    formats = ", ".join(dict.fromkeys(file.source.name for file in found.files))
    size = sum(file.stat.size + sum(stat.size for stat in file.companions.values()) for file in found.files)
    files = f"Files of {split}: {len(found.files):,}" if split else f"Files: {len(found.files):,}"
    seen = "all" if found.whole else "a sample of"
    lines = [
        f"{files} ({formats}, {filesize.decimal(size)}). Fields in {seen} {found.rows:,} records:",
        *(f"  {field.name}: {schemas.describe(field.type)}"[:100] for field in list(found.schema)[:40]),
    ]
    if found.passed_over:
        more = f" and {len(found.passed_over) - 5:,} more" if len(found.passed_over) > 5 else ""
        lines.append(f"Not read: {', '.join(found.passed_over[:5])}{more}")
    return [_comment(line) for line in lines]


def _suggested_steps(found: Findings) -> list[str]:
    kinds = {field.name: schemas.describe(field.type) for field in found.schema}
    chat = next((name for name in _CHAT_FIELDS if kinds.get(name, "").startswith("list<struct")), None)
    texts = [name for name in (*_TEXT_FIELDS, *kinds) if kinds.get(name) == "string" and name != "__key__"]
    lines = ["steps:", '  - filter: {function: "cleaning:keep"}    # keep(record), in cleaning.py beside this file']
    if found.files_of("warc"):
        lines.insert(1, "  - extract_text: {}                      # turns `html` into `text`")
        texts = ["text"]
    if chat:
        lines.append(f"  - chat: {{tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct, field: {chat}, max_length: 4096}}")
        lines.append("pack: {length: 4096, strategy: best_fit, pad_id: 2, seq_lengths: with_padding}")
    elif texts and arrays.TOKENS not in kinds:
        options = f'tokenizer: openai-community/gpt2, field: {_flow(texts[0])}, bos: "<|endoftext|>"'
        lines.append(f"  - tokenize: {{{options}}}")
    return [_comment(line) for line in lines]


def _relative(path: str, folder: str) -> str:
    """A recipe's paths start from its own folder."""
    if "://" in path or os.path.isabs(path) or path.startswith("~"):
        return path
    relative = os.path.relpath(os.path.abspath(path), os.path.realpath(folder))
    return f"./{relative}" if relative.startswith("~") else relative


def _flow(value: Any) -> str:
    """A value as YAML on one line, safe from the expansion of `${VAR}`."""
    style: dict[str, Any] = {"default_flow_style": True, "sort_keys": False, "width": 1 << 30}
    listed = [_escaped(value)]
    text = yaml.safe_dump(listed, allow_unicode=True, **style).rstrip()
    if not text.isprintable():
        text = yaml.safe_dump(listed, default_style='"', **style).rstrip()
    return text[1:-1]


def _escaped(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _escaped(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_escaped(each) for each in value]
    return re.sub(r"\$(?=\{\w+(:-[^}]*)?\})", "$$", value) if isinstance(value, str) else value


def _line(setting: str, remark: str | None) -> str:
    if remark and len(remark) > 80:
        return "".join(f"  {_comment(line)}\n" for line in textwrap.wrap(remark, 110, break_on_hyphens=False)) + setting
    return f"{setting:<32} {_comment(remark)}" if remark else setting


def _comment(text: str) -> str:
    return f"# {escaped(text)}"
