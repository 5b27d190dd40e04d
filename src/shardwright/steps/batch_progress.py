"""What a batch function gets as `progress`."""

import contextvars
import functools
import os
import threading
from typing import Any

from shardwright.core.records.batch import Batch


def ignore(records: int = 1) -> None:
    """Stands in for `progress` outside the worker, where there is nobody to tell."""


class BatchProgress:
    """Counts no more than the batch's records, however often the function is tried on them."""

    def __init__(self, batch: Batch) -> None:
        self._scope, self._left = batch.scope, len(batch)
        # The function may call from threads of its own, which have neither the task's context nor a turn to write.
        self._context, self._lock, self._process = contextvars.copy_context(), threading.Lock(), os.getpid()

    def __call__(self, records: int = 1) -> None:
        if os.getpid() != self._process:
            return
        with self._lock:
            if (records := min(int(records), self._left)) > 0:
                self._left -= records
                self._context.run(self._scope.advance, records)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (ignore,)
