"""High-resolution loss landscapes of PyTorch models.

Names are imported when they are first used, so that reading a store loads neither torch nor Ray.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from landscape_service.analysis.findings import analyze as analyze
    from landscape_service.api.directions import open_directions as open_directions
    from landscape_service.api.notebook import sweep as sweep
    from landscape_service.api.running import run as run
    from landscape_service.api.saving import save as save
    from landscape_service.api.surfaces import compute_loss_surface_1d as compute_loss_surface_1d
    from landscape_service.api.surfaces import compute_loss_surface_2d as compute_loss_surface_2d
    from landscape_service.api.surfaces import create_random_direction as create_random_direction
    from landscape_service.api.training import ensemble as ensemble
    from landscape_service.api.training import train as train
    from landscape_service.core.errors import JobError as JobError
    from landscape_service.core.errors import RunError as RunError
    from landscape_service.report.exports import export as export
    from landscape_service.report.figures import plot as plot
    from landscape_service.report.pictures import save_plot as save_plot
    from landscape_service.store.permutations import open_permutations as open_permutations
    from landscape_service.store.reading import open_landscape as open_landscape

_HOMES = {
    "JobError": "core.errors",
    "RunError": "core.errors",
    "analyze": "analysis.findings",
    "compute_loss_surface_1d": "api.surfaces",
    "compute_loss_surface_2d": "api.surfaces",
    "create_random_direction": "api.surfaces",
    "ensemble": "api.training",
    "export": "report.exports",
    "open_directions": "api.directions",
    "open_landscape": "store.reading",
    "open_permutations": "store.permutations",
    "plot": "report.figures",
    "run": "api.running",
    "save": "api.saving",
    "save_plot": "report.pictures",
    "sweep": "api.notebook",
    "train": "api.training",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
