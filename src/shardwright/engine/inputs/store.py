"""Snapshots in the cache, which is how stages in different processes hand over."""

import importlib
import re
import socket
from dataclasses import field, replace
from typing import Any

import orjson

from shardwright.core import digests
from shardwright.core.errors import BuildError, StageTooEarly
from shardwright.core.frozen import frozen
from shardwright.core.manifest import Manifest
from shardwright.core.storage import Location, Stat, locate
from shardwright.engine import cache as cache_module
from shardwright.engine.cache import Cache, checksummed
from shardwright.engine.inputs.dividing import divide
from shardwright.engine.inputs.reruns import summary_of
from shardwright.engine.inputs.snapshot import Matches, Piece, ScannedFile, Snapshot
from shardwright.engine.prepared import PreparedRecipe
from shardwright.sources.base import InputFile, Part, Scan, Source


@frozen
class StoredSnapshot:
    """A snapshot as the cache has it. Its parts and pieces follow from this and the recipe."""

    id: str = ""
    fingerprint: str = ""
    output: str = ""
    mode: str = ""
    host: str = ""
    cache: str = ""
    """These four tell `gc` whose work a shared cache holds."""
    description: dict[str, Any] = field(default_factory=dict)
    chains: list[dict[str, Any]] = field(default_factory=list)
    files: list[ScannedFile] = field(default_factory=list)
    pieces: list[str] = field(default_factory=list)
    checkpoints: list[str] = field(default_factory=list)
    """The keys under which its steps' results may be kept."""
    extents: list[list[Any]] = field(default_factory=list)
    """For each piece, as `_extent` gives it, and the number of its keys in `checkpoints`."""
    base: dict[str, Any] | None = None
    passed_over: list[str] = field(default_factory=list)
    sequence_number: int = 0
    name: str = ""

    @property
    def field_hashes(self) -> list[str]:
        return [key for each in self.files if each.matches for key in each.matches.keys]


def save(
    prepared: PreparedRecipe, snapshot: Snapshot, earlier: StoredSnapshot, newest: Location, pin: str | None = None
) -> None:
    """Store it, and point `newest` to it unless a later one is there."""
    # A scan is carried over only while its file's place and stamp are the same.
    same = (
        (snapshot.fingerprint, snapshot.passed_over, prepared.destination.path.url, len(snapshot.files))
        == (earlier.fingerprint, earlier.passed_over, earlier.output, len(earlier.files))
    ) and all(new.scan is old.scan for new, old in zip(snapshot.files, earlier.files, strict=True))
    if same and snapshot.base and not snapshot.new_files and not pin:
        return  # an append that adds nothing has nothing to hand over
    name = earlier.name if same and snapshot.id == earlier.id else _write(prepared, snapshot)
    if pin:
        _write_pin(prepared.cache, pin, name, snapshot.sequence_number)
    make_newest(prepared, newest, name, snapshot.sequence_number)
    # Each append's snapshot lists all the files and chunks before it, so keeping them all would take quadratic space.
    if (
        prepared.recipe.output.mode == "append"
        and earlier.output == prepared.destination.path.url
        and earlier.name != name
    ):
        pins = (prepared.cache.pins / each for each in prepared.cache.pins.walk())
        if not any(_target_of(each).get("snapshot") == earlier.name for each in pins):
            (prepared.cache.snapshots / earlier.name).remove()


def save_pinned(prepared: PreparedRecipe, snapshot: Snapshot, pin: str) -> None:
    """Store it without making it the newest. `gc` keeps its pieces while the pin lasts."""
    _write_pin(prepared.cache, pin, _write(prepared, snapshot), snapshot.sequence_number)


def make_newest(prepared: PreparedRecipe, newest: Location, name: str, sequence_number: int) -> None:
    """Point `newest` to this snapshot, unless it already points to a later one."""

    def is_later(number: int) -> bool:
        # A number above the output's last one is no later build's: the output was deleted, and counts from 1 again.
        return number > sequence_number and number <= prepared.destination.last_sequence_number()

    pointer = _pointer_to(name, sequence_number)
    newest.update(lambda current: None if is_later(_pointer(current).get("ticket", 0)) else pointer)


def newest_name(cache: Cache) -> tuple[str, int]:
    """The newest snapshot's name and sequence number. The name is empty if there is no snapshot."""
    target = _target_of(cache.newest)
    return target.get("snapshot", ""), target.get("ticket", 0)


def _write(prepared: PreparedRecipe, snapshot: Snapshot) -> str:
    sampled = [key for drawn in snapshot.samples.values() for key in drawn.keys]
    checkpoints = [list(prepared.chains[each.input].checkpoint_keys(each.parts)) for each in snapshot.pieces]
    value = {
        "id": snapshot.id,
        "fingerprint": snapshot.fingerprint,
        "output": prepared.destination.path.url,
        "mode": prepared.recipe.output.mode,
        "host": socket.gethostname(),
        "cache": prepared.cache.root.url,
        "description": prepared.description,
        "chains": list(map(summary_of, prepared.chains)),
        **_encode_files(snapshot.files),
        "pieces": [piece.key for piece in snapshot.pieces] + sampled,
        "checkpoints": [key for keys in checkpoints for key in keys],
        "extents": [
            [*_extent(prepared, each), len(keys)] for each, keys in zip(snapshot.pieces, checkpoints, strict=True)
        ],
        "base": snapshot.base and snapshot.base.model_dump(mode="json"),
        "passed_over": snapshot.passed_over,
    }
    encoded = orjson.dumps(value)
    name = snapshot.id + digests.of_bytes(encoded)
    checksummed.write(prepared.cache.snapshots / name, orjson.Fragment(encoded))
    return name


def _extent(prepared: PreparedRecipe, piece: Piece) -> tuple[int, list[int], int, int | None]:
    """The records that a piece may hold: its input, its files (none in a sample), and a range of their rows."""
    first, files = piece.parts[0], [part.file for part in piece.parts if part.file is not None]
    if len(files) > 1 or prepared.chains[piece.input].reads_whole_file():
        return piece.input, files, 0, None
    return piece.input, files, first.first_row, None if first.rows is None else first.first_row + first.rows


def read(cache: Cache, pointer: Location) -> StoredSnapshot | None:
    target = _target_of(pointer)
    stored = read_named(cache, target["snapshot"]) if target else None
    return stored and replace(stored, sequence_number=target["ticket"])


def nearest(cache: Cache) -> StoredSnapshot:
    """The output's newest snapshot. A new output in a shared cache starts from that of the one built last."""
    if (own := read(cache, cache.newest)) or not cache.owner:
        return own or StoredSnapshot()
    others = [(stat.modified, each) for each in newest_pointers(cache) if (stat := each.stat())]
    return (read(cache, max(others, key=lambda each: each[0])[1]) if others else None) or StoredSnapshot()


def newest_pointers(cache: Cache) -> list[Location]:
    """One for each output that uses the cache."""
    return [cache.root / name for name in cache.root.children() if re.fullmatch(r"newest(-[0-9a-f]{32})?", name)]


def id_in(name: str) -> str:
    """A stored snapshot's name starts with its id."""
    return name[: len(name) // 2]


def read_named(cache: Cache, name: str) -> StoredSnapshot | None:
    value = _decode_files(checksummed.read_value(cache.snapshots / name))
    return None if value is None else StoredSnapshot(**value, name=name)


def write_scans(place: Location, files: list[ScannedFile]) -> None:
    checksummed.write(place, _encode_files(files))


def read_scans(place: Location) -> list[ScannedFile]:
    value = _decode_files(checksummed.read_value(place))
    return value["files"] if value else []


def resume(prepared: PreparedRecipe, pin: str | None = None) -> Snapshot:
    """The snapshot that `raw_inputs` took under this pin, or else the newest."""
    stored = (read(prepared.cache, _pin(prepared.cache, pin)) if pin else None) or read(
        prepared.cache, prepared.cache.newest
    )
    if stored is None:
        raise StageTooEarly(f"{prepared.cache.root} holds no snapshot of the inputs: materialize raw_inputs first")
    if stored.fingerprint != prepared.fingerprint:
        raise BuildError(
            "the recipe or its code has changed since the inputs were listed: materialize raw_inputs again"
        )
    base = Manifest.model_validate(stored.base) if stored.base else None
    return replace(divide(prepared, stored.sequence_number, stored.files, base), passed_over=stored.passed_over)


def unpin(cache: Cache, pin: str) -> None:
    _pin(cache, pin).remove()


def _write_pin(cache: Cache, pin: str, name: str, sequence_number: int) -> None:
    _pin(cache, pin).write(_pointer_to(name, sequence_number), durable=False)


def _pin(cache: Cache, pin: str) -> Location:
    return cache.pins / digests.of_json(pin)


def _target_of(pointer: Location) -> dict[str, Any]:
    return _pointer(pointer.read_if_any())


def _pointer_to(name: str, sequence_number: int) -> bytes:
    return orjson.dumps({"ticket": sequence_number, "snapshot": name})


def _pointer(data: bytes | None) -> dict[str, Any]:
    """The sequence number is stored as `ticket`."""
    try:
        value = orjson.loads(data or b"")
        return {"ticket": int(value["ticket"]), "snapshot": str(value["snapshot"])}
    except (ValueError, KeyError, TypeError):
        return {}


def _encode_files(files: list[ScannedFile]) -> dict[str, Any]:
    sources: dict[int, tuple[int, Source]] = {}
    rows = [_encode_file(each, sources) for each in files]
    encoded = [_encode_source(source) for _, source in sources.values()]
    return {"version": cache_module.VERSION, "sources": encoded, "files": rows}


def _decode_files(value: dict[str, Any] | None) -> dict[str, Any] | None:
    """The stored value with its `files` decoded. None if it cannot be used."""
    if value is None or value.pop("version") != cache_module.VERSION:
        return None
    try:
        sources = [_decode_source(*each) for each in value.pop("sources")]
    except (ImportError, AttributeError, ValueError):  # a plug-in has gone or changed
        return None
    return value | {"files": [_decode_file(each, sources) for each in value["files"]]}


def _encode_source(source: Source) -> list[Any]:
    return [type(source).__module__, type(source).__qualname__, source.model_dump(mode="json", by_alias=True)]


def _decode_source(module: str, name: str, options: dict[str, Any]) -> Source:
    cls = getattr(importlib.import_module(module), name)
    if not issubclass(cls, Source):
        raise ValueError(name)
    return cls.model_validate(options)


def _encode_file(each: ScannedFile, sources: dict[int, tuple[int, Source]]) -> list[Any]:
    stored = None
    if file := each.file:
        source, _ = sources.setdefault(id(file.source), (len(sources), file.source))
        companions = {url: tuple(stat) for url, stat in file.companions.items()}
        stored = [file.location.url, tuple(file.stat), source, companions]
    parts = [(part.digest, part.size, part.rows, part.where) for part in each.scan.parts]
    rest = [dict(each.scan.depends_on), each.scan.warnings, each.scan.shapes]
    return [each.input, each.name, stored, each.scan.digest, parts, each.matches, *rest]


def _decode_file(row: list[Any], sources: list[Source]) -> ScannedFile:
    number, name, stored, digest, parts, matches, *rest = row
    file = None
    if stored:
        url, stat, source, companions = stored
        companions = {place: Stat(*each) for place, each in companions.items()}
        file = InputFile(name, locate(url), Stat(*stat), sources[source], companions)
    scan = Scan(digest, [Part(*part) for part in parts], *rest)
    return ScannedFile(number, name, file, scan, matches and Matches(**matches))
