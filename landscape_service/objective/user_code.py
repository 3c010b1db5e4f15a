"""The Python files in a job's folder: importing them, fingerprinting them, and shipping them."""

import ast
import contextlib
import importlib
import importlib.abc
import importlib.util
import os
import pkgutil
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from landscape_service.core.errors import JobError, blame, suggest
from landscape_service.objective.digests import digest

_NEVER_THE_USERS = ("landscape_service", "__main__", "__mp_main__")


@contextlib.contextmanager
def inside(folder: Path) -> Iterator[None]:
    """Work in `folder` and import from it afresh, so that one process can run many jobs."""
    offered = {module.name for module in pkgutil.iter_modules([str(folder)])}
    shadowed = [
        n
        for n, m in list(sys.modules.items())
        if n.partition(".")[0] in offered and _own_file(n, m)
    ]
    hidden = {name: sys.modules.pop(name) for name in {*shadowed, *modules_from(folder)}}
    wrote_bytecode, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    previous = Path.cwd()
    sys.path.insert(0, str(folder))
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
        sys.path.remove(str(folder))
        sys.dont_write_bytecode = wrote_bytecode


def _own_file(name: str, module: Any) -> Path | None:
    """The source file or namespace folder of a module that is not part of an installation."""
    attributes = vars(module) if isinstance(module, ModuleType) else {}
    place = attributes.get("__file__")
    if place is None and getattr(attributes.get("__spec__"), "origin", "") is None:
        with contextlib.suppress(KeyError):  # Its parent is gone.
            place = next(iter(attributes.get("__path__", ())), None)
    if not isinstance(place, str) or name.partition(".")[0] in _NEVER_THE_USERS:
        return None
    installed = "-packages/" in place or place.startswith(sysconfig.get_path("stdlib"))
    return None if installed or not os.path.isabs(place) else Path(place)


def modules_from(folder: Path) -> dict[str, Path]:
    files = {name: _own_file(name, module) for name, module in list(sys.modules.items())}
    return {n: file for n, file in sorted(files.items()) if file and file.is_relative_to(folder)}


def code_fingerprints(folder: Path) -> dict[str, str]:
    """Of each imported file's syntax tree, which comments and layout do not change."""
    return {
        f"code ({file.relative_to(folder)})": digest(ast.unparse(ast.parse(file.read_bytes())))
        for file in modules_from(folder).values()
        if file.suffix == ".py"
    }


def resolve(call: str, key: str) -> Any:
    """The object that "module:name" names. `key` is where the job says so."""
    module_name, _, path = call.partition(":")
    with blame(f"{key}: importing {module_name}"):
        try:
            found = importlib.import_module(module_name)
        except ModuleNotFoundError as error:
            if not f"{module_name}.".startswith(f"{error.name}."):
                raise
            raise JobError(
                f"{key}: there is no module '{module_name}'. Put "
                f"{module_name.replace('.', '/')}.py "
                f"in the job's folder ({Path.cwd()}), or install its package."
            ) from error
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

    @classmethod
    def of(cls, folder: Path | None) -> "CodeBundle":
        folder = folder or Path.cwd()
        sources = {
            name: (file / "__init__.py", b"") if file.is_dir() else (file, file.read_bytes())
            for name, file in modules_from(folder).items()
            if file.suffix == ".py" or file.is_dir()
        }
        return cls(folder, sources, [os.path.abspath(entry) for entry in sys.path])

    def install(self) -> None:
        sys.meta_path.insert(0, self)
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
