"""Warnings about recipes and results that are valid, and may not be what was meant."""

from collections.abc import Iterator

from shardwright.engine.prepared import PreparedRecipe


def about_batches(prepared: PreparedRecipe) -> Iterator[str]:
    if not _splits_by_id(prepared):
        return
    names = (step.name for chain in prepared.chains for step in chain.steps if step.operation.renumbers)
    for name in dict.fromkeys(names):
        yield (
            f"step {name} gives its results new ids, so another `batch_size` or an earlier filter moves records "
            "between splits: add `aligned: true` if its row i comes from row i, or split `by` a field"
        )


def _splits_by_id(prepared: PreparedRecipe) -> bool:
    return any(
        split.fraction and split.fraction < 1 and not split.by for split in (prepared.recipe.splits or {}).values()
    )
