"""A recipe's inputs, and its lists of steps."""

import os
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from shardwright.core.options import Quantity, explained, parse_quantity
from shardwright.sources.options import ReadOptions, is_dataset_dict
from shardwright.steps import STEPS, Step

_AFTER_STEPS = ("dedup", "splits", "mix", "shuffle", "pack", "chunk")


def _step(given: Any) -> Step:
    if isinstance(given, Step):
        return given
    if callable(given):
        raise ValueError('say what the function is for: {"map": {"function": f}}, or "flat_map" or "filter"')
    if isinstance(given, str):
        given = {given: {}}
    if not isinstance(given, Mapping) or len(given) != 1:
        raise ValueError("a step is one name with its options, such as `- tokenize: {tokenizer: ...}`")
    ((name, options),) = given.items()
    if name in _AFTER_STEPS:
        raise ValueError(f"`{name}` is not a step, since it sees all records: it is a top-level key, beside `steps`")
    with explained(name):
        return STEPS.get(name).model_validate({} if options is None else options)


def _sample(given: Any) -> Any:
    if given == "all" or given is None:
        return given
    if not isinstance(size := parse_quantity(given), int) or size < 1:
        raise ValueError("expected a number of records, or `all`")
    return size


Steps = tuple[Annotated[Step, BeforeValidator(_step)], ...]


class Input(ReadOptions):
    """One input. Keys beyond these are the options of its format."""

    name: str | None = Field(
        None,
        pattern=r"^\w[\w.-]*$",
        coerce_numbers_to_str=True,
        description="Stands for its place in the list in record ids, so that other inputs can come and go.",
    )
    steps: Steps = Field((), description="Steps for this input alone, before the shared ones.")
    weight: float | None = Field(None, ge=0, allow_inf_nan=False, description="This input's share in a mix.")
    limit: Quantity | None = Field(None, description="Read only the first N records.")
    sample: Annotated[int | Literal["all"] | None, BeforeValidator(_sample)] = Field(
        None, description="N records, or all, in seeded random order."
    )


def listed_inputs(given: Any) -> Any:
    """A list that starts with a path, a mapping with a `path` or a table is several inputs; any other is data."""
    if isinstance(given, list | tuple) and (not given or _names_an_input(given[0])):
        return given
    return [given]


def as_splits(inputs: Mapping[str, Sequence[Mapping[str, Any]]]) -> dict[str, Any]:
    """A recipe's `inputs` and `splits` for these splits, given the keys of each one's inputs."""
    named = {
        split: {split if len(own) == 1 else f"{split}.{number}": keys for number, keys in enumerate(own)}
        for split, own in inputs.items()
    }
    return {
        "inputs": [{**keys, "name": name} for own in named.values() for name, keys in own.items()],
        "splits": {split: {"inputs": list(own)} for split, own in named.items()},
    }


def with_dataset_splits(keys: dict[str, Any]) -> dict[str, Any]:
    """A recipe's keys. If its one input is a DatasetDict, and it says nothing of splits, that keeps its own."""
    first, *others = listed_inputs(keys.get("inputs")) or [None]
    given = {"path": first} if is_dataset_dict(first) else first
    if others or keys.get("splits") or not isinstance(given, dict) or given.get("split"):
        return keys
    if not is_dataset_dict(data := given.get("path", {})) or len(data) < 2:
        return keys
    return keys | as_splits({str(split): [given | {"path": own}] for split, own in data.items()})


def _names_an_input(item: Any) -> bool:
    if isinstance(item, dict):
        return "path" in item or is_dataset_dict(item)
    return isinstance(item, str | os.PathLike | Input) or hasattr(item, "column_names") or hasattr(item, "iloc")
