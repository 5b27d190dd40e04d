"""The recipe as a whole, and the rules between its sections."""

import os
import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PrivateAttr, TypeAdapter, field_validator, model_validator

from shardwright.core.errors import RecipeError, suggest
from shardwright.core.options import Options, explained
from shardwright.recipe.inputs import Input, Steps, listed_inputs, with_dataset_splits
from shardwright.recipe.sections import Chunk, Dedup, Exclude, Mix, Output, Pack, Run, Split
from shardwright.steps import STEPS

_SPLIT_NAME = re.compile(r"\w[\w.-]*", re.ASCII)


class Recipe(Options):
    """One dataset. The fields are the keys of a recipe file, and take the same values.

    Relative paths resolve against the file's folder, or against the current folder at the time
    the recipe is made in Python.
    """

    name: str = Field("dataset", min_length=1, description="Default: the file's stem.")
    seed: int = Field(0, ge=0, lt=2**63, description="All randomness comes from it.")
    inputs: Annotated[tuple[Input, ...], BeforeValidator(listed_inputs)] = Field(description="What to read.")
    exclude: Exclude | None = Field(None, description="Drop listed records before any step sees them.")
    steps: Steps = Field((), description="What to do to each record.")
    dedup: Dedup | tuple[Dedup, ...] | None = Field(None, description="Drop repeated records, by one rule or several.")
    splits: dict[str, Split] | None = Field(None, description="Default: everything is `train`.")
    mix: Mix | None = Field(None, description="Take from the inputs by their weights.")
    shuffle: bool = Field(False, description="Shuffle globally. Default: input order.")
    pack: Pack | None = Field(None, description="Pack documents into rows of one length.")
    chunk: Chunk = Field(
        default_factory=lambda: Chunk.model_validate({"bytes": "256MB"}), description="Default: 256MB."
    )
    output: Output = Field(description="Where and how to write.")
    on_bad_record: Literal["fail", "skip"] = Field("fail", description="What a bad record does to the build.")
    max_rejected: float | None = Field(
        None, ge=0, le=1, description="The share of the records that `skip` may reject before the build fails."
    )
    run: Run = Field(default_factory=lambda: Run.model_validate({}), description="How to compute it.")

    _folder: str = PrivateAttr(default_factory=os.getcwd)

    def __init__(self, **keys: Any) -> None:
        with explained():
            super().__init__(**with_dataset_splits(keys))

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], overrides: dict[str, Any] | None = None) -> Self:
        """Read a YAML recipe. `overrides` replaces values by dotted key: `{"chunk.rows": 64}`."""
        from shardwright.recipe.files import naming_file, read_keys

        if not isinstance(path, str | os.PathLike):
            raise RecipeError(f"expected a YAML file's path, not a {type(path).__name__}: give keys as Recipe(**keys)")
        with naming_file(path):
            recipe = cls(**read_keys(path, overrides or {}))
        recipe._folder = os.path.dirname(os.path.abspath(path))
        return recipe

    @property
    def folder(self) -> str:
        """The folder that relative paths resolve against."""
        return self._folder

    @property
    def dedup_rules(self) -> tuple[Dedup, ...]:
        return (self.dedup,) if isinstance(self.dedup, Dedup) else self.dedup or ()

    @field_validator("dedup", mode="wrap")
    @classmethod
    def _one_rule_or_several(cls, given: Any, validate: Any) -> Any:
        """Apart from the union, whose messages would tell of all its members. A list of one rule is that rule."""
        if not isinstance(given, list | tuple):
            return None if given is None else Dedup.model_validate(given)
        rules = TypeAdapter(tuple[Dedup, ...]).validate_python(given)
        return rules[0] if len(rules) == 1 else rules or None

    def _splits_of_inputs(self) -> list[str | None]:
        """For each input, the split that takes all its records, if one does."""
        owners = {name: split for split, rule in (self.splits or {}).items() for name in rule.inputs or ()}
        return [owners.get(each.name or "") for each in self.inputs]

    @classmethod
    def _advice_for(cls, unknown: str) -> str:
        return "it goes under `steps`" if unknown in STEPS.names() else super()._advice_for(unknown)

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        if not self.inputs:
            raise ValueError("inputs: there is nothing to read")
        identities = [each.name or str(number) for number, each in enumerate(self.inputs)]
        if len(set(identities)) < len(identities):
            twice = max(identities, key=identities.count)
            raise ValueError(f"inputs: two are called {twice!r}; one without a `name` is called by its number")
        self._check_splits()
        self._check_mix()
        whole_data = {
            "`mix`": self.mix,
            "`chunk: {count: n}`": self.chunk.count,
            "an input's `limit` or `sample`": any(each.limit or each.sample for each in self.inputs),
        }
        if self.output.mode == "append" and (what := next((name for name in whole_data if whole_data[name]), None)):
            raise ValueError(f"{what} depends on all the data at once, so it cannot append: use mode `versions`")
        return self

    def _check_splits(self) -> None:
        if self.splits is None:
            return
        splits = self.splits.values()
        for name in self.splits:
            if not _SPLIT_NAME.fullmatch(name):
                raise ValueError(f"splits: {name!r} becomes a folder name: use letters, digits, _, - and dots")
        rests = sum(split.is_rest for split in splits)
        share = sum(split.fraction or 0 for split in splits)
        if rests > 1:
            raise ValueError("splits: only one can be `rest`")
        if share > 1 + 1e-9:
            raise ValueError(f"splits: the fractions add up to {share:g}, which is more than 1")
        self._check_inputs_of_splits()
        all_taken = share >= 1 - 1e-9 or all(self._splits_of_inputs())
        if not rests and (not all_taken or any(split.counted for split in splits)):
            raise ValueError("splits: some records would belong to none; add one such as `train: rest`")
        if len({split.by for split in splits if split.fraction}) > 1:
            raise ValueError("splits: all fractions must hash the same thing: give each the same `by`")
        if self.chunk.count and any(split.chunks for split in splits):
            raise ValueError("`chunk: {count: n}` cannot go with a `{chunks: n}` split: use `rows` or `fraction`")
        rest_is_mixed = self.mix and any(self.mix.covers(name) for name, split in self.splits.items() if split.is_rest)
        if self.mix and self.mix.exhausted == "repeat" and rest_is_mixed and any(split.counted for split in splits):
            raise ValueError("a mix that repeats would leak records between counted splits: use fractions")

    def _check_inputs_of_splits(self) -> None:
        names, taken = [each.name for each in self.inputs if each.name], set()
        for split, rule in (self.splits or {}).items():
            for name in rule.inputs or ():
                if name not in names:
                    hint = suggest(name, names) if names else "give it a `name`"
                    raise ValueError(f"splits.{split}: there is no input called {name!r}: {hint}")
                if name in taken:
                    raise ValueError(f"splits: the input {name!r} is named twice, and a record goes to one split")
                taken.add(name)
            if rule.inputs and self.mix and self.mix.covers(split):
                raise ValueError(f"splits.{split} takes whole inputs, so it is not mixed: list others in `mix.splits`")

    def _check_mix(self) -> None:
        weighted = [each.weight is not None for each in self.inputs]
        for number, own_split in enumerate(self._splits_of_inputs() if self.mix else ()):
            if own_split and weighted[number]:
                raise ValueError(f"inputs[{number}]: all of it goes to the split {own_split}, so it takes no `weight`")
            if not own_split and not weighted[number]:
                raise ValueError(f"inputs[{number}]: `mix` needs a `weight` on every input")
        if any(weighted) and not self.mix:
            raise ValueError("an input's `weight` does nothing without `mix`: add `mix: {by: rows}`")
        if self.mix and not any(each.weight for each in self.inputs):
            raise ValueError("inputs: every `weight` is 0, so there is nothing to mix")
        splits = self.splits or {"train": Split.model_validate({})}
        for name in (self.mix and self.mix.splits) or ():
            if name not in splits:
                raise ValueError(f"mix.splits: there is no split {name!r}: {suggest(name, splits)}")
        if self.mix and self.mix.splits and any(each.counted for each in splits.values()):
            together = {self.mix.covers(name) for name, each in splits.items() if each.counted or each.is_rest}
            if len(together) > 1:
                raise ValueError(
                    "mix.splits: a split of `rows` or `chunks` is taken from the rest after the mix, so it is mixed "
                    "if the rest is: make it a `fraction` to keep it apart"
                )
