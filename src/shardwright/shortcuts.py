"""`optimize` and `convert`, two common builds that need no recipe, and `plan`."""

import functools
import inspect
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import Any, Literal

from shardwright import sources
from shardwright.core import usercode
from shardwright.core.errors import RecipeError, storage_errors
from shardwright.core.progress import Progress
from shardwright.core.records.arrays import TOKENS
from shardwright.core.storage import locate
from shardwright.engine.build import BuildResult, build, open_build, run_stages, with_workers
from shardwright.engine.forecast import Forecast, forecast
from shardwright.recipe import Recipe
from shardwright.recipe.inputs import as_splits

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
    item_loader: Any = None,
    start_method: None = None,
    optimize_dns: None = None,
    storage_options: None = None,
    keep_data_ordered: bool | None = None,
    verbose: bool = True,
    broadcast_paths: bool = False,
    key_fn: None = None,
    *,
    depends_on: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] = (),
) -> BuildResult:
    """Write what `fn` returns or yields for each of `inputs` as a LitData dataset, in the inputs' order.

    The arguments are those of `litdata.optimize`, and one that cannot be honoured is an error.
    What `align_chunking`, `use_checkpoint`, `keep_data_ordered` and `reorder_files=False` ask for
    always holds.

    A later call reuses the results unless `fn`, an input or a file that an input names has changed.
    List any other files or folders that `fn` reads in `depends_on`.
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
    # By name, since it may be litdata's own.
    tokens = type(item_loader).__name__ == "TokensLoader"
    if item_loader is not None and not tokens and type(item_loader).__name__ != "PyTreeLoader":
        raise RecipeError("optimize() cannot honour `item_loader`: it takes only `TokensLoader()`")

    verb, function = ("flat_map", _yielding(fn)) if _may_yield(fn) else ("map", fn)
    steps = [{verb: {"function": function, "depends_on": depends_on}}]
    size = {"tokens" if tokens else "rows": chunk_size}
    recipe = Recipe(
        inputs={
            "path": inputs if batch_size is None else _grouped(inputs, batch_size),
            "limit": _DEV_RUN_ITEMS if fast_dev_run is True else fast_dev_run or None,
        },
        steps=[*steps, {"map": {"function": _as_tokens}}] if tokens else steps,
        chunk={"bytes": "64MB" if chunk_bytes is None else chunk_bytes} if chunk_size is None else size,
        output={
            "path": output_dir,
            "format": "litdata",
            "mode": "append" if mode == "append" else "replace",
            "compression": compression,
            "dtype": "auto" if tokens else None,
        },
        # The results of a slow function are kept as a checkpoint, and a quick one's are not worth a second copy.
        run={"workers": num_workers or None, "keep_pieces": False},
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

    It keeps the splits of the source, unless `split` picks one.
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
    inputs = [{"path": each} | options for each in (source if paths else [source])]
    return Recipe(
        **({"inputs": inputs} if split else _keeping_splits(inputs, destination)),
        seed=seed,
        shuffle=shuffle,
        output={"path": destination, "format": format, "mode": "replace", "compression": compression},
        run={"workers": workers},
        **({"chunk": sizes} if sizes else {}),
    )


def plan(recipe: Recipe | str | os.PathLike[str], *, workers: int | None = None) -> Forecast:
    """What `build` would redo, and why. Nothing is written."""
    recipe = recipe if isinstance(recipe, Recipe) else Recipe.from_file(recipe)
    with open_build(with_workers(recipe, workers), read_only=True) as opened:
        return forecast(opened)


def _keeping_splits(inputs: list[dict[str, Any]], destination: str | os.PathLike[str]) -> dict[str, Any]:
    """A recipe's `inputs`, and its `splits` if any of these has some. One that has none goes to `train`."""
    output = locate(destination)
    by_split: dict[str, list[dict[str, Any]]] = {}
    for given in inputs:
        own: dict[str, dict[str, Any]] = {}
        if isinstance(given["path"], str | os.PathLike):
            with storage_errors():
                own, beside = sources.own_splits(os.fspath(given["path"]), [output, locate(f"{output.url}.work")])
            own = {} if beside else own  # nothing is left unread, and the build warns that the folders are joined
        for split, keys in (own or {"train": {}}).items():
            by_split.setdefault(split, []).append(given | keys)
    return as_splits(by_split) if len(by_split) > 1 else {"inputs": inputs}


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


def _as_tokens(result: Any) -> dict[str, Any]:
    """As in LitData, the array may be the one field of a dict."""
    found = list(result.values()) if isinstance(result, dict) else [result]
    if len(found) != 1:
        raise ValueError(f"TokensLoader stores one array of tokens, and the function gave {len(found)} fields")
    return {TOKENS: found[0]}


def _yielding(fn: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(fn, updated=())
    def results(item: Any, **extras: Any) -> Any:
        result = fn(item, **extras)
        return result if isinstance(result, Iterator) else [result]

    results.__qualname__ = usercode.name_of(fn)
    return results
