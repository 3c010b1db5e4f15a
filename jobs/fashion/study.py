"""The experiments of Garipov et al. (2018) at small scale. `docs/study.md` has the results.

Each step resumes or is skipped, so the study can be interrupted.
"""

import math
import multiprocessing
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import fashion
import torch
import xarray as xr

import landscape_service as landscape
from landscape_service.report.figures import save
from landscape_service.report.tables import table

HERE = Path(__file__).resolve().parent
RUNS = HERE.parents[1] / "runs" / "study"
BUDGET = 15  # Epochs.
SNAPSHOT_EPOCHS = 5


@dataclass(frozen=True)
class Network:
    kind: str
    width: int

    @property
    def folder(self) -> Path:
        return RUNS / f"{self.kind}{self.width}"

    @property
    def settings(self) -> dict[str, Any]:
        return {"model.call": f"fashion:{self.kind}", "model.args": {"width": self.width}}

    @property
    def ends(self) -> list[Path]:
        return [self.folder / f"net{seed}" / f"epoch_{BUDGET}.pt" for seed in (0, 1)]

    def fit(self, name: str, seed: int, epochs: int, rate: Callable[[float], float]) -> None:
        if not (self.folder / name / f"epoch_{epochs}.pt").exists():
            torch.manual_seed(seed)
            model = getattr(fashion, self.kind)(self.width)
            fashion.fit(
                model, fashion.batches("train", shuffle=True), epochs, rate, self.folder / name
            )

    def connect(self, name: str, kind: str, seed: int = 0) -> None:
        curve = {"train.kind": kind, "train.seed": seed, "train.endpoints": self.ends}
        landscape.train(
            HERE / "curve.toml", settings=self.settings | curve | {"output": self.folder / name}
        )
        self.sweep(name, {"space.path": self.folder / name})

    def sweep(self, name: str, changes: dict[str, Any]) -> None:
        output = self.folder / f"{name}.zarr"
        landscape.run(
            HERE / "path.toml", output=output, inline=True, settings=self.settings | changes
        )

    def result(self, name: str) -> xr.Dataset:
        return landscape.open_landscape(self.folder / f"{name}.zarr")

    def path(self, name: str, metric: str = "test_accuracy") -> dict[str, float]:
        return landscape.analyze(self.result(name))["path"][metric]

    def ensemble(self, **members: Any) -> dict[str, Any]:
        changes = {"ensemble.paths": None} | {f"ensemble.{k}": v for k, v in members.items()}
        return landscape.ensemble(HERE / "ensemble.toml", settings=self.settings | changes)


MLP, CNN = Network("mlp", 128), Network("cnn", 16)
WIDTHS = [Network("mlp", 32), MLP, Network("mlp", 512)]


def paper_rate(done: float) -> float:
    """Constant, then falling to a hundredth between 50% and 90% of training."""
    return 0.05 * (1 - 0.99 * min(max((done - 0.5) / 0.4, 0), 1))


def connect_two_networks(network: Network) -> None:
    for seed in (0, 1):
        network.fit(f"net{seed}", seed, BUDGET, paper_rate)
    segment = {"space.kind": "checkpoints", "space.path": None, "space.paths": network.ends}
    network.sweep("segment", segment)
    network.sweep("aligned", segment | {"space.align": True})
    network.connect("polychain", "polychain")
    if network in (MLP, CNN):
        network.connect("bezier", "bezier")
    if network == MLP:
        network.connect("second-chain", "polychain", seed=1)
        network.sweep("plane", {"space.path": network.folder / "bezier", "grid.y.points": 41})
    if network == CNN:
        landscape.train(HERE / "fge.toml")


def take_snapshots() -> None:
    """The baseline of Huang et al. (2017): cosine restarts."""
    cycles = 2 * BUDGET // SNAPSHOT_EPOCHS
    CNN.fit(
        "snapshots", 0, 2 * BUDGET, lambda done: fashion.cosine(math.fmod(done * cycles + 1e-9, 1))
    )


def distance(first: dict[str, torch.Tensor], second: dict[str, torch.Tensor]) -> float:
    return math.sqrt(sum(float((first[name] - second[name]).square().sum()) for name in first))


def show(title: str, header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    print(f"\n{title}\n{table(header, rows)}")


def report_curves() -> None:
    rows = []
    for network in (MLP, CNN):
        paths = [network.path(name) for name in ("segment", "bezier", "polychain")]
        errors = [paths[0]["start"], paths[0]["end"], *(path["min"] for path in paths)]
        rows.append([network.folder.name, *(f"{1 - accuracy:.2%}" for accuracy in errors)])
    show(
        "Test error: the ends, and the worst along",
        ["", "start", "end", "segment", "bezier", "chain"],
        rows,
    )

    found = [network.ensemble(curve=network.folder / "bezier")["members"] for network in (MLP, CNN)]
    rows = [
        [pair[0]["name"], *(f"{m['with_first']['error']:.2%}" for m in pair)]
        for pair in zip(*found, strict=True)
    ]
    show(
        "Test error of the start together with a point of the Bezier curve",
        ["", "mlp", "cnn"],
        rows,
    )

    first, second = (
        torch.load(MLP.folder / n / "curve.pt")["nodes"] for n in ("polychain", "second-chain")
    )
    show(
        "Distances",
        ["two chains' bends", "the ends"],
        [[distance(first[1], second[1]), distance(first[0], first[2])]],
    )

    losses = [(network.width, network.path("polychain", "train_loss")) for network in WIDTHS]
    rows = [[width, path["barrier"], path["length_ratio"]] for width, path in losses]
    show(
        "Chains between MLPs", ["width", "training loss above the worse end", "length ratio"], rows
    )


def report_alignment() -> None:
    rows = []
    for network in (*WIDTHS, CNN):
        before, after = (network.path(n, "train_loss")["barrier"] for n in ("segment", "aligned"))
        rows.append([network.folder.name, before, after, f"{1 - after / before:.0%}"])
    show("The barrier in training loss", ["", "segment", "aligned", "removed"], rows)


def report_ensembles() -> None:
    snapshots = [CNN.folder / "snapshots" / f"epoch_{SNAPSHOT_EPOCHS * n}.pt" for n in range(1, 7)]
    # As in the paper, the network that FGE starts from is its first member.
    collected = [CNN.folder / "net0" / "epoch_12.pt", CNN.folder / "fge" / "member_*.pt"]
    methods = {"independent": (CNN.ends, 1), "snapshots": (snapshots, 3), "FGE": (collected, 3)}
    rows = []
    for name, (paths, within_budget) in methods.items():
        found = CNN.ensemble(paths=paths)
        scores = (
            found["members"][within_budget - 1]["so_far"],
            found["ensemble"],
            found["averaged_weights"],
        )
        rows.append(
            [name, *(f"{s['error']:.2%}" for s in scores), f"{found['mean_disagreement']:.2%}"]
        )
    header = ["", f"{BUDGET} epochs", f"{2 * BUDGET} epochs", "averaged weights", "disagreement"]
    show("Test error of ensembles of CNNs", header, rows)


def draw() -> None:
    lines = {name: CNN.result(name) for name in ("segment", "aligned", "bezier", "polychain")}
    save(
        landscape.plot(lines, metric="test_accuracy", title="Between two CNNs", labels=list(lines)),
        RUNS / "paths.png",
    )
    save(
        landscape.plot(MLP.result("plane"), metric="train_loss", title="Between two MLPs"),
        RUNS / "plane.png",
    )
    print(f"\nPictures are in {RUNS}")


def main() -> None:
    with ProcessPoolExecutor(
        2, multiprocessing.get_context("spawn"), torch.set_num_threads, (1,)
    ) as pool:
        steps = [pool.submit(connect_two_networks, network) for network in (CNN, *WIDTHS[::-1])]
        for step in [*steps, pool.submit(take_snapshots)]:
            step.result()
    report_curves()
    report_alignment()
    report_ensembles()
    draw()


if __name__ == "__main__":
    main()
