"""Process a Hugging Face dataset with your own function, into one folder that `load_from_disk` opens.

    python examples/process_hf_dataset.py                                # a small made-up dataset
    python examples/process_hf_dataset.py --source saved/ --debug-size 1000
    python examples/process_hf_dataset.py --source saved/ --shuffle --workers 8

The result is the same for any number of workers, and the old one stays whole until the new one is.
"""

import argparse
from collections.abc import Callable

import datasets

import shardwright as sw


def tokenize_and_pack(
    batch: datasets.Dataset, progress: Callable[[int], None], length: int, separator: int
) -> datasets.Dataset:
    """Bytes stand in for a tokenizer's ids. Rows are `length` long, but for the last of each batch."""
    tokens: list[int] = []
    for text in batch["text"]:
        tokens += [*text.encode(), separator]
        progress(1)
    rows = [tokens[start : start + length] for start in range(0, len(tokens), length)]
    return datasets.Dataset.from_dict({"input_ids": rows})


def process(
    source: str | datasets.Dataset,
    output: str,
    *,
    length: int = 128,
    shuffle: bool = False,
    debug_size: int | None = None,
    overwrite: bool = False,
    seed: int = 0,
    workers: int | None = None,
) -> sw.BuildResult:
    step = {
        "function": tokenize_and_pack,
        "kwargs": {"length": length, "separator": 256},
        "batch": "datasets",
        "batch_size": 500,
    }
    recipe = sw.Recipe(
        seed=seed,
        # `sample` shuffles before the steps. The recipe's own `shuffle` would shuffle the packed rows.
        inputs={"path": source, "sample": debug_size or ("all" if shuffle else None)},
        steps=[{"map": step}],
        output={"path": output, "format": "hf", "mode": "replace", "overwrite": overwrite},
        run={"workers": workers},  # add "executor": "dask" or "ray" for a cluster
    )
    return sw.build(recipe)


def made_up() -> datasets.Dataset:
    return datasets.Dataset.from_dict({"text": [f"{n} squared is {n * n}." for n in range(2000)]})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--source", help="a saved dataset with a field `text`")
    parser.add_argument("--output", default="processed")
    parser.add_argument("--length", type=int, default=128, help="tokens in a packed row")
    parser.add_argument("--shuffle", action="store_true", help="shuffle the documents before packing them")
    parser.add_argument("--debug-size", type=int, help="take only this many documents, at random")
    parser.add_argument("--overwrite", action="store_true", help="replace an output that save_to_disk wrote")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--workers", type=int)
    options = vars(parser.parse_args())
    result = process(options.pop("source") or made_up(), **options)
    print(datasets.load_from_disk(result.path))
