"""Writes a model with other weights as a folder that its own `from_pretrained` opens."""

import logging
import re
import sys
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from landscape_service.checkpoints.state_dicts import load_state, read_state
from landscape_service.core.aliases import StateValue
from landscape_service.core.errors import JobError, as_job_error, listed
from landscape_service.objective.snapshot import equal, working_copy

MARK = ".written-by-landscape-save"
WEIGHTS_IN_A_FOLDER = re.compile(r"(adapter_|pytorch_|diffusion_pytorch_)?model[.-].*|curve\.pt")

log = logging.getLogger(__name__)


def require_saveable(model: nn.Module, target: Path) -> None:
    """Raises unless the model knows how to write a folder."""
    if not hasattr(model, "save_pretrained"):
        raise JobError(
            f"{target} names a folder, but the model has no `save_pretrained`. Name a file that "
            "ends in .safetensors or .pt."
        )


def write_folder(model: nn.Module, state: Mapping[str, StateValue], folder: Path) -> None:
    """Saves the model with this state, and with its tokenizer or processor. It stays as it was."""
    own = model.state_dict()
    tensors = {name: value for name, value in state.items() if isinstance(value, Tensor)}
    changed = [name for name, value in tensors.items() if not equal(value, own[name].to(value))]
    # All of it is widened if any is, since a folder has one dtype, which must not round the point.
    widens = any(value.dtype != own[name].dtype for name, value in tensors.items())
    with as_job_error("Saving the model"), working_copy([model], torch.device("cpu"), widens):
        load_state(model, state, widens)
        model.save_pretrained(folder)  # type: ignore[operator]
        written = read_state(folder, model)
    lost = [
        name for name in changed if name not in written or not equal(written[name], state[name])
    ]
    if lost:
        raise JobError(
            f"The model's `save_pretrained` leaves out {listed(lost, 2)}, which moved. Name a file "
            "that ends in .safetensors or .pt."
        )
    _save_processor(getattr(model, "name_or_path", ""), folder)
    (folder / MARK).touch()


def _save_processor(source: str, folder: Path) -> None:
    """Copies the tokenizer or processor of the model that transformers loaded from `source`."""
    transformers = sys.modules.get("transformers")
    if not (source and transformers):
        return
    try:
        processor = transformers.AutoProcessor.from_pretrained(source, trust_remote_code=False)
    except (ImportError, OSError, ValueError) as error:
        log.info("No tokenizer or processor is saved: %s", str(error).strip().splitlines()[0])
        return
    processor.save_pretrained(folder)


def move_into(draft: Path, target: Path) -> None:
    """Moves a saved folder's files into `target`, in place of any weights that it holds."""
    target.mkdir(exist_ok=True)
    new_names = {file.name for file in draft.iterdir()}
    stale = [file for file in target.iterdir() if WEIGHTS_IN_A_FOLDER.fullmatch(file.name)]
    for file in draft.iterdir():
        file.replace(target / file.name)
    for file in stale:
        if file.name not in new_names and file.suffix in (".safetensors", ".bin", ".json"):
            file.unlink()
