"""Telling people how a build is going. Nothing here touches standard output."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from shardwright.core.errors import escaped, escaped_lines

Advance = Callable[[int], None]
_LOG_SECONDS = 10.0


class Progress:
    """Plain lines, for a log."""

    def __init__(self, logger: logging.Logger | None = None) -> None:
        self._logger = logger

    def note(self, *lines: str) -> None:
        message = escaped_lines(lines)
        if self._logger:
            self._logger.info("%s", message)
        else:
            print(message, file=sys.stderr, flush=True)

    def warn(self, message: str) -> None:
        if self._logger:
            self._logger.warning("%s", escaped(message))
        else:
            self.note(f"warning: {message}")

    @contextmanager
    def stage(self, name: str, total: int, unit: str) -> Iterator[Advance]:
        """Yields a function that takes how many more units are done."""
        started = logged = time.monotonic()
        done = 0

        def advance(amount: int) -> None:
            nonlocal done, logged
            done += amount
            if (now := time.monotonic()) - logged >= _LOG_SECONDS and done:
                logged, rate = now, done / (now - started)
                self.note(f"{name}: {done:,} of {total:,} {unit}, {pace(rate)}, {(total - done) / rate:,.0f} s left")

        yield advance


class NoBars(Progress):
    """For work that another stage's progress stands for."""

    @contextmanager
    def stage(self, name: str, total: int, unit: str) -> Iterator[Advance]:
        yield lambda _: None


class Bars(Progress):
    """A live bar for each stage, for a terminal."""

    @contextmanager
    def stage(self, name: str, total: int, unit: str) -> Iterator[Advance]:
        from rich import console, progress

        columns = [
            progress.TextColumn("{task.description:<10}", markup=False),
            progress.BarColumn(bar_width=20),
            progress.TextColumn(f"{{task.completed:,.0f}} of {total:,} {unit}, {{task.fields[pace]}}"),
            progress.TimeRemainingColumn(),
        ]
        terminal = console.Console(stderr=True)
        with progress.Progress(*columns, console=terminal, transient=True, redirect_stdout=False) as bars:
            bar = bars.add_task(escaped(name), total=total, pace=pace(None))
            yield lambda amount: bars.update(bar, advance=amount, pace=pace(bars.tasks[0].speed))


def for_standard_error() -> Progress:
    return Bars() if sys.stderr.isatty() else Progress()


def pace(per_second: float | None) -> str:
    """In the shortest unit of time that shows the rate as ten or more."""
    if not per_second:
        return "starting"
    for unit, seconds in (("s", 1), ("min", 60), ("h", 3600)):
        if per_second * seconds >= 10:
            return f"{per_second * seconds:,.0f}/{unit}"
    return f"{per_second * 3600:.2g}/h"


def counted(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


def in_bytes(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.0f} {unit}" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:.1f} TB"


def listed(names: list[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")
