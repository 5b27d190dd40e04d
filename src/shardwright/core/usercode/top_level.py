"""What running a module does, beside defining names.

The functions and values that a step uses are fingerprinted by value. Its modules' other definitions cannot
reach its results, so editing them runs nothing again. Any other statement might, such as one that changes
a library's settings. Those count by their text, with every definition that they name.
"""

import ast
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from shardwright.core.usercode import code
from shardwright.core.usercode.modules import ModuleSource

# Calls and decorators that only make a value.
_HARMLESS = {
    *("dict", "frozenset", "list", "range", "set", "tuple", "split", "join", "compile", "Path", "getLogger"),
    *("cache", "lru_cache", "partial", "wraps", "contextmanager", "dataclass", "field", "namedtuple"),
    *("classmethod", "staticmethod", "property", "cached_property", "no_grad", "inference_mode"),
}
_REACH_ANY_NAME = {"eval", "exec", "getattr", "globals", "locals", "vars"}
_IN_EVERY_WORKER = {"numpy", "pyarrow", "shardwright"}


class TopLevel(NamedTuple):
    texts: dict[str, str]
    """The statements that count, for each module that has any."""
    libraries: set[str]
    """The modules that those import, other than the user's."""


class _Statement(NamedTuple):
    module: str
    node: ast.stmt
    defines: set[str] | None
    """None if it may do more than define names."""


def top_level(sources: Mapping[str, ModuleSource], roots: Iterable[str], whole: set[str], wanted: set[str]) -> TopLevel:
    """Of the `roots` and all that they import. In the modules named in `whole`, every statement counts.

    So do the definitions of the `wanted` names.
    """
    statements: dict[str, list[_Statement]] = {}
    counting: set[int] = set()
    named = set(wanted)
    libraries: set[str] = set()
    waiting = [parent for name in roots for parent in code.Import(name, 0, ()).modules(None)]

    def follow(module: str, node: ast.AST, counts: bool) -> None:
        package = module if sources[module].folders else module.rpartition(".")[0]
        for names in (each.modules(package) for each in code.imports_in(node)):
            waiting.extend(names)
            if counts:
                libraries.update(
                    name for name in names if name not in sources and (name == names[0] or name in sys.modules)
                )

    while True:
        while waiting:
            if (name := waiting.pop()) in sources and name not in statements:
                statements[name] = list(_statements(name, sources))
                for each in statements[name]:
                    if isinstance(each.node, ast.Import | ast.ImportFrom):
                        follow(name, each.node, counts=False)
        fresh = [
            each
            for own in statements.values()
            for each in own
            if id(each) not in counting
            and (each.defines is None or each.module in whole or each.defines & named or "*" in named)
        ]
        if not fresh:
            break
        for each in fresh:
            counting.add(id(each))
            named.update(_names_in(each.node))
            follow(each.module, each.node, counts=True)
    texts = {name: [ast.unparse(each.node) for each in own if id(each) in counting] for name, own in statements.items()}
    return TopLevel({name: "\n".join(lines) for name, lines in sorted(texts.items()) if lines}, libraries)


def _statements(module: str, sources: Mapping[str, ModuleSource]) -> Iterator[_Statement]:
    text = sources[module].text
    if (tree := code.parse(text)) is None:
        yield _Statement(module, ast.Expr(ast.Constant(text)), None)
        return
    for node in tree.body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from (_import(module, node, alias, sources) for alias in node.names)
        elif not _is_for_scripts(node):
            yield _Statement(module, node, _defined_by(node))


def _import(
    module: str, node: ast.Import | ast.ImportFrom, alias: ast.alias, sources: Mapping[str, ModuleSource]
) -> _Statement:
    """One name of an import. Importing a library may be all that it takes to change another, as plug-ins do."""
    alone: ast.stmt
    if isinstance(node, ast.Import):
        alone, top, relative = ast.Import([alias]), alias.name.partition(".")[0], False
    else:
        alone, top, relative = (
            ast.ImportFrom(node.module, [alias], node.level),
            (node.module or "").partition(".")[0],
            node.level > 0,
        )
    quiet = relative or top in sources or top in sys.stdlib_module_names or top in _IN_EVERY_WORKER
    name = alias.asname or alias.name.partition(".")[0]
    return _Statement(module, alone, {name} if quiet and name != "*" else None)


def _is_for_scripts(node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and not node.orelse and ast.unparse(node.test) == "__name__ == '__main__'"


def _defined_by(node: ast.stmt) -> set[str] | None:
    match node:
        case ast.Pass() | ast.Expr(ast.Constant()):
            return set()
        case ast.FunctionDef() | ast.AsyncFunctionDef():
            return {node.name} if _only_makes_values([node.args], node.decorator_list) else None
        case ast.ClassDef(bases=[], keywords=[]):  # a base class may keep a list of its subclasses
            plain = all(_defined_by(each) is not None for each in node.body)
            return {node.name} if plain and _only_makes_values([], node.decorator_list) else None
        case ast.Assign() | ast.AnnAssign():
            targets = [each for target in getattr(node, "targets", None) or [node.target] for each in ast.walk(target)]  # type: ignore[union-attr]
            if not any(isinstance(each, ast.Attribute | ast.Subscript) for each in targets) and _only_makes_values(
                [node], []
            ):
                return {each.id for each in targets if isinstance(each, ast.Name)}
    return None


def _only_makes_values(nodes: list[ast.AST], decorators: list[ast.expr]) -> bool:
    inside = [each for node in (*nodes, *decorators) for each in ast.walk(node)]
    called = [each.func for each in inside if isinstance(each, ast.Call)]
    called += [each for each in decorators if not isinstance(each, ast.Call)]
    return all(getattr(each, "id", getattr(each, "attr", None)) in _HARMLESS for each in called)


def _names_in(node: ast.AST) -> Iterator[str]:
    """Every word that may name a definition in any module, and `*` if it may reach one without naming it."""
    for each in ast.walk(node):
        if isinstance(each, ast.Name):
            yield "*" if each.id in _REACH_ANY_NAME else each.id
        elif isinstance(each, ast.Attribute):
            yield each.attr
        elif isinstance(each, ast.alias) and each.name != "*":
            yield each.name
