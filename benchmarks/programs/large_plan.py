"""Usage: large_plan.py (make | plan) FOLDER RECORDS [dedup]

`make` stores made-up ledgers of 2,500 documents each, and `plan` runs the planner alone on them, on two workers.
With `dedup`, one record in ten repeats one from anywhere among the others.
"""

import sys

import numpy as np
import pyarrow as pa

import shardwright as sw
from shardwright.core import digests, ids
from shardwright.core.records import schemas
from shardwright.core.records.token_fields import TokenFields
from shardwright.engine.build import open_build
from shardwright.engine.cache.blocks import StoredBlock
from shardwright.engine.cache.ledger import Ledger, StepCounts
from shardwright.engine.chain import KEY_USERS, KeyedPart
from shardwright.engine.inputs.snapshot import Piece, ScannedFile, Snapshot
from shardwright.engine.plan import compute_plan
from shardwright.executors.heap import keep_freed_memory
from shardwright.sources.base import Scan

ROWS = 2500
SCHEMA = schemas.to_text(pa.schema([("input_ids", pa.list_(pa.uint16()))]))
action, folder, records, dedup = sys.argv[1], sys.argv[2], int(sys.argv[3]), "dedup" in sys.argv[4:]


def ledger(number, key):
    rows = np.arange(ROWS, dtype=np.uint16)
    record_ids = ids.child(ids.of_text(key), rows)
    tokens = (record_ids % np.uint64(2000)).astype(np.int64)
    columns = {"id": record_ids, "file": np.zeros(ROWS, np.uint8), "row": rows, "size": 2 * tokens, "tokens": tokens}
    if dedup:
        texts = np.arange(number * ROWS, (number + 1) * ROWS, dtype=np.uint64)
        texts[::10] = record_ids[::10] % np.uint64(records // 10) * np.uint64(10) + np.uint64(1)
        columns["key:text"] = np.stack([ids.draw(texts, "high"), ids.draw(texts, "low")], axis=1)
    counts = [StepCounts(ROWS, ROWS).totals(str)] * (1 + len(KEY_USERS))
    blocks = [StoredBlock(f"pieces/{key}.blocks", 0, 0, ROWS, key)]
    return Ledger(counts, blocks, [], [], {SCHEMA: 0}, TokenFields(), columns)


def plan(build, keys):
    pieces = [Piece(key, (KeyedPart(key, 0, 0, 0, 0, ROWS, 0, ""),)) for key in keys]
    snapshot = Snapshot("", 0, [ScannedFile(0, "", None, Scan("", []))], pieces, {})
    made = compute_plan(build, snapshot)
    assert sum(chunk.rows for chunk in made.chunks) == (records * 9 // 10 if dedup else records)


keep_freed_memory()
recipe = sw.Recipe(
    inputs="unused",
    dedup={"field": "text"} if dedup else None,
    shuffle=True,
    chunk={"tokens": "100M"},
    output={"path": f"{folder}/out", "format": "npy"},
    run={"workers": 2},
)
with open_build(recipe) as opened:
    piece_keys = [digests.of_json(number) for number in range(records // ROWS)]
    if action == "plan":
        plan(opened, piece_keys)
    for number, key in enumerate(piece_keys if action == "make" else ()):
        ledger(number, key).save(opened.cache, key)
