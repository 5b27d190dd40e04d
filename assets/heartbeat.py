"""Telling a run that works from one whose process was killed, which Dagster's default launcher cannot."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import dagster as dg

BEAT_SECONDS, SILENT_SECONDS = 10, 60

_TAG = "shardwright/alive_at"


@contextmanager
def beating(instance: dg.DagsterInstance, run_id: str) -> Iterator[None]:
    """Writes a tag now and then, which moves the run's `update_timestamp`."""
    ended = threading.Event()

    def beat() -> None:
        while True:
            with suppress(Exception):  # a busy database must not stop the later beats
                instance.add_run_tags(run_id, {_TAG: time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())})
            if ended.wait(BEAT_SECONDS):
                return

    # No sensor can see an instance in memory, whose database does not suit threads either.
    if instance.is_ephemeral:
        yield
        return
    thread = threading.Thread(target=beat, name="shardwright-heartbeat", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()  # a beat writes the whole run again, so none may overlap with the run's end


def end_if_dead(instance: dg.DagsterInstance, record: dg.RunRecord) -> bool:
    """Should the run be alive after all, no harm is done: builds of one output may overlap."""
    run, status = record.dagster_run, dg.DagsterRunStatus
    starting = instance.run_monitoring_start_timeout_seconds
    limits = {status.NOT_STARTED: starting, status.STARTING: starting}
    limits |= dict.fromkeys((status.STARTED, status.CANCELING), SILENT_SECONDS)
    silent = time.time() - record.update_timestamp.timestamp()
    if not (limit := limits.get(run.status)) or silent < limit:
        return False
    end = instance.report_run_canceled if run.status == status.CANCELING else instance.report_run_failed
    end(run, f"The run has shown no sign of life for {silent:,.0f} s, so its process must have been killed.")
    return True
