"""Whether to give a model its images channels-last, in which a CPU convolves and pools faster."""

from typing import Any

import torch
from torch import Tensor, nn

from landscape_service.evaluate.feed import start_of
from landscape_service.evaluate.replica import Replica, private_copy
from landscape_service.evaluate.verify import agree
from landscape_service.objective import tree
from landscape_service.objective.objective import Batch
from landscape_service.objective.seeding import seeded

_SAMPLES = 4
_TOLERANCE = 1e-3


def takes_channels_last(replica: Replica, batch: Batch, training: bool = False) -> bool:
    """If that changes nothing but rounding. It goes by no timing, so a resume decides alike."""
    has_images = any(tensor.ndim == 4 for tensor in tree.tensors(batch.inputs))
    convolves = any(isinstance(module, nn.Conv2d) for module in replica.model.modules())
    if not (has_images and convolves and replica.device.type == "cpu"):
        return False
    try:
        inputs, targets = start_of(batch, _SAMPLES)
        plain, last = (
            _result(replica, private_copy(inputs, layout), targets, training)
            for layout in (False, True)
        )
    except Exception:  # Such as a `view` that needs the usual layout.
        return False
    finally:
        replica.restore()
    return agree(last, plain, _TOLERANCE)


def _result(replica: Replica, inputs: Any, targets: Any, training: bool) -> Tensor:
    """The outputs, and in training their gradients too, as one vector."""
    objective = replica.objective
    replica.load()
    replica.model.train(training)
    with seeded(), torch.set_grad_enabled(training):
        found = tree.tensors(outputs := objective.forward(inputs))
        if training:
            trained = [p for p in replica.model.parameters() if p.requires_grad]
            loss = objective.loss_share(outputs, targets)[0]
            found += torch.autograd.grad(loss, trained, materialize_grads=True)
    return torch.cat([tensor.detach().flatten() for tensor in found])
