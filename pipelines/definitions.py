"""The code location: the recipes that `SHARDWRIGHT_RECIPES` names, or else the bundled example."""

import atexit
import gc
import os
from pathlib import Path

import dagster as dg

from shardwright.core import gc_pause

with gc_pause.paused():
    from shardwright.pipelines.recipes import folder_definitions, recipe_definitions
    from shardwright.resources import Storage

EXAMPLE = Path(__file__).parent / "example" / "example.yaml"


def _recipes() -> dg.Definitions:
    if path := os.environ.get("SHARDWRIGHT_RECIPES"):
        return folder_definitions(Path(path).expanduser())
    # Under the current folder: beside the recipe would be inside the installed package.
    return recipe_definitions(EXAMPLE, storage=Storage(output="shards"))


# The stages fan out to workers of their own. A process for each step would only add start-up time.
defs = dg.Definitions.merge(_recipes(), dg.Definitions(executor=dg.in_process_executor))

# The process is this code location's alone. What it has loaded stays, so the cycle collector need not look at it.
gc.freeze()
# Its last collection, of a heap that is about to go, would take a second.
atexit.register(gc.freeze)
