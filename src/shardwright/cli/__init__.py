"""The `shardwright` command. Each command imports what it needs, so that `--help` is immediate."""

import atexit
import gc
import os
import signal
import sys

import click

from shardwright import __version__
from shardwright.cli import building, outputs, uploading
from shardwright.core.errors import ShardwrightError, escaped, storage_errors
from shardwright.executors.forking import limit_blas_for_good
from shardwright.executors.heap import keep_freed_memory


@click.group(
    commands=[*building.COMMANDS, *outputs.COMMANDS, *uploading.COMMANDS],
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="Exit status: 0 done, 1 bad data or a failed build, 2 a wrong call or recipe.",
)
@click.version_option(__version__, prog_name="shardwright")
def command_line() -> None:
    """Turn raw training data into exact, reproducible shards.

    Start with `shardwright init PATH`, then build the recipe that it writes. OUT is a recipe's
    output.path, or one version in it.
    """


def main() -> None:
    keep_freed_memory()
    limit_blas_for_good()
    atexit.register(gc.freeze)  # skips Python's garbage collection at exit, which only takes time
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with storage_errors():
            sys.exit(command_line.main(prog_name="shardwright", standalone_mode=False))
    except click.ClickException as error:
        if not isinstance(error, click.exceptions.NoArgsIsHelpError):  # other errors may quote the user's text
            vars(error)["message"] = escaped(error.message)
        error.show()
        sys.exit(error.exit_code)
    except click.Abort:
        click.echo("interrupted; finished work is kept", err=True)
        sys.exit(130)
    except ShardwrightError as error:
        click.echo(f"error: {error}", err=True)
        sys.exit(error.exit_status)
    except BrokenPipeError:  # `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
