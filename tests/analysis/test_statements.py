"""What is said about a value is true of that value: labels, digits, costs and a member's state."""

import json

import nets
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure
from support import cli, seeded, stored_surface
from torch.nn import functional as F

from landscape_service import analyze, plot, sweep
from landscape_service.core.space import Space
from landscape_service.job.fetching import natural_order

DATA = nets.batches([16])
LINE = {"x": (-1, 1, 201), "y": None}


def test_each_panel_has_its_own_eigenvalue():
    models = {"first": seeded(nets.mlp, 0), "second": seeded(nets.mlp, 1)}
    options = {"x": (-1, 1, 3), "y": (-1, 1, 3), "space": {"kind": "hessian"}}
    panels = plot(sweep(models, DATA, F.cross_entropy, **options)).axes
    labels = {axes.get_title(): axes.get_xlabel() for axes in panels}
    for name, model in models.items():
        alone = plot(sweep(model, DATA, F.cross_entropy, **options))
        assert labels[name] == alone.axes[0].get_xlabel()
    assert labels["first"] != labels["second"]


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("names", "places"),
    [
        (["epoch_1.25", "epoch_1.5", "epoch_10"], [1.25, 1.5, 10]),
        (["1e-4", "1e-3", "0.5"], [1e-4, 1e-3, 0.5]),
        (["lr1e-4", "lr1e-3", "lr1e-2"], [0, 1, 2]),
        (["resnet18", "resnet50", "resnet101"], [0, 1, 2]),
    ],
)
def test_names_stay_names_unless_they_are_plainly_numbers(names, places):
    models = {name: seeded(nets.mlp, seed) for seed, name in enumerate(names)}
    found = sweep(models, DATA, F.cross_entropy, x=None, y=None, curvature={"eigenvalues": 1})
    x, y = plot(found).axes[0].lines[0].get_data()
    np.testing.assert_allclose(x, places)
    np.testing.assert_allclose(y, found.data_eigenvalue_1)


@given(st.lists(st.integers(0, 10**6), unique=True))
def test_files_sort_by_the_numbers_in_their_names(hundredths):
    names = {f"epoch_{each / 100}.pt": each for each in hundredths}
    assert sorted(names, key=natural_order) == sorted(names, key=names.get)


def test_curvature_comes_from_the_shortest_step(tmp_path):
    def steep(x):
        return np.logaddexp(20 * x - 4, 0) + np.logaddexp(-12 * x - 4, 0)

    found = analyze(stored_surface(tmp_path / "a", steep, x=(-1, 1, 21), y=None))
    shortest = (steep(-0.1) - 2 * steep(0) + steep(0.1)) / 0.01
    assert found["centre"]["x"]["curvature"] == pytest.approx(shortest)


@pytest.mark.parametrize(("scale", "width"), [(7, 0.239), (10**5, None)])
def test_a_width_has_the_digits_that_the_grid_supports(tmp_path, scale, width):
    line = stored_surface(tmp_path / "a", lambda x: scale * x**2, **LINE)
    assert analyze(line, rise=0.1)["centre"]["x"]["width"] == width


def test_a_random_line_has_no_barrier_and_a_score_no_convexity(tmp_path):
    line = stored_surface(
        tmp_path / "a",
        lambda x: 2 - x**2,
        space=Space("random", ["a"], [0.0]),
        test_accuracy=lambda x: np.exp(-9 * x**2),
        **LINE,
    )
    assert analyze(line)["barrier"] is None
    assert analyze(line)["convex"] is False
    assert analyze(line, metric="test_accuracy")["convex"] is None


def test_curvature_is_not_said_to_cost_one_pass(folder):
    folder.run(grid=None, curvature={"eigenvalues": 2})
    assert json.loads(cli("status", folder.store, "--json").stdout)["passes"] is None


def test_a_member_that_failed_is_called_so_and_its_cause_is_given_once(folder):
    torch.save(nets.mlp().state_dict(), folder.path / "a.pt")
    torch.save({"other": torch.zeros(1)}, folder.path / "b.pt")
    job = folder.write(matrix={"model.checkpoint": ["a.pt", "b.pt"], "space.seed": [0, 1, 2]})
    log = cli("run", job, "--inline").stderr
    assert log.count("Path on") == 1
    assert log.lower().count("missing") == 1
    members = json.loads(cli("status", folder.store, "--json").stdout)["members"]
    assert [member["state"] for member in members] == ["complete"] * 3 + ["failed"] * 3


def test_messages_speak_of_what_the_user_typed(folder):
    refusal = folder.refusal(space={"kind": "merge", "paths": ["a"] * 33})
    assert "space.paths has 33 entries, and takes at most 32" in refusal
    submitted = cli("submit", folder.write(output=None), "--address", "http://127.0.0.1:9")
    assert "The job names no output" in submitted.stderr


def test_text_on_the_users_own_axes_stays(tmp_path):
    axes = Figure().subplots()
    note = axes.text(-1, -1, "mine")
    plot(stored_surface(tmp_path / "a", lambda x, y: 1 + x**2 + y**2), axes)
    assert note in axes.texts
