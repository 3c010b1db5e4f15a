"""Compares the settings that a library saved beside a checkpoint with those of the model.

The same tensors are another function under another `lora_alpha` or `rope_theta`. So any setting
that differs is refused, unless it is known only to describe the model.
"""

import inspect
import json
import re
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, is_dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from landscape_service.checkpoints.weight_files import read_weight_file, saved_folder
from landscape_service.core.errors import JobError, as_job_error

TransformersConfig: TypeAlias = Any
"""A config object of transformers, which is an optional dependency."""


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns))


_NEVER_MATTERS = _any_of(
    r"_.*|.*version|.*name_or_path|revision|auto_map(ping)?|architectures|id2label|label2id",
    r"(torch_)?dtype|use_cache|output_(attentions|hidden_states)|return_dict|torchscript",
    # Only training or the constructor reads these.
    r".*(dropout|pdrop|layerdrop|drop_?path|drop_rate|stochastic_depth).*|.*_drop",
    r"mask_(time|feature)_.*|apply_spec_augment|.*jitter_noise|gradient_checkpointing",
    r"initializer_.*|init_std|init_weights",
    # The tensors' names and shapes show these, and with `vary` a head may differ.
    r"vocab_size|num_labels|num_classes",
)
_NEVER_MATTERS_IN_AN_ADAPTER = _any_of(
    r"inference_mode|task_type|fan_in_fan_out",
    r"(loftq|eva|corda|astra|lora_ga|runtime|megatron)_config|megatron_core",
    r"(target|exclude)_(modules|parameters)|modules_to_save|layers_(to_transform|pattern)|bias",
)
# The values of `init_lora_weights` that leave the base model's weights as they are.
_STARTS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")
_READ_BY_TRANSFORMERS_ITSELF = ("problem_type", "quantization_config", "is_causal")
# The modules of base classes that many models share, and that say nothing about any one of them.
_LIBRARY_BASES = _any_of(
    r"builtins|typing|abc|torch\..*|huggingface_hub.*|transformers\.(?!models).*"
)
_SPECIAL_TOKEN = _any_of(r"(bos|eos|pad|sep|unk)_token_id")
_ANY_IMAGE_SIZE = ("UNet", "Autoencoder", "VQ")  # Those models of diffusers that are convolutional.
_MOST_SHOWN = 8  # Differences in one message.
_TENSORS_APART = 7  # Comparing some of two bases' tensors is enough, and much quicker.
_WAY_OUT = (
    "Let [model] build it with the checkpoint's settings, and give checkpoints whose settings "
    'differ a job each. Adapters that differ can share a space of kind = "merge". To take the '
    "tensors alone, copy their file to another folder."
)


class Difference(NamedTuple):
    """A setting, with its value in the checkpoint and its value in the model."""

    key: str
    saved: object
    own: object


def require_same_settings(path: Path, model: nn.Module) -> None:
    """Raises if the checkpoint at `path` was saved with settings that change the function."""
    if not (folder := saved_folder(path)):
        return
    finders = {"adapter_config.json": _adapter_differences, "config.json": _model_differences}
    for name, find in finders.items():
        if not (file := folder / name).exists():
            continue
        with as_job_error(f"Reading {file}"), warnings.catch_warnings(action="ignore"):
            differences = described(find(file, model))
        if differences:
            raise JobError(
                f"{file} describes another function than the model:{differences}\n{_WAY_OUT}"
            )


def described(differences: Iterable[Difference]) -> str:
    """Describes the first few differences that matter, a line each. Empty if none matters."""
    return "".join(
        f"\n  {key}: {saved!r:.80} in the checkpoint, {own!r:.80} in the model"
        for key, saved, own in islice(filter(_matters, differences), _MOST_SHOWN)
    )


def _matters(difference: Difference) -> bool:
    """Whether the setting might change what a model computes, to judge by its name."""
    name = difference.key.rpartition(".")[2]
    return not _NEVER_MATTERS.fullmatch(name)


def _differences(saved: Mapping[str, object], own: Mapping[str, object]) -> Iterator[Difference]:
    """The differences in the keys that both have. Values are compared as JSON would hold them."""
    for key in saved:
        if key not in own:
            continue
        saved_value = _as_json(saved[key])
        own_value = _as_json(own[key])
        if saved_value != own_value:
            yield Difference(key, saved_value, own_value)


def _as_json(value: object) -> object:
    return json.loads(json.dumps(value, default=str))


def _unwrapped(model: nn.Module, attribute: str) -> nn.Module:
    """The module with this attribute, inside any that only wrap it."""
    while not hasattr(model, attribute):
        children = list(model.children())
        if len(children) != 1:
            break
        model = children[0]
    return model


def _adapter_differences(file: Path, model: nn.Module) -> Iterator[Difference]:
    """The differences between a saved peft config and that of the model's active adapter."""
    model = _unwrapped(model, "peft_config")
    if not (configs := getattr(model, "peft_config", None)):
        return
    active = getattr(model, "active_adapter", None)
    own = configs[active] if isinstance(active, str) else next(iter(configs.values()))
    saved = sys.modules["peft"].PeftConfig.from_pretrained(str(file.parent))
    if any(getattr(module, "merged", False) for module in model.modules()):
        yield Difference("merged into the base", False, True)
    bases = saved.base_model_name_or_path, own.base_model_name_or_path
    if _hold_other_weights(*bases):
        yield Difference("base model", *bases)
    for difference in _differences(saved.to_dict(), own.to_dict()):
        if difference.key == "init_lora_weights":
            starts = difference.saved, difference.own
            if not all(start in _STARTS_THAT_KEEP_THE_BASE for start in starts):
                yield difference
        elif not _NEVER_MATTERS_IN_AN_ADAPTER.fullmatch(difference.key):
            yield difference


def _hold_other_weights(first: str | None, second: str | None) -> bool:
    """Whether two folders are at hand and differ. Two names alone may well mean one model."""
    if not (first and second) or first == second:
        return False
    with suppress(JobError, OSError):
        first_state = read_weight_file(Path(first))
        second_state = read_weight_file(Path(second))
        sampled = sorted(first_state.keys() & second_state.keys())[::_TENSORS_APART]
        return not all(are_alike(first_state[name], second_state[name]) for name in sampled)
    return False


def are_alike(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors are equal, but for the rounding of another dtype."""
    if first.shape != second.shape:
        return False
    rounding = 1e-6 if first.dtype == second.dtype else 1e-2
    converted = second.cpu().to(first.dtype)
    return torch.allclose(
        first.cpu(), converted, rtol=rounding, atol=rounding / 1e4, equal_nan=True
    )


def _model_differences(file: Path, model: nn.Module) -> Iterator[Difference]:
    """The differences between a saved `config.json` and the model's own settings."""
    saved = json.loads(file.read_bytes())
    configured = _unwrapped(model, "config")
    config = getattr(configured, "config", None)
    if is_transformers_config(config):
        yield from _transformers_differences(file, saved, configured, config)
        return
    owner = model if _plain_settings(model) else configured
    own = _plain_settings(owner)
    if not own:
        return
    if type(owner).__name__.startswith(_ANY_IMAGE_SIZE):
        own.pop("sample_size", None)
    yield from _differences(_constructor_defaults(owner) | saved, own)


def _constructor_defaults(model: nn.Module) -> dict[str, object]:
    parameters = inspect.signature(type(model).__init__).parameters
    return {
        name: parameter.default
        for name, parameter in parameters.items()
        if parameter.default is not parameter.empty
    }


def _plain_settings(model: nn.Module) -> dict[str, object]:
    """A copy of the settings that the Hub's mixin, diffusers or timm keeps on a model, if any."""
    for attribute in ("_hub_mixin_config", "config", "pretrained_cfg"):
        settings = getattr(model, attribute, None)
        if is_dataclass(settings) and not isinstance(settings, type):
            return asdict(settings)
        if isinstance(settings, Mapping):
            return dict(settings)
    return {}


def is_transformers_config(value: object) -> bool:
    transformers = sys.modules.get("transformers")
    return bool(transformers and isinstance(value, transformers.PretrainedConfig))


def _transformers_differences(
    file: Path, saved: Mapping[str, object], model: nn.Module, config: TransformersConfig
) -> Iterator[Difference]:
    """The differences between `file`, which holds `saved`, and a model of transformers."""
    if "model_type" not in saved:  # Some other program wrote it.
        return
    parts = [saved, *(part for part in saved.values() if isinstance(part, Mapping))]
    if config.model_type not in (part.get("model_type") for part in parts):
        yield Difference("model_type", saved["model_type"], config.model_type)
        return
    # Its own class fills in the defaults, and translates the keys of older releases.
    yield from config_differences(type(config).from_pretrained(file.parent), config, model)


def config_differences(
    saved: TransformersConfig, own: TransformersConfig, model: nn.Module, prefix: str = ""
) -> Iterator[Difference]:
    """The differences between two configs of transformers, in the settings that `model` uses."""
    saved_settings = saved.to_dict()
    own_settings = own.to_dict()
    unset = dict.fromkeys([*saved_settings, *own_settings])
    for difference in _differences(unset | saved_settings, unset | own_settings):
        key = difference.key
        saved_part = getattr(saved, key, None)
        own_part = getattr(own, key, None)
        if is_transformers_config(saved_part) and is_transformers_config(own_part):
            yield from config_differences(saved_part, own_part, model, f"{prefix}{key}.")
        elif _matters(difference) and _is_in_use(difference, saved, own, model):
            yield difference._replace(key=prefix + key)


def _is_in_use(
    difference: Difference, saved: TransformersConfig, own: TransformersConfig, model: nn.Module
) -> bool:
    """Whether a forward pass of this model of transformers can depend on the setting."""
    key = difference.key
    if key == "max_position_embeddings":
        return bool(re.search(r"dynamic|yarn|longrope", own.to_json_string()))
    if key == "problem_type" and None in (difference.saved, difference.own):
        # Where none is given it is guessed from the labels, and wrongly for several numbers.
        return difference.saved == "regression" and bool(saved.num_labels > 1)
    module_classes: set[type] = {type(module) for module in model.modules()}
    if _SPECIAL_TOKEN.fullmatch(key):
        is_decoder = hasattr(model, "generate") and not own.is_encoder_decoder
        if is_decoder or difference.saved is None:
            return False
        return _is_named_by(key, module_classes)
    return key in _READ_BY_TRANSFORMERS_ITSELF or _is_named_by(key, {type(own), *module_classes})


def _is_named_by(key: str, classes: set[type]) -> bool:
    """Whether the files that define these classes have the word. True if one cannot be read."""
    names = {base.__module__ for kind in classes for base in kind.__mro__}
    modules = [sys.modules[name] for name in names if not _LIBRARY_BASES.fullmatch(name)]
    word = re.compile(rf"\b{re.escape(key)}\b")
    try:
        return any(word.search(inspect.getsource(module)) for module in modules)
    except (OSError, TypeError):
        return True
