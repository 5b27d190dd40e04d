"""A recipe made ready: its steps prepared, its format checked, its places found."""

import posixpath
import string
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import pyarrow as pa

from shardwright.core import digests
from shardwright.core.errors import RecipeError
from shardwright.core.frozen import frozen
from shardwright.core.manifest import TokenizerEntry
from shardwright.core.options import Options
from shardwright.core.progress import counted
from shardwright.core.storage import Location, locate, pinning_to
from shardwright.core.text import minhash
from shardwright.engine import cache
from shardwright.engine.cache import Cache
from shardwright.engine.chain import BoundStep, Chain
from shardwright.engine.exclusions import ExclusionList
from shardwright.engine.imports import with_imports
from shardwright.engine.output import Destination, destination_of
from shardwright.formats import FORMATS, Format
from shardwright.recipe import Recipe
from shardwright.recipe.inputs import Input
from shardwright.steps import Step


@frozen
class PreparedRecipe:
    recipe: Recipe
    chains: list[Chain]
    """One for each input."""
    format: Format
    destination: Destination
    cache: Cache
    commits: dict[str, str]
    """Those of the Hub's branches, so that the steps' files and the inputs are of the same one."""
    exclusions: ExclusionList | None = None

    @classmethod
    def prepare(cls, recipe: Recipe) -> Self:
        """Raises `RecipeError` for all that can be found wrong without reading an input. Writes nothing."""
        if recipe.exclude and recipe.output.mode == "append":  # origins find a listed record's chunk
            recipe = recipe.model_copy(update={"output": recipe.output.model_copy(update={"origins": True})})
        commits: dict[str, str] = {}
        with pinning_to(commits):
            chains = _chains(recipe)
            exclusions = ExclusionList.load(recipe.exclude, recipe.folder) if recipe.exclude else None
        largest = [step.operation.largest_token for chain in chains for step in chain.steps]
        known = [token for token in largest if token is not None]
        if known and recipe.pack and recipe.pack.pad_id:
            known.append(recipe.pack.pad_id)
        writer = format_of(recipe)(recipe.output, max(known, default=None))
        _check_filename(recipe.output.filename)
        destination = destination_of(_writable("output.path", recipe.output.path, recipe), recipe.output.mode, writer)
        work = _writable("run.work", recipe.run.work, recipe) if recipe.run.work else destination.control
        destination.check_cache(work)
        owner = "" if work == destination.control else f"-{digests.of_json(destination.path.url)}"
        return cls(recipe, chains, writer, destination, Cache(work, owner), commits, exclusions)

    @property
    def keeps_input_order(self) -> bool:
        return not (self.recipe.shuffle or self.recipe.mix)

    @cached_property
    def description(self) -> dict[str, Any]:
        """The recipe for the manifest: without `run`, locations and the name, none of which decides a byte."""
        recipe = self.recipe
        keys = {
            "seed": recipe.seed,
            "inputs": [_describe_input(each) for each in recipe.inputs],
            "exclude": self.exclusions and self.exclusions.describe(),
            "steps": _describe_steps(recipe.steps),
            "dedup": list(map(_describe, recipe.dedup)) if isinstance(recipe.dedup, tuple) else _describe(recipe.dedup),
            "splits": {name: _describe(split) or "rest" for name, split in (recipe.splits or {}).items()} or None,
            "mix": _describe(recipe.mix),
            "shuffle": recipe.shuffle,
            "pack": _describe(recipe.pack),
            "chunk": _describe(recipe.chunk),
            "output": {"format": recipe.output.format} | (_describe(recipe.output, "path", "overwrite") or {}),
            "on_bad_record": recipe.on_bad_record,
        }
        return {key: value for key, value in keys.items() if value is not None}

    @cached_property
    def code(self) -> str:
        """A digest of what the steps are made of, the same on any machine."""
        return self._code_of([[step.operation.fingerprint for step in chain.steps] for chain in self.chains])

    def previous_code(self) -> str:
        """`code` as an earlier release gave it for the same steps. This loads the user's modules again."""
        prints = []
        for given, chain in zip(self.recipe.inputs, self.chains, strict=True):
            pairs = zip((*given.steps, *self.recipe.steps), chain.steps, strict=True)
            prints.append(
                [step.previous_fingerprint(self.recipe.folder) or bound.operation.fingerprint for step, bound in pairs]
            )
        return self._code_of(prints)

    def _code_of(self, prints: list[list[str]]) -> str:
        # Stored digests have one more, empty fingerprint where `dedup` or a split names a field.
        return digests.of_json([[*each, ""] if self.chains[0].key_fields else each for each in prints])

    @cached_property
    def fingerprint(self) -> str:
        """A digest of all but the inputs' content that decides the output, its manifest included."""
        chains = [(chain.key, [step.name for step in chain.steps]) for chain in self.chains]
        tokenizers = [each.model_dump() for each in self.tokenizers]
        return digests.of_json(self.description, chains, self.encoders, tokenizers, self.recipe.max_rejected)

    @property
    def encoders(self) -> dict[str, str]:
        """The versions of the libraries that decide published bytes. Arrow compresses the origins."""
        return self.format.encoders() | ({"pyarrow": pa.__version__} if self.recipe.output.origins else {})

    @property
    def versions(self) -> dict[str, str]:
        """Those of the libraries by which the steps and `dedup` judge records."""
        used = [step.operation.versions for chain in self.chains for step in chain.steps]
        near = {"near-dedup": minhash.VERSION} if self.chains[0].signed_fields else {}
        return {name: version for each in used for name, version in each.items()} | near

    @property
    def warnings(self) -> list[str]:
        steps = (step for chain in self.chains for step in chain.steps)
        found = [f"step {step.name}: {each}" for step in steps for each in step.operation.warnings]
        if pack := self.recipe.pack:
            found += (f"pack: {each}" for entry in self.tokenizers for each in entry.doubts_about(pack.pad_id))
            if self.writes_labels and "strategy" not in pack.model_fields_set:
                found.append(
                    "pack: conversations are cut wherever a row ends, which parts answers from their prompts: "
                    "keep them whole with `strategy: best_fit`, or confirm this with `strategy: concat`"
                )
        found += self.recipe.chunk.doubts
        if (memory := self.recipe.run.memory) and memory < 1000:
            found.append(f"`run.memory` is {counted(memory, 'byte')}, which slows the build: add a unit, as in 8GB")
        return list(dict.fromkeys(found))

    @property
    def tokenizers(self) -> list[TokenizerEntry]:
        used = (step.operation.tokenizer for chain in self.chains for step in chain.steps)
        return list(dict.fromkeys(filter(None, used)))

    def with_imports(self) -> Self:
        """With the files that the steps imported in earlier builds as they are now. This reads the cache."""
        known: dict[str, BoundStep] = {}

        def checked(step: BoundStep) -> BoundStep:
            if step.code_key not in known:
                known[step.code_key] = with_imports(step, self.cache, self.recipe.folder)
            found = known[step.code_key]
            return replace(step, places=found.places, imported=found.imported, edited=found.edited)

        return replace(self, chains=[replace(chain, steps=list(map(checked, chain.steps))) for chain in self.chains])

    @property
    def publishes_dropped(self) -> bool:
        return any(step.operation.publishes_dropped for chain in self.chains for step in chain.steps)

    @property
    def writes_labels(self) -> bool:
        return any(step.operation.writes_labels for chain in self.chains for step in chain.steps)

    def starting_at(self, start_index: int) -> Self:
        output = self.recipe.output.model_copy(update={"start_index": start_index})
        return replace(self, recipe=self.recipe.model_copy(update={"output": output}))

    def decode(self, tokens: list[int]) -> str | None:
        """Tokens as text, if the recipe has a tokenizer."""
        decoders = [step.operation.decode for chain in self.chains for step in chain.steps if step.operation.decode]
        return decoders[-1](tokens) if decoders else None


def format_of(recipe: Recipe) -> type[Format]:
    try:
        return FORMATS.get(recipe.output.format)
    except RecipeError as error:
        raise RecipeError(*error.at("output.format")) from None


def _writable(key: str, path: str, recipe: Recipe) -> Location:
    if not (place := locate(path, recipe.folder)).is_writable:
        raise RecipeError(f"{key}: {place} is read-only here: build on a disk or on S3, and copy the result there")
    return place


def _chains(recipe: Recipe) -> list[Chain]:
    signed = sorted({rule.field for rule in recipe.dedup_rules if rule.near})

    def bound(steps: tuple[Step, ...], where: str, shared: bool) -> Iterator[BoundStep]:
        for number, step in enumerate(steps):
            try:
                checkpoint, gpus = _common_options(step)
                operation = step.prepare(recipe.folder)
            except RecipeError as error:
                raise RecipeError(*error.at(f"{where}[{number}]")) from None
            operation = replace(operation, environment={**operation.environment, **operation.versions})
            if operation.replaces in signed:  # its results carry the signatures, which those of other recipes lack
                operation = replace(operation, environment={**operation.environment, "near-dedup": minhash.VERSION})
            options = step.describe() | ({"recipe's seed": recipe.seed} if operation.uses_seed else {})
            name = step.given_name or operation.label or step.name
            yield BoundStep(step.name, name, operation, shared, options, checkpoint, gpus)

    by = next((split.by for split in (recipe.splits or {}).values() if split.by), None)
    named = {"splits": [by] if by else [], "dedup": list(dict.fromkeys(rule.field for rule in recipe.dedup_rules))}
    key_fields = {user: names for user, names in named.items() if names}
    shared = list(bound(recipe.steps, "steps", True))
    chains = []
    for number, given in enumerate(recipe.inputs):
        identity = given.name or str(number)
        reading_key = digests.of_json(cache.VERSION, identity, given.fields, given.types)
        steps = [*bound(given.steps, f"inputs[{number}].steps", False), *shared]
        if steps and steps[-1].checkpoint is None and steps[-1].operation.largest_token is not None:
            # The piece holds these very tokens, and a second copy of them would double the cache.
            steps[-1] = replace(steps[-1], checkpoint=False)
        skips = recipe.on_bad_record == "skip"
        picking = {"limit": given.limit, "sample": given.sample, "seed": recipe.seed if given.sample else None}
        typed = list(given.types or ())
        chains.append(
            Chain(
                number,
                identity,
                given.in_memory,
                reading_key,
                steps,
                recipe.seed,
                skips,
                key_fields,
                signed,
                picking,
                typed,
            )
        )
        for depth, step in enumerate(steps, 1):
            if step.operation.reads_whole_file:
                chains[-1].check_may_read_files(depth)
    return chains


def _common_options(step: Step) -> tuple[bool | None, float]:
    """`checkpoint` and `gpus`. A plug-in may have its own options of these names, which `describe` keeps."""
    fields = type(step).model_fields
    checkpoint = step.checkpoint if fields["checkpoint"].exclude else None
    gpus = step.gpus if fields["gpus"].exclude else 0
    if gpus > 1 and gpus % 1:
        raise RecipeError(f"`gpus` is a whole number, or a fraction of one GPU, and not {gpus:g}")
    if gpus and checkpoint is False:
        raise RecipeError("the results of a step with `gpus` are always kept: leave out `checkpoint: false`")
    return True if gpus else checkpoint, gpus


def _describe(options: Options | None, *left_out: str) -> dict[str, Any] | None:
    if options is None:
        return None
    return options.model_dump(mode="json", by_alias=True, exclude_defaults=True, exclude=set(left_out))


def _describe_steps(steps: tuple[Step, ...]) -> list[dict[str, Any]]:
    return [{step.name: step.describe()} for step in steps]


def _describe_input(given: Input) -> dict[str, Any]:
    steps = {"steps": _describe_steps(given.steps)} if given.steps else {}
    return dict(sorted((_describe(given, "path", "steps") or {}).items())) | steps


def _check_filename(template: str | None) -> None:
    if template is None:
        return
    try:
        used = {name for _, name, _, _ in string.Formatter().parse(template) if name is not None}
        if unknown := used - {"index", "split", "digest"}:
            raise ValueError(f"{{{min(unknown)}}} is none of {{index}}, {{split}} and {{digest}}")
        if any("{" in (spec or "") for _, _, spec, _ in string.Formatter().parse(template)):
            raise ValueError("write a width as a number, as in {index:05d}")
        example = template.format(index=0, split="train", digest="0")
        if not used & {"index", "digest"}:
            raise ValueError("every chunk would get the same name: add {index}")
        if example != posixpath.basename(example) or example.startswith(".") or not example.isprintable():
            raise ValueError("it must be a plain file name, with no folder and no leading dot")
    except ValueError as error:
        raise RecipeError(f"output.filename: {error}") from None
