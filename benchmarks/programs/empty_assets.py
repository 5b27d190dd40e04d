"""Five assets like a recipe's, which do nothing: what `dagster asset materialize` takes by itself."""

import dagster as dg

PARTITIONS = dg.StaticPartitionsDefinition([f"{number:02d}" for number in range(16)])


def asset(number):
    @dg.asset(
        name=f"stage_{number}",
        deps=[f"stage_{number - 1}"] if number else [],
        partitions_def=PARTITIONS if number in (1, 3) else None,
        backfill_policy=dg.BackfillPolicy.single_run(),
    )
    def nothing() -> None:
        pass

    return nothing


defs = dg.Definitions(assets=list(map(asset, range(5))), executor=dg.in_process_executor)
