"""Which statements of a job's own modules its calls can reach.

It follows names, and errs towards too much: where code may be looked up by a name that is only
known at run time, all of it counts as reached.
"""

import ast
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from landscape_service.job.statements import Statement, name_bound_by, statements_of
from landscape_service.objective.digests import digest

_LOOKUP_BUILTINS = {"globals", "eval", "exec", "__import__", "__doc__"}
_LOOKUP_ATTRIBUTES = {"__subclasses__", "__globals__", "f_globals"}
_LOOKUP_LIBRARIES = {"importlib", "inspect", "pkgutil", "runpy", "pydoc", "hydra"}
_UNPICKLERS = {"pickle", "cloudpickle", "dill", "joblib"}
_DOTTED_NAME = re.compile(r"([\w.]+)[:.](\w+)")

Definition = tuple[str, str]
"""A module, and a name at its top level."""


class SourceTree:
    """The modules of a job's folder."""

    def __init__(self, files: Mapping[str, Path]) -> None:
        """Raises SyntaxError, ImportError or OSError if a file cannot be read as Python."""
        self.statements = {module: statements_of(module, file) for module, file in files.items()}
        nodes = {
            module: [node for each in statements for node in each.nodes]
            for module, statements in self.statements.items()
        }
        self.registers_classes = any(
            (isinstance(node, ast.FunctionDef) and node.name == "__init_subclass__")
            or (isinstance(node, ast.keyword) and node.arg == "metaclass")
            for node in itertools.chain(*nodes.values())
        )
        imports = {module: list(_imports_in(each)) for module, each in nodes.items()}
        self.module_names = {
            name for found in imports.values() for target, name in found if target in files
        }
        """The names by which any of these modules is imported anywhere."""
        self.aliases = {module: self._aliases(found) for module, found in imports.items()}
        """For each module, its names that may stand for one of these modules."""

    def _aliases(self, imports: list[tuple[str, str]]) -> set[str]:
        own = [(target, name) for target, name in imports if self.holds(target)]
        if any(name == "*" for _, name in own):
            return self.module_names
        return {name for target, name in own if self._may_be_module(target)}

    def _may_be_module(self, target: str) -> bool:
        return target in self.statements or target.rpartition(".")[2] in self.module_names

    def holds(self, dotted: str) -> bool:
        """Whether a dotted name begins with one of these modules."""
        return dotted.partition(".")[0] in self.statements


class Reach:
    """The statements that some definitions need, with all that importing their modules runs."""

    def __init__(self, tree: SourceTree, may_unpickle_code: bool = True) -> None:
        self._tree = tree
        self._libraries = _LOOKUP_LIBRARIES | (_UNPICKLERS if may_unpickle_code else set())
        self.modules: set[str] = set()
        self._names: set[Definition] = set()
        self._attributes: set[str] = set()  # Those that are read from a module, whichever it is.
        self._reached: set[Statement] = set()
        self._is_unbounded = False

    def add(self, definitions: Iterable[Definition], texts: Iterable[str] = ()) -> None:
        """Reaches these definitions, and any that the `texts` name."""
        for module, name in definitions:
            self._need(module, name)
        for text in texts:
            self._need_named_in(text)
        self._follow()

    def add_modules(self, modules: Iterable[str]) -> None:
        """Reaches every statement of these modules."""
        statements = (each for module in modules for each in self._tree.statements[module])
        self.add((each.module, name) for each in statements for name in (*each.binds, ""))

    def add_writers(self, others: Iterable["Reach"]) -> None:
        """Reaches what other calls run, wherever that changes something that is reached here."""
        candidates = {statement for other in others for statement in other._reached}
        while True:
            own = (
                each
                for each in self._reached
                if not isinstance(each.node, ast.Import | ast.ImportFrom)
            )
            names = {name for statement in own for name in statement.binds}
            writers = [each for each in candidates - self._reached if each.written_names & names]
            if not writers:
                return
            self._reached.update(writers)
            for statement in writers:
                self._import(statement.module)
                self._take_names_of(statement)
            self._follow()

    def digest(self) -> str:
        """A digest of the reached statements, which comments and layout do not change."""
        sources = [
            [module, ast.unparse(statement.node)]
            for module in sorted(self.modules)
            for statement in self._tree.statements[module]
            if statement in self._reached
        ]
        return digest(sources)

    def _follow(self) -> None:
        """Takes in statements until none that is left is needed."""
        while needed := [
            statement
            for module in self.modules
            for statement in self._tree.statements[module]
            if statement not in self._reached and self._is_needed(statement)
        ]:
            self._reached.update(needed)
            for statement in needed:
                self._take_names_of(statement)
            if self._is_unbounded:
                self.modules.update(self._tree.statements)

    def _is_needed(self, statement: Statement) -> bool:
        if self._is_unbounded or statement.has_effect:
            return True
        if isinstance(statement.node, ast.ClassDef) and self._tree.registers_classes:
            return True
        return any(
            (statement.module, name) in self._names
            or name in self._attributes
            or name in ("__getattr__", "__all__")
            for name in statement.binds
        )

    def _need(self, module: str, name: str) -> None:
        """Notes that a module's name is used, wherever a `*` may have brought it from."""
        self._import(module)
        if module not in self._tree.statements or (module, name) in self._names:
            return
        self._names.add((module, name))
        for statement in self._tree.statements[module]:
            if "*" in statement.binds and isinstance(statement.node, ast.ImportFrom):
                self._need(statement.node.module or "", name)

    def _import(self, dotted: str) -> None:
        """Notes that a module runs, with its packages and with all that it imports at its top."""
        for module in itertools.accumulate(dotted.split("."), "{}.{}".format):
            if module in self._tree.statements and module not in self.modules:
                self.modules.add(module)
                for target, _ in _imports_in(each.node for each in self._tree.statements[module]):
                    self._import(target)

    def _need_named_in(self, text: str) -> None:
        """Notes a definition that a text names, as in "nets:Block", for a library to look up."""
        if match := _DOTTED_NAME.fullmatch(text):
            self._need(match[1], match[2])

    def _take_names_of(self, statement: Statement) -> None:
        """Notes all that a reached statement refers to."""
        nodes = statement.nodes
        for target, _ in _imports_in(nodes):
            self._import(target)
            package, _, name = target.rpartition(".")
            self._need(package, name)
            if name == "*" and statement.binds != {"*"}:  # Such as inside a `try`.
                self._is_unbounded |= self._tree.holds(target)
            if target.partition(".")[0] in self._libraries or target == "sys.modules":
                self._is_unbounded = True
        bases = {node.value for node in nodes if isinstance(node, ast.Attribute)}
        for node in nodes:
            if isinstance(node, ast.Name):
                self._need(statement.module, node.id)
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                self._need_named_in(node.value)
            if isinstance(node, ast.Attribute) and self._is_from_module(statement, node):
                self._attributes.add(node.attr)
            if self._libraries >= _UNPICKLERS and _loads_any_pickle(node):
                self._is_unbounded = True
            is_passed_on = node not in bases and self._is_module(statement, node)
            if is_passed_on or _looks_names_up(node):
                self._is_unbounded = True

    def _is_from_module(self, statement: Statement, node: ast.expr) -> bool:
        """Whether a dotted name begins with one of the job's modules."""
        while isinstance(node, ast.Attribute):
            node = node.value
        is_alias = isinstance(node, ast.Name) and node.id in self._tree.aliases[statement.module]
        return is_alias and node in statement.nodes

    def _is_module(self, statement: Statement, node: ast.AST) -> bool:
        """Whether an expression may be one of the job's modules itself."""
        if isinstance(node, ast.Attribute):
            names = {module.rpartition(".")[2] for module in self._tree.statements}
            is_modules_name = node.attr in names | self._tree.module_names
            return is_modules_name and self._is_from_module(statement, node)
        return isinstance(node, ast.Name) and self._is_from_module(statement, node)


def _imports_in(nodes: Iterable[ast.AST]) -> Iterator[tuple[str, str]]:
    """The dotted name of all that these nodes import, each with the name that it is given."""
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from ((alias.name, name_bound_by(alias)) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (
                (f"{node.module}.{alias.name}", name_bound_by(alias)) for alias in node.names
            )


def _loads_any_pickle(node: ast.AST) -> bool:
    """Whether this argument lets `torch.load` look up any class that a file names."""
    is_argument = isinstance(node, ast.keyword) and node.arg == "weights_only"
    return is_argument and ast.unparse(node) != "weights_only=True"


def _looks_names_up(node: ast.AST) -> bool:
    """Whether an expression may find a module's definitions without naming them."""
    match node:
        case ast.Name(id=name):
            return name in _LOOKUP_BUILTINS
        case ast.Call(func=ast.Name(id="vars" | "locals"), args=[]):
            return True
        case ast.Attribute(value=ast.Name(id="sys"), attr="modules"):
            return True
        case ast.Attribute(attr=name):
            return name in _LOOKUP_ATTRIBUTES
    return False
