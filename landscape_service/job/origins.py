"""What a job's model comes from: the versions of its libraries, and its revision on the Hub."""

import sys
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from landscape_service.job.file import Kind
from landscape_service.job.loading import LoadedJob
from landscape_service.objective.user_code import is_installed

_OUR_LIBRARIES = ("landscape-service", "torch", "numpy", "ray", "zarr")
_version = cache(version)  # It reads files.


def versions_of(loaded: LoadedJob[Kind]) -> dict[str, str]:
    """The versions of our own libraries, and of those that the model and the calls come from."""
    parts = [*loaded.model.modules(), *loaded.given.scoring.functions]
    modules = {base.__module__ for kind in set(map(type, parts)) for base in kind.__mro__}
    modules |= {getattr(function, "__module__", None) or "" for function in parts}
    modules |= {table.call.partition(":")[0] for table in loaded.job.calls.values()}
    versions = {library: _version(library) for library in _OUR_LIBRARIES}
    for package in sorted(filter(is_installed, {module.partition(".")[0] for module in modules})):
        with suppress(PackageNotFoundError):
            own = getattr(sys.modules[package], "__version__", None)
            versions.setdefault(package, str(own or _version(package)))
    return versions


def hub_revisions(loaded: LoadedJob[Kind]) -> dict[str, str]:
    """The commit of each repository on the Hub that the job loads, where that can be told."""
    revisions = dict(loaded.inputs.revisions)
    names = {vars(module).get("name_or_path") for module in loaded.model.modules()}
    for name in names:
        if isinstance(name, str) and name and (commit := _cached_commit(loaded, name)):
            revisions.setdefault(name, commit)
    return revisions


def _cached_commit(loaded: LoadedJob[Kind], repository: str) -> str | None:
    """The commit from which transformers has loaded a repository, which it does not keep itself."""
    hub = sys.modules.get("huggingface_hub")
    if not hub or Path(repository).exists():
        return None
    folder = Path(hub.constants.HF_HUB_CACHE, "--".join(["models", *repository.split("/")]))
    snapshots = [path.name for path in folder.glob("snapshots/*")]
    if len(snapshots) == 1:
        return snapshots[0]
    if not (snapshots and loaded.job.model.call.endswith(".from_pretrained")):
        return None  # The user's own code may have asked for any of them.
    revision = loaded.job.model.args.get("revision")
    found = hub.try_to_load_from_cache(repository, "config.json", revision=revision)
    return Path(found).parent.name if isinstance(found, str) else None
