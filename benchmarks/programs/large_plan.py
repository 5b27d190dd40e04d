"""Usage: large_plan.py RECORDS. Times the planner alone, on made-up ledgers of 2,500 documents each."""

import json
import resource
import sys
import time

import numpy as np
import pyarrow as pa

import shardwright as sw
from shardwright import digests, ids
from shardwright.cache.blocks import Block
from shardwright.cache.ledger import Ledger, StepTally, UnitReport
from shardwright.job import Job
from shardwright.planning.catalog import Catalog
from shardwright.planning.planner import make_plan
from shardwright.records import schemas
from shardwright.snapshots.model import Unit

ROWS = 2500
recipe = sw.Recipe(inputs="unused", shuffle=True, chunk={"tokens": "100M"}, output={"path": "unused", "format": "npy"})
schema = schemas.to_text(pa.schema([("input_ids", pa.list_(pa.uint16()))]))
units = [Unit(digests.of_json(n), 0, None, 0, 0, ROWS, 0) for n in range(int(sys.argv[1]) // ROWS)]


def ledger(unit):
    rows = np.arange(ROWS)
    record_ids = ids.child(ids.of_text(unit.key), rows)
    tokens = (record_ids % np.uint64(2000)).astype(np.int64)
    report = UnitReport(unit.key, ROWS, [0], [StepTally(ROWS, ROWS)])
    columns = {"id": record_ids, "row": rows, "size": 2 * tokens, "tokens": tokens}
    return Ledger([report], [Block(unit.key, 0, 0, ROWS, "")], [schema], [], columns)


ledgers = list(map(ledger, units))
started = time.perf_counter()
catalog = Catalog.of_ledgers(units, [], ledgers)
del ledgers
plan = make_plan(Job.prepare(recipe), catalog, None, np.empty((0, 2), np.uint64))
assert sum(chunk.rows for chunk in plan.chunks) == len(units) * ROWS
megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
print(json.dumps({"seconds": time.perf_counter() - started, "megabytes": megabytes}))
