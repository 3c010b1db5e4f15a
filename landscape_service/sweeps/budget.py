"""What a job needs in memory, worked out before it is allocated."""

import torch
from torch import nn

from landscape_service.console.units import size
from landscape_service.core.errors import JobError
from landscape_service.core.execution import Execution, usable_cores
from landscape_service.core.subspace import Subspace, named_tensors
from landscape_service.objective import tree
from landscape_service.objective.memory import free_memory
from landscape_service.objective.objective import Objective

_INTERPRETER_BYTES = 500_000_000
_ACTIVATIONS_PER_INPUT = 30


def weight_bytes(tensors: dict[str, torch.Tensor]) -> int:
    """In float32 at least, as they are evaluated."""
    return sum(tensor.numel() * max(tensor.element_size(), 4) for tensor in tensors.values())


def worker_bytes(objective: Objective, subspace: Subspace) -> int:
    """The model, the origin and the directions. Activations come on top."""
    return weight_bytes(named_tensors(objective.model)) + tree.byte_count(subspace.stacks)


def require_room_for_directions(model: nn.Module, moving: list[str], vectors: int) -> None:
    """`vectors` is how many copies of the moving weights are held at once, beside the model."""
    parameters = dict(model.named_parameters())
    needed = weight_bytes({name: parameters[name] for name in moving}) * vectors
    require_memory(needed, torch.device("cpu"), "The driver")


def require_memory(needed: int, device: torch.device, who: str) -> None:
    if needed > (free := free_memory(device)):
        raise JobError(
            f"{who} needs {size(needed)} of memory for this job's weights and directions, and "
            f"{size(free)} is available. Move fewer parameters with model.vary, or use a "
            "larger machine."
        )


def process_bytes(objective: Objective, subspace: Subspace) -> int:
    """What one more CPU worker adds. The origin, directions and data are shared."""
    moving = tree.byte_count(subspace.stacks) // (subspace.directions + 1)
    largest_batch = max(tree.byte_count(batches[0]) for batches in objective.splits.values())
    return _INTERPRETER_BYTES + 2 * moving + _ACTIVATIONS_PER_INPUT * min(largest_batch, 1 << 26)


def local_workers(
    execution: Execution, objective: Objective, subspace: Subspace
) -> tuple[int, float, float]:
    """How many workers this machine runs, and the CPUs and GPUs of each."""
    cores, present = usable_cores(), torch.cuda.device_count()
    gpus = float(present > 0) if execution.gpus_per_worker is None else execution.gpus_per_worker
    cpus = execution.cpus_per_worker or 1
    if gpus:
        most = int(present / gpus) if gpus > 1 else present * int(1 / gpus + 1e-6)
        if most < (execution.workers or 1):
            raise JobError(
                f"The job asks for {(execution.workers or 1) * gpus:g} GPU, and this machine has "
                f"{present}. Lower execution.workers or gpus_per_worker, or use a cluster."
            )
        workers = execution.workers or most
        return workers, min(cpus, execution.logical_cpus() / workers), gpus
    if cpus > cores:
        raise JobError(
            f"execution.cpus_per_worker is {cpus:g}, and this machine has {cores} CPU. Lower it."
        )
    host, each = torch.device("cpu"), process_bytes(objective, subspace)
    shared = worker_bytes(objective, subspace)
    require_memory(
        shared + each * (execution.workers or 1),
        host,
        f"Running {execution.workers or 1} worker(s)",
    )
    fitting = max(1, min(int(cores / cpus), (free_memory(host) - shared) // each))
    workers = execution.workers or fitting
    # Cores that memory leaves without a worker of their own become threads of the others.
    spread = cpus if execution.cpus_per_worker or execution.workers else max(1, cores // workers)
    return workers, spread, 0
