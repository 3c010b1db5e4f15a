"""An axis with no limits gets a range that shows the basin and its walls."""

import math
import shutil

import nets
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import seeded
from torch.nn import functional as F

from landscape_service import open_landscape, run, sweep
from landscape_service.sweeps.ranges import _first_reach


@given(st.floats(-4, 3), st.sampled_from([1, 2, 6]), st.booleans())
def test_the_search_ends_just_past_the_wall(exponent, power, overflows):
    wall = 10**exponent

    def change(reach):
        return math.nan if overflows and reach >= wall else (reach / wall) ** power

    assert wall * 0.999 <= _first_reach(change, 1.0) <= wall * 1.42


def test_a_loss_that_levels_off_gets_the_reach_of_half_its_change():
    assert 0.54 <= _first_reach(math.tanh, 5.0) <= 0.78


@pytest.mark.parametrize("scale", [1e-3, 1.0, 1e3])
def test_each_hessian_axis_gets_its_own_range_whatever_the_scale_of_the_loss(scale):
    model = torch.nn.Linear(2, 1, bias=False).double()
    model.weight.data.zero_()
    inputs = torch.tensor([[10.0, 0], [-10, 0], [0, 0.1], [0, -0.1]], dtype=torch.float64)
    batches = [(inputs * scale, torch.full((4, 1), scale, dtype=torch.float64))]
    plane = sweep(model, batches, F.mse_loss, x=3, y=3, space={"kind": "hessian"})
    # The loss is 1 + 50 x^2 + 0.005 y^2 times a constant, so tenfold at 0.42 and at 42.
    assert plane.x.values.tolist() == [-0.5, 0, 0.5]
    assert plane.y.values.tolist() == [-50, 0, 50]


def test_a_matrix_shares_the_range_and_keeps_it(folder):
    for name, scale in {"b": 1, "a": 30}.items():
        state = {key: scale * value for key, value in seeded(nets.mlp).state_dict().items()}
        torch.save(state, folder.path / f"{name}.pt")
    grid = {"x": {"points": 5}}
    first = folder.run(grid=grid, matrix={"model.checkpoint": ["b.pt"]})
    assert first.test_loss[0, [0, -1]].mean() > first.test_loss[0, 2] + 1
    both = folder.run(grid=grid, matrix={"model.checkpoint": ["a.pt", "b.pt"]})
    for name in "ab":
        np.testing.assert_array_equal(
            open_landscape(folder.store / f"checkpoint={name}.pt").x, first.x
        )
    assert both.evaluated.all()
    shutil.rmtree(folder.store)
    alone = run(folder.write(grid=grid, matrix={"model.checkpoint": ["a.pt"]}), inline=True)
    assert alone.x[-1] != first.x[-1]
