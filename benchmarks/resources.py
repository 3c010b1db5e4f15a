"""Time and peak memory of whole commands."""

import tempfile
from pathlib import Path

from benchmarks.commands import Usage, landscape

JOBS = Path(__file__).parents[1] / "jobs"


def square(points: int) -> dict[str, int]:
    return {"grid__x__points": points, "grid__y__points": points}


def show(label: str, usage: Usage) -> None:
    print(f"  {label:<40}{usage.seconds:>6.1f} s {usage.driver / 1e6:>7,.0f} MB", flush=True)


def main() -> None:
    print("\nresources: whole commands, and the peak private memory of the command's own process")
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, "out.zarr")
        fresh = "--output", store, "--overwrite"
        for side in (4097, 12_957):
            found = landscape(
                "run", JOBS / "logistic.toml", *fresh, data__train__args__samples=20, **square(side)
            )
            show(f"run, exact, {side} x {side}", found)
            if side == 4097:
                found = landscape(
                    "run",
                    JOBS / "logistic.toml",
                    "--reuse",
                    store,
                    "--output",
                    Path(folder, "new"),
                    data__train__args__samples=20,
                    **square(side),
                )
                show("run --reuse, taking over all of that", found)
        found = landscape(
            "run", JOBS / "kmeans.toml", *fresh, grid__tolerance=0.001, **square(8193)
        )
        show("run, tolerance 0.001, 8193 x 8193", found)
        show("plot of that", landscape("plot", store, "-o", Path(folder, "a.png")))
        show("analyze of that", landscape("analyze", store))
        show("status of that", landscape("status", store))
        show("--help", landscape("--help"))
