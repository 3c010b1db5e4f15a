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
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

from landscape_service.core.aliases import UserFunction
from landscape_service.core.errors import JobError, as_job_error, suggest

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_REMOTE_CODE = ("transformers_modules.", "diffusers_modules.")
_NEVER_THE_USERS = ("landscape_service", "__main__", "__mp_main__")


@contextlib.contextmanager
def inside(folder: Path) -> Iterator[None]:
    """Works in `folder` and imports from it afresh, so that one process can run many jobs."""
    roots = _roots(folder)
    hidden = {name: sys.modules.pop(name) for name in {*_shadowed(roots), *modules_from(folder)}}
    previous_bytecode_flag = sys.dont_write_bytecode
    previous_folder = Path.cwd()
    previous_arguments = sys.argv
    sys.dont_write_bytecode = True
    sys.path[:0] = roots
    sys.argv = sys.argv[:1]  # A script may parse them as it is imported.
    importlib.invalidate_caches()
    try:
        os.chdir(folder)
        yield
    finally:
        # Ray replaces a submitted job's folder when another node on this host unpacks it.
        with contextlib.suppress(FileNotFoundError):
            os.chdir(previous_folder)
        for name in modules_from(folder):
            del sys.modules[name]
        sys.modules.update(hidden)
        for root in roots:
            sys.path.remove(root)
        sys.argv = previous_arguments
        sys.dont_write_bytecode = previous_bytecode_flag


def _roots(folder: Path) -> list[str]:
    """The folders from which a job imports: its own, and `src` if it has one."""
    src = folder / "src"
    return [str(folder), str(src)] if src.is_dir() else [str(folder)]


def _shadowed(roots: list[str]) -> list[str]:
    """The user's modules that are imported already, under names that `roots` offer too."""
    offered = {module.name for module in pkgutil.iter_modules(roots)}
    return [
        name
        for name, module in list(sys.modules.items())
        if name.partition(".")[0] in offered and _own_file(name, module)
    ]


def _own_file(name: str, module: object) -> Path | None:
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


def is_installed(name: str) -> bool:
    """Whether an imported module is a library's, and neither the user's own nor Python's."""
    module = sys.modules.get(name)
    is_library = name not in sys.stdlib_module_names and name not in _NEVER_THE_USERS
    return module is not None and is_library and not _own_file(name, module)


def modules_from(folder: Path) -> dict[str, Path]:
    """The modules that have been imported from `folder`, each with its file."""
    files = {name: _own_file(name, module) for name, module in list(sys.modules.items())}
    return {
        name: file for name, file in sorted(files.items()) if file and file.is_relative_to(folder)
    }


def sources_from(folder: Path) -> dict[str, Path]:
    """The modules imported from `folder`, and those that their functions would import from it."""
    files = modules_from(folder)
    unread = list(files)
    while unread:
        module = unread.pop()
        for name in _imports(module, files[module]):
            if name in files or name in sys.modules or name in _NEVER_THE_USERS:
                continue
            package, _, last_name = name.rpartition(".")
            parent = files.get(package) if "." in name else folder
            if parent is None:
                continue
            within = parent.parent if parent.name == "__init__.py" else parent
            spec = PathFinder.find_spec(last_name, [str(within)] if package else _roots(folder))
            if spec:
                files[name] = Path(spec.origin or next(iter(spec.submodule_search_locations or ())))
                unread.append(name)
    return {name: file for name, file in files.items() if file.suffix == ".py" or file.is_dir()}


def _imports(module: str, file: Path) -> Iterator[str]:
    """Every name in the file's import statements, each after the packages that hold it."""
    package = module if file.name == "__init__.py" else module.rpartition(".")[0]
    with contextlib.suppress(OSError, SyntaxError, ImportError):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                names = [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                relative = "." * node.level + (node.module or "")
                absolute = importlib.util.resolve_name(relative, package)
                names = [f"{absolute}.{alias.name}" for alias in node.names]
            else:
                continue
            for name in names:
                yield from itertools.accumulate(name.split("."), "{}.{}".format)


def require_module(call: str, key: str, folder: Path) -> None:
    """Raises unless the module of a "module:name" can be found, without importing it."""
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


def resolve(call: str, key: str) -> UserFunction:
    """Imports the function or class that "module:name" names. `key` is where the job says so."""
    module_name, _, path = call.partition(":")
    _require_unshadowed(module_name.partition(".")[0], key)
    with as_job_error(f"{key}: importing {module_name}"):
        try:
            target: object = importlib.import_module(module_name)
        except ModuleNotFoundError as error:
            if not f"{module_name}.".startswith(f"{error.name}."):
                raise  # What is missing is one of the module's own imports.
            raise _no_module(module_name, key, Path.cwd()) from error
        for name in path.split("."):
            if not hasattr(target, name):
                public = (entry for entry in dir(target) if not entry.startswith("_"))
                raise JobError(f"{key}: '{module_name}' has no '{path}'. {suggest(name, public)}")
            target = getattr(target, name)
    if not callable(target):
        raise JobError(f"{key}: {call} is a {type(target).__name__}. Name a function or a class.")
    function: UserFunction = target
    return function


def _require_unshadowed(top: str, key: str) -> None:
    """Raises if the job's folder has this top-level module, but another is imported in its name."""
    spec = PathFinder.find_spec(top, _roots(Path.cwd()))
    imported = sys.modules.get(top)
    if not (spec and spec.origin and imported) or top in _NEVER_THE_USERS:
        return
    if getattr(imported, "__file__", None) != spec.origin:
        raise JobError(
            f"{key}: {spec.origin} has the name of a module that Python or a library has imported "
            "already, which would be used in its place. Rename it."
        )


def _download_folders(classes: Iterable[type]) -> set[Path]:
    """The folders from which `torch.hub` or `trust_remote_code` has imported any of these classes.

    The first takes its folder off the import path again, and other nodes have neither.
    """
    folders, search_path = set(), set(map(os.path.abspath, sys.path))
    for name in {base.__module__ for each in set(classes) for base in each.__mro__}:
        if file := _own_file(name, sys.modules.get(name)):
            depth = name.count(".") + (1 if file.name == "__init__.py" else 0)
            folder = file.parents[min(depth, len(file.parents) - 1)]
            if str(folder) not in search_path or name.startswith(_REMOTE_CODE):
                folders.add(folder)
    return folders


@dataclass(frozen=True)
class CodeBundle(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """The sources that the driver imported, for workers that cannot see its files."""

    folder: Path
    sources: dict[str, tuple[Path, bytes]]
    search_path: list[str]
    after_import: list[Callable[[ModuleType], None]] = field(default_factory=list)

    @classmethod
    def of(cls, folder: Path | None, classes: Iterable[type] = ()) -> "CodeBundle":
        """Bundles the sources from `folder` or the working directory, and of fetched `classes`."""
        folder = folder or Path.cwd()
        sources = {}
        files: dict[str, Path] = {}
        for root in [*_download_folders(classes), folder]:
            files |= sources_from(root)
        for name, file in files.items():
            if file.is_dir():  # A namespace package travels as an empty ordinary one.
                sources[name] = file / "__init__.py", b""
            else:
                sources[name] = file, file.read_bytes()
        return cls(folder, sources, [os.path.abspath(entry) for entry in sys.path])

    def install(self) -> None:
        """Makes this process import from the bundle first, in place of any earlier bundle."""
        other_finders = [finder for finder in sys.meta_path if not isinstance(finder, CodeBundle)]
        sys.meta_path[:] = [self, *other_finders]
        sys.argv = sys.argv[:1]
        for name in self.sources.keys() & sys.modules.keys():  # Ray's, by chance of the same name.
            del sys.modules[name]
        sys.path += [entry for entry in self.search_path if entry not in sys.path]
        sys.dont_write_bytecode = True
        with contextlib.suppress(OSError):
            os.chdir(self.folder)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self.sources:
            return None
        file, _ = self.sources[name]
        inner = [str(file.parent)] if file.name == "__init__.py" else None
        return importlib.util.spec_from_file_location(
            name, file, loader=self, submodule_search_locations=inner
        )

    def exec_module(self, module: ModuleType) -> None:
        file, source = self.sources[module.__name__]
        exec(compile(source, file, "exec"), vars(module))
        for hook in self.after_import:
            hook(module)
