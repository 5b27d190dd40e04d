"""What a piece of code says and which names it needs, read without running it."""

import ast
import builtins
import dis
import os
import warnings
from collections import ChainMap
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from shardwright.core.usercode.modules import ModuleSource, absolute_name

_REACH_ANY_GLOBAL = {"globals", "eval", "exec"}


class Import(NamedTuple):
    name: str
    level: int
    items: tuple[str, ...]

    def modules(self, package: str | None) -> list[str]:
        """Each module that the statement may load, parents first."""
        try:
            parts = absolute_name(self.name, self.level, package).split(".")
        except ImportError:  # a relative import outside a package, which fails if it is ever reached
            return []
        parents = [".".join(parts[: count + 1]) for count in range(len(parts))]
        return parents + [f"{parents[-1]}.{item}" for item in self.items if item != "*"]


class Needs(NamedTuple):
    globals: frozenset[str]
    identifiers: frozenset[str]
    """Of the globals and attributes that it uses."""
    texts: frozenset[str]
    """Its string constants."""
    imports: tuple[Import, ...]
    bases: frozenset[str | None]
    """The globals whose `__subclasses__` it reads. None stands for anything but a global."""

    @property
    def names(self) -> frozenset[str]:
        """Whatever might name a module's member."""
        return self.identifiers | self.texts


@lru_cache(maxsize=4096)
def needs_of(code: CodeType) -> Needs:
    loaded, names, texts, imports, bases = set(), set(), set(), [], set()
    for each in _nested(code):
        steps = [step for step in dis.get_instructions(each) if step.opname != "EXTENDED_ARG"]
        names |= {*each.co_names}
        texts |= {constant for constant in each.co_consts if isinstance(constant, str)}
        for at, step in enumerate(steps):
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS", "DELETE_GLOBAL"):
                loaded.add(step.argval)
            elif step.opname == "IMPORT_NAME":
                imports.append(Import(step.argval, steps[at - 2].argval, steps[at - 1].argval or ()))
            elif step.opcode in dis.hasname and step.argval == "__subclasses__":
                direct = steps[at - 1].opname == "LOAD_GLOBAL" and not step.is_jump_target
                bases.add(steps[at - 1].argval if direct else None)
    return Needs(frozenset(loaded), frozenset(names), frozenset(texts), tuple(imports), frozenset(bases))


def globals_of(function: FunctionType) -> list[str]:
    """The names of the globals that a function may read."""
    needs, present = needs_of(function.__code__), function.__globals__
    names = set(needs.globals)
    if names & _REACH_ANY_GLOBAL - present.keys() or {"modules", "__name__"} <= needs.names:
        names |= {name for name in present if not name.startswith("__")}
    return sorted(names & present.keys() - {"__builtins__"})


def bases_of(function: FunctionType) -> list[type | None]:
    """The classes whose subclasses a function asks for. None stands for one that only running it would tell."""
    known = ChainMap(function.__globals__, vars(builtins))
    values = [name and known.get(name) for name in needs_of(function.__code__).bases]
    return [each if isinstance(each, type) else None for each in values]


def used_by(function: FunctionType) -> list[Any]:
    """The values of the globals that a function reads, and of the variables that it closes over."""
    return [*(function.__globals__[name] for name in globals_of(function)), *closed_over(function).values()]


def closed_over(function: FunctionType) -> dict[int, Any]:
    """The values in a function's cells, by position."""
    contents = {}
    for number, cell in enumerate(function.__closure__ or ()):
        with suppress(ValueError):  # not assigned yet
            contents[number] = cell.cell_contents
    return contents


def imports_of(source: ModuleSource) -> Iterator[Import]:
    """Every import statement of a module, also those inside functions."""
    tree = parse(source.text)
    return imports_in(tree) if tree else iter(())


def imports_in(tree: ast.AST) -> Iterator[Import]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (Import(alias.name, 0, ()) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield Import(node.module or "", node.level, tuple(alias.name for alias in node.names))


@lru_cache(maxsize=256)
def plain_text(text: bytes) -> bytes:
    """Source without its comments, layout and line ends."""
    tree = parse(text)
    return ast.unparse(tree).encode(errors="backslashreplace") if tree else text


def text_of(code: CodeType) -> str | None:
    """A function's source, if its file still compiles to this very code.

    Unlike bytecode, source is the same under every version of Python.
    """
    if not os.path.isfile(code.co_filename):
        return None
    compiled, definitions = _definitions(Path(code.co_filename).read_bytes())
    nodes = definitions.get((code.co_name, code.co_firstlineno), [])
    return ast.unparse(nodes[0]) if len(nodes) == 1 and code in compiled else None


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


@lru_cache(maxsize=64)
def parse(text: bytes) -> ast.Module | None:
    with suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        return ast.parse(text)
    return None


@lru_cache(maxsize=64)
def _definitions(text: bytes) -> tuple[set[CodeType], dict[tuple[str, int], list[ast.AST]]]:
    """All the code that a file compiles to, and its functions by name and first line."""
    tree = parse(text)
    compiled: set[CodeType] = set()
    nodes: dict[tuple[str, int], list[ast.AST]] = {}
    if tree is not None:
        with suppress(SyntaxError), warnings.catch_warnings(action="ignore"):
            compiled.update(_nested(compile(text, "", "exec", dont_inherit=True)))
        for node in ast.walk(tree):
            if isinstance(node, ast.Lambda):
                nodes.setdefault(("<lambda>", node.lineno), []).append(node)
            elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                first = node.decorator_list[0] if node.decorator_list else node
                nodes.setdefault((node.name, first.lineno), []).append(node)
    return compiled, nodes
