"""Finding the dataset at a path: ours by its manifest, another writer's by its index or its files."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice

from shardwright.core import manifest as manifests
from shardwright.core.errors import DataError, RecipeError, ShardwrightError, suggest
from shardwright.core.frozen import frozen
from shardwright.core.manifest import Manifest
from shardwright.core.progress import counted
from shardwright.core.records import schemas
from shardwright.core.storage import Location
from shardwright.formats import FORMATS
from shardwright.formats.base import Format, Shard
from shardwright.formats.shared import doubting, naming
from shardwright.formats.shared.dataset_dict import DATASET_DICT, saved_splits
from shardwright.formats.shared.tokens import TokenFormat

_TOKEN_SUFFIXES = (".npy", ".bin")
# A folder of DatasetDicts, or of splits that were each written in parts, is two levels deep.
_DEPTH = 2
# A folder is taken for raw files after this many children that are no datasets.
_PROBES = 2
# Each look into a dataset's sub-folder is a request on an object store.
_NESTED_PROBES = 8


@frozen
class Dataset:
    folder: Location
    """The real folder, with `latest` resolved. It holds the manifest, if there is one."""
    format: type[Format]
    splits: dict[str, list[Shard]]
    manifest: Manifest | None = None
    """Without its `inputs`, which no reader of the shards needs and which may be millions."""

    def shards(self, split: str | None) -> list[Shard]:
        """The shards of one split, which need not be named if it is the only one."""
        if split is None and len(self.splits) > 1:
            raise RecipeError(f"{self.folder} has the splits {', '.join(self.splits)}: pick one with `split`")
        if split is None:
            return next(iter(self.splits.values()), [])
        if split not in self.splits:
            is_cut_down = self.manifest and split in self.manifest.splits
            what = f"this sub-folder of {self.folder}" if is_cut_down else self.folder
            raise RecipeError(f"{what} has no split {split!r}: {suggest(split, self.splits)}")
        return self.splits[split]


def find_dataset(path: Location, format: str | None = None, skip: Sequence[Location] = ()) -> Dataset | None:
    """The dataset in a folder, or the one shard that a file is; None for raw files, after a few requests.

    `format` rules out the others. Sub-folders in `skip`, such as the build's own output, are passed over.
    """
    search = _Search(format, tuple(skip))
    if not manifests.is_pointer(path) and path.is_file():
        return search.one_file(path)
    folder = manifests.resolve(path)
    if ours := search.ours(folder):
        return ours
    names = folder.children()
    if not folder.parent.url.endswith(":/"):  # a bucket has no parent
        if split := search.our_split(folder, exists=bool(names)):
            return split
        with suppress(PermissionError):  # access to a folder is often granted without its siblings
            if not names and path.with_name(f"{path.name}.idx").is_file():  # Megatron names a pair by its prefix
                return search.one_file(path.with_name(f"{path.name}.bin"))
    _refuse_unpublished(folder)
    return search.foreign(folder, names, _DEPTH)


@frozen
class _Search:
    format: str | None
    skip: tuple[Location, ...]

    @property
    def formats(self) -> Iterator[type[Format]]:
        return map(FORMATS.get, [self.format] if self.format else FORMATS.names())

    def ours(self, folder: Location) -> Dataset | None:
        manifest = manifests.read(folder, with_inputs=False)
        return None if manifest is None else self._listed(folder, manifest)

    def our_split(self, folder: Location, exists: bool) -> Dataset | None:
        """The dataset of ours that has this sub-folder, cut down to it."""
        name = folder.name
        try:
            # On an object store `latest/train` is no real folder.
            parent = folder.parent if exists else manifests.resolve(folder.parent)
            manifest = manifests.read(parent, with_inputs=False)
        except PermissionError:  # access to a folder is often granted without its parent
            return None
        if manifest is None or not any(chunk.file.startswith(f"{name}/") for chunk in manifest.chunks):
            return None
        return self._listed(parent, manifest, f"{name}/")

    def _listed(self, folder: Location, manifest: Manifest, prefix: str = "") -> Dataset:
        if self.format not in (None, manifest.format):
            raise RecipeError(f"{folder} holds a dataset in the format {manifest.format}, not {self.format}")
        if manifest.other_shards:
            warnings.warn(
                f"{folder} also holds {counted(manifest.other_shards, 'shard')} of another tool's, which its manifest "
                "does not list and which are not read: to read them all, name the tars with a glob",
                stacklevel=1,
            )
        format, schema = FORMATS.get(manifest.format), schemas.from_text(manifest.arrow_schema)
        others = {entry.file: entry for entry in manifest.files}
        splits: dict[str, list[Shard]] = {}
        for chunk in manifest.chunks:
            if chunk.file.startswith(prefix):
                sidecars = (manifests.sidecar_name(chunk.file, suffix) for suffix in format.sidecars)
                files = (chunk, *(others[name] for name in sidecars if name in others))
                rows = 1 if format.token_stream else chunk.rows
                shard = Shard(folder / chunk.file, rows, chunk.details or {}, schema, files=files)
                splits.setdefault(chunk.split, []).append(shard)
        return Dataset(folder, format, splits, manifest)

    def one_file(self, file: Location) -> Dataset | None:
        if self.format is None and not file.name.endswith(_TOKEN_SUFFIXES):
            return None
        for format in self.formats:
            if issubclass(format, TokenFormat):
                if self.format or (file.name.endswith(format.suffix) and format.recognises(file)):
                    shard = Shard(file, rows=1 if format.token_stream else None)
                    return Dataset(file.parent, format, {naming.split_in(file.name): [shard]})
            elif self.format:
                listed = format.find(file.parent, file.parent.children()) or []
                if shards := [shard for shard in listed if shard.location == file]:
                    return Dataset(file.parent, format, {"train": shards})
        return None

    def foreign(self, folder: Location, names: Sequence[str], depth: int) -> Dataset | None:
        for format in self.formats:
            shards = format.find(folder, names)
            if shards is None:
                continue
            own = [shard.location.name for shard in shards]
            if not format.tokens_only or self.format or naming.only_sidecars_beside(own, names):
                self._warn_of_nested(folder, names, shards)
                if not format.tokens_only:
                    return Dataset(folder, format, {"train": shards})
                doubting.warn(folder, [*doubting.about_unread(own, names), *doubting.about_token_files(own)])
                return Dataset(folder, format, naming.by_split(zip(own, shards, strict=True)))
        if DATASET_DICT in names:
            return self._dataset_dict(folder)
        return self._sub_folders(folder, names, depth - 1) if depth else None

    def _warn_of_nested(self, folder: Location, names: Sequence[str], shards: Sequence[Shard]) -> None:
        """A save into the folder of an earlier one, as into `data/test` after `data`, is not in that one's index."""
        places = (folder / name for name in names if "." not in name and naming.may_be_data(name))
        others = (each for each in places if not any(each.contains(shard.location) for shard in shards))
        for place in islice(others, _NESTED_PROBES):
            with suppress(ShardwrightError, OSError):  # nobody asked to read it
                if not self._is_skipped(place) and self._child(place, 0):
                    warnings.warn(
                        f"{place} is a dataset of its own, and is not read with {folder}: to read it, give its path",
                        stacklevel=1,
                    )

    def _names(self, folder: Location) -> list[str]:
        return [name for name in folder.children() if folder / name not in self.skip]

    def _child(self, folder: Location, depth: int) -> Dataset | None:
        names = self._names(folder)
        if {"latest", manifests.NAME} & set(names) and (ours := _Search(None, ()).ours(manifests.resolve(folder))):
            return ours if self.format in (None, ours.format.name) else None
        return self.foreign(folder, names, depth) if names else None

    def _is_skipped(self, place: Location) -> bool:
        """Whether it is in `skip`, or is a folder that holds nothing else."""
        if not any(map(place.contains, self.skip)):
            return False
        names = filter(naming.may_be_data, self._names(place))
        return place in self.skip or all(self._is_skipped(place / name) for name in names)

    def _dataset_dict(self, folder: Location) -> Dataset:
        listing, found = folder / DATASET_DICT, {}
        for name in saved_splits(folder):
            if (dataset := self._child(folder / name, 0)) is None:
                raise DataError(f"{listing} lists the split {name!r}, and there is no saved dataset of that name")
            found[name] = dataset
        if not found:
            raise DataError(f"{listing} lists no splits")
        return _joined(folder, found, str)

    def _sub_folders(self, folder: Location, names: Sequence[str], depth: int) -> Dataset | None:
        found: dict[str, Dataset] = {}
        strangers: list[Location] = []
        for name in naming.in_natural_order(filter(naming.may_be_data, names)):
            if self._is_skipped(folder / name) or (self.format and naming.may_be_sidecar(name)):
                continue
            if dataset := self._child(folder / name, depth):
                found[name] = dataset
            else:
                strangers.append(folder / name)
                if len(strangers) == _PROBES:
                    break
        if not found:
            return None
        first = next(iter(found.values()))
        for stranger in strangers:
            _refuse_unfinished(stranger, first)
        if strangers and not (self.format or first.format.tokens_only):  # as raw files, indexes would be records
            raise RecipeError(
                f"{folder} holds both the {first.format.name} dataset {next(iter(found))} and "
                f"{strangers[0].name}, which is none: pick what to read with a glob, or set `format`"
            )
        if strangers:
            return None
        if any(name in naming.SPLITS for name in found):
            return _joined(folder, found, str)
        if len(naming.named_as_splits(found)) > 1:  # as Train/ and Test/ are
            return _joined(folder, found, str.lower)
        doubting.warn(folder, doubting.about_joined_folders(list(found)))
        return _joined(folder, found, None)


def _refuse_unpublished(place: Location) -> None:
    """On an object store our chunks arrive before their manifest, and would pass for another writer's whole set."""
    if place.is_local:
        return
    ours = {".work", "versions"} <= set(place.children())
    with suppress(OSError):  # access to a folder is often granted without its siblings
        ours = ours or (place.parent != place and bool(place.with_name(f"{place.name}.work").children()))
    if ours:
        raise DataError(f"{place} has no manifest: a build is writing it, or was interrupted. Let the build finish")


def _refuse_unfinished(folder: Location, sibling: Dataset) -> None:
    """A save that was interrupted leaves shards without an index. Passing over them would lose records."""
    shards = [shard for shards in sibling.splits.values() for shard in shards]
    if sibling.manifest is None and shards:
        suffix = "." + shards[0].location.name.rpartition(".")[2]
        if not sibling.format.tokens_only and any(name.endswith(suffix) for name in folder.children()):
            raise DataError(
                f"{folder} has {suffix} files but no index, unlike {sibling.folder}: finish saving it, or move it away"
            )


def _joined(folder: Location, parts: dict[str, Dataset], split_of: Callable[[str], str] | None) -> Dataset:
    """With `split_of`, a sub-folder of one split is the split that its name gives."""
    first = next(iter(parts.values()))
    splits: dict[str, list[Shard]] = {}
    for name, part in parts.items():
        if part.format is not first.format:
            raise DataError(
                f"{first.folder} is {first.format.name} and {part.folder} is {part.format.name}: "
                "list them as separate inputs"
            )
        if split_of and part.format.tokens_only and part.manifest is None:
            doubting.warn(part.folder, doubting.about_split_folder(part.folder, part.splits))
        for split, shards in part.splits.items():
            splits.setdefault(split_of(name) if split_of and len(part.splits) == 1 else split, []).extend(shards)
    return Dataset(folder, first.format, splits)
