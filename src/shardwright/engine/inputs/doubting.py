"""What is worth a word about the inputs' files together with the recipe, before any step runs."""

from collections.abc import Iterator, Sequence

from shardwright import sources
from shardwright.core.progress import listed
from shardwright.engine.inputs.snapshot import ScannedFile
from shardwright.engine.prepared import PreparedRecipe
from shardwright.sources.base import InputFile


def doubts(prepared: PreparedRecipe, files: Sequence[tuple[int, InputFile]]) -> Iterator[str]:
    """Each file comes with the number of its input."""
    if len(prepared.chains) > 1 and not prepared.recipe.dedup:
        yield from _read_twice(prepared, files)
    if prepared.recipe.shuffle:
        for number in sorted({number for number, file in files if sources.is_one_row_of_tokens(file)}):
            yield (
                f"each shard of {prepared.chains[number].label} is one record, so `shuffle` only puts whole shards in "
                "another order: to shuffle documents, do it in the recipe that tokenizes them"
            )


def input_doubts(prepared: PreparedRecipe, number: int, files: Sequence[ScannedFile]) -> list[str]:
    """Those that need one input's files to be scanned."""
    recipe, steps = prepared.recipe, prepared.chains[number].steps
    alternatives = {name for step in steps for name in step.operation.alternative_fields}
    scanned = [(each.file, each.scan) for each in files if each.file]
    return [doubt.message for doubt in sources.doubts(recipe.inputs[number], recipe.folder, scanned, alternatives)]


def _read_twice(prepared: PreparedRecipe, files: Sequence[tuple[int, InputFile]]) -> Iterator[str]:
    """Inputs with other options or steps may well take different records from one file."""
    steps = [each.get("steps") for each in prepared.description["inputs"]]
    first: dict[str, tuple[int, InputFile]] = {}
    shared: dict[tuple[int, int], list[str]] = {}
    for number, file in files:
        earlier, other = first.setdefault(file.location.url, (number, file))
        if earlier != number and (steps[earlier], other.source) == (steps[number], file.source):
            shared.setdefault((earlier, number), []).append(other.name)
    for pair, names in shared.items():
        both = " and ".join(prepared.chains[number].label for number in pair)
        yield f"{both} both read {listed(names)}, so those records come twice: unless you mean that, narrow a `path`"
