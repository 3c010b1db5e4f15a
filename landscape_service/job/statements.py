"""A source file as top-level statements: what each binds, and whether running it has any effect."""

import ast
import importlib.util
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

# These only wrap what they decorate. Any other decorator might register it somewhere.
_PLAIN_DECORATORS = {
    *("staticmethod", "classmethod", "property", "cached_property", "setter", "abstractmethod"),
    *("cache", "lru_cache", "contextmanager", "dataclass", "no_grad", "inference_mode"),
}
_EFFECTS = ast.Call, ast.NamedExpr, ast.Starred, ast.comprehension
_MAIN_GUARDS = "__name__ == '__main__'", "'__main__' == __name__"


@dataclass(frozen=True, eq=False)
class Statement:
    """One top-level statement. An import of several names is one statement for each."""

    module: str
    node: ast.stmt
    binds: frozenset[str]
    has_effect: bool
    """Whether it may do more than bind its names, and so matters even if nothing uses them."""


def statements_of(module: str, file: Path) -> list[Statement]:
    """The statements that run when a file is imported, with imports made absolute."""
    tree = ast.parse(file.read_bytes() if file.is_file() else "")
    package = module if file.name == "__init__.py" else module.rpartition(".")[0]
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.level:
            relative = "." * node.level + (node.module or "")
            node.module, node.level = importlib.util.resolve_name(relative, package), 0
    nodes = [part for node in tree.body if not _is_main_guard(node) for part in _apart(node)]
    return [Statement(module, node, _bound_names(node), _has_effect(node)) for node in nodes]


def _is_main_guard(node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and not node.orelse and ast.unparse(node.test) in _MAIN_GUARDS


def _apart(node: ast.stmt) -> list[ast.stmt]:
    """An import as one statement for each name, and any other statement as it is."""
    if isinstance(node, ast.Import):
        return [ast.Import([alias]) for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        return [ast.ImportFrom(node.module, [alias], 0) for alias in node.names]
    return [node]


def name_bound_by(alias: ast.alias) -> str:
    """The name that one part of an import statement binds."""
    return alias.asname or alias.name.partition(".")[0]


def _bound_names(node: ast.stmt) -> frozenset[str]:
    match node:
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            return frozenset([node.name])
        case ast.Import() | ast.ImportFrom():
            return frozenset(map(name_bound_by, node.names))
    names = (part for part in ast.walk(node) if isinstance(part, ast.Name))
    return frozenset(name.id for name in names if isinstance(name.ctx, ast.Store))


def _has_effect(node: ast.stmt) -> bool:
    """Whether running a statement may do anything but bind names that others must ask for."""
    match node:
        case ast.FunctionDef() | ast.AsyncFunctionDef():
            return _is_registered(node) or any(map(_may_run_code, [node.args, node.returns]))
        case ast.ClassDef():
            if node.keywords or _is_registered(node) or any(map(_may_run_code, node.bases)):
                return True
            return any(map(_has_effect, node.body))
        case ast.Assign() | ast.AnnAssign():
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            return _may_run_code(node) or not all(isinstance(each, ast.Name) for each in targets)
        case ast.ImportFrom():
            return node.module == "__future__" or node.names[0].name == "*"
        case ast.Import() | ast.Pass() | ast.Expr(value=ast.Constant()):
            return False
    return True


def _is_registered(node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) -> bool:
    """Whether a definition has a decorator that is not known to be a plain wrapper."""
    names = (ast.unparse(each).partition("(")[0].rpartition(".")[2] for each in node.decorator_list)
    return not _PLAIN_DECORATORS.issuperset(names)


def _may_run_code(node: ast.AST | None) -> bool:
    return node is not None and any(isinstance(part, _EFFECTS) for part in _evaluated(node))


def _evaluated(node: ast.AST) -> Iterator[ast.AST]:
    """A node and all inside it, but for the bodies of lambdas, which run only when called."""
    yield node
    for child in [node.args] if isinstance(node, ast.Lambda) else ast.iter_child_nodes(node):
        yield from _evaluated(child)
