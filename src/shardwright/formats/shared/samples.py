"""An archive's members as WebDataset samples: those with one key are one record, with a field for each suffix."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from shardwright.core.errors import DataError
from shardwright.formats.shared import blobs, npz
from shardwright.formats.shared.shards import FAULTS
from shardwright.formats.shared.tars import Member

KEY = "__key__"
NO_SUFFIX = "data"
"""The field of a member whose name has no dot."""

TEXT_SUFFIXES = ("txt", "text", "transcript")
INTEGER_SUFFIXES = ("cls", "cls2", "index", "inx", "id")
JSON_SUFFIXES = ("json", "jsn")
PICKLE_SUFFIXES = ("pkl", "pickle", "pyd")

_HIDDEN = re.compile(r"(^|/)(\.(?!\.?/)|__MACOSX/)|^__[^/]*__($|/)")
_ESCAPES = re.compile(r"^[/\\]|^[a-zA-Z]:[/\\]|(^|[/\\])\.\.([/\\]|$)")

Decoders = Mapping[str, Callable[[bytes], Any]]


@dataclass
class Sample:
    key: str
    members: dict[str, Member] = field(default_factory=dict)
    data: dict[str, bytes] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return sum(member.size for member in self.members.values())

    @property
    def first(self) -> Member:
        return next(iter(self.members.values()))


def visible(members: Iterable[Member]) -> Iterator[Member]:
    """Less hidden files and WebDataset's own metadata. A name that leaves the archive becomes a fault."""
    for member in members:
        name = member.name.removeprefix("./")
        if _ESCAPES.search(name):
            yield member._replace(fault="has a name that points outside the archive")
        elif not name.isascii() and re.search("[\ud800-\udfff]", name):
            yield member._replace(name=ascii(name)[1:-1], fault="has a name that is not UTF-8")
        elif not _HIDDEN.search(name):
            yield member if name == member.name else member._replace(name=name)


def runs(
    members: Iterable[Member], load: Callable[[Member], bytes] | None = None, *, last_dot: bool = False
) -> Iterator[Sample]:
    """Consecutive members with one key. With `load`, each one's data is read in its turn."""
    sample = None
    for member in members:
        dot = member.name.rfind("/") + 1
        dot = member.name.rfind(".", dot) if last_dot else member.name.find(".", dot)
        key, suffix = (member.name, "") if dot < 0 else (member.name[:dot], member.name[dot + 1 :].lower())
        suffix = suffix or NO_SUFFIX
        if sample is None or key != sample.key:
            if sample:
                yield sample
            sample = Sample(key)
        if suffix in sample.members or suffix == KEY:
            raise DataError(f"the sample {key!r} has two members with the suffix {suffix!r}")
        sample.members[suffix] = member
        if load and not member.fault:
            sample.data[suffix] = load(member)
    if sample:
        yield sample


def regrouped(samples: Iterable[Sample]) -> tuple[list[Sample], bool]:
    """Whole samples in order of first appearance, and whether the members of any lay apart.

    A key that comes again with the same suffixes is another sample, as in shards that were joined.
    """
    whole: list[Sample] = []
    earlier: dict[str, Sample] = {}
    merged: set[str] = set()
    repeated: set[str] = set()
    for sample in samples:
        first = earlier.setdefault(sample.key, sample)
        if first is sample:
            whole.append(sample)
        elif first.members.keys() == sample.members.keys() and sample.key not in merged:
            whole.append(sample)
            repeated.add(sample.key)
        elif first.members.keys().isdisjoint(sample.members) and sample.key not in repeated:
            first.members |= sample.members
            merged.add(sample.key)
        else:
            raise DataError(f"the members of {sample.key!r} lie apart and repeat, so its samples cannot be told apart")
    return whole, bool(merged)


def decoders(allow_pickle: bool) -> dict[str, Callable[[bytes], Any]]:
    """By a member's last suffix. Every other member stays bytes, as pickles do unless they are allowed."""
    table: dict[str, Callable[[bytes], Any]] = {
        "npy": partial(npz.load_npy, allow_pickle=allow_pickle),
        "npz": partial(npz.load_npz, allow_pickle=allow_pickle),
    }
    table |= dict.fromkeys(TEXT_SUFFIXES, bytes.decode)
    table |= dict.fromkeys(INTEGER_SUFFIXES, int) | dict.fromkeys(JSON_SUFFIXES, json.loads)
    if allow_pickle:
        table |= {each: lambda data, each=each: blobs.unpickled([data], each, True)[0] for each in PICKLE_SUFFIXES}
    return table


def record(sample: Sample, decoders: Decoders) -> dict[str, Any]:
    """Raises `DataError` with the name of a member that cannot be used."""
    fields: dict[str, Any] = {KEY: sample.key}
    for suffix, member in sample.members.items():
        if member.fault:
            raise DataError(f"member {member.name!r} {member.fault}")
        try:
            fields[suffix] = decoders.get(suffix.rpartition(".")[2], bytes)(sample.data[suffix])
        except (ValueError, *FAULTS) as error:
            raise DataError(f"member {member.name!r} cannot be decoded: {str(error)[:200]}") from None
    return fields
