"""A recipe's assets between two assets of your own.

dagster dev -f examples/dagster_definitions.py
dagster asset materialize -f examples/dagster_definitions.py --select '*' --partition-range 00...15
"""

import json
from pathlib import Path

import dagster as dg

import shardwright as sw
from shardwright.pipelines import recipe_definitions
from shardwright.resources import Compute

# `--partition-range` asks this of every asset that it selects.
ONE_RUN = dg.BackfillPolicy.single_run()


@dg.asset(backfill_policy=ONE_RUN)
def exported_sums() -> None:
    """Stands for a query, a crawl or a download."""
    Path("export").mkdir(exist_ok=True)
    sums = ({"question": f"What is {a} + {b}?", "answer": a + b} for a in range(20) for b in range(20))
    Path("export/sums.jsonl").write_text("".join(json.dumps(each) + "\n" for each in sums))


sums = sw.Recipe(
    name="sums",
    inputs="export",
    splits={"val": {"rows": 40}, "train": "rest"},
    shuffle=True,
    chunk={"rows": 120},
    output={"path": "shards/sums", "format": "parquet"},
)


@dg.asset(deps=[dg.AssetKey(["sums", "index"])], backfill_policy=ONE_RUN)
def trained_model(context: dg.AssetExecutionContext) -> None:
    """Stands for a training job. It starts only if the dataset's checks pass."""
    context.log.info(f"training on {len(sw.open('shards/sums', split='train'))} rows")


defs = dg.Definitions.merge(
    dg.Definitions(assets=[exported_sums, trained_model], executor=dg.in_process_executor),
    recipe_definitions(sums, deps=[exported_sums], compute=Compute(workers=2)),
)
