"""Checking a published dataset's files by content."""

from collections.abc import Sequence

from shardwright.core.faults import faults_in
from shardwright.core.manifest import FileEntry
from shardwright.core.progress import Progress
from shardwright.core.storage import Location
from shardwright.engine.stage import in_groups
from shardwright.executors import Executor, Task

_TASK_BYTES = 64 << 20


def faults(executor: Executor, progress: Progress, folder: Location, entries: Sequence[FileEntry]) -> dict[str, str]:
    """What is wrong with each file that is not as its entry says, in the entries' order."""
    files = [(entry.file, entry.file_bytes, entry.sha256) for entry in entries]
    groups = in_groups(files, [entry.file_bytes for entry in entries], _TASK_BYTES, executor.workers)
    tasks = (Task(f"checking {group[0][0]}", group, len(group)) for group in groups)
    with progress.stage("checking", len(files), "files") as advance:
        found = {name: what for each in executor.run(faults_in, folder, tasks, advance) for name, what in each}
    return {name: found[name] for name, _, _ in files if name in found}
