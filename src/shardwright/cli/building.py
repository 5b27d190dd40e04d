"""The commands that start from a recipe or from raw data."""

import dataclasses
import gc
import json
import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click

from shardwright.core import gc_pause
from shardwright.core.errors import escaped

if TYPE_CHECKING:
    from shardwright.engine.stage import Build
    from shardwright.recipe import Recipe

workers_option = click.option(
    "--workers", type=click.IntRange(min=1), metavar="N", help="Worker processes. Default: one for each core."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")
_set_option = click.option(
    "--set", "settings", multiple=True, metavar="KEY=VALUE", help="Override a recipe key, as in --set chunk.rows=64."
)


def echo_path(path: object) -> None:
    """A script needs the very name, from which `click.echo` would strip whatever looks like a colour code."""
    click.echo(escaped(str(path)) if sys.stdout.isatty() else os.fsencode(str(path)))


@click.command("build")
@click.argument("recipe")
@workers_option
@_set_option
@click.option("--repair", is_flag=True, help="Check every kept file by content, and rebuild what is damaged.")
@json_option
def build_command(recipe: str, workers: int | None, settings: tuple[str, ...], repair: bool, as_json: bool) -> None:
    """Build RECIPE, a YAML file, redoing only what changed. Prints the folder of the result."""
    _build(_read_recipe(recipe, settings), workers, repair, as_json)


@click.command()
@click.argument("recipe")
@workers_option
@_set_option
@json_option
def plan(recipe: str, workers: int | None, settings: tuple[str, ...], as_json: bool) -> None:
    """Say what building RECIPE would redo, and why. Writes nothing."""
    from shardwright.engine.forecast import forecast

    with _opened(_read_recipe(recipe, settings), workers, read_only=True) as build:
        expected = forecast(build)
    click.echo(json.dumps(dataclasses.asdict(expected)) if as_json else str(expected))


@click.command(short_help="Convert or re-chunk IN into OUT, with no recipe.")
@click.argument("source", metavar="IN")
@click.argument("destination", metavar="OUT")
@click.option(
    "--format", required=True, metavar="F", help="parquet, jsonl, hf, litdata, webdataset, mds, npy, llmc or megatron."
)
@click.option("--rows", metavar="N", help="Rows in each chunk. Default: chunks of 256MB.")
@click.option("--tokens", metavar="N", help="Tokens in each chunk, instead of --rows.")
@click.option("--shuffle", is_flag=True, help="Shuffle all records.")
@click.option("--seed", type=click.IntRange(min=0), default=0, metavar="S", help="The shuffle's seed. Default: 0.")
@click.option("--split", metavar="NAME", help="The one split of a dataset to read. Default: all are kept.")
@click.option("--compression", metavar="CODEC", help="One of the format's own codecs.")
@click.option("--allow-pickle", is_flag=True, help="Unpickle values in IN. That runs code, so trust its maker.")
@workers_option
@json_option
def convert(source: str, destination: str, workers: int | None, as_json: bool, **options: Any) -> None:
    """Convert or re-chunk IN, raw files or a dataset, into the folder OUT.

    An earlier result in OUT is replaced, and the cache goes in OUT.work. IN's splits are kept: those of a
    dataset, or folders such as train/ and val/.
    """
    _import_engine()
    from shardwright.shortcuts import convert_recipe

    _build(convert_recipe(source, destination, **options), workers, False, as_json)


@click.command()
@click.argument("path")
@click.option("--recipe", metavar="FILE", help="Where to write it. Default: named after the data, in this folder.")
def init(path: str, recipe: str | None) -> None:
    """Look at the raw data in PATH and write a commented recipe for it.

    PATH is a file, a folder, a URL, or a glob in quotes. Prints the recipe's file name.
    """
    from shardwright.cli.starter import write_recipe

    written = write_recipe(path, recipe)
    echo_path(written)
    click.echo(escaped(f"edit it to taste, then run: shardwright build {shlex.quote(written)}"), err=True)


COMMANDS = [build_command, plan, convert, init]


def _import_engine() -> None:
    """Modules stay for good, so the cycle collector need never look at them, here or in a forked worker."""
    gc_pause.imported("shardwright.engine.build")
    gc.freeze()


def _read_recipe(path: str, settings: tuple[str, ...]) -> "Recipe":
    _import_engine()
    from shardwright.recipe import Recipe
    from shardwright.recipe.files import naming_file, parse_yaml

    overrides = {}
    for setting in settings:
        key, equals, value = setting.partition("=")
        if not (key and equals):
            raise click.BadParameter(f"{setting!r} is not KEY=VALUE", param_hint="--set")
        with naming_file(f"--set {key}"):
            overrides[key] = parse_yaml(value)
    return Recipe.from_file(path, overrides)


def _build(recipe: "Recipe", workers: int | None, repair: bool, as_json: bool) -> None:
    from shardwright.engine.build import run_stages

    with _opened(recipe, workers, repair=repair) as build:
        result = run_stages(build)
    if as_json:
        click.echo(json.dumps(dataclasses.asdict(result)))
    else:
        echo_path(result.path)


@contextmanager
def _opened(recipe: "Recipe", workers: int | None, **options: Any) -> Iterator["Build"]:
    from shardwright.engine.build import open_build, with_workers

    with _output_kept_clean(), open_build(with_workers(recipe, workers), **options) as build:
        yield build


@contextmanager
def _output_kept_clean() -> Iterator[None]:
    """Whatever the user's code prints, from Python or from C, goes to standard error."""
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(kept, 1)
        os.close(kept)
