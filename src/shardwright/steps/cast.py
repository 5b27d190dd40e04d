"""`cast`: give fields other types."""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from functools import partial
from typing import Any

import pyarrow as pa
from pydantic import Field, field_validator

from shardwright.core.records import arrays, casting, class_labels, features, type_names, widening
from shardwright.core.records.batch import Batch, known_schema, warn_all
from shardwright.steps.base import Operation, Step
from shardwright.steps.fields import having

_NUMBERS_STAY = (
    "the classes of {!r} are listed in a new order, and `cast` keeps the numbers, so they now name other classes: "
    "to renumber them, declare the list in the input's `schema`; if this is meant, cast to int64 first"
)


class Cast(Step):
    name = "cast"

    fields: dict[str, Any] = Field(min_length=1, description="Fields and their types, spelt as in an input's `schema`.")

    @field_validator("fields")
    @classmethod
    def _known_types(cls, fields: dict[str, Any]) -> dict[str, Any]:
        type_names.parse_schema(fields)
        return fields

    def prepare(self, folder: str) -> Operation:
        return Operation(apply=self._apply, one_to_one=True)

    def describe(self) -> dict[str, Any]:
        return {"fields": {name: _spelt(spec) for name, spec in self.fields.items()}}

    def _apply(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        declared = type_names.parse_schema(self.fields)
        for arrived in batches:
            present = set(arrived.field_names())
            # A key may be a path into a field, such as `turns[].id`.
            wanted = [next(iter(type_names.by_field({key: declared[key]}, present)), key) for key in declared]
            for batch in having(iter([arrived]), wanted, self.name):
                targets = type_names.by_field(declared, wanted)
                widening.warn(batch, partial(_is_spelt_out, targets), widening.INTEGERS)
                yield from _cast(batch, targets)


def _cast(batch: Batch, targets: Mapping[str, pa.DataType]) -> Iterator[Batch]:
    columns, misfits = {}, dict[int, str]()
    known = known_schema(batch)
    before = {field.name: features.of_field(field) for field in known or () if field.name in targets}
    for name, target in targets.items():
        feature = _with_new_names(before.get(name), target)  # so that the numbers of classes stay
        try:
            if isinstance(batch.data, list):  # the cast may be what makes the values one type
                columns[name] = casting.cast_values(batch.column(name), target, name, feature)
            else:
                columns[name] = casting.cast_column(batch.data[name], target, name, feature)
        except casting.Misfit as misfit:
            misfits = misfit.reasons | misfits
    for position, reason in sorted(misfits.items()):
        batch.reject(position, f"cast: {reason}")
    if not misfits:
        for name in (name for name in targets if _renames_classes(before.get(name), targets[name])):
            warn_all(batch, _NUMBERS_STAY.format(name))
        others = batch.exact_table(without=list(targets))
        fields = [
            casting.cast_field(name, columns[name], targets[name], before.get(name))
            if name in columns
            else others.field(name)
            for name in batch.field_names()
        ]
        data = [columns[field.name] if field.name in columns else others[field.name] for field in fields]
        table = pa.Table.from_arrays(data, schema=pa.schema(fields))
        yield batch.with_data(widening.marked(table, batch.data, targets))
    elif len(misfits) < len(batch):
        yield from _cast(batch.without(misfits), targets)


def _is_spelt_out(targets: Mapping[str, pa.DataType], name: str) -> bool:
    """Whether a field's numbers become text, in which 1 and 1.0 differ."""
    return name in targets and not arrays.holds(targets[name], _is_number_or_decimal)


def _is_number_or_decimal(arrow_type: pa.DataType) -> bool:
    return arrays.is_number(arrow_type) or pa.types.is_decimal(arrow_type)


def _renames_classes(feature: Any, target: pa.DataType) -> bool:
    """Whether a number now names another class. An earlier function may have changed the numbers to suit."""
    for own, names in _classes(feature, target):
        numbers = {name: number for number, name in enumerate(names)}
        if any(numbers.get(name, number) != number for number, name in enumerate(own["names"])):
            return True
    return False


def _with_new_names(feature: Any, target: pa.DataType) -> Any:
    feature = deepcopy(feature)
    for own, names in _classes(feature, target):
        own["names"] = names
    return feature


def _classes(feature: Any, target: pa.DataType) -> Iterator[tuple[dict[str, Any], tuple[str, ...]]]:
    """Each class label within a feature, with the names that it is cast to."""
    if not isinstance(feature, dict):
        return
    if names := class_labels.names_of(target):
        if feature.get("_type") == "ClassLabel":
            yield feature, names
    elif arrays.is_list(target):
        yield from _classes(feature.get("feature"), target.value_type)
    elif pa.types.is_struct(target):
        for child in target:
            yield from _classes(feature.get(child.name), child.type)


def _spelt(spec: Any) -> Any:
    if isinstance(spec, Mapping):
        return {str(name): _spelt(each) for name, each in spec.items()}
    return [_spelt(each) for each in spec] if isinstance(spec, list | tuple) else str(spec)
