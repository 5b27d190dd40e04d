"""`optimize` and `convert`: two common builds that need no recipe."""

import functools
import inspect
import logging
import os
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, Literal

from shardwright.core import usercode
from shardwright.core.errors import RecipeError
from shardwright.core.progress import Progress
from shardwright.engine.build import BuildResult, build, open_build, run_stages
from shardwright.recipe import Recipe

_DEV_RUN_ITEMS = 10
_ELSEWHERE = "build on a cluster with a Recipe and `run.executor`"
_OWN_TRANSFERS = "workers read and write for themselves"
_WHOLE_CHUNKS = "chunks are compressed whole"
_UNSUPPORTED = {
    "queue": "the inputs must be known beforehand: pass a sequence as `inputs`",
    "input_dir": "`fn` reads its files where they are",
    "weights": "work is balanced as it goes",
    "compression_level": _WHOLE_CHUNKS,
    "compression_batch_size": _WHOLE_CHUNKS,
    "encryption": "chunks are not encrypted: use your store's encryption",
    "num_nodes": _ELSEWHERE,
    "machine": _ELSEWHERE,
    "num_downloaders": _OWN_TRANSFERS,
    "num_uploaders": _OWN_TRANSFERS,
    "reader": "name the files as the `inputs` of a Recipe, which divides them itself",
    "item_loader": "for TokensLoader, build a Recipe whose records have `input_ids`, with `chunk={'tokens': n}` and "
    "an `output` with the format litdata and a `dtype`",
    "start_method": "workers are started safely for any caller",
    "optimize_dns": "the machine's settings are left alone",
    "storage_options": "S3 is reached with the usual AWS settings, such as AWS_PROFILE and AWS_ENDPOINT_URL",
    "broadcast_paths": "paths are used as they are given",
    "key_fn": "no index of keys is written: store the key as a field",
}


def optimize(
    fn: Callable[..., Any],
    inputs: Any = None,
    output_dir: str | os.PathLike[str] = "optimized_data",
    queue: None = None,
    input_dir: None = None,
    weights: None = None,
    chunk_size: int | None = None,
    chunk_bytes: int | str | None = None,
    align_chunking: bool = False,
    compression: str | None = None,
    compression_level: None = None,
    compression_batch_size: None = None,
    encryption: None = None,
    num_workers: int | None = None,
    fast_dev_run: bool | int = False,
    num_nodes: None = None,
    machine: None = None,
    num_downloaders: None = None,
    num_uploaders: None = None,
    reorder_files: bool = True,
    reader: None = None,
    batch_size: int | None = None,
    mode: Literal["append", "overwrite"] | None = None,
    use_checkpoint: bool = False,
    item_loader: None = None,
    start_method: None = None,
    optimize_dns: None = None,
    storage_options: None = None,
    keep_data_ordered: bool | None = None,
    verbose: bool = True,
    broadcast_paths: bool = False,
    key_fn: None = None,
) -> BuildResult:
    """Write what `fn` returns or yields for each of `inputs` as a LitData dataset, in the inputs' order.

    The arguments are those of `litdata.optimize`, and one that cannot be honoured is an error.
    What `align_chunking`, `use_checkpoint`, `keep_data_ordered` and `reorder_files=False` ask for
    always holds.
    """
    given = locals()
    for name, instead in _UNSUPPORTED.items():
        if given[name] is not None and given[name] is not False and not (name == "storage_options" and not given[name]):
            raise RecipeError(f"optimize() cannot honour `{name}`: {instead}")
    if not callable(fn):
        raise RecipeError(f"optimize() needs a function as `fn`, not a {type(fn).__name__}")
    if inputs is None or isinstance(inputs, str | os.PathLike):
        raise RecipeError("optimize() needs a sequence as `inputs`, such as a list of paths or a range")
    if chunk_size is not None and chunk_bytes is not None:
        raise RecipeError("give optimize() either `chunk_size` or `chunk_bytes`, not both")
    if mode not in (None, "append", "overwrite"):
        raise RecipeError(f"`mode` is 'append', 'overwrite' or None, not {mode!r}")

    recipe = Recipe(
        inputs={
            "path": inputs if batch_size is None else _grouped(inputs, batch_size),
            "limit": _DEV_RUN_ITEMS if fast_dev_run is True else fast_dev_run or None,
        },
        steps=[{"flat_map": {"function": _yielding(fn)}} if _may_yield(fn) else {"map": {"function": fn}}],
        chunk={"bytes": "64MB" if chunk_bytes is None else chunk_bytes} if chunk_size is None else {"rows": chunk_size},
        output={
            "path": output_dir,
            "format": "litdata",
            "mode": "append" if mode == "append" else "replace",
            "compression": compression,
        },
        run={"workers": num_workers or None},
    )
    if verbose:
        return build(recipe)
    with open_build(recipe, progress=Progress(logging.getLogger("shardwright"))) as opened:
        return run_stages(opened)


def convert(
    source: Any,
    destination: str | os.PathLike[str],
    *,
    format: str,
    rows: int | str | None = None,
    tokens: int | str | None = None,
    shuffle: bool = False,
    seed: int = 0,
    split: str | None = None,
    compression: str | None = None,
    allow_pickle: bool = False,
    workers: int | None = None,
) -> BuildResult:
    """Write any input as a dataset in `format`, in chunks of `rows` or `tokens`, replacing an earlier one.

    A dataset that has several splits is converted one `split` at a time.
    """
    return build(convert_recipe(**locals()))


def convert_recipe(
    source: Any,
    destination: str | os.PathLike[str],
    *,
    format: str,
    rows: int | str | None = None,
    tokens: int | str | None = None,
    shuffle: bool = False,
    seed: int = 0,
    split: str | None = None,
    compression: str | None = None,
    allow_pickle: bool = False,
    workers: int | None = None,
) -> Recipe:
    """The recipe that `convert` builds."""
    if rows is not None and tokens is not None:
        raise RecipeError("give either `rows` or `tokens`, not both")
    sizes = {name: size for name, size in (("rows", rows), ("tokens", tokens)) if size is not None}
    options = {"split": split} | ({"allow_pickle": True} if allow_pickle else {})
    paths = isinstance(source, list | tuple) and source and all(isinstance(each, str | os.PathLike) for each in source)
    return Recipe(
        inputs=[{"path": each} | options for each in (source if paths else [source])],
        seed=seed,
        shuffle=shuffle,
        output={"path": destination, "format": format, "mode": "replace", "compression": compression},
        run={"workers": workers},
        **({"chunk": sizes} if sizes else {}),
    )


def _grouped(inputs: Any, size: int) -> list[list[Any]]:
    if not isinstance(size, int) or size < 1:
        raise RecipeError(f"`batch_size` is a number of inputs, not {size!r}")
    if not hasattr(inputs, "__len__") or hasattr(inputs, "columns") or hasattr(inputs, "column_names"):
        raise RecipeError("`batch_size` groups the items of a sequence; for tables, use a Recipe with `batch`")
    items = list(inputs)
    return [items[start : start + size] for start in range(0, len(items), size)]


def _may_yield(function: Any, depth: int = 0) -> bool:
    """Whether it is a generator function, or could return what one gives.

    A function that surely does not is a `map`. Record ids depend on this choice, so it never changes.
    """
    while isinstance(function, functools.partial):
        function = function.func
    function = getattr(function, "__func__", function)
    if not inspect.isfunction(function):
        inner = getattr(function, "__wrapped__", None) or inspect.getattr_static(type(function), "__call__", None)
        return inspect.isfunction(inner) and _may_yield(inner, depth)
    if inspect.isgeneratorfunction(function):
        return True
    if any(isinstance(each, CodeType) and each.co_flags & inspect.CO_GENERATOR for each in function.__code__.co_consts):
        return True
    return depth < 3 and any(callable(each) and _may_yield(each, depth + 1) for each in usercode.used_by(function))


def _yielding(fn: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(fn, updated=())
    def results(item: Any, **extras: Any) -> Any:
        result = fn(item, **extras)
        return result if isinstance(result, Iterator) else [result]

    results.__qualname__ = usercode.name_of(fn)
    return results
