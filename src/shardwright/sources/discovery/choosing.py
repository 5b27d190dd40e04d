"""Which of the files that an input names are read, and by which source."""

from collections import defaultdict
from collections.abc import Collection, Mapping

from shardwright.core.errors import RecipeError, suggest
from shardwright.core.options import explained
from shardwright.core.storage import Location, Stat, names
from shardwright.formats.shared.naming import in_natural_order
from shardwright.sources.base import InputFile, Source, Unsettled
from shardwright.sources.options import ReadOptions
from shardwright.sources.registry import CRAWLS, SOURCES, source_for
from shardwright.sources.shared import attachments

Offers = dict[type[Source], list[str]]


def for_file(name: str, input: ReadOptions) -> Source:
    """The source of a file that was named outright."""
    kind = SOURCES.get(input.format) if input.format else source_for(names.suffix(name))
    if kind is None:
        raise RecipeError(f"the suffix of {name} does not tell its format: {how_to_read(name)}")
    return _configured([kind], input)[kind]


def how_to_read(name: str) -> str:
    """Advice for a file whose suffix no source has."""
    if names.suffix(name) in (".xlsx", ".xls", ".ods"):
        return "a spreadsheet cannot be read, so save it as CSV in UTF-8"
    return f"set the input's `format` to one of {', '.join(SOURCES.names())}"


def for_listing(
    root: Location, listing: Mapping[str, Stat], input: ReadOptions, *, picked: bool
) -> tuple[list[InputFile], list[str]]:
    """The files to read and the names of the others. `picked` says that a glob chose them."""
    ordered = in_natural_order(listing)
    if input.attach:
        ordered = attachments.without_attachments(ordered, input.attach)
    if tokens := headerless_tokens(root, listing, input):
        read = {file.name for file in tokens}
        return tokens, [name for name in ordered if name not in read]
    if input.format:
        offers = _by_format(ordered, SOURCES.get(input.format), picked)
    else:
        offers = _by_suffix(root, ordered, picked)
    files: dict[str, InputFile] = {}
    used: set[str] = set()
    for kind, source in _configured(offers, input).items():
        for name, others in source.claim(offers[kind]).items():
            companions = {(root / other).url: listing[other] for other in others}
            files[name] = InputFile(name, root / name, listing[name], source, companions)
            used.update(others)
    unread = [name for name in ordered if name not in files and name not in used]
    return [files[name] for name in ordered if name in files], unread


def headerless_tokens(root: Location, listing: Mapping[str, Stat], input: ReadOptions) -> list[InputFile]:
    """The token files, if the input gives their `dtype`. Raises if it has to and does not."""
    unclaimed = (name.endswith(names.TOKEN_SUFFIXES) and not source_for(names.suffix(name)) for name in listing)
    if input.format not in (None, "npy", "llmc") or not any(unclaimed):
        return []
    from shardwright.sources import tokens

    if "dtype" in input.format_options:
        return tokens.token_files(root, listing, input)
    others = [] if input.format else [name for name in listing if source_for(names.suffix(name))]
    tokens.refuse_headerless(root, listing, others)
    return []


def _by_format(listed: list[str], kind: type[Source], picked: bool) -> Offers:
    if kind.name == "media":
        return {kind: listed}
    own = [name for name in listed if names.suffix(name) in kind.suffixes]
    offered = own if own and not picked else listed
    data = [name for name in offered if kind.name == "text" or not names.is_documentation(name)]
    return {kind: data or offered}


def _by_suffix(root: Location, listed: list[str], picked: bool) -> Offers:
    offers = _sorted_out([name for name in listed if not names.is_documentation(name)])
    crawls = {kind: offers.pop(kind) for kind in list(offers) if kind.name in CRAWLS}
    if crawls and not offers:
        return crawls
    if crawls:  # the data beside a crawl was most likely made from it
        listed = [name for name in listed if source_for(names.suffix(name)) not in crawls]
    if not offers or (picked and [kind.name for kind in offers] == ["text"]):
        return _sorted_out(listed)
    media = next((kind for kind in offers if kind.name == "media"), None)
    if media is None:
        return offers
    shown = offers.pop(media)
    stems = set(map(names.stem, shown))
    owners = stems.union(shown)
    others = {
        name: kind
        for kind, held in offers.items()
        for name in held
        if names.suffix(name) not in names.SIDECAR_SUFFIXES or names.stem(name) not in owners
    }
    tables = [name for name, kind in others.items() if kind.name not in ("text", "json")]
    if len(others) >= len(stems) and (tables or len(others) > len(stems)):
        return offers  # a few pictures beside the data
    if tables:
        raise Unsettled(
            f"{root} holds media files, and records in {tables[0]}: to read the media alone, set `format: media`; "
            'to join the two, set `attach`, such as {jpg: "images/{file_name}"}; to read the records alone, '
            f"set `format: {others[tables[0]].name}`",
            {"format": "media"},
        )
    return {media: listed}


def _sorted_out(listed: list[str]) -> Offers:
    offers = defaultdict(list)
    for name in listed:
        if kind := source_for(names.suffix(name)):
            offers[kind].append(name)
    return dict(offers)


def _configured(kinds: Collection[type[Source]], input: ReadOptions) -> dict[type[Source], Source]:
    """One instance of each source, with those of the input's options that it knows."""
    if not kinds:
        return {}
    if input.split:
        raise RecipeError(
            f"`split: {input.split}` needs a saved dataset, and these are plain files: name the split's files in `path`"
        )
    known = {key for kind in kinds for key in kind.recipe_keys()} | set(input.recipe_keys())
    for key in input.format_options:
        if key not in known:
            formats = " or ".join(kind.name for kind in kinds)
            raise RecipeError(f"unknown key {key!r} for an input in {formats}: {suggest(key, known)}")
    for kind in kinds:
        kind.library_versions()  # names a missing library before any file is hashed
    given = input.format_options | input.shared_options
    with explained():
        return {
            kind: kind.model_validate({key: given[key] for key in kind.recipe_keys() if key in given}) for kind in kinds
        }
