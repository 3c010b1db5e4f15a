"""What makes training faster and changes only rounding: channels-last, and TF32 on a GPU."""

import torch
from torch import Tensor, nn

from landscape_service.core.aliases import ModelInputs, Targets
from landscape_service.evaluate.feed import start_of
from landscape_service.evaluate.numerics import switched_on
from landscape_service.evaluate.replica import Replica, private_copy
from landscape_service.evaluate.tf32 import SHARE_OF_LOSS
from landscape_service.evaluate.verify import agree
from landscape_service.objective import tree
from landscape_service.objective.objective import Batch
from landscape_service.objective.seeding import seeded

# Channels-last is used if, on this many samples, it agrees this well with the usual layout.
_SAMPLES = 4
_TOLERANCE = 1e-3


def takes_channels_last(replica: Replica, batch: Batch, training: bool = False) -> bool:
    """Whether the model, on a CPU, computes the same from images that are channels-last.

    No timing decides, so a resume comes to the same answer.
    """
    has_images = any(tensor.ndim == 4 for tensor in tree.tensors(batch.inputs))
    convolves = any(isinstance(module, nn.Conv2d) for module in replica.model.modules())
    if not (has_images and convolves and replica.device.type == "cpu"):
        return False
    try:
        inputs, targets = start_of(batch, _SAMPLES)
        usual = _result(replica, private_copy(inputs), targets, training)
        channels_last = _result(
            replica, private_copy(inputs, channels_last=True), targets, training
        )
    except Exception:  # Such as a `view` that needs the usual layout.
        return False
    finally:
        replica.restore()
    return agree(channels_last, usual, _TOLERANCE)


def _result(replica: Replica, inputs: ModelInputs, targets: Targets, training: bool) -> Tensor:
    """The outputs, and in training the loss's gradient too, as one vector."""
    objective = replica.objective
    replica.load()
    replica.model.train(training)
    with seeded(), torch.set_grad_enabled(training):
        outputs = objective.forward(inputs)
        tensors = tree.tensors(outputs)
        if training:
            trained = [p for p in replica.model.parameters() if p.requires_grad]
            loss = objective.loss_share(outputs, targets)[0]
            tensors += torch.autograd.grad(loss, trained, materialize_grads=True)
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def is_tf32_close(replica: Replica) -> bool:
    """Whether TF32 leaves the first batch's loss within 0.1% of float32's."""
    if replica.device.type != "cuda":
        return False
    inputs, targets = replica.splits["train"][0]

    def loss(allows_tf32: bool) -> float:
        replica.load()
        # With the benchmark, since cuDNN keeps the algorithm that it first chose for a shape.
        with switched_on(["cudnn_benchmark", "tf32"] if allows_tf32 else ["cudnn_benchmark"]):
            outputs = replica.forward(private_copy(inputs))
            return float(replica.objective.loss_share(outputs, targets)[0])

    exact = loss(allows_tf32=False)
    return abs(loss(allows_tf32=True) - exact) <= SHARE_OF_LOSS * abs(exact)
