"""Digests of a job's own code: of each file, and of what each of its calls can reach."""

import ast
import functools
import inspect
from collections.abc import Iterable, Iterator
from pathlib import Path

from landscape_service.job.data import Data, types_in
from landscape_service.job.fetching import texts_in
from landscape_service.job.file import Kind
from landscape_service.job.loading import LoadedJob
from landscape_service.job.reach import Definition, Reach, SourceTree
from landscape_service.objective.digests import digest
from landscape_service.objective.user_code import modules_from, sources_from


def file_digest(file: Path) -> str:
    """A digest of a source file's syntax tree, which comments and layout do not change."""
    try:
        return _source_digest(file.read_bytes())
    except (OSError, SyntaxError):
        return ""


@functools.lru_cache(maxsize=1024)
def _source_digest(source: bytes) -> str:
    return digest(ast.unparse(ast.parse(source)))


def reach_digests(loaded: LoadedJob[Kind], data: Data) -> dict[str, str]:
    """For each call's key, a digest of the code that it can reach. Empty if that is not known."""
    folder = loaded.file.folder
    try:
        tree = SourceTree(sources_from(folder))
    except (OSError, SyntaxError, ImportError):
        return {}
    reaches = {}
    for key, table in loaded.job.calls.items():
        module, _, path = table.call.partition(":")
        # What data is unpickled into shows in the batches, whose types count for the model.
        reaches[key] = Reach(tree, may_unpickle_code=not key.startswith("data."))
        reaches[key].add([(module, path.partition(".")[0])], texts_in(table.args))
    reaches["model"].add(_definitions_of(_objects_in_use(loaded, data)))
    named = set().union(*(reach.modules for reach in reaches.values()))
    # Something else has imported these, so nothing tells what it uses of them.
    reaches["model"].add_modules(modules_from(folder).keys() & tree.statements.keys() - named)
    for reach in reaches.values():  # Such as a data function that sets what the loss reads.
        reach.add_writers(reaches.values())
    return {key: reach.digest() for key, reach in reaches.items()}


def _objects_in_use(loaded: LoadedJob[Kind], data: Data) -> Iterator[object]:
    """The model's parts and the batches' types, which a pickle or a library may have looked up."""
    for module in loaded.model.modules():
        yield module
        for value in vars(module).values():
            yield from value.values() if isinstance(value, dict) else [value]
    for batches in data.splits.values():
        yield from types_in(batches[0])


def _definitions_of(objects: Iterable[object]) -> set[Definition]:
    """Where each class or function is defined, and where the class of any other object is."""
    definitions = set()
    for each in objects:
        each = each.func if isinstance(each, functools.partial) else each
        defined = each if inspect.isclass(each) or inspect.isroutine(each) else type(each)
        name = getattr(defined, "__qualname__", "")
        definitions.add((getattr(defined, "__module__", None) or "", name.partition(".")[0]))
    return definitions
