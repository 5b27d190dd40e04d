"""What a card says of a dataset, in Markdown. It knows only the manifest."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import yaml

from shardwright.core.errors import escaped
from shardwright.core.manifest import Manifest, step_names
from shardwright.core.progress import counted, in_bytes
from shardwright.formats import FORMATS
from shardwright.uploading.repository import Address


def describe(manifest: Manifest, address: Address, config: dict[str, Any] | None) -> str:
    """`config` is the entry of `configs` for `load_dataset`, if that reads the format."""
    title = f"# {_text(address.folder or address.repository.partition('/')[2])}"
    return "\n\n".join([title, *_contents(manifest), *_loading(manifest, address, config), *_making(manifest)])


def _contents(manifest: Manifest) -> Iterator[str]:
    size = in_bytes(sum(chunk.file_bytes for chunk in manifest.chunks))
    yield (
        f"{counted(manifest.rows, 'row')} in {counted(len(manifest.chunks), 'shard')} ({size}), in the format "
        f"{_text(manifest.format)}. Built with Shardwright; `manifest.json` has every file's checksum."
    )
    splits = []
    for split in manifest.splits:
        chunks = [chunk for chunk in manifest.chunks if chunk.split == split]
        rows, tokens = sum(chunk.rows for chunk in chunks), sum(chunk.tokens or 0 for chunk in chunks)
        splits.append((split, rows, tokens or "", len(chunks), in_bytes(sum(chunk.file_bytes for chunk in chunks))))
    yield _table(("Split", "Rows", "Tokens", "Shards", "Size"), splits)
    yield _table(("Field", "Type"), manifest.fields.items())
    if manifest.tokenizers:
        used = ((each.name, each.revision or "", each.vocab_size, each.sha256) for each in manifest.tokenizers)
        yield _table(("Tokenizer", "Revision", "Vocabulary", "SHA-256 of tokenizer.json"), used)


def _loading(manifest: Manifest, address: Address, config: dict[str, Any] | None) -> Iterator[str]:
    yield "## How to load it"
    place = manifest.splits.index("train") if "train" in manifest.splits else 0
    if config:
        arguments = [repr(address.repository), *([repr(config["config_name"])] if address.folder else [])]
        arguments += [f"revision={address.branch!r}"] if address.branch else []
        arguments += [f"split={config['data_files'][place]['split']!r}"]
        yield _code("python", f"from datasets import load_dataset\n\nrows = load_dataset({', '.join(arguments)})")
    url, split = repr(str(address)), f"split={manifest.splits[place]!r}"
    if manifest.format in FORMATS.builtin and FORMATS.get(manifest.format).tokens_only:
        use = f"loader = sw.TokenLoader({url}, batch_size=8, seq_len=1024, {split})\nx, y = loader.next_batch()"
    else:
        use = f"rows = sw.open({url}, {split})"
    yield _code("python", f"import shardwright as sw\n\n{use}")


def _making(manifest: Manifest) -> Iterator[str]:
    yield "## How it was made"
    size = sum(entry.size or 0 for entry in manifest.inputs)
    source = f"{counted(len(manifest.inputs), 'file')} ({in_bytes(size)})" if size else "data in memory"
    yield f"From {source}, by these steps:"
    steps = (
        (count.model_copy(update={"name": name}).label, count.rows_in, count.rows_out, count.rejected)
        for count, name in zip(manifest.counts, step_names(manifest.counts), strict=True)
    )
    yield _table(("Step", "Records in", "Records out", "Rejected"), steps)
    if done := manifest.taken_back:
        records, rows = sum(each.records for each in done), sum(each.rows for each in done)
        yield f"Later, `exclude` took {counted(records, 'record')} back, and with that {counted(rows, 'row')}."
    yield "The recipe, without the paths of its inputs and its output:"
    yield _code("yaml", yaml.safe_dump(manifest.recipe, sort_keys=False, allow_unicode=True).rstrip())
    yield f"Digest: {_text(manifest.digest)}"


def _table(head: Sequence[str], rows: Iterable[Sequence[str | int]]) -> str:
    cells = ([f"{cell:,}" if isinstance(cell, int) else _text(cell) for cell in row] for row in rows)
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *cells))


def _text(text: str) -> str:
    """A name stays text, whatever Markdown or HTML it spells. Inside a word, `_` means nothing to Markdown."""
    return re.sub(r"[\\`*\[\]<>|&~$#]|\b_+|_+\b", lambda found: "\\" + "\\".join(found[0]), escaped(text))


def _code(language: str, code: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}{language}\n{code}\n{fence}"
