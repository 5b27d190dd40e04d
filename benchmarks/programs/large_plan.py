"""Usage: large_plan.py RECORDS. Times the planner alone, on made-up ledgers of 2,500 documents each."""

import json
import resource
import sys
import time

import numpy as np
import pyarrow as pa

import shardwright as sw
from shardwright.core import digests, ids
from shardwright.core.records import schemas
from shardwright.engine.cache.blocks import StoredBlock
from shardwright.engine.cache.ledger import Ledger, StepCounts, UnitReport
from shardwright.engine.inputs.snapshot import Unit
from shardwright.engine.pieces.ledgers import Ledgers
from shardwright.engine.plan.planner import make_plan
from shardwright.engine.prepared import PreparedRecipe

ROWS = 2500
recipe = sw.Recipe(inputs="unused", shuffle=True, chunk={"tokens": "100M"}, output={"path": "unused", "format": "npy"})
schema = schemas.to_text(pa.schema([("input_ids", pa.list_(pa.uint16()))]))
units = [Unit(digests.of_json(n), 0, None, 0, 0, ROWS, 0) for n in range(int(sys.argv[1]) // ROWS)]


def ledger(unit):
    rows = np.arange(ROWS)
    record_ids = ids.child(ids.of_text(unit.key), rows)
    tokens = (record_ids % np.uint64(2000)).astype(np.int64)
    report = UnitReport(unit.key, ROWS, [0], [StepCounts(ROWS, ROWS)])
    columns = {"id": record_ids, "row": rows, "size": 2 * tokens, "tokens": tokens}
    return Ledger([report], [StoredBlock(unit.key, 0, 0, ROWS, "")], [schema], [], columns)


made_up = list(map(ledger, units))
started = time.perf_counter()
ledgers = Ledgers.of_ledgers(units, [], made_up)
del made_up
plan = make_plan(PreparedRecipe.prepare(recipe), ledgers, None, np.empty((0, 2), np.uint64))
assert sum(chunk.rows for chunk in plan.chunks) == len(units) * ROWS
megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
print(json.dumps({"seconds": time.perf_counter() - started, "megabytes": megabytes}))
