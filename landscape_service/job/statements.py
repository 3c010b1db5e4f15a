"""A source file as top-level statements: what each binds, and whether running it has any effect."""

import ast
import importlib.util
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

# These only wrap what they decorate. Any other decorator might register it somewhere.
_PLAIN_DECORATORS = {
    *("staticmethod", "classmethod", "property", "cached_property", "setter", "abstractmethod"),
    *("cache", "lru_cache", "contextmanager", "dataclass", "no_grad", "inference_mode"),
}
_FUNCTIONS = ast.FunctionDef | ast.AsyncFunctionDef
_INNER_SCOPES = _FUNCTIONS | ast.ClassDef | ast.comprehension
_MUTATORS = {"update", "append", "extend", "insert", "add", "setdefault", "pop", "remove", "clear"}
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

    @cached_property
    def nodes(self) -> list[ast.AST]:
        """All that is in it, but for the names of its functions' own variables."""
        nodes = list(ast.walk(self.node))
        functions = (node for node in nodes if isinstance(node, _FUNCTIONS))
        local = {name for function in functions for name in _local_names(function)}
        return [node for node in nodes if node not in local]

    @cached_property
    def written_names(self) -> set[str]:
        """The outer names whose values it may change, such as `FLOOR` in `config.FLOOR = 1`."""
        written, outer = set[str](), set(self.nodes)
        for node in self.nodes:
            if isinstance(node, ast.Global):
                written.update(node.names)
            target = _changed_object(node)
            parts = list(ast.walk(target)) if target else []
            if any(isinstance(part, ast.Name) and part in outer for part in parts):
                written.update(part.id for part in parts if isinstance(part, ast.Name))
                written.update(part.attr for part in parts if isinstance(part, ast.Attribute))
        return written


def _changed_object(node: ast.AST) -> ast.AST | None:
    """The expression for what an assignment or a call changes in place, if this is one."""
    match node:
        case (
            ast.Attribute(ctx=ast.Store() | ast.Del()) | ast.Subscript(ctx=ast.Store() | ast.Del())
        ):
            return node
        case ast.Call(func=ast.Attribute(value=owner, attr=method)) if method in _MUTATORS:
            return owner
        case ast.Call(func=ast.Name(id="setattr"), args=[owner, *_]):
            return owner
    return None


def _local_names(function: ast.FunctionDef | ast.AsyncFunctionDef) -> Iterator[ast.Name]:
    """Each use of one of a function's parameters, or of a variable that it assigns."""
    inside = [node for statement in function.body for node in ast.walk(statement)]
    arguments = ast.iter_child_nodes(function.args)
    names = {node.arg for node in arguments if isinstance(node, ast.arg)}
    scopes = (node for node in inside if isinstance(node, _INNER_SCOPES))
    inner = {node for scope in scopes for node in ast.walk(scope)}
    for node in inside:
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node not in inner:
            names.add(node.id)
    names -= {name for node in inside if isinstance(node, ast.Global) for name in node.names}
    names -= {name_bound_by(node) for node in inside if isinstance(node, ast.alias)}
    return (node for node in inside if isinstance(node, ast.Name) and node.id in names)


def statements_of(module: str, file: Path) -> list[Statement]:
    """The statements that run when a file is imported, with no docstring or relative import."""
    package = module if file.name == "__init__.py" else module.rpartition(".")[0]
    return _parsed(module, package, file.read_bytes() if file.is_file() else b"")


@lru_cache(maxsize=1024)  # Every member of a matrix asks for the same.
def _parsed(module: str, package: str, source: bytes) -> list[Statement]:
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.level:
            relative = "." * node.level + (node.module or "")
            node.module, node.level = importlib.util.resolve_name(relative, package), 0
        if isinstance(node, _FUNCTIONS | ast.ClassDef) and ast.get_docstring(node) is not None:
            node.body = node.body[1:] or [ast.Pass()]
    nodes = [part for node in tree.body if not _is_main_guard(node) for part in _apart(node)]
    return [Statement(module, node, _bound_names(node), _has_effect(node)) for node in nodes]


def _is_main_guard(node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and not node.orelse and ast.unparse(node.test) in _MAIN_GUARDS


def _apart(node: ast.stmt) -> list[ast.stmt]:
    """An import as a statement for each name, and a function after those defaults that run code."""
    if isinstance(node, _FUNCTIONS):
        defaults = filter(None, [*node.args.defaults, *node.args.kw_defaults])
        return [*(ast.Expr(each) for each in defaults if _may_run_code(each)), node]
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
            return _is_registered(node)
        case ast.ClassDef():
            if node.keywords or _is_registered(node) or any(map(_may_run_code, node.bases)):
                return True
            return any(_has_effect(part) for each in node.body for part in _apart(each))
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


def _may_run_code(node: ast.AST) -> bool:
    effects = (part for part in _evaluated(node) if isinstance(part, _EFFECTS))
    return any(not _is_dataclass_field(part) for part in effects)


def _is_dataclass_field(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and ast.unparse(node.func) in ("field", "dataclasses.field")


def _evaluated(node: ast.AST) -> Iterator[ast.AST]:
    """A node and all inside it, but for the bodies of lambdas, which run only when called."""
    yield node
    for child in [node.args] if isinstance(node, ast.Lambda) else ast.iter_child_nodes(node):
        yield from _evaluated(child)
