"""Some libraries save tensors under other names than the model's. Each is asked for its own."""

import copy
import sys
import warnings
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from landscape_service.checkpoints.weight_files import read_weight_file, saved_folder
from landscape_service.core.errors import JobError, as_job_error
from landscape_service.core.tensors import widened
from landscape_service.objective.seeding import seeded


def adapter_state(contents: Any, model: nn.Module) -> dict[str, Tensor] | None:
    """A peft adapter with its saved heads, by the model's names. None for anything else."""
    peft = sys.modules.get("peft")
    if not (peft and isinstance(model, peft.PeftModel) and isinstance(contents, Mapping)):
        return None
    tensors = model.state_dict(keep_vars=True)
    names = {id(tensor): name for name, tensor in tensors.items()}
    for embeddings in (False, True):
        saved = peft.get_peft_model_state_dict(
            model, tensors, model.active_adapter, save_embedding_layers=embeddings
        )
        if saved.keys() == contents.keys() and all(
            id(tensor) in names for tensor in saved.values()
        ):
            return {names[id(tensor)]: contents[name] for name, tensor in saved.items()}
    return None


def merged_adapter(path: Path, model: nn.Module) -> dict[str, Any] | None:
    """The model's weights with a peft adapter merged into them. None if `path` is no adapter."""
    folder = path if path.is_dir() else path.parent
    if not (
        (folder / "adapter_config.json").exists()
        and (path.is_dir() or path.stem == "adapter_model")
    ):
        return None
    saved = read_weight_file(path)
    with (
        as_job_error(
            f"Merging the adapter {path}", "It needs peft, and the model that it was trained on."
        ),
        seeded(),
        warnings.catch_warnings(action="ignore"),
    ):
        import peft

        twin = copy.deepcopy(model).cpu()
        # Each use gets its own copy, so that a change to one of two tied tensors shows.
        for module in twin.modules():
            for name, tensor in list(module.named_parameters(recurse=False)):
                own = widened(tensor.data).clone()  # Or the change would be rounded to 16 bits.
                setattr(module, name, nn.Parameter(own, tensor.requires_grad))
        adapted = peft.PeftModel.from_pretrained(twin, folder, torch_device="cpu")
        if adapted.active_peft_config.is_prompt_learning:
            raise JobError(f"{path} adds a prompt, which cannot be merged into the weights.")
        if not _has_keys(adapted, saved):
            raise JobError(f"{path} does not fit the model: it adapts other layers.")
        return dict(adapted.merge_and_unload().state_dict())


def _has_keys(adapted: Any, saved: Mapping[str, Any]) -> bool:
    own = partial(sys.modules["peft"].get_peft_model_state_dict, adapted)
    return any(own(save_embedding_layers=both).keys() == saved.keys() for both in (False, True))


def is_adapted(model: nn.Module) -> bool:
    return any(type(module).__module__.startswith("peft.") for module in model.modules())


def pretrained_state(path: Path, model: nn.Module) -> dict[str, Any] | None:
    """What the model's own `from_pretrained` finds in a folder. None if that does not apply.

    Names and shapes that it could not place are kept, so that they are reported like any others.
    """
    folder = saved_folder(path)
    if not (folder and hasattr(model, "from_pretrained") and (folder / "config.json").exists()):
        return None
    kind: Any = type(model)
    options: dict[str, Any] = {"output_loading_info": True, "local_files_only": True}
    if hasattr(kind, "config_class"):  # That of transformers, which would otherwise keep 16 bits.
        options |= {"config": model.config, "dtype": torch.float32, "ignore_mismatched_sizes": True}
    with suppress(Exception), seeded(), warnings.catch_warnings(action="ignore"):
        twin, report = kind.from_pretrained(folder, **options)
        state = {n: t for n, t in twin.state_dict().items() if n not in report["missing_keys"]}
        for name, saved_shape, _ in report["mismatched_keys"]:
            state[name] = torch.empty(saved_shape, device="meta")
        return state | dict.fromkeys(report["unexpected_keys"], torch.empty(0))
    return None
