"""A new store that reuses an older one, against a fresh run, and with its evaluations counted."""

import io
import json
import shlex
import shutil
from collections import Counter
from dataclasses import replace

import nets
import numpy as np
import pytest
import torch
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from known_surfaces import tilted
from support import CLASSIFIER, axis, cli, seeded, stored_surface, surface_job
from torch import nn

from landscape_service import (
    JobError,
    open_directions,
    open_landscape,
    open_permutations,
    run,
    save,
    sweep,
)
from landscape_service.core.grid import Axis, Grid
from landscape_service.store.location import Location
from landscape_service.store.ownership import leased
from landscape_service.store.store import Store
from landscape_service.store.writable import WritableStore
from landscape_service.sweeps.reuse.values import OlderValues

COUNTED = """
import nets
def batches(number):
    return [torch.tensor([[number + part / 10]]) for part in range(2)]
def measure(model, batch):
    x, y = model.at.tolist()
    with open("calls", "a") as log:
        print(int(batch.item()), round(x, 6) + 0.0, round(y, 6) + 0.0, file=log)
    return nets.tilted(x, y) + batch.item()
"""
SPLITS = {name: {"call": "mine:batches", "args": {"number": n}} for n, name in enumerate("abc")}
TWO_SPLITS = {
    "train": {"call": "nets:batches"},
    "test": {"call": "nets:batches", "args": {"seed": 1}},
}
OTHER_TRAIN = TWO_SPLITS | {"train": {"call": "nets:batches", "args": {"seed": 2}}}
CHECKED_POINTS = 12  # The probes, the verification point and the older store's two.


def square(low, high, points, **more):
    return {"x": axis(low, high, points), "y": axis(low, high, points), **more}


def counted(folder, grid, splits="b", **tables):
    job = surface_job() | {"measure": {"call": "mine:measure", "combine": "sum"}}
    data = {name: SPLITS[name] for name in splits}
    return folder.write(job, COUNTED, grid=grid, data=data, **tables)


def points_by_split(folder):
    """How many different points each split has been evaluated at, since the last call."""
    calls = set((log := folder.path / "calls").read_text().splitlines())
    log.unlink()
    return Counter("abc"[int(call[0])] for call in calls)


def reusing(folder, job=None, output="new", **options):
    options = {"inline": True} | options
    return run(job or folder.job, output=folder.path / output, reuse=folder.store, **options)


def assert_as_fresh(folder, result, rtol=1e-5):
    fresh = run(folder.job, inline=True, output=folder.path / "fresh", overwrite=True)
    xr.testing.assert_allclose(result.drop_vars("evaluated"), fresh.drop_vars("evaluated"), rtol)


def files_of(store):
    return {path: path.read_bytes() for path in store.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("grid", "splits", "counts"),
    [
        (square(-1, 1, 21), "b", {"b": 320}),
        (square(-2, 2, 21), "b", {"b": 320}),
        (square(-0.2, 0.4, 13), "b", {"b": 169 - 16}),
        (square(-1, 1, 11), "abc", {"a": 121, "b": 0, "c": 121}),
        (square(-1, 1, 21), "bc", {"b": 320, "c": 441}),
    ],
    ids=["finer", "wider", "zoomed", "new splits", "finer with a new split"],
)
def test_only_what_is_new_is_measured(folder, grid, splits, counts):
    run(counted(folder, square(-1, 1, 11)), inline=True)
    before = files_of(folder.store)
    points_by_split(folder)
    result = reusing(folder, counted(folder, grid, splits))
    for split, count in points_by_split(folder).items():
        assert counts[split] <= count <= counts[split] + CHECKED_POINTS
    assert_as_fresh(folder, result, 1e-12)
    assert files_of(folder.store) == before
    status = json.loads(cli("status", folder.path / "new", "--json").stdout)
    assert status["passes"] == pytest.approx(sum(counts.values()) / len(counts), abs=0.01)
    assert status["reused"][0]["store"] == "out.zarr"


AXES = st.builds(
    lambda start, step, points: Axis(start / 12, (start + step * (points - 1)) / 12, points),
    st.integers(-700, 100),
    st.integers(1, 4),
    st.sampled_from([1, 2, 30, 300]),
)


@pytest.fixture(scope="module")
def half_measured(tmp_path_factory):
    where = np.random.default_rng(0).random((301, 401)) < 0.5
    path = tmp_path_factory.mktemp("older") / "store"
    stored_surface(path, tilted, (-25, 25, 301), (-50, 50, 401), where)
    return Store.open(path)


@settings(max_examples=25)
@given(AXES, AXES)
def test_each_shared_point_is_found_and_no_other(half_measured, x, y):
    grid = Grid((x, y))
    values = OlderValues(half_measured, grid, ["test_loss"], ["test_loss"])
    cells, found = map(np.concatenate, zip(*map(values.in_chunk, grid.chunks), strict=True))
    np.testing.assert_allclose(found[:, 0], tilted(*grid.coordinates(cells).T), 1e-9, 1e-9)
    axes = {"x": np.linspace(x.min, x.max, x.points), "y": np.linspace(y.min, y.max, y.points)}
    older = xr.open_zarr(half_measured.location.address).evaluated
    expected = older.reindex(axes, method="nearest", tolerance=1e-9, fill_value=False)
    assert len(cells) == values.count() == expected.sum()


def test_an_estimate_never_becomes_a_measurement(folder):
    older = folder.run(surface_job(), grid=square(-1, 1, 129, tolerance=0.01))
    result = reusing(folder, folder.write(surface_job(), grid=square(-1, 1, 257, tolerance=0.01)))
    assert json.loads(result.attrs["reused"])[0]["points"] == older.evaluated.sum() < 129**2 / 2
    assert (result.evaluated[::2, ::2].values >= older.evaluated.values).all()
    assert result.evaluated.sum() < 257**2 / 2
    exact = nets.tilted(result.x, result.y).where(result.evaluated)
    np.testing.assert_allclose(result.test_loss, exact, rtol=1e-12)


def test_a_refinement_completes_the_older_points_that_it_asks_for(folder):
    run(counted(folder, square(-1, 1, 33)), inline=True)
    points_by_split(folder)
    result = reusing(folder, counted(folder, square(-1, 1, 33, tolerance=0.01), "bc"))
    assert points_by_split(folder)["b"] <= CHECKED_POINTS
    exact = 2 * nets.tilted(result.x, result.y) + 4.1
    np.testing.assert_allclose(result.c_loss, exact.where(result.evaluated), rtol=1e-6)


def test_a_new_metric_and_a_new_split_may_come_with_new_code(folder, device):
    code = "import nets\ndef build(): return nets.mlp()\n"
    older = folder.run(code=code, model={"call": "mine:build"})
    code += "def worst(z, y): return z.max()\ndef more(): return nets.batches(seed=4)\n"
    tables = {
        "metrics": {"worst": {"call": "mine:worst", "combine": "whole"}},
        "data": CLASSIFIER["data"] | {"more": {"call": "mine:more"}},
    }
    result = reusing(folder, folder.write(code=code, model={"call": "mine:build"}, **tables))
    np.testing.assert_array_equal(result.test_loss, older.test_loss)
    assert_as_fresh(folder, result)
    shutil.rmtree(folder.store)
    (folder.path / "new").rename(folder.store)
    folder.write(code=code.replace("max", "min"), model={"call": "mine:build"}, **tables)
    assert_as_fresh(folder, reusing(folder))


@pytest.mark.parametrize(
    "tables", [{}, {"metrics": {"all": {"call": "torch.nn:NLLLoss", "combine": "whole"}}}]
)
def test_a_changed_split_is_measured_again(folder, device, tables):
    folder.run(data=TWO_SPLITS, **tables)
    result = reusing(folder, folder.write(data=OTHER_TRAIN, **tables))
    assert {name[:4] for name in json.loads(result.attrs["reused"])[0]["columns"]} == {"test"}
    assert_as_fresh(folder, result)


@pytest.mark.parametrize(
    "tables",
    [
        {"space": {"kind": "hessian"}},
        {"model": {"call": "mine:normed"}, "numerics": {"batchnorm": "recompute"}},
    ],
    ids=["directions", "statistics"],
)
def test_what_was_made_from_a_split_lasts_as_long_as_that_split(folder, tables):
    code = "import nets\ndef normed(): return nn.Sequential(nets.mlp(), nn.BatchNorm1d(3))"
    folder.run(code=code, data={"train": TWO_SPLITS["train"]}, **tables)
    job = folder.write(data=TWO_SPLITS, **tables)
    log = cli("run", job, "--inline", "--reuse", folder.store, "--output", folder.path / "a").stderr
    assert "Reusing 15 of 15" in log
    assert "Finding the Hessian" not in log
    assert_as_fresh(folder, open_landscape(folder.path / "a"), 1e-3)
    shutil.rmtree(folder.store)
    (folder.path / "a").rename(folder.store)
    result = reusing(folder, folder.write(data=OTHER_TRAIN, **tables))
    assert "reused" not in result.attrs
    assert_as_fresh(folder, result, 1e-3)


def test_an_alignment_is_taken_over(folder, monkeypatch):
    for seed in (0, 1):
        torch.save(seeded(nets.mlp, seed).state_dict(), folder.path / f"{seed}.pt")
    space = {"kind": "checkpoints", "paths": ["0.pt", "1.pt"], "align": True}
    folder.run(space=space, grid={"x": {"points": 3}})
    with monkeypatch.context() as patch:
        patch.delattr("landscape_service.spaces.checkpoints.align_to_model")
        result = reusing(folder, folder.write(space=space, grid={"x": {"points": 5}}))
    np.testing.assert_equal(open_permutations(folder.path / "new"), open_permutations(folder.store))
    assert_as_fresh(folder, result)


@pytest.mark.parametrize("grid", [None, {"x": axis(-1, 1, 2)}])
def test_a_new_split_costs_no_curvature(folder, monkeypatch, grid):
    tables = {"grid": grid, "curvature": {"eigenvalues": 1, "density": not grid}}
    folder.run(data={"train": TWO_SPLITS["train"]}, **tables)
    with monkeypatch.context() as patch:
        patch.delattr("landscape_service.sweeps.curvature.report")
        result = reusing(folder, folder.write(data=TWO_SPLITS, **tables))
    assert_as_fresh(folder, result, 1e-3)


def test_a_random_loader_keeps_its_draw_and_an_open_axis_its_range(folder):
    code = "import nets, os\ndef drawn(): return nets.batches(seed=sum(os.urandom(9999)))"
    tables = {"code": code, "data": {"test": {"call": "mine:drawn"}}}
    older = folder.run(grid={"x": {"points": 3}}, **tables)
    result = reusing(folder, folder.write(grid={"x": {"points": 5}}, **tables))
    np.testing.assert_array_equal(result.test_loss[::2], older.test_loss)
    np.testing.assert_array_equal(result.x[::2], older.x)
    kept = [
        Store.open(path).attachment("data_test") for path in (folder.store, folder.path / "new")
    ]
    first, second = (torch.load(io.BytesIO(each.tobytes())) for each in kept)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    tables["code"] = code.replace("batches(", "batches([5], ")
    reusing(folder, folder.write(grid={"x": {"points": 5}}, **tables), "other")
    assert (
        len(
            torch.load(
                io.BytesIO(Store.open(folder.path / "other").attachment("data_test").tobytes())
            )
        )
        == 1
    )


@pytest.mark.parametrize(
    ("kind", "before", "after"),
    [
        ("pca", {}, {"data": TWO_SPLITS | CLASSIFIER["data"]}),
        (
            "merge",
            {"data": {"a": TWO_SPLITS["train"]}},
            {"data": {"a": TWO_SPLITS["train"], "test": TWO_SPLITS["test"]}},
        ),
        ("merge", {"data": {"train": TWO_SPLITS["train"]}}, {"data": TWO_SPLITS}),
        ("merge", {}, {"better": {"loss": "higher"}}),
    ],
    ids=["a trajectory", "a held-out task", "another task", "another goal"],
)
def test_the_values_that_a_space_lists_are_those_of_the_new_job(folder, kind, before, after):
    for seed in range(3):
        torch.save(seeded(nets.mlp, seed + 1).state_dict(), folder.path / f"{seed}.pt")
    tables = {"space": {"kind": kind, "paths": "?.pt"}, "grid": {"x": {"points": 3}}}
    folder.run(**tables, **before)
    result = reusing(folder, folder.write(**tables, **after))
    assert_as_fresh(folder, result)
    spaces = (
        json.loads(each.attrs["space"]) for each in (result, open_landscape(folder.path / "fresh"))
    )
    ours, fresh = ((space["landmarks"], space["facts"]) for space in spaces)
    assert ours == fresh


@pytest.mark.parametrize(
    ("error", "tables", "is_reused"),
    [(1e-7, {}, True), (1e-3, {}, False), (1e-7, {"numerics": {"precision": "float32"}}, False)],
)
def test_tf32_values_must_meet_its_rule_on_the_new_grid(folder, error, tables, is_reused):
    folder.run(surface_job(), grid={"x": axis(-1, 1, 3), "y": axis(-1, 1, 3)})
    with leased(Location(folder.store)) as guard:
        store = WritableStore(Store.open(folder.store), guard)
        store.update(replace(store.state, tf32_errors={"test_loss": error}))
    result = reusing(folder, folder.write(surface_job(), grid=square(-0.01, 0.01, 5), **tables))
    assert ("reused" in result.attrs) == ("tf32_errors" in result.attrs) == is_reused


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"model": {"call": "nets:mlp", "args": {"hidden": 4}}}, "these differ: model, weights"),
        ({"space": {"seed": 1}}, "directions (space)"),
        ({"numerics": {"precision": "bfloat16"}}, "numerics"),
        ({"grid": {"x": axis(-1, 1, 3)}}, "the number of axes"),
        ({"data": {"other": TWO_SPLITS["train"]}}, "every split (data.test, data.other)"),
        ({"data": {"test": TWO_SPLITS["test"]}}, "every split (data.test)"),
        ({"matrix": {"space.seed": [1, 2]}}, "directions (space)"),
        ({"output": "out.zarr"}, "this job's output"),
        ({"output": "out.zarr/inside"}, "this job's output"),
    ],
)
def test_another_study_is_refused_and_nothing_is_written(folder, tables, message):
    folder.run()
    job = folder.write(**{"output": "new"} | tables)
    before = files_of(folder.path)
    result = cli("run", job, "--inline", "--reuse", folder.store, "--overwrite")
    assert result.exit_code == 2
    assert message in result.stderr
    assert files_of(folder.path) == before


def test_live_objects_are_reused_only_if_they_give_the_stored_values(tmp_path):
    given = seeded(nets.mlp), nets.batches()
    older = sweep(*given, nn.CrossEntropyLoss(), x=(-1, 1, 3), y=None, output=tmp_path / "a")
    finer = {"x": (-1, 1, 5), "y": None, "reuse": tmp_path / "a"}
    result = sweep(*given, nn.CrossEntropyLoss(), **finer)
    assert json.loads(result.attrs["reused"])[0]["points"] == 3
    np.testing.assert_array_equal(result.data_loss[::2], older.data_loss)
    assert save(result, tmp_path / "a.pt", 1)["values"]["data_loss"] == pytest.approx(
        older.data_loss[2].item()
    )
    with pytest.raises(JobError, match=r"cannot be reused; at x = .* now gives data_loss"):
        sweep(*given, nn.CrossEntropyLoss(label_smoothing=0.1), **finer)


@pytest.mark.parametrize("tables", [{}, {"matrix": {"space.seed": [0, 1]}}])
def test_a_refusal_prints_the_command_that_reuses_the_store(folder, tables):
    folder.run(**tables)
    refusal = cli("run", folder.job, "--inline", "--set", "grid.x.points=5")
    _, *words = shlex.split(refusal.stderr.splitlines()[-1])
    assert "Reusing 15 of 25 points" in cli(*words).stderr
    assert open_landscape(folder.path / "out-v2.zarr").evaluated.all()
    assert "--reuse" not in cli("run", folder.job, "--inline", "--set", "space.biases=true").stderr


def test_check_says_what_is_saved_and_suggests_a_grid_that_shares_more(folder):
    run(counted(folder, square(-1, 1, 11)), inline=True)
    command = "check", counted(folder, square(-1, 1, 20), output="new"), "--reuse", folder.store
    text = cli(*command).stdout
    assert "Reuse    4 of 400 points" in text
    assert "121 of 441 points with --set grid.x.points=21 --set grid.y.points=21" in text
    assert "for 396 points" in text
    assert not (folder.path / "new").exists()


def test_the_same_command_completes_an_interrupted_takeover(folder, monkeypatch):
    folder.run(surface_job(), grid=square(-1, 1, 11))
    job, put = folder.write(surface_job(), grid=square(-1, 1, 21)), WritableStore.put

    def interrupted(store, chunk, pieces):
        if len(pieces[0][0]) > 1:
            raise KeyboardInterrupt
        put(store, chunk, pieces)

    command = "run", job, "--inline", "--reuse", folder.store, "--output", folder.path / "new"
    with monkeypatch.context() as patch:
        patch.setattr(WritableStore, "put", interrupted)
        assert "--reuse" in cli(*command).stderr
    assert "Reusing 121 of 441" in cli(*command).stderr
    assert_as_fresh(folder, open_landscape(folder.path / "new"))


@pytest.mark.slow
def test_a_matrix_on_s3_is_reused_on_ray_by_whichever_members_fit(folder, s3):
    older, newer = (f"s3://{s3.bucket}/{name}" for name in ("older", "newer"))
    folder.run(matrix={"model.args.hidden": [4, 5]}, output=older)
    grid = CLASSIFIER["grid"] | {"x": axis(-1, 1, 5)}
    matrix = {"model.args.hidden": [5], "space.seed": [1, 0]}
    job = folder.write(matrix=matrix, grid=grid, data=TWO_SPLITS | CLASSIFIER["data"])
    result = run(job, output=newer, reuse=older, workers=2)
    members = json.loads(result.attrs["members"])
    assert [name for name in members if "reused" in members[name]] == ["hidden=5,seed=0"]
    np.testing.assert_equal(
        open_directions(f"{newer}/hidden=5,seed=0"), open_directions(f"{older}/hidden=5")
    )
    assert_as_fresh(folder, result)
