"""What is worth a word about an input as a whole, once its files are scanned."""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from shardwright.core.progress import counted, in_bytes, listed
from shardwright.core.storage import globs, locate, names
from shardwright.formats import FORMATS
from shardwright.formats.shared import naming
from shardwright.sources.base import LARGE_RECORD_BYTES, InputFile, Scan, spelt
from shardwright.sources.discovery.splitting import split_of
from shardwright.sources.options import ReadOptions
from shardwright.sources.shared import hive

Scanned: TypeAlias = Sequence[tuple[InputFile, Scan]]

MANY_FILES = 5
"""From this many files on, it is no surprise that each is one record, unless it is huge."""
HUGE_RECORD_BYTES = 10_000_000

_IDS = frozenset({"id", "key", "__key__", "index"})
"""Records of any two kinds may have these in common."""
_DIVIDING_OPTION = {"text": "by", "tar": "contents", "zip": "contents"}


class Doubt(NamedTuple):
    message: str
    guess: dict[str, Any]
    """The options that most likely settle it, for `shardwright init`."""


def doubts(input: ReadOptions, folder: str, scanned: Scanned, alternatives: Collection[str] = ()) -> list[Doubt]:
    """Records that have any of the fields in `alternatives` are known to belong together."""
    return [
        *_unrelated_shapes(input, folder, scanned, alternatives),
        *_folder_columns(input, scanned),
        *_undivided(input, scanned),
        *_dotted_names(input, scanned),
        *_merged_splits(input, scanned),
        *_outside_classes(input, scanned),
        *_unkept_attachments(input),
    ]


def is_one_row_of_tokens(file: InputFile) -> bool:
    """Whether it is a shard of a format that does not keep documents apart."""
    return file.source.name == "dataset" and FORMATS.get(vars(file.source)["format"]).token_stream


def _merged_splits(input: ReadOptions, scanned: Scanned) -> Iterator[Doubt]:
    files, words = [file.name for file, _ in scanned], (*naming.SPLITS, *naming.LIKE_SPLITS)
    tops = naming.named_as_splits((name.partition("/")[0] for name in files if "/" in name), words)
    if len(tops) > 1:
        found, what, glob = tops, "the folders", "{{{}}}/**"
    else:
        named = {name: split for name in files if (split := split_of(name) or split_of(name, naming.LIKE_SPLITS))}
        # A few such names, as of the tests in some source code, make no splits.
        found = naming.named_as_splits(named.values(), words) if 2 * len(named) > len(files) else []
        in_folders = all(split in name.split("/")[:-1] for name, split in named.items())
        what, glob = ("the folders", "**/{{{}}}/**") if in_folders else ("the files named", "**/*{{{}}}*")
    held_out = [name.lower() for name in found[1:] if not naming.is_for_training(name)]
    # A glob that spells them out has picked them on purpose.
    if held_out and not all(name in input.path.partition("{")[2] for name in found):
        yield Doubt(
            f"{what} {listed(found)} of {input.path} are read as one: to keep them apart, make each an input "
            f"of a recipe, with a `name`, and set `splits` as in {{{held_out[0]}: {{inputs: NAME}}, train: "
            f"rest}}; to join them, name them in the `path`, as in {glob.format(','.join(found))}",
            {},
        )


def _outside_classes(input: ReadOptions, scanned: Scanned) -> Iterator[Doubt]:
    loose = [file.name for file, _ in scanned if file.source.name == "media" and "/" not in file.name]
    if loose and (field := input.format_options.get("label_field")):
        yield Doubt(f"{listed(loose)}: in no class's folder, so {field!r} is null there. Move such files", {})


def _unkept_attachments(input: ReadOptions) -> Iterator[Doubt]:
    if lost := [name for name in input.attach or () if name not in (input.fields or [name])]:
        yield Doubt(f"`attach` reads {listed(lost)}, which `fields` then leaves out: list it there too", {})


def _folder_columns(input: ReadOptions, scanned: Scanned) -> Iterator[Doubt]:
    if input.hive_partitioning and not any(hive.columns(file.name) for file, _ in scanned):
        yield Doubt(f"`hive_partitioning` adds nothing: no folder below {input.path} is named like lang=en", {})
    if input.hive_partitioning is not None:
        return
    for file, scan in scanned:
        for key in hive.columns(file.name):
            if key in (input.fields or [key]) and not any(key in shape for shape in scan.shapes):
                yield Doubt(
                    f"the folder of {file.name} names a field {key!r}, which the records do not get: to add it, "
                    "set `hive_partitioning: true`; to do without, set `hive_partitioning: false`",
                    {"hive_partitioning": True},
                )
                return


def _undivided(input: ReadOptions, scanned: Scanned) -> Iterator[Doubt]:
    """A large text or archive that is one record. JSON says this of itself, with the layout that it sees."""
    least = LARGE_RECORD_BYTES if len(scanned) < MANY_FILES else HUGE_RECORD_BYTES
    for file, scan in scanned:
        option = _DIVIDING_OPTION.get(file.source.name)
        if not option or option in input.format_options or [part.rows for part in scan.parts] != [1]:
            continue
        if scan.parts[0].size >= least:
            advice = {
                "by": "to divide it, set `by: line` or `by: paragraph`; to keep it as one, set `by: file`",
                "contents": "to read the records in its member, name their format in `contents`; "
                "to keep it as one, set `contents: samples`",
            }
            yield Doubt(f"{file.name} ({in_bytes(file.stat.size)}) is read as one record: {advice[option]}", {})
            return


def _dotted_names(input: ReadOptions, scanned: Scanned) -> Iterator[Doubt]:
    """`left.jpg` is a field of many samples. With as many such fields as samples, they are parts of files' names."""
    archives = [(file, scan) for file, scan in scanned if file.source.name in ("tar", "zip") and scan.shapes]
    dotted = dict.fromkeys(field for _, scan in archives for field in scan.shapes[0] if "." in field)
    samples = sum(part.rows or 0 for _, scan in archives for part in scan.parts)
    if len(dotted) >= max(samples, 3) and "key_ends" not in input.format_options:
        yield Doubt(
            f"a name in an archive is cut at its first dot, so {input.path} gives {counted(samples, 'record')} with "
            f"the fields {listed(list(dotted))}: if the dots belong to the names, set `key_ends: last_dot`; if not, "
            "set `key_ends: first_dot`",
            {"key_ends": "last_dot"},
        )


class _Kind(NamedTuple):
    """Records whose shapes are linked by fields in common."""

    fields: dict[str, None]
    files: dict[str, InputFile]

    @property
    def size(self) -> int:
        return sum(file.stat.size for file in self.files.values())

    def __str__(self) -> str:
        return f"{listed(list(self.fields))} in {listed(list(self.files), 1)}"


def _kinds(scanned: Scanned, alternatives: Collection[str]) -> list[_Kind]:
    by_shape: dict[tuple[str, ...], dict[str, InputFile]] = {}
    for file, scan in scanned:
        for shape in scan.shapes:
            by_shape.setdefault(tuple(shape), {})[file.name] = file
    # A shape of their own, which no file has, links the kinds that have them.
    by_shape.setdefault(tuple(name for shape in by_shape for name in shape if name in alternatives), {})
    owners: dict[str, _Kind] = {}
    for shape, files in by_shape.items():
        fields = [name for name in shape if name not in _IDS]
        linked = {id(owners[name]): owners[name] for name in fields if name in owners}
        kind, *smaller = sorted(linked.values(), key=lambda each: -len(each.fields)) or [_Kind({}, {})]
        for other in (*smaller, _Kind(dict.fromkeys(fields), files)):
            kind.fields.update(other.fields)
            kind.files.update(other.files)
            owners.update(dict.fromkeys(other.fields, kind))
    return list({id(kind): kind for kind in owners.values()}.values())


def _unrelated_shapes(
    input: ReadOptions, folder: str, scanned: Scanned, alternatives: Collection[str]
) -> Iterator[Doubt]:
    """Statistics, indexes and notes beside the data have none of its fields."""
    # With `fields`, a record that has none of them is a bad one, and the build says so.
    if input.fields or len(kinds := _kinds(scanned, alternatives)) < 2:
        return
    main, other, *_ = sorted(kinds, key=lambda kind: -kind.size)
    guess = _choosing_only(main, input, folder, [file for file, _ in scanned])
    alone = f"set {spelt(guess)}" if guess else "pick its files with a glob"
    advice = f"to read only the first kind, {alone}; to read all, list them as separate inputs"
    if not main.files.keys().isdisjoint(other.files):
        guess = {}
        advice = "list all the fields that you need in the input's `fields`; a record with none is then a bad record"
    yield Doubt(f"records with no field in common are read together ({main}; {other}): {advice}", guess)


def _choosing_only(kind: _Kind, input: ReadOptions, folder: str, files: list[InputFile]) -> dict[str, Any]:
    """A format or a glob that picks these files and none of the others."""
    glob = globs.split(input.path, lambda path: bool(locate(path, folder).children()))
    first = next(iter(kind.files.values()))
    same_format = {file.name for file in files if file.source.name == first.source.name}
    if not glob and not input.format and same_format == kind.files.keys():
        return {"format": first.source.name}
    top, _, name = first.name.partition("/")[0], *first.name.rpartition("/")[1:]
    ending = name[name.lower().rfind(names.suffix(name)) :]
    numbered = re.sub(r"\d+", "[0-9]*", name)
    for pattern in (f"**/*{ending}", f"{top}/**/*{ending}", f"**/{numbered}", f"**/{name}"):
        matcher = globs.Glob(pattern.split("/"))
        if {file.name for file in files if matcher.match(file.name)} == kind.files.keys():
            return {"path": os.path.join(glob[0] if glob else input.path, pattern)}
    return {}
