"""Keeping Python's cycle collector away while very many objects are made, all of which stay."""

import gc
import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType


@contextmanager
def paused() -> Iterator[None]:
    """Turn the cycle collector off. It would take a quarter of the time, and find nothing to free."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def imported(module: str) -> ModuleType:
    """Import a large module, and move all objects to the oldest generation, which spares two collections."""
    is_new = module not in sys.modules
    with paused():
        found = importlib.import_module(module)
        if is_new and not gc.get_freeze_count():  # what someone else has frozen must stay so
            gc.freeze()
            gc.unfreeze()
    return found
