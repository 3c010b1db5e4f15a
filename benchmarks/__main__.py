"""`make bench`, or `make bench ONLY="tiny scaling"` for some of it."""

import argparse
import platform
import sys
from functools import partial
from importlib import import_module

import torch

from benchmarks import peers, workloads
from landscape_service.evaluate.device import hardware

# These need Ray or a store, and are imported only if they run.
_OTHERS = {
    **{name: f"awkward:{name}" for name in ("planning", "tolerance", "bfloat16")},
    **{
        name: f"{name}:main" for name in ("everyday", "counts", "training", "scaling", "simulation")
    },
    **{
        name: f"{name}:main"
        for name in ("refinement", "resources", "matrix", "curvature", "alignment", "page")
    },
    "curvature-workers": "curvature:sharing",
    "gauss-newton": "curvature:gauss_newton",
    "layers": "curvature:layers",
    "memory": "large:memory",
    "bus": "large:bus",
    "language": "language:main",
}


def _run(module: str, function: str) -> None:
    getattr(import_module(f"benchmarks.{module}"), function)()


def main(names: list[str], seconds: float) -> None:
    torch.set_num_threads(1)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    compared = workloads.ON_ANY_DEVICE | (workloads.ON_A_GPU if device == "cuda" else {})
    parts = {name: partial(peers.compare, name, device, seconds) for name in compared}
    parts |= {name: partial(_run, *place.split(":")) for name, place in _OTHERS.items()}
    if unknown := set(names) - parts.keys():
        sys.exit(f"Unknown: {', '.join(unknown)}. Choose from: {', '.join(parts)}.")
    print(
        f"{platform.machine()} {hardware(torch.device(device))}, torch {torch.__version__}, float32"
    )
    for name in names or parts:
        try:
            parts[name]()
        except ModuleNotFoundError as error:
            print(f"\n{name}: skipped, since {error.name} is not installed")


parser = argparse.ArgumentParser()
parser.add_argument("names", nargs="*")
parser.add_argument(
    "--seconds", type=float, default=60, help="stop repeating a workload after this"
)
main(**vars(parser.parse_args()))
