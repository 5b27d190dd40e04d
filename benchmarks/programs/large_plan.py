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
from shardwright.engine.cache.ledger import Ledger, StepCounts
from shardwright.engine.chain import KeyedPart
from shardwright.engine.inputs.snapshot import Piece, ScannedFile, Snapshot
from shardwright.engine.plan.ledgers import Ledgers
from shardwright.engine.plan.planner import make_plan
from shardwright.engine.prepared import PreparedRecipe

ROWS = 2500
recipe = sw.Recipe(inputs="unused", shuffle=True, chunk={"tokens": "100M"}, output={"path": "unused", "format": "npy"})
schema = schemas.to_text(pa.schema([("input_ids", pa.list_(pa.uint16()))]))
keys = [digests.of_json(n) for n in range(int(sys.argv[1]) // ROWS)]
pieces = [Piece(key, (KeyedPart(key, 0, 0, 0, 0, ROWS, 0, ""),)) for key in keys]
snapshot = Snapshot("", 0, [ScannedFile(0, "", None, None)], pieces, {})


def ledger(key):
    rows = np.arange(ROWS, dtype=np.uint16)
    record_ids = ids.child(ids.of_text(key), rows)
    tokens = (record_ids % np.uint64(2000)).astype(np.int64)
    columns = {"id": record_ids, "file": np.zeros(ROWS, np.uint8), "row": rows, "size": 2 * tokens, "tokens": tokens}
    counts = [StepCounts(ROWS, ROWS).totals()] * 3
    return Ledger(counts, [StoredBlock(key, 0, 0, ROWS, key)], [], [], {schema: 0}, [], columns)


made_up = list(map(ledger, keys))
started = time.perf_counter()
ledgers = Ledgers(snapshot, made_up)
del made_up
plan = make_plan(PreparedRecipe.prepare(recipe), ledgers, None, np.empty((0, 2), np.uint64))
assert sum(chunk.rows for chunk in plan.chunks) == len(keys) * ROWS
megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
print(json.dumps({"seconds": time.perf_counter() - started, "megabytes": megabytes}))
