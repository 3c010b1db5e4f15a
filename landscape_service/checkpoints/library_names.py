"""Some libraries save tensors under other names than the model's. Each is asked for its own."""

import copy
import re
import sys
import warnings
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor, nn

from landscape_service.checkpoints.weight_files import read_weight_file, saved_folder
from landscape_service.core.aliases import StateValue
from landscape_service.core.errors import JobError, as_job_error
from landscape_service.core.tensors import widened
from landscape_service.objective.seeding import seeded

_LORA_FACTOR = re.compile(
    r"(?P<stem>base_model\.model\.(?P<module>.+)\.lora_(embedding_)?)A(?P<ending>(\.weight)?)"
)


def adapter_state(contents: object, model: nn.Module) -> dict[str, Tensor] | None:
    """Renames a peft adapter's tensors, and its saved heads, to the model's names.

    Returns None unless `contents` is what peft would save for this model.
    """
    peft = sys.modules.get("peft")
    if not (peft and isinstance(model, peft.PeftModel) and isinstance(contents, Mapping)):
        return None
    tensors = model.state_dict(keep_vars=True)
    name_by_id = {id(tensor): name for name, tensor in tensors.items()}
    for with_embeddings in (False, True):
        as_saved = peft.get_peft_model_state_dict(
            model, tensors, model.active_adapter, save_embedding_layers=with_embeddings
        )
        are_the_models = all(id(tensor) in name_by_id for tensor in as_saved.values())
        if as_saved.keys() == contents.keys() and are_the_models:
            return {name_by_id[id(tensor)]: contents[name] for name, tensor in as_saved.items()}
    return None


def _adapter_folder(path: Path) -> Path | None:
    """The folder of a peft adapter, if `path` is that or its weights."""
    folder = path if path.is_dir() else path.parent
    may_be_adapter = path.is_dir() or path.stem == "adapter_model"
    return folder if may_be_adapter and (folder / "adapter_config.json").exists() else None


def adapter_factors(path: Path) -> dict[str, tuple[Tensor, Tensor]]:
    """A LoRA adapter's matrices B and A, by the name of the weight that they change."""
    saved = read_weight_file(path) if _adapter_folder(path) else {}
    matches = filter(None, map(_LORA_FACTOR.fullmatch, saved))
    return {
        f"{match['module']}.weight": (saved[f"{match['stem']}B{match['ending']}"], saved[match[0]])
        for match in matches
    }


def merged_adapter(path: Path, model: nn.Module) -> dict[str, StateValue] | None:
    """The model's weights with a peft adapter merged into them. None if `path` is no adapter."""
    if not (folder := _adapter_folder(path)):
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

        adapted = peft.PeftModel.from_pretrained(_untied_copy(model), folder, torch_device="cpu")
        if adapted.active_peft_config.is_prompt_learning:
            raise JobError(f"{path} adds a prompt, which cannot be merged into the weights.")
        if not _saves_same_names(adapted, saved):
            raise JobError(f"{path} does not fit the model: it adapts other layers.")
        return dict(adapted.merge_and_unload().state_dict())


def _untied_copy(model: nn.Module) -> nn.Module:
    """A copy of the model on the CPU, whose parameters are untied and at least float32.

    A change to one of two tied tensors then shows, and is not rounded to 16 bits.
    """
    untied = copy.deepcopy(model).cpu()
    for module in untied.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            values = widened(parameter.data).clone()
            setattr(module, name, nn.Parameter(values, parameter.requires_grad))
    return untied


def _saves_same_names(adapted: nn.Module, saved: Mapping[str, object]) -> bool:
    """Whether peft would save the names in `saved` for `adapted`, with or without embeddings."""
    state_of = sys.modules["peft"].get_peft_model_state_dict
    return any(
        state_of(adapted, save_embedding_layers=with_embeddings).keys() == saved.keys()
        for with_embeddings in (False, True)
    )


def is_adapted(model: nn.Module) -> bool:
    """Whether any of the model's modules is one of peft's."""
    return any(type(module).__module__.startswith("peft.") for module in model.modules())


def pretrained_state(path: Path, model: nn.Module) -> dict[str, StateValue] | None:
    """The state that the model's own `from_pretrained` finds in a folder, if that applies.

    Names and shapes that it could not place are kept, so that they are reported like any others.
    """
    folder = saved_folder(path)
    model_class = type(model)
    from_pretrained = getattr(model_class, "from_pretrained", None)
    if not (folder and from_pretrained and (folder / "config.json").exists()):
        return None
    options: dict[str, object] = {"output_loading_info": True, "local_files_only": True}
    if hasattr(model_class, "config_class"):  # It is of transformers, which would keep 16 bits.
        options |= {"config": model.config, "dtype": torch.float32, "ignore_mismatched_sizes": True}
    with suppress(Exception), seeded(), warnings.catch_warnings(action="ignore"):
        loaded, report = from_pretrained(folder, **options)
        missing = report["missing_keys"]
        state = {name: value for name, value in loaded.state_dict().items() if name not in missing}
        for name, saved_shape, _ in report["mismatched_keys"]:
            state[name] = torch.empty(saved_shape, device="meta")
        return state | dict.fromkeys(report["unexpected_keys"], torch.empty(0))
    return None
