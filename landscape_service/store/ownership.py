"""Taking a place for a store: whether it may be used, leasing it, and erasing what it holds."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from landscape_service.core.errors import JobError, listed
from landscape_service.store import journal, lease
from landscape_service.store.location import Guard, Location
from landscape_service.store.matrix import find_matrix
from landscape_service.store.metadata import MASK, ROOT, SUBGROUP
from landscape_service.store.store import Store


def require_ours(location: Location) -> None:
    """Refuse a place that holds anything but a store, or the start of one."""
    if Store.find(location):
        return
    names = [name for name in location.names() if not name.startswith(".")]
    if not names:
        return
    if find_matrix(location.address):
        raise JobError(
            f"{location} holds a matrix, which a single sweep never replaces. Choose another "
            "output, or remove it."
        )
    in_subgroup = location.names(SUBGROUP)
    is_unleased = names == [SUBGROUP] and set(in_subgroup) <= {journal.NAME}
    is_being_created = "lease" in in_subgroup or is_unleased
    if not is_being_created or ROOT in names:
        raise JobError(
            f"{location} is not a landscape store, and is not empty ({listed(names, 4)}). It is "
            "left as it is, also with --overwrite. Choose another output."
        )
    if location.names(f"{MASK}/c"):
        raise JobError(
            f"{location} has measured points but no {ROOT}. Restore that file, or choose "
            "another output."
        )


@contextmanager
def leased(location: Location) -> Iterator[Guard]:
    """Hold the writer's lease, and yield a guard that raises once the lease is lost."""
    require_ours(location)
    held = lease.Lease(location)
    try:
        location.remove_partial_files()
        yield held.check
    finally:
        held.release()


def is_in_an_array(location: Location, path: Path) -> bool:
    """Whether `path` lies in one of the store's arrays or groups, which `erase` would remove."""
    if not path.is_relative_to(location.address):
        return False
    parts = path.relative_to(location.address).parts
    if not parts:
        return False
    return parts[0] == SUBGROUP or Path(location.address, parts[0], ROOT).exists()


def erase(location: Location) -> None:
    """Remove a leased store's arrays, and leave any file that the user keeps beside them."""
    store = Store.find(location)
    # Without its mask, and then its root, a half-erased store counts as one being created.
    location.remove(f"{MASK}/c")
    location.remove(ROOT)
    if store:
        nodes = set(store.metadata.nodes)
    else:
        nodes = {name for name in location.names() if location.read(f"{name}/{ROOT}")}
    nodes.update(f"{SUBGROUP}/{name}" for name in location.names(SUBGROUP))
    for node in nodes - {SUBGROUP, lease.FOLDER}:
        location.remove(node)
