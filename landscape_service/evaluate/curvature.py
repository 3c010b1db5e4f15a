"""Products of the loss's Hessian with vectors."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from landscape_service.core.errors import JobError, blame, listed
from landscape_service.core.grid import Floats
from landscape_service.core.tally import Tally
from landscape_service.core.tensors import as_vector, from_vector
from landscape_service.evaluate.replica import Replica, private_copy
from landscape_service.objective.samples import joined
from landscape_service.objective.seeding import seed_all
from landscape_service.objective.snapshot import Watch, equal


def hessian_product(
    replica: Replica, names: Sequence[str], split: str, vector: Floats, span: range | None
) -> Tally:
    """What some of a split's batches add to H @ vector, at the model's own weights."""
    objective, batches = replica.objective, replica.splits[split]
    replica.load()
    parameters = [replica.tensors[name].requires_grad_() for name in names]
    watch = Watch(objective.modules)
    like = dict(zip(names, parameters, strict=True))
    parts = from_vector(torch.tensor(vector, device=replica.device), like).values()
    total, items = np.zeros(len(vector)), 0.0

    def predictions() -> Iterator[tuple[Any, Any]]:
        for number in span or range(len(batches)):
            watch.rewind()  # What a pass caches would tie the next one to its graph.
            seed_all(number)
            inputs, targets = batches[number]
            yield objective.forward(private_copy(inputs)), targets

    with _twice_differentiable(replica.model), blame("Differentiating the loss twice"):
        is_whole = objective.loss_score.needs_whole_split
        for outputs, targets in (
            [tuple(map(joined, zip(*predictions(), strict=True)))] if is_whole else predictions()
        ):
            share, count = objective.loss_share(outputs, targets)
            if count > 0:
                slopes = _gradient(share, parameters, create_graph=True)
                along = sum(as_vector(s) @ as_vector(p) for s, p in zip(slopes, parts, strict=True))
                image = _gradient(torch.as_tensor(along), parameters, create_graph=False)
                total += torch.cat([as_vector(part) for part in image]).cpu().numpy()
                items += float(count)
    is_mean = objective.is_mean[[objective.metrics.index(objective.loss)]]
    return Tally(total[None], np.array([[items]]), is_mean)


def require_plain_weights(replica: Replica, split: str) -> None:
    """Autograd does not see what a model does to its weights outside the graph."""
    replica.load()
    with blame("Evaluating the model"):
        replica.forward(private_copy(replica.splits[split][0].inputs))
    changed = [
        name
        for name, tensor in replica.tensors.items()
        if isinstance(tensor, nn.Parameter)
        and not equal(tensor, replica.originals[id(tensor)].to(tensor))
    ]
    if changed:
        raise JobError(
            f"The model changes {listed(changed)} by itself, by merging or clamping, so its "
            "Hessian would not be that of the surface. Choose another kind of space."
        )


@contextmanager
def _twice_differentiable(model: nn.Module) -> Iterator[None]:
    """The fused attention and recurrent kernels have no second derivative."""
    enabled = torch.backends.cudnn.enabled
    is_recurrent = any(isinstance(module, nn.RNNBase) for module in model.modules())
    torch.backends.cudnn.enabled = enabled and not is_recurrent
    try:
        with sdpa_kernel(SDPBackend.MATH), torch.enable_grad():
            yield
    finally:
        torch.backends.cudnn.enabled = enabled


def _gradient(scalar: Tensor, parameters: list[Tensor], create_graph: bool) -> Sequence[Tensor]:
    if not scalar.requires_grad:
        return [torch.zeros_like(parameter) for parameter in parameters]
    return torch.autograd.grad(
        scalar, parameters, create_graph=create_graph, materialize_grads=True
    )
