"""`make bench`, or `make bench ONLY="tiny scaling"` for some of it."""

import platform
import sys
from functools import partial
from importlib import import_module

import torch

from benchmarks import peers, workloads
from landscape_service.evaluate.autotune import hardware

# These need Ray or a store, and are imported only if they run.
_OTHERS = ("scaling", "simulation", "refinement", "resources")


def main(names: list[str]) -> None:
    torch.set_num_threads(1)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.backends.cudnn.allow_tf32 = False  # For the peers too.
    compared = workloads.ON_ANY_DEVICE | (workloads.ON_A_GPU if device == "cuda" else {})
    parts = {name: partial(peers.compare, name, device) for name in compared}
    parts |= {
        name: lambda name=name: import_module(f"benchmarks.{name}").main() for name in _OTHERS
    }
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


main(sys.argv[1:])
