"""The commands that look after a built dataset. OUT is an output path or one version."""

import json
import os
from typing import Any

import click

from shardwright.cli.building import echo_path, json_option, workers_option
from shardwright.core.errors import escaped, escaped_lines

_tokenizer_option = click.option(
    "--tokenizer", metavar="NAME", help="A Hub name or tokenizer.json, to show tokens as text."
)


def _no_recipe(context: click.Context, parameter: click.Parameter, out: str) -> str:
    if out.endswith((".yaml", ".yml")) and os.path.isfile(out):
        raise click.BadParameter(f"{out} is a recipe: give the folder that its output.path names")
    return out


out_argument = click.argument("out", callback=_no_recipe)


@click.command()
@out_argument
def path(out: str) -> None:
    """Print the real folder of OUT's newest version."""
    from shardwright.core import manifest
    from shardwright.core.storage import locate

    echo_path(manifest.find(locate(out))[0])


@click.command()
@out_argument
@click.option("--samples", type=click.IntRange(min=0), default=3, metavar="N", help="Rows to show. Default: 3.")
@click.option("--dropped", metavar="STEP", help="Show instead what this step dropped: N records for each reason.")
@_tokenizer_option
@json_option
def inspect(out: str, samples: int, dropped: str | None, tokenizer: str | None, as_json: bool) -> None:
    """Show what OUT holds: splits, schema, counts and some rows. With --json, its manifest."""
    from shardwright.cli.dropped import dropped_by, examples_as_lines
    from shardwright.cli.inspecting import decoder_of, report
    from shardwright.core import manifest
    from shardwright.core.storage import locate

    folder, found = manifest.find(locate(out))
    if dropped is not None:
        totals, examples = dropped_by(folder, found, dropped, samples)
        click.echo(json.dumps(examples) if as_json else escaped_lines(examples_as_lines(totals, examples)))
    elif as_json:
        click.echo(found.to_bytes().decode().rstrip())
    else:
        click.echo(report(folder, found, samples, decoder_of(tokenizer)))


@click.command(short_help="Follow a row or a token to its source, or a record to its fate.")
@out_argument
@click.option("--row", type=click.IntRange(min=0), metavar="N", help="A row of the split, from 0.")
@click.option("--token", type=click.IntRange(min=0), metavar="N", help="A place in the split's tokens, from 0.")
@click.option("--split", metavar="NAME", help="Default: train, or with --file all.")
@click.option("--file", metavar="NAME", help="The other way: an input file, whose records to follow.")
@click.option("--record", type=click.IntRange(min=1), metavar="N", help="One row of that file, from 1.")
@click.option("--input", metavar="NAME", help="The file's input, by name or number, if several have such a file.")
@_tokenizer_option
@click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON list.")
def trace(out: str, as_json: bool, tokenizer: str | None, **asked: Any) -> None:
    """Name the records that a row or a token of OUT came from, or tell what became of a file's records.

    OUT must have been built with `origins: true` in the recipe's output.
    """
    from shardwright.cli import tracing
    from shardwright.core import manifest
    from shardwright.core.storage import locate
    from shardwright.loaders.origins import DatasetOrigins

    row, token, split, file, record, input = map(asked.get, ("row", "token", "split", "file", "record", "input"))
    if sum(each is not None for each in (row, token, file)) != 1:
        raise click.UsageError("give one of --row, --token and --file")
    if file is None and (record or input):
        raise click.UsageError("--record and --input go with --file")
    dataset = DatasetOrigins(*manifest.find(locate(out)))
    if file is None:
        lines = tracing.backward(dataset, split or "train", row, token, tokenizer, as_json)
    else:
        lines = tracing.forward(dataset, file, input, record, split, as_json)
    for line in lines:
        click.echo(escaped(line))


@click.command()
@out_argument
@workers_option
def verify(out: str, workers: int | None) -> None:
    """Check every file of OUT against its checksum."""
    from shardwright.cli.verifying import verify
    from shardwright.core.storage import locate

    click.echo(verify(locate(out), workers))


@click.command()
@click.argument("a", callback=_no_recipe)
@click.argument("b", callback=_no_recipe)
def diff(a: str, b: str) -> None:
    """Explain why the datasets A and B differ."""
    from shardwright.core import manifest
    from shardwright.core.storage import locate
    from shardwright.engine.changes import explain

    click.echo(escaped_lines(explain(manifest.find(locate(a))[1], manifest.find(locate(b))[1])))


@click.command(short_help="Remove OUT's old versions and unneeded cache.")
@out_argument
@click.option(
    "--keep",
    type=click.IntRange(min=1),
    default=1,
    metavar="N",
    help="Versions to keep: the latest, then the most recent. Tagged ones stay too. Default: 1.",
)
@click.option("--dry-run", is_flag=True, help="List what would be removed, and remove nothing.")
@click.option("--reader-cache", is_flag=True, help="Also empty the loaders' cache of shards on this machine.")
def gc(out: str, keep: int, dry_run: bool, reader_cache: bool) -> None:
    """Remove OUT's old versions, and cached work that neither the next build nor a kept version can use.

    OUT may also be a cache that outputs share (run.work), to clear what deleted outputs left in it.
    """
    from shardwright.cli.copies import clear_reader_caches, out_of_reach
    from shardwright.core.progress import Progress
    from shardwright.core.storage import locate
    from shardwright.engine.gc import collect

    lines = collect(locate(out), keep, dry_run, Progress().note)
    lines += clear_reader_caches(dry_run) if reader_cache else []
    click.echo(escaped_lines([*lines, *out_of_reach(locate(out))]))


@click.command(short_help="Name a version, so that gc spares it.")
@out_argument
@click.argument("name", required=False)
@click.option("--remove", is_flag=True, help="Remove the tag. The version stays until the next gc.")
def tag(out: str, name: str | None, remove: bool) -> None:
    """Tag OUT's newest version, or the version OUT, so that gc spares it. Without NAME, list the tags."""
    from shardwright.core.progress import Progress
    from shardwright.core.storage import locate
    from shardwright.engine.output import tags

    if name is None and remove:
        raise click.UsageError("--remove needs the tag's NAME")
    if name is None:
        for each, version in tags.tags_of(tags.output_of(locate(out))).items():
            click.echo(escaped_lines([f"{each} {version}"]))
    elif remove:
        tags.remove(locate(out), name)
    else:
        echo_path(tags.add(locate(out), name, Progress().note))


COMMANDS = [path, inspect, trace, verify, diff, gc, tag]
