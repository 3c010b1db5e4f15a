"""The functions that stand in for torch-secorder's."""

import copy

import nets
import pytest
import torch
from torch import nn
from torch_secorder.analysis import landscape as secorder

import landscape_service as ours


@pytest.fixture
def problem():
    ((x, y),) = nets.batches([16])
    return nets.batchnorm_net().eval(), nn.CrossEntropyLoss(), x, y


@pytest.mark.parametrize(
    "options",
    [{}, {"alpha_range": (2, -3), "num_points": 7}, {"num_points": 1}, {"num_points": 6000}],
)
def test_a_line_is_what_torch_secorder_returns(problem, options):
    given = *problem, secorder.create_random_direction(problem[0])
    found = ours.compute_loss_surface_1d(*given, **options)
    torch.testing.assert_close(found, secorder.compute_loss_surface_1d(*given, **options))


@pytest.mark.heavy
@pytest.mark.parametrize(
    "options", [{}, {"alpha_range": (0, 1), "beta_range": (-3, 2), "num_points": 80}]
)
def test_a_plane_is_what_torch_secorder_returns(problem, options):
    given = *problem, *(ours.create_random_direction(problem[0]) for _ in range(2))
    found = ours.compute_loss_surface_2d(*given, **options)
    torch.testing.assert_close(found, secorder.compute_loss_surface_2d(*given, **options))


def test_a_float64_model_gives_float64(problem):
    model, loss, x, y = problem
    direction = ours.create_random_direction(model.double())
    alphas, losses = ours.compute_loss_surface_1d(
        model, loss, x.double(), y, direction, num_points=3
    )
    assert alphas.dtype == losses.dtype == torch.float64
    assert losses[1].item() == pytest.approx(loss(model(x.double()), y).item(), rel=1e-14)


def test_directions_have_norm_one_and_follow_the_global_generator(problem):
    def draw(**options):
        return ours.create_random_direction(problem[0], **options)

    torch.manual_seed(1)
    first, second = draw(), draw()
    torch.manual_seed(1)
    assert torch.equal(draw()[0], first[0])
    assert not torch.equal(first[0], second[0])
    assert torch.equal(draw(seed=3)[0], draw(seed=3)[0])
    assert [part.shape for part in first] == [p.shape for p in problem[0].parameters()]
    assert [part.norm().item() for part in first] == pytest.approx([1] * 6)
    torch.testing.assert_close(
        draw(normalize="filter")[0].norm(dim=1), problem[0][0].weight.norm(dim=1)
    )


def test_the_model_is_left_as_it_was_after_an_exception(problem):
    model, _, x, y = problem
    model.train()[1].eval()
    model(x).sum().backward()
    direction = ours.create_random_direction(model)
    state, memory, gradient = (
        copy.deepcopy(model.state_dict()),
        model[0].weight.data_ptr(),
        model[0].weight.grad,
    )
    generator = torch.get_rng_state()

    def failing(outputs, targets):
        if not torch.equal(model[0].weight, state["0.weight"]):
            raise KeyError("the user's own")
        return outputs.sum()

    with pytest.raises(KeyError, match="the user's own"):
        ours.compute_loss_surface_1d(model, failing, x, y, direction)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert [layer.training for layer in model] == [True, False, True, True, True]
    assert model[0].weight.data_ptr() == memory
    assert model[0].weight.grad is gradient
    assert torch.equal(torch.get_rng_state(), generator)


def test_a_wrong_direction_is_refused(problem):
    direction = ours.create_random_direction(problem[0])
    with pytest.raises(ValueError, match="5 tensors"):
        ours.compute_loss_surface_1d(*problem, direction[:-1])
    with pytest.raises(ValueError, match="wrong shape"):
        ours.compute_loss_surface_1d(*problem, [direction[0][:1], *direction[1:]])
