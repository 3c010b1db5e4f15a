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
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from landscape_service.checkpoints.weight_files import read_weight_file, saved_folder
from landscape_service.core.errors import JobError, as_job_error

Config = Any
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
_STARTS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")
_READ_BY_TRANSFORMERS_ITSELF = ("problem_type", "quantization_config", "is_causal")
_LIBRARY_BASES = _any_of(
    r"builtins|typing|abc|torch\..*|huggingface_hub.*|transformers\.(?!models).*"
)
_SPECIAL_TOKEN = _any_of(r"(bos|eos|pad|sep|unk)_token_id")
_ANY_IMAGE_SIZE = ("UNet", "Autoencoder", "VQ")  # Those models of diffusers that are convolutional.
_MOST_SHOWN = 8
_TENSORS_APART = 7  # Comparing some of two bases' tensors is enough, and much quicker.
_WAY_OUT = (
    "Let [model] build it with the checkpoint's settings, and give checkpoints whose settings "
    'differ a job each. Adapters that differ can share a space of kind = "merge". To take the '
    "tensors alone, copy their file to another folder."
)


class Difference(NamedTuple):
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
    """A line for each of the first few that matter. Empty if none does."""
    return "".join(
        f"\n  {key}: {saved!r:.80} in the checkpoint, {own!r:.80} in the model"
        for key, saved, own in islice(filter(_matters, differences), _MOST_SHOWN)
    )


def _matters(difference: Difference) -> bool:
    return not _NEVER_MATTERS.fullmatch(difference.key.rpartition(".")[2])


def _differences(saved: Mapping[str, object], own: Mapping[str, object]) -> Iterator[Difference]:
    """Between the keys that both have, as JSON holds them."""
    for key in (key for key in saved if key in own):
        theirs, ours = (json.loads(json.dumps(each[key], default=str)) for each in (saved, own))
        if theirs != ours:
            yield Difference(key, theirs, ours)


def _unwrapped(model: nn.Module, attribute: str) -> nn.Module:
    """The module with this attribute, inside any that only wrap it."""
    while not hasattr(model, attribute) and len(children := list(model.children())) == 1:
        model = children[0]
    return model


def _adapter_differences(file: Path, model: nn.Module) -> Iterator[Difference]:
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
        starts = difference.saved, difference.own
        if difference.key == "init_lora_weights":
            if not all(start in _STARTS_THAT_KEEP_THE_BASE for start in starts):
                yield difference
        elif not _NEVER_MATTERS_IN_AN_ADAPTER.fullmatch(difference.key):
            yield difference


def _hold_other_weights(first: str | None, second: str | None) -> bool:
    """Whether two folders are at hand and differ. Two names alone may well mean one model."""
    if not (first and second) or first == second:
        return False
    with suppress(JobError, OSError):
        theirs, ours = (read_weight_file(Path(name)) for name in (first, second))
        shared = sorted(theirs.keys() & ours.keys())
        return not all(are_alike(theirs[name], ours[name]) for name in shared[::_TENSORS_APART])
    return False


def are_alike(first: Tensor, second: Tensor) -> bool:
    """Whether they are equal, but for the rounding of another dtype."""
    rounding = 1e-6 if first.dtype == second.dtype else 1e-2
    return first.shape == second.shape and torch.allclose(
        first.cpu(), second.cpu().to(first.dtype), rounding, rounding / 1e4, equal_nan=True
    )


def _model_differences(file: Path, model: nn.Module) -> Iterator[Difference]:
    saved = json.loads(file.read_bytes())
    configured = _unwrapped(model, "config")
    if is_transformers_config(config := getattr(configured, "config", None)):
        yield from _transformers_differences(file, saved, configured, config)
    elif own := _plain_settings(model) or _plain_settings(configured):
        owner = model if _plain_settings(model) else configured
        parameters = inspect.signature(type(owner).__init__).parameters.values()
        defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        if type(owner).__name__.startswith(_ANY_IMAGE_SIZE):
            own.pop("sample_size", None)
        yield from _differences(defaults | saved, own)


def _plain_settings(model: nn.Module) -> dict[str, object]:
    """As the Hub's mixin, diffusers and timm keep them."""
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
    file: Path, saved: Mapping[str, object], model: nn.Module, config: Config
) -> Iterator[Difference]:
    if "model_type" not in saved:  # Some other program wrote it.
        return
    parts = [saved, *(part for part in saved.values() if isinstance(part, Mapping))]
    if config.model_type not in (part.get("model_type") for part in parts):
        yield Difference("model_type", saved["model_type"], config.model_type)
        return
    # Its own class fills in the defaults, and translates the keys of older releases.
    yield from config_differences(type(config).from_pretrained(file.parent), config, model)


def config_differences(
    saved: Config, own: Config, model: nn.Module, prefix: str = ""
) -> Iterator[Difference]:
    """Between two configs of transformers, in the settings that this model uses."""
    theirs, ours = saved.to_dict(), own.to_dict()
    unset = dict.fromkeys([*theirs, *ours])
    for difference in _differences(unset | theirs, unset | ours):
        key = difference.key
        parts = getattr(saved, key, None), getattr(own, key, None)
        if all(map(is_transformers_config, parts)):
            yield from config_differences(*parts, model, f"{prefix}{key}.")
        elif _matters(difference) and _is_in_use(difference, saved, own, model):
            yield difference._replace(key=prefix + key)


def _is_in_use(difference: Difference, saved: Config, own: Config, model: Any) -> bool:
    """Whether a forward pass of this model of transformers can depend on the setting."""
    key = difference.key
    if key == "max_position_embeddings":
        return bool(re.search(r"dynamic|yarn|longrope", own.to_json_string()))
    if key == "problem_type" and None in (difference.saved, difference.own):
        # Where none is given it is guessed from the labels, and wrongly for several numbers.
        return difference.saved == "regression" and bool(saved.num_labels > 1)
    if _SPECIAL_TOKEN.fullmatch(key):
        is_decoder = hasattr(model, "generate") and not own.is_encoder_decoder
        if is_decoder or difference.saved is None:
            return False
        return _is_named_by(key, {type(module) for module in model.modules()})
    classes = {type(own), *(type(module) for module in model.modules())}
    return key in _READ_BY_TRANSFORMERS_ITSELF or _is_named_by(key, classes)


def _is_named_by(key: str, classes: set[type]) -> bool:
    """Whether the files that define these classes have the word, as far as they can be read."""
    names = {base.__module__ for each in classes for base in each.__mro__}
    modules = [sys.modules[name] for name in names if not _LIBRARY_BASES.fullmatch(name)]
    try:
        return any(re.search(rf"\b{re.escape(key)}\b", inspect.getsource(m)) for m in modules)
    except (OSError, TypeError):
        return True
