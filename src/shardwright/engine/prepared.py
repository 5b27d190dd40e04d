"""A recipe made ready: its steps prepared, its format checked, its places found."""

import posixpath
import string
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from shardwright.core import digests
from shardwright.core.errors import RecipeError
from shardwright.core.options import Options
from shardwright.core.storage import locate
from shardwright.engine import cache
from shardwright.engine.cache import Cache
from shardwright.engine.chain import BoundStep, Pipeline, hashing_keys
from shardwright.engine.output import Destination, destination_of
from shardwright.formats import FORMATS, Format
from shardwright.recipe import Recipe
from shardwright.recipe.inputs import Input
from shardwright.steps import Operation, Step


@dataclass(frozen=True)
class PreparedRecipe:
    recipe: Recipe
    pipeline: Pipeline
    format: Format
    destination: Destination
    cache: Cache

    @classmethod
    def prepare(cls, recipe: Recipe) -> Self:
        """Raises `RecipeError` for all that can be found wrong without reading an input. Writes nothing."""
        pipeline = _pipeline(recipe)
        largest = [stage.operation.largest_token for stages in pipeline.steps for stage in stages]
        known = [token for token in largest if token is not None]
        if known and recipe.pack and recipe.pack.pad_id:
            known.append(recipe.pack.pad_id)
        writer = FORMATS.get(recipe.output.format)(recipe.output, max(known, default=None))
        _check_filename(recipe.output.filename)
        destination = destination_of(locate(recipe.output.path, recipe.folder), recipe.output.mode)
        work = locate(recipe.run.work, recipe.folder) if recipe.run.work else destination.control
        destination.check_cache(work)
        owner = "" if work == destination.control else f"-{digests.of_json(destination.path.url)}"
        return cls(recipe, pipeline, writer, destination, Cache(work, owner))

    def operations(self, input_number: int) -> list[Operation]:
        return [stage.operation for stage in self.pipeline.steps[input_number]]

    def batch_multiple(self, input_number: int) -> int:
        """Rows that we divide ourselves are divided so that no batch of a batch function comes up short."""
        sizes = (operation.batch_size for operation in self.operations(input_number))
        return next(filter(None, sizes), 1)

    @cached_property
    def description(self) -> dict[str, Any]:
        """The recipe for the manifest: without `run`, locations and the name, none of which decides a byte."""
        recipe = self.recipe
        keys = {
            "seed": recipe.seed,
            "inputs": [_describe_input(each) for each in recipe.inputs],
            "steps": _describe_steps(recipe.steps),
            "dedup": _describe(recipe.dedup),
            "splits": {name: _describe(split) or "rest" for name, split in (recipe.splits or {}).items()} or None,
            "mix": _describe(recipe.mix),
            "shuffle": recipe.shuffle,
            "pack": _describe(recipe.pack),
            "chunk": _describe(recipe.chunk),
            "output": {"format": recipe.output.format} | (_describe(recipe.output, "path") or {}),
            "on_bad_record": recipe.on_bad_record,
        }
        return {key: value for key, value in keys.items() if value is not None}

    @cached_property
    def code(self) -> str:
        """A digest of what the steps are made of, the same on any machine."""
        prints = [[each.fingerprint for each in self.operations(n)] for n in range(len(self.recipe.inputs))]
        return digests.of_json(prints)

    @cached_property
    def step_keys(self) -> list[str]:
        """For each input, a digest of all but its content that decides what its records become."""
        return [digests.of_json(self._step_key(number, each)) for number, each in enumerate(self.recipe.inputs)]

    def _step_key(self, number: int, given: Input) -> dict[str, Any]:
        operations = self.operations(number)
        return {
            "reading": self.reading_key(number),
            "options": _describe_steps((*given.steps, *self.recipe.steps)),
            "code": [(operation.fingerprint, dict(operation.environment)) for operation in operations],
            "seed": self.recipe.seed if any(operation.uses_seed for operation in operations) else None,
            "key_fields": self.pipeline.key_fields,
        }

    def reading_key(self, number: int) -> str:
        """The part of a step key that decides an input's records before any step."""
        given = self.recipe.inputs[number]
        return digests.of_json(cache.VERSION, number, given.fields, given.types, self.recipe.on_bad_record)

    @cached_property
    def fingerprint(self) -> str:
        """A digest of all but the inputs' content that decides the output."""
        return digests.of_json(self.description, self.step_keys, self.format.encoders())

    def decode(self, tokens: list[int]) -> str | None:
        """Tokens as text, if the recipe has a tokenizer."""
        decoders = [each.decode for n in range(len(self.recipe.inputs)) for each in self.operations(n) if each.decode]
        return decoders[-1](tokens) if decoders else None


def _pipeline(recipe: Recipe) -> Pipeline:
    def bound(steps: tuple[Step, ...], where: str, shared: bool) -> list[BoundStep]:
        stages = []
        for number, step in enumerate(steps):
            try:
                stages.append(BoundStep(step.name, step.prepare(recipe.folder), shared))
            except RecipeError as error:
                raise RecipeError(f"{where}[{number}]: {error}") from None
        return stages

    named = [recipe.dedup and recipe.dedup.field, *(split.by for split in (recipe.splits or {}).values())]
    key_fields = tuple(sorted({name for name in named if name}))
    shared = bound(recipe.steps, "steps", True) + ([hashing_keys(key_fields)] if key_fields else [])
    steps = [bound(each.steps, f"inputs[{n}].steps", False) + shared for n, each in enumerate(recipe.inputs)]
    return Pipeline(steps, recipe.seed, recipe.on_bad_record == "skip", key_fields)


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
