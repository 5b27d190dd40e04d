"""What mode `append` asks of a new snapshot."""

from shardwright.digests import of_json
from shardwright.errors import DataError, RecipeError
from shardwright.job import Job
from shardwright.manifest import Manifest
from shardwright.progress import listed
from shardwright.snapshots.model import ScannedFile

_WAY_OUT = "or build into a new output path"


def check_recipe(job: Job, base: Manifest) -> None:
    # What mode `replace` wrote can be appended to, unless its dedup keys are needed: it keeps none.
    before = base.recipe if job.recipe.dedup else base.recipe | {"output": base.recipe["output"] | {"mode": "append"}}
    changed = [key for key in before | job.description if of_json(before.get(key)) != of_json(job.description.get(key))]
    if not changed and base.history and base.history[-1].steps != job.code:
        changed = ["the steps' code, files or tokenizer"]
    if changed:
        raise RecipeError(
            f"{job.destination.path} was built with another recipe ({listed(changed)} changed), and mode `append` "
            f"never rewrites it: restore the recipe, {_WAY_OUT}"
        )


def check_inputs(job: Job, base: Manifest, files: list[ScannedFile]) -> None:
    now = {(each.input, each.name): each.scan.digest for each in files}
    published = [entry for entry in base.inputs if entry.size is not None]
    removed = [entry.file for entry in published if (entry.input, entry.file) not in now]
    changed = [entry.file for entry in published if now.get((entry.input, entry.file), entry.xxh3) != entry.xxh3]
    for names, what in ((changed, "changed"), (removed, "removed")):
        if names:
            raise DataError(
                f"{listed(names)}: {what} since being appended to {job.destination.path}. Mode `append` never takes "
                f"records back: restore the input and put new records in a new file, {_WAY_OUT}"
            )
