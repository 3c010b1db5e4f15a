"""A physics-informed network for u'' = -pi^2 sin(pi x) on [-1, 1], with u = 0 at both ends."""

import torch
from torch import Tensor, nn


def collocation_points(count: int = 128) -> list[Tensor]:
    return [torch.linspace(-1, 1, count, dtype=torch.float64)[:, None]]


def residuals(model: nn.Module, x: Tensor) -> dict[str, Tensor]:
    u = model(x.requires_grad_())
    (slope,) = torch.autograd.grad(u.sum(), x, create_graph=True)
    (curvature,) = torch.autograd.grad(slope.sum(), x, create_graph=True)
    equation = (curvature + torch.pi**2 * torch.sin(torch.pi * x)).square().mean()
    boundary = model(x.new_tensor([[-1.0], [1.0]])).square().mean()
    return {"loss": equation + boundary, "equation": equation, "boundary": boundary}


def trained_network(width: int = 24, steps: int = 300) -> nn.Module:
    model = nn.Sequential(
        nn.Linear(1, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 1)
    ).double()
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=steps, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        value = residuals(model, collocation_points()[0])["loss"]
        value.backward()
        return value

    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # A resume needs the same weights, and threads change the rounding.
    optimizer.step(loss)
    torch.set_num_threads(threads)
    return model
