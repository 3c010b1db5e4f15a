"""How much memory workers take, and how many this machine can run."""

import torch

from landscape_service.core.errors import JobError
from landscape_service.core.execution import Execution, usable_cores
from landscape_service.core.tensors import named_tensors
from landscape_service.objective import tree
from landscape_service.objective.memory import ADVICE, free_memory, require_memory, weight_bytes
from landscape_service.objective.objective import Objective

_INTERPRETER_BYTES = 450_000_000
_ACTIVATIONS_PER_INPUT = 30


def published_bytes(objective: Objective) -> int:
    """The memory of the model's tensors, in the dtypes that they were loaded in."""
    return weight_bytes(named_tensors(objective.model).values(), widened=False)


def process_bytes(objective: Objective, activations: int | None = None) -> int:
    """The memory that one more CPU worker adds. The origin, directions and data are shared."""
    if activations is None:
        largest_batch = max(tree.byte_count(batches[0]) for batches in objective.splits.values())
        activations = _ACTIVATIONS_PER_INPUT * min(largest_batch, 1 << 26)
    largest = max(weight_bytes([tensor]) for tensor in objective.model.parameters())
    return _INTERPRETER_BYTES + objective.working_bytes + largest + activations


def local_workers(execution: Execution, objective: Objective) -> tuple[int, float, float]:
    """How many workers this machine runs, and the CPUs and GPUs of each."""
    cores, present = usable_cores(), torch.cuda.device_count()
    gpus = float(present > 0) if execution.gpus_per_worker is None else execution.gpus_per_worker
    cpus = execution.cpus_per_worker or 1
    if gpus:
        most = present * int(1 / gpus + 1e-6)
        if most < (execution.workers or 1):
            lower = "Lower execution.workers or gpus_per_worker"
            way_out = lower if present else "Set execution.gpus_per_worker to 0"
            raise JobError(
                f"The job asks for {(execution.workers or 1) * gpus:g} GPU, and this machine has "
                f"{present}. {way_out}, or use a cluster."
            )
        workers = execution.workers or most
        return workers, min(cpus, execution.logical_cpus() / workers), gpus
    if cpus > cores:
        raise JobError(
            f"execution.cpus_per_worker is {cpus:g}, and this machine has {cores} CPU. Lower it."
        )
    host, each, least = torch.device("cpu"), process_bytes(objective), execution.workers or 1
    shared = published_bytes(objective)
    advice = f"Lower execution.workers. {ADVICE}" if least > 1 else ADVICE
    require_memory(shared + each * least, host, f"Running {least} worker(s)", advice)
    fitting = max(1, min(int(cores / cpus), (free_memory(host) - shared) // each))
    workers = execution.workers or fitting
    # Cores that memory leaves without a worker of their own become threads of the others.
    spread = cpus if execution.cpus_per_worker or execution.workers else max(1, cores // workers)
    return workers, spread, 0
