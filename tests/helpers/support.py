"""Job folders for the tests, and the independent values that results are compared with."""

import copy
import json
import os
import shutil
import subprocess
import sys
import tomllib
from collections import Counter
from pathlib import Path

import nets
import numpy as np
import pytest
import torch
from click.testing import CliRunner

from landscape_service import open_landscape, run
from landscape_service.cli.main import main
from landscape_service.core.grid import Axis, Grid
from landscape_service.core.space import Space
from landscape_service.store.location import Location
from landscape_service.store.metadata import Header, State
from landscape_service.store.store import Store
from landscape_service.store.writable import WritableStore
from landscape_service.sweeps.coordinator import verification_cells

ROOT = Path(__file__).parents[2]
SHARED = ROOT.parent / "shared" / "data"
needs_shared_data = pytest.mark.skipif(not SHARED.is_dir(), reason="../shared/data is absent")


def axis(low, high, points):
    return {"min": low, "max": high, "points": points}


CLASSIFIER = {
    "model": {"call": "nets:mlp"},
    "data": {"test": {"call": "nets:batches"}},
    "loss": {"call": "torch.nn:CrossEntropyLoss"},
    "grid": {"x": axis(-1, 1, 3), "y": axis(-0.5, 2, 5)},
}


def surface_job(measure="nets:bowl", x=9, y=17):
    return {
        "model": {"call": "nets:Point"},
        "data": {"test": {"call": "nets:one_batch"}},
        "measure": {"call": measure},
        "space": {"kind": "parameters", "names": ["at[0]", "at[1]"]},
        "grid": {"x": axis(-1, 1, x), "y": axis(-2, 2, y)},
    }


def _toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(k)} = {_toml(v)}" for k, v in value.items()) + "}"
    return json.dumps(value)


def cli(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def spawn(*arguments, environment=None, **options):
    command = [sys.executable, "-m", "landscape_service", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env=os.environ | (environment or {}), **pipes | options)


def finish(process, status=0):
    stdout, stderr = process.communicate(timeout=240)
    assert process.returncode == status, stderr
    return stdout, stderr


def stored_count(store):
    found = Store.find(Location(store))
    return found.status().evaluated if found else 0


class Folder:
    def __init__(self, path):
        self.path, self.job, self.store = path, path / "job.toml", path / "out.zarr"
        path.mkdir(exist_ok=True)
        shutil.copy(nets.__file__, path)

    def write(self, base=CLASSIFIER, code=None, **tables):
        document = {"output": "out.zarr", **base, **tables}
        lines = (
            f"{key} = {_toml(value)}\n" for key, value in document.items() if value is not None
        )
        self.job.write_text("".join(lines))
        if code:
            (self.path / "mine.py").write_text(f"import torch\nfrom torch import nn\n{code}\n")
        return self.job

    def run(self, *base, **tables):
        return run(self.write(*base, **tables), inline=True)

    def refusal(self, *base, **tables):
        """The message with which the command refuses this job, having written nothing."""
        result = cli("run", self.write(*base, **tables), "--inline")
        assert result.exit_code == 2, result.output
        assert not self.store.exists()
        assert "landscape_service/" not in result.stderr
        return result.stderr

    def scripted(self, *script, delay=0.0, x=9, y=17, **tables):
        (self.path / "script").write_text("\n".join(script))
        self.set_delay(delay)
        return self.write(surface_job("nets:scripted", x, y), **tables)

    def set_delay(self, seconds):
        (self.path / "next").write_text(str(seconds))
        (self.path / "next").rename(self.path / "delay")

    def devices(self):
        """Where the model has run since the last call."""
        return {mark.unlink() or mark.name.split()[-1] for mark in self.path.glob("ran on *")}

    def verification_point(self):
        """It is evaluated on each path that is verified, and again by every resume."""
        axes = tomllib.loads(self.job.read_text())["grid"]
        grid = Grid(tuple(Axis(**axes[name]) for name in "xy"))
        return tuple(
            grid.coordinates(np.array([next(verification_cells(grid, [0, 0]))]))[0].tolist()
        )

    def workers(self):
        """The GPUs that each process saw, for those that measured grid points."""
        counted = self.evaluations()
        return {process: gpus for process, x, y, gpus in self.calls() if (x, y) in counted}

    def calls(self):
        """Each logged evaluation as (process, x, y, visible GPUs)."""
        log = self.path / "calls.log"
        rows = (line.split() for line in log.read_text().splitlines()) if log.exists() else ()
        return [
            (int(row[0]), float(row[1]), float(row[2]), row[3]) for row in rows if len(row) == 4
        ]

    def evaluations(self):
        """How often each grid point was evaluated, bar the few that loading and planning visit."""
        probes = {(0, 0), (-1, -2), (-1, 2), (1, -2), (1, 2), self.verification_point()}
        points = ((x, y) for _, x, y, _ in self.calls() if (x * 1024).is_integer())
        return Counter(point for point in points if point not in probes)

    def forget_calls(self):
        (self.path / "calls.log").unlink(missing_ok=True)


def assert_bowl(store, complete=True):
    """Returns the points that are marked as evaluated, all of which must be right."""
    found = open_landscape(store)
    x, y = np.meshgrid(found.x, found.y, indexing="ij")
    mask = found.evaluated.values
    assert mask.all() or not complete
    np.testing.assert_allclose(found.test_loss.values[mask], nets.tilted(x, y)[mask], rtol=1e-12)
    return set(zip(x[mask].tolist(), y[mask].tolist(), strict=True))


def moved(model, stacks, *coefficients):
    """A float64 copy of the model at origin + coefficients @ directions."""
    twin = copy.deepcopy(model).double().eval()
    tensors = twin.state_dict()
    for name, stack in stacks.items():
        terms = torch.as_tensor(stack).double()
        tensors[name].copy_(
            terms[0] + sum(c * d for c, d in zip(coefficients, terms[1:], strict=True))
        )
    return twin


@torch.no_grad()
def plain_metrics(model, batches):
    """Cross-entropy and accuracy over all the samples at once."""
    x, y = (torch.cat(parts) for parts in zip(*batches, strict=True))
    logits = model.eval()(x.to(next(model.parameters()).dtype))
    return torch.nn.functional.cross_entropy(logits, y).item(), (
        logits.argmax(1) == y
    ).double().mean().item()


def plain_surface(model, stacks, result, metric):
    """`metric(model)` at each of a result's points, by a plain loop in float64."""
    with torch.no_grad():
        rows = [
            [metric(moved(model, stacks, x, y)) for y in result.y.values] for x in result.x.values
        ]
    return np.array(rows, dtype=float)


def seeded(factory, seed=0):
    torch.manual_seed(seed)
    return factory()


def stored_surface(path, function, x=(-1, 1, 101), y=(-1, 1, 81), where=None, space=None, **others):
    """A real store of a formula's values, with only the cells `where` (a mask) measured."""
    grid = Grid(tuple(Axis(*bounds) for bounds in (x, y) if bounds))
    space = space or Space("parameters", ["a", "b"][: len(grid.axes)], [0.0] * len(grid.axes))
    functions = {"test_loss": function, **others}
    better = {"test_loss": "lower", "test_accuracy": "higher"}
    header = Header(grid, space, list(functions), ["test_loss"], {}, None, None, {}, better)
    store = WritableStore.create(Location(path), lambda: None, header, {}, State())
    cells = np.sort(grid.cells(*np.nonzero(np.ones(grid.shape) if where is None else where)))
    with np.errstate(all="ignore"):
        columns = [f(*grid.coordinates(cells).T) + np.zeros(len(cells)) for f in functions.values()]
    for chunk, span in grid.runs(cells):
        store.put(chunk, [(cells[span], np.stack(columns, axis=1)[span])])
    return open_landscape(path)
