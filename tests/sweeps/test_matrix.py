"""A matrix, against its members run one by one."""

import copy
import csv
import gc
import itertools
import json
import shutil
import time

import nets
import numpy as np
import pytest
import torch
import xarray as xr
from support import CLASSIFIER, axis, cli, finish, plain_metrics, seeded, spawn, surface_job
from torch import nn

from landscape_service import (
    JobError,
    analyze,
    ensemble,
    open_landscape,
    plot,
    run,
    save,
    sweep,
    train,
)
from landscape_service.api.status import status_of
from landscape_service.store.matrix import find_matrix

MATRIX = {"model": {"checkpoint": "net_*.pt"}, "space.seed": [0, 1]}
COUNTED = """
import nets, os
def batches():
    with open("draws", "a") as log:
        log.write("draw\\n")
    return nets.batches()
"""


@pytest.fixture
def checkpoints(folder):
    for number in (1, 2, 10):
        torch.save(seeded(nets.mlp, number).state_dict(), folder.path / f"net_{number}.pt")


@pytest.mark.heavy
def test_a_matrix_on_ray_equals_its_separate_runs(folder, checkpoints):
    job = folder.write(code=COUNTED, matrix=MATRIX, data={"test": {"call": "mine:batches"}})
    result = run(job, workers=2)
    assert (folder.path / "draws").read_text().count("draw") == 2  # And once to see it repeat.
    assert result.test_loss.dims == ("checkpoint", "seed", "x", "y")
    assert result.checkpoint.values.tolist() == ["net_1.pt", "net_2.pt", "net_10.pt"]
    assert len(xr.open_datatree(folder.store).children) == 6
    for name in result.checkpoint.values.tolist():
        for seed in (0, 1):
            model = {"call": "nets:mlp", "checkpoint": name}
            alone = folder.run(model=model, space={"seed": seed}, output=f"{name}{seed}")
            own = result.sel(checkpoint=name, seed=seed)
            np.testing.assert_allclose(own.test_loss, alone.test_loss, rtol=1e-5)


WATCHED = """
import nets, weakref
made = []
def model():
    with open("alive", "a") as log:
        print(sum(each() is not None for each in made), file=log)
    made.append(weakref.ref(new := nets.mlp()))
    return new
"""


@pytest.mark.heavy
@pytest.mark.parametrize(
    "tables",
    [
        {},
        {"grid": {"x": axis(-1, 1, 5), "y": axis(-1, 1, 5), "tolerance": 0.1}},
        {"grid": {"x": axis(-1, 1, 2)}, "curvature": {"eigenvalues": 1}},
    ],
)
def test_a_finished_member_frees_its_model_at_once(folder, tables):
    job = folder.write(
        code=WATCHED, model={"call": "mine:model"}, matrix={"space.seed": [0, 1, 2, 3]}, **tables
    )
    gc.disable()
    try:
        run(job, inline=True)
    finally:
        gc.enable()
    alive = list(map(int, (folder.path / "alive").read_text().split()))
    assert len(alive) >= 4
    assert alive[-1] == alive[-2] <= 1


SCALED = """
import nets, os, time
def scaled(*given, scale):
    time.sleep(0.3 * (scale > 1 and os.path.exists("slow")))
    return scale * nets.scripted(*given)
"""


def scripted(folder, scales):
    folder.scripted()
    return folder.write(
        surface_job("mine:scaled", 9, 9), SCALED, matrix={"measure.args.scale": scales}
    )


def test_values_are_added_and_removed_without_repeating_or_deleting_anything(folder):
    run(scripted(folder, [1, 2]), inline=True)
    folder.forget_calls()
    assert "3 members, 1 to do" in cli("check", scripted(folder, [3, 1, 2])).stdout
    folder.forget_calls()
    result = run(folder.job, inline=True)
    assert set(folder.evaluations().values()) == {1}
    np.testing.assert_allclose(result.test_loss, result.scale * nets.tilted(result.x, result.y))
    assert run(scripted(folder, [2]), inline=True).scale.values.tolist() == [2]
    assert open_landscape(folder.store / "scale=3").evaluated.all()


@pytest.mark.heavy
def test_members_of_different_jobs_stay_readable_but_are_never_mixed(folder, checkpoints):
    def attempt(number, seeds, *flags):
        shutil.copy(folder.path / f"net_{number}.pt", folder.path / "final.pt")
        model = {"call": "nets:mlp", "checkpoint": "final.pt"}
        job = folder.write(model=model, matrix={"space.seed": seeds})
        code = cli("run", job, "--inline", *flags).exit_code
        found = open_landscape(folder.store)
        assert found.test_loss.notnull().all()
        return code, found.seed[~found.outdated].values.tolist()

    assert attempt(1, [0, 1]) == (0, [0, 1])
    assert attempt(2, [0, 1]) == (2, [0, 1])
    assert attempt(2, [2, 0, 1]) == (2, [2])
    assert cli("status", folder.store).stdout.count("outdated") == 2
    mixed = open_landscape(folder.store).sel(y=2)
    current = mixed.test_loss.sel(seed=2)
    np.testing.assert_array_equal(plot(mixed).axes[0].lines[0].get_ydata(), current)
    assert analyze(mixed)["rows"][0]["figures"]["best"]["mean"] == current.min()
    assert analyze(mixed, select={"seed": 0})["best"] is None
    averaged = plot(open_landscape(folder.store), mean="seed", kind="heatmap", scale="linear")
    np.testing.assert_allclose(averaged.axes[0].collections[0].get_array()[-1], current)
    cli("export", folder.store, "-o", folder.path / "a.csv")
    assert (folder.path / "a.csv").read_text().count("True,True") == 2 * 15
    assert attempt(1, [0, 1, 2]) == (2, [0, 1])
    assert attempt(2, [0, 1, 2], "--overwrite") == (0, [0, 1, 2])
    (folder.path / "net_2.pt").write_bytes(b"damaged")
    job = folder.write(matrix={"model.checkpoint": ["net_1.pt", "net_10.pt"]}, output="two")
    run(job, inline=True)
    shutil.copy(folder.path / "net_2.pt", folder.path / "net_10.pt")
    assert cli("run", job, "--inline", "--overwrite", "--set", "space.seed=5").exit_code == 2
    assert open_landscape(folder.path / "two").outdated.values.tolist() == [False, True]


@pytest.mark.heavy
def test_an_interrupted_overwrite_is_resumed_without_losing_what_it_finished(folder):
    code = """
import os, nets
def model(hidden):
    if hidden == 5 and os.path.exists("interrupt"):
        raise KeyboardInterrupt
    return nets.mlp(hidden=hidden)
"""
    tables = {"model": {"call": "mine:model"}, "matrix": {"model.args.hidden": [4, 5, 6]}}
    folder.run(code=code, **tables)
    job = folder.write(**tables, data={"test": {"call": "nets:batches", "args": {"seed": 1}}})
    (folder.path / "interrupt").touch()
    assert cli("run", job, "--inline", "--overwrite").exit_code == 130
    (folder.path / "interrupt").unlink()
    written = (first := folder.store / "hidden=4/test_loss/c/0/0").stat().st_mtime_ns
    assert cli("resume", folder.store, "--inline").exit_code == 0
    assert first.stat().st_mtime_ns == written
    expected = run(job, inline=True, output=folder.path / "fresh")
    np.testing.assert_array_equal(open_landscape(folder.store).test_loss, expected.test_loss)
    assert "holds a matrix" in cli("run", folder.write(), "--inline", "--overwrite").stderr
    assert cli("run", folder.write(**tables), "--inline").exit_code == 2


def test_save_keeps_the_inputs_of_every_member(folder, checkpoints):
    folder.run(matrix={"model.checkpoint": "net_*.pt"})
    before = (other := folder.path / "net_2.pt").read_bytes()
    for store, select in (
        (folder.store, {"checkpoint": "net_1.pt"}),
        (folder.store / "checkpoint=net_1.pt", None),
    ):
        with pytest.raises(JobError, match="is an input"):
            save(store, other, (0.5, 0.5), select=select)
    assert other.read_bytes() == before


def test_seeds_that_have_not_begun_hide_no_others(folder):
    matrix = {"space.seed": [0, 1, 2], "data.test.args.seed": [0, 1]}
    whole = folder.run(matrix=matrix, grid={"x": axis(-1, 1, 5)})
    for seed in (1, 2):
        shutil.rmtree(folder.store / f"args_seed=1,seed={seed}")
    rows = analyze(part := open_landscape(folder.store))["rows"]
    assert [row["seeds"] for row in rows] == [3, 1]
    expected = whole.test_loss.sel(args_seed=1, seed=0)
    assert rows[1]["figures"]["best"]["mean"] == expected.min()
    np.testing.assert_array_equal(
        plot(part, metric="test_loss").axes[0].lines[1].get_ydata(), expected
    )


def test_a_matrix_on_s3_grows_by_what_is_new(folder, s3):
    store = f"s3://{s3.bucket}/matrix.zarr"
    run(scripted(folder, [1]), inline=True, output=store)
    folder.forget_calls()
    result = run(scripted(folder, [1, 2]), inline=True, output=store)
    assert set(folder.evaluations().values()) == {1}
    np.testing.assert_allclose(result.test_loss, result.scale * nets.tilted(result.x, result.y))


@pytest.mark.slow
def test_a_killed_matrix_resumes_side_by_side(folder):
    store = str(folder.store)
    job = scripted(folder, [1, 2, 3])
    (folder.path / "slow").touch()
    driver = spawn("run", job, "--workers", 2, "--output", store)

    def under_way():
        members = status_of(store).members if find_matrix(store) else []
        return sum(bool(found and found.evaluated > 1) for _, found in members[1:])

    deadline = time.monotonic() + 120
    while under_way() < 2:
        assert driver.poll() is None
        assert time.monotonic() < deadline
        time.sleep(0.3)
    driver.kill()
    finish(driver, -9)
    assert len({process for process, *_ in folder.calls()}) == 2
    time.sleep(2)  # Until its workers have noticed.
    missing = (~open_landscape(store).evaluated).sum("scale")
    assert "interrupted: 1 of 3" in cli("status", store).stdout
    (folder.path / "slow").unlink()
    folder.forget_calls()
    assert cli("resume", store, "--inline").exit_code == 0
    assert folder.evaluations()
    for (x, y), count in folder.evaluations().items():
        assert count == missing.sel(x=x, y=y)
    result = open_landscape(store)
    np.testing.assert_allclose(result.test_loss, result.scale * nets.tilted(result.x, result.y))


@pytest.mark.heavy
def test_a_member_that_fails_is_named_and_the_others_complete(folder, checkpoints):
    (folder.path / "net_2.pt").write_text("damaged")
    result = cli("run", folder.write(matrix=MATRIX), "--inline")
    assert result.exit_code == 2
    assert "2 of 6 members failed" in result.stderr
    assert "checkpoint = net_2.pt, seed = 0; checkpoint = net_2.pt, seed = 1:" in result.stderr
    done = open_landscape(folder.store).evaluated.all(["x", "y", "seed"])
    assert done.values.tolist() == [True, False, True]
    assert json.loads(cli("status", folder.store, "--json").stdout)["evaluated"] == 4 * 15
    assert cli("plot", folder.store, "-o", folder.path / "a.png").exit_code == 0
    assert "unfinished" in cli("analyze", folder.store).stdout


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        ({"grid.x.points": [3, 5]}, "members share grid"),
        ({"output": ["a", "b"]}, "members share grid"),
        ({"execution": {"workers": [1]}}, "members share grid"),
        ({"space.seed": []}, "one or more values"),
        ({"space.seed": 3}, "one or more values"),
        ({"space.seed": [0, 1, 0]}, "has 0 twice"),
        ({"space.seed": [0, -1]}, "the member seed = -1"),
        ({"space.sed": [0]}, "Did you mean 'seed'"),
        ({"model.checkpoint": "none_*.pt"}, "No file matches"),
        ({"model.checkpoint": ["net_1.pt", "gone.pt"]}, "gone.pt does not exist"),
        ({"model.checkpoint": ["net_1.pt", "./net_?.pt"]}, "net_1.pt twice"),
        ({"space.seed": list(range(5001)), "space.biases": [True, False]}, "limit is 10,000"),
        ({"loss.args.nothing": [1, 2]}, "2 of 2 members failed"),
    ],
)
def test_a_wrong_matrix_is_refused(folder, checkpoints, matrix, message):
    assert message in folder.refusal(matrix=matrix)


def test_members_may_not_choose_their_own_axes(folder, checkpoints):
    paths = [["net_1.pt", "net_2.pt", "net_10.pt"], ["net_2.pt", "net_1.pt", "net_10.pt"]]
    tables = {"space": {"kind": "checkpoints"}, "matrix": {"space.paths": paths}}
    assert "Give min and max" in folder.refusal(
        **tables, grid={"x": {"points": 3}, "y": {"points": 3}}
    )


@pytest.mark.heavy
def test_values_stay_text(folder):
    texts = ["../../up", "=1+1", "a b/c%2F", "$x^$</script>", "long" * 100, "long" * 101]
    code = "import nets\ndef model(note):\n    return nets.mlp()"
    base = CLASSIFIER | {"model": {"call": "mine:model"}, "grid": {"x": axis(-1, 1, 3)}}
    result = folder.run(base, code, matrix={"model.args.note": texts})
    assert result.note.values.tolist() == texts
    assert len(list(folder.store.iterdir())) == len(texts) + 1
    assert cli("export", folder.store, "-o", folder.path / "a.csv").exit_code == 0
    with (folder.path / "a.csv").open() as file:
        assert [row["note"] for row in csv.DictReader(file)][:6:3] == ["../../up", "'=1+1"]
    assert cli("plot", folder.store, "-o", folder.path / "a.svg").exit_code == 0
    cli("plot", folder.store, "-o", folder.path / "a.html")
    assert "$x^$</script>" not in (folder.path / "a.html").read_text()


class TestFieldsInPaths:
    PATTERN = "ck/{optimiser}/run{run}/step_{step}.pt"

    @pytest.fixture
    def models(self, folder):
        """Every combination but one, as files and by their labels."""
        combinations = itertools.product(["adam", "sgd"], [1, 2], [5, 100])
        models = {labels: seeded(nets.mlp, n) for n, labels in enumerate(combinations)}
        del models["sgd", 2, 100]
        for (optimiser, number, step), model in models.items():
            path = folder.path / f"ck/{optimiser}/run{number}/step_{step:03d}.pt"
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.save(model.state_dict(), path)
        return models

    def test_fields_become_dimensions(self, folder, models):
        result = folder.run(matrix={"model.checkpoint": self.PATTERN}, grid={"x": axis(-1, 1, 3)})
        assert result.test_loss.dims == ("optimiser", "run", "step", "x")
        assert result.step.values.tolist() == [5, 100]
        assert result.test_loss.sel(optimiser="sgd", run=2, step=100).isnull().all()
        for labels, model in models.items():
            expected = plain_metrics(model, nets.batches())[0]
            assert result.test_loss.loc[(*labels, 0)] == pytest.approx(expected)
        assert "complete: 7 of 7" in cli("status", folder.store).stdout

    @pytest.mark.heavy
    def test_sharpness_against_step_has_a_band_over_the_runs_that_exist(self, folder, models):
        model = {"call": "nets:mlp", "checkpoint": self.PATTERN}
        result = folder.run(model=model, grid=None, curvature={})
        axes = plot(result, mean="run").axes[0]
        for line, band, name in zip(axes.lines, axes.collections, ["adam", "sgd"], strict=True):
            sharpness = result.test_eigenvalue_1.sel(optimiser=name)
            assert line.get_xdata().tolist() == [5, 100]
            np.testing.assert_allclose(line.get_ydata(), sharpness.mean("run"))
            edge = band.get_paths()[0].vertices[:, 1]
            assert (edge.min(), edge.max()) == (sharpness.min(), sharpness.max())

    def test_a_field_in_two_paths_is_one_dimension(self, folder, models):
        ends = [["ck/sgd/run{run}/step_005.pt", "ck/sgd/run{run}/step_100.pt"]]
        tables = {"space": {"kind": "checkpoints"}, "grid": {"x": {"points": 2}}}
        assert folder.run(matrix={"space.paths": ends}, **tables).run.values.tolist() == [1]

    @pytest.mark.parametrize(
        ("pattern", "extra", "message"),
        [
            ("{a}_{b}.pt", "p_q_r.pt", "can be read as"),
            ("s{step}.pt", "s1.pt s01.pt", "the same number"),
            ("s{x}.pt", "s1.pt", "field {x} is taken"),
            ("{run}/s{step:03d}.pt", "", "plain name in braces"),
            ("none/{step}.pt", "", "No file matches"),
        ],
    )
    def test_a_wrong_pattern_is_refused(self, folder, pattern, extra, message):
        for name in extra.split():
            (folder.path / name).touch()
        assert message in folder.refusal(matrix={"model.checkpoint": pattern})


class TestLiveObjects:
    loss = nn.CrossEntropyLoss()

    def test_a_dict_of_models_gets_the_same_noise_for_the_same_seed(self):
        models = {"SGD": seeded(nets.mlp, 1), "SAM": seeded(nets.mlp, 2)}
        line = {"x": (-1, 1, 3), "y": None}
        result = sweep(models, nets.batches(), self.loss, matrix={"space.seed": range(2)}, **line)
        assert result.data_loss.dims == ("model", "seed", "x")
        alone = sweep(models["SAM"], nets.batches(), self.loss, space={"seed": 1}, **line)
        np.testing.assert_array_equal(result.data_loss.sel(model="SAM", seed=1), alone.data_loss)

    def test_modules_and_state_dicts_are_checkpoints(self):
        model, a, b = (seeded(nets.mlp, seed) for seed in range(3))
        before, data = copy.deepcopy(model.state_dict()), nets.batches()
        expected = [plain_metrics(each, data)[0] for each in (a, b)]
        space = {"kind": "checkpoints", "paths": {"first": a, "second": b.state_dict()}}
        line = sweep(model, data, self.loss, space=space, x=2, y=None)
        np.testing.assert_allclose(line.data_loss, expected, rtol=1e-6)
        assert line.x.long_name == "from first (0) to second (1)"
        matrix = {"model.checkpoint": {"a": a, "b": b.state_dict()}}
        each = sweep(model, data, self.loss, matrix=matrix, x=(-1, 1, 3), y=None)
        np.testing.assert_allclose(each.data_loss.sel(x=0, checkpoint=["a", "b"]), expected, 1e-6)
        torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)

    def test_training_and_ensembles_equal_their_job_files(self, folder, checkpoints):
        a, b = (seeded(nets.mlp, number) for number in (1, 2))
        table, data = {"kind": "bezier", "epochs": 2, "lr": 0.1}, nets.batches()
        live = train(a, data, self.loss, endpoints=[a, b], output=folder.path / "live", **table)
        base = CLASSIFIER | {"data": {"train": {"call": "nets:batches"}}, "grid": None}
        filed = train(folder.write(base, train=table | {"endpoints": ["net_1.pt", "net_2.pt"]}))
        curves = [torch.load(f"{each}/curve.pt")["nodes"] for each in (live, filed)]
        torch.testing.assert_close(*curves)
        expected = ensemble(folder.write(base, ensemble={"paths": "net_?.pt"}, output=None))
        assert ensemble(a, data, paths=[a, b])["ensemble"] == expected["ensemble"]
        assert len(ensemble(a, data, curve=live, points=3)["members"]) == 3
        with pytest.raises(JobError, match="Did you mean 'epochs'"):
            train(a, data, self.loss, endpoints=[a, b], output=folder.path / "c", epoch=2, **table)
