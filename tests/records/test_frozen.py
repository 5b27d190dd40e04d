import pickle
from dataclasses import dataclass, field, replace
from unittest.mock import ANY

import pytest

from shardwright.core.frozen import frozen


def define(decorate):
    @decorate
    class Point:
        x: int
        tags: tuple = ()
        note: str = field(default="", compare=False)
        secret: str = field(default="", repr=False)

    return Point


@frozen(slots=True)
class Slotted:
    x: int


@pytest.mark.parametrize("options", [{}, {"eq": False}, {"slots": True}])
def test_it_compares_hashes_and_prints_as_a_frozen_dataclass_does(options):
    def observed(point):
        first = point(1, (2,), "a", "b")
        others = [first, replace(first), replace(first, note=""), replace(first, secret=""), point(2), (1, (2,)), None]
        return repr(first), first == ANY, [(first == each, first != each, each in {first}) for each in others]

    assert observed(define(frozen(**options))) == observed(define(dataclass(frozen=True, **options)))


def test_equal_fields_of_another_class_are_not_equal():
    assert define(frozen)(1) != define(frozen)(1)


def test_it_travels_to_a_worker_with_slots():
    assert pickle.loads(pickle.dumps(Slotted(3))) == Slotted(3)
