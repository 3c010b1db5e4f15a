"""The Python files in a job's folder: importing them, and sending them to the workers."""

import ast
import contextlib
import importlib
import importlib.abc
import importlib.util
import itertools
import os
import pkgutil
import sys
import sysconfig
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from landscape_service.core.errors import JobError, as_job_error, suggest

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_NEVER_THE_USERS = ("landscape_service", "__main__", "__mp_main__")


@contextlib.contextmanager
def inside(folder: Path) -> Iterator[None]:
    """Work in `folder` and import from it afresh, so that one process can run many jobs."""
    roots = _roots(folder)
    offered = {module.name for module in pkgutil.iter_modules(roots)}
    shadowed = [
        n
        for n, m in list(sys.modules.items())
        if n.partition(".")[0] in offered and _own_file(n, m)
    ]
    hidden = {name: sys.modules.pop(name) for name in {*shadowed, *modules_from(folder)}}
    wrote_bytecode, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    previous = Path.cwd()
    sys.path[:0] = roots
    arguments, sys.argv = sys.argv, sys.argv[:1]  # A script may parse them as it is imported.
    importlib.invalidate_caches()
    try:
        os.chdir(folder)
        yield
    finally:
        # Ray replaces a submitted job's folder when another node on this host unpacks it.
        with contextlib.suppress(FileNotFoundError):
            os.chdir(previous)
        for name in modules_from(folder):
            del sys.modules[name]
        sys.modules.update(hidden)
        for root in roots:
            sys.path.remove(root)
        sys.argv = arguments
        sys.dont_write_bytecode = wrote_bytecode


def _roots(folder: Path) -> list[str]:
    return [str(folder), *(str(folder / "src") for _ in range((folder / "src").is_dir()))]


def _own_file(name: str, module: Any) -> Path | None:
    """The source file or namespace folder of a module that is not part of an installation."""
    attributes = vars(module) if isinstance(module, ModuleType) else {}
    place = attributes.get("__file__")
    if place is None and getattr(attributes.get("__spec__"), "origin", "") is None:
        with contextlib.suppress(KeyError):  # Its parent is gone.
            place = next(iter(attributes.get("__path__", ())), None)
    if not isinstance(place, str) or name.partition(".")[0] in _NEVER_THE_USERS:
        return None
    installed = "-packages/" in place or place.startswith(_STANDARD_LIBRARY)
    return None if installed or not os.path.isabs(place) else Path(place)


def modules_from(folder: Path) -> dict[str, Path]:
    files = {name: _own_file(name, module) for name, module in list(sys.modules.items())}
    return {n: file for n, file in sorted(files.items()) if file and file.is_relative_to(folder)}


def sources_from(folder: Path) -> dict[str, Path]:
    """The modules imported from `folder`, and those that their functions would import from it."""
    found = modules_from(folder)
    unread = list(found)
    while unread:
        for name in _imports(module := unread.pop(), found[module]):
            parent = found.get(name.rpartition(".")[0]) if "." in name else folder
            if parent and name not in found and name not in sys.modules:
                within = parent.parent if parent.name == "__init__.py" else parent
                spec = PathFinder.find_spec(name.rpartition(".")[2], [str(within)])
                if spec and name not in _NEVER_THE_USERS:
                    found[name] = Path(spec.origin or within / spec.name)
                    unread.append(name)
    return {name: file for name, file in found.items() if file.suffix == ".py" or file.is_dir()}


def _imports(module: str, file: Path) -> Iterator[str]:
    """Every name in the file's import statements, each after the packages that hold it."""
    package = module if file.name == "__init__.py" else module.rpartition(".")[0]
    with contextlib.suppress(OSError, SyntaxError, ImportError):
        for node in ast.walk(ast.parse(file.read_bytes())):
            for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
                name = alias.name
                if isinstance(node, ast.ImportFrom):
                    start = "." * node.level + (node.module or "")
                    name = f"{importlib.util.resolve_name(start, package)}.{name}"
                yield from itertools.accumulate(name.split("."), "{}.{}".format)


def require_module(call: str, key: str, folder: Path) -> None:
    """Without importing it."""
    module = call.partition(":")[0]
    top = module.partition(".")[0]
    if not (
        top in sys.modules
        or PathFinder.find_spec(top, _roots(folder))
        or importlib.util.find_spec(top)
    ):
        raise _no_module(module, key, folder)


def _no_module(module: str, key: str, folder: Path) -> JobError:
    return JobError(
        f"{key}: there is no module '{module}'. Put {module.replace('.', '/')}.py in the job's "
        f"folder ({folder}), or install its package."
    )


def resolve(call: str, key: str) -> Any:
    """The object that "module:name" names. `key` is where the job says so."""
    module_name, _, path = call.partition(":")
    top = module_name.partition(".")[0]
    own = PathFinder.find_spec(top, _roots(Path.cwd()))
    taken = sys.modules.get(top)
    if (
        own
        and own.origin
        and taken
        and getattr(taken, "__file__", None) != own.origin
        and top not in _NEVER_THE_USERS
    ):
        raise JobError(
            f"{key}: {own.origin} has the name of a module that Python or a library has imported "
            "already, which would be used in its place. Rename it."
        )
    with as_job_error(f"{key}: importing {module_name}"):
        try:
            found = importlib.import_module(module_name)
        except ModuleNotFoundError as error:
            if not f"{module_name}.".startswith(f"{error.name}."):
                raise
            raise _no_module(module_name, key, Path.cwd()) from error
        for name in path.split("."):
            if not hasattr(found, name):
                public = (entry for entry in dir(found) if not entry.startswith("_"))
                raise JobError(f"{key}: '{module_name}' has no '{path}'. {suggest(name, public)}")
            found = getattr(found, name)
    if not callable(found):
        raise JobError(f"{key}: {call} is a {type(found).__name__}. Name a function or a class.")
    return found


@dataclass(frozen=True)
class CodeBundle(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """The sources that the driver imported, for workers that cannot see its files."""

    folder: Path
    sources: dict[str, tuple[Path, bytes]]
    search_path: list[str]
    after_import: list[Callable[[ModuleType], None]] = field(default_factory=list)

    @classmethod
    def of(cls, folder: Path | None) -> "CodeBundle":
        folder = folder or Path.cwd()
        sources = {
            name: (file / "__init__.py", b"") if file.is_dir() else (file, file.read_bytes())
            for name, file in sources_from(folder).items()
        }
        return cls(folder, sources, [os.path.abspath(entry) for entry in sys.path])

    def install(self) -> None:
        sys.meta_path[:] = [self, *(f for f in sys.meta_path if not isinstance(f, CodeBundle))]
        sys.argv = sys.argv[:1]
        for name in self.sources.keys() & sys.modules.keys():  # Ray's, by chance of the same name.
            del sys.modules[name]
        sys.path += [entry for entry in self.search_path if entry not in sys.path]
        sys.dont_write_bytecode = True
        with contextlib.suppress(OSError):
            os.chdir(self.folder)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self.sources:
            return None
        file = self.sources[name][0]
        inner = [str(file.parent)] if file.name == "__init__.py" else None
        return importlib.util.spec_from_file_location(
            name, file, loader=self, submodule_search_locations=inner
        )

    def exec_module(self, module: ModuleType) -> None:
        file, source = self.sources[module.__name__]
        exec(compile(source, file, "exec"), vars(module))
        for hook in self.after_import:
            hook(module)
