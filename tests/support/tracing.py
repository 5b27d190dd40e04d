"""A corpus whose every token can be followed back without Shardwright's help."""

import functools
import json

from click.testing import CliRunner
from tokenizers import Tokenizer

from shardwright.cli import command_line
from support.building import TOKENIZER, write_jsonl
from support.corpus import documents

STEPS = """
def is_long(record):
    return len(record["text"]) > 30

def halves(record):
    if "copper copper" not in record["text"]:
        yield from ({"text": part} for part in record["text"].split(" river ", 1))

def same(table):
    return table
"""
IS_LONG, HALVES = {"filter": {"function": "steps:is_long"}}, {"flat_map": {"function": "steps:halves"}}
TOKENIZE = {"tokenize": {"tokenizer": str(TOKENIZER)}}
INPUTS = [{"name": "web", "path": "web"}, {"name": "books", "path": "books"}]


def write_corpus(folder, rows=25):
    """Both inputs have a file `0.jsonl`, and `books/0.jsonl` ends with two records of `web/1.jsonl`."""
    (folder / "steps.py").write_text(STEPS)
    for number in range(2):
        write_jsonl(folder / "web" / f"{number}.jsonl", documents(f"web{number}", rows))
    write_jsonl(folder / "books" / "0.jsonl", documents("books", rows) + documents("web1", rows)[3:5])


def raw_record(folder, origin):
    lines = (folder / origin["input_name"] / origin["file"]).read_text().splitlines()
    return json.loads(lines[origin["row"] - 1])


def all_records(folder):
    """By the input's name, the file and the row."""
    return {
        (path.parent.name, path.name, row): json.loads(line)
        for each in INPUTS
        for path in sorted((folder / each["path"]).iterdir())
        for row, line in enumerate(path.read_text().splitlines(), 1)
    }


def key_of(origin):
    return origin["input_name"], origin["file"], origin["row"]


@functools.cache
def _tokenizer():
    loaded = Tokenizer.from_file(str(TOKENIZER))
    return loaded.compile() if hasattr(loaded, "compile") else loaded  # the 0.x line has no such step


@functools.cache
def tokens_of(text):
    return list(_tokenizer().encode_batch([text], add_special_tokens=False)[0].ids)


def assert_made_of(folder, tokens, origins, split=False, padding=None):
    """The origins cover the tokens end to end, and each stretch is what its raw record gives when tokenized again."""
    end = 0
    for origin in origins:
        assert origin["offset"] == end or set(tokens[end : origin["offset"]]) == {padding}
        end = origin["offset"] + origin["tokens"]
        text, first = raw_record(folder, origin)["text"], origin["first_token"]
        parts = text.split(" river ", 1) if split else [text]
        assert tokens[origin["offset"] : end] in [tokens_of(each)[first : first + origin["tokens"]] for each in parts]
    assert end <= len(tokens) and set(tokens[end:]) <= {padding}


def said(*arguments, status=0):
    """The command's output, from this process."""
    result = CliRunner().invoke(command_line, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def traced(out, *arguments):
    return json.loads(said("trace", out, "--json", *arguments))
