"""The commands that give a dataset to others."""

import click

from shardwright.cli.outputs import out_argument


@click.command(short_help="Print a dataset card for OUT.")
@out_argument
@click.argument("to", default="hf://datasets/OWNER/NAME")
def card(out: str, to: str) -> None:
    """Print a dataset card for OUT: a README.md for the Hub repository TO."""
    from shardwright.uploading import cards

    click.echo(cards.card(out, to), nl=False)


@click.command(short_help="Upload OUT and its card to the Hugging Face Hub.")
@out_argument
@click.argument("to")
@click.option("--public", is_flag=True, help="Create the repository as public. Default: private.")
@click.option("--with-rejected", is_flag=True, help="Upload rejected.jsonl and dropped.jsonl, which quote records.")
def push(out: str, to: str, public: bool, with_rejected: bool) -> None:
    """Upload OUT and its card to TO, hf://datasets/OWNER/NAME, and print the address of that commit.

    Readers see the whole version or none of it. If it breaks off, run it again.
    """
    from shardwright.uploading import pushing

    click.echo(pushing.push(out, to, public=public, with_rejected=with_rejected))


COMMANDS = [card, push]
