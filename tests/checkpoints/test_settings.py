"""A checkpoint is its tensors and its settings: it has its own loss, or is refused by name."""

import copy
import json
from argparse import Namespace
from functools import partial

import diffusers
import huggingface_hub
import lightning
import nets
import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file
from support import seeded
from tiny_transformers import IDS, tiny
from torch import nn
from torch.nn import functional as F

from landscape_service import JobError, sweep
from landscape_service.checkpoints.state_dicts import load_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

TEXT = {"input_ids": IDS, "labels": IDS}
ROPE = {"rope_type": "default", "rope_theta": 3.0}


def ends(model, batches, paths, loss=None, **options):
    space = {"kind": "checkpoints", "paths": paths}
    return sweep(model, batches, loss, space=space, x=2, y=None, **options).data_loss.values


def causal(kind=transformers.LlamaForCausalLM, **settings):
    return tiny(kind, **{"num_key_value_heads": 2} | settings)


def adapter(folder, **settings):
    config = peft.LoraConfig(**{"r": 2, "lora_alpha": 2, "target_modules": ["0"]} | settings)
    model = peft.get_peft_model(seeded(nets.mlp), config).eval()
    for parameter in filter(lambda p: p.requires_grad, model.parameters()):
        parameter.data += torch.rand_like(parameter) * len(folder.name)
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"lora_alpha": 16}, "lora_alpha: 16 in the checkpoint, 2 in the model"),
        ({"use_rslora": True}, "use_rslora"),
        ({"alpha_pattern": {"0": 9}}, "alpha_pattern"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"target_modules": ["0", "2"]}, "extra: base_model.model.2.lora_A"),
        ({"use_dora": True}, "lora_magnitude_vector"),
    ],
)
def test_an_adapter_that_is_another_function_is_refused_by_name(tmp_path, settings, named):
    model, paths = adapter(tmp_path / "a"), [tmp_path / "a", tmp_path / "other"]
    adapter(paths[1], **settings)
    with pytest.raises(JobError, match=named):
        ends(model, nets.batches(), paths, F.cross_entropy, vary=["*lora_*"], output=tmp_path / "o")
    assert not (tmp_path / "o").exists()


def test_what_only_describes_an_adapter_is_ignored(tmp_path):
    paths, ((x, y),) = [tmp_path / "a", tmp_path / "other"], nets.batches([9])
    models = adapter(paths[0]), adapter(paths[1], lora_dropout=0.3, init_lora_weights="gaussian")
    found = ends(models[0], [(x, y)], paths, F.cross_entropy, vary=["*lora_*"])
    np.testing.assert_allclose(found, [F.cross_entropy(m(x), y).item() for m in models], 1e-5)


@pytest.mark.parametrize(
    ("saved", "named"),
    [
        ({"rope_parameters": ROPE}, "rope_parameters"),
        ({"rms_norm_eps": 0.1}, "rms_norm_eps: 0.1 in the checkpoint"),
        ({"hidden_act": "relu"}, "hidden_act"),
        ({"num_attention_heads": 4, "num_key_value_heads": 4}, "num_attention_heads"),
        ({"kind": transformers.MistralForCausalLM}, "model_type"),
        ({"vocab_size": 25}, r"wrong shape: .*\[25, 16\] in the file, \[23, 16\] in the model"),
    ],
)
def test_a_transformer_that_is_another_function_is_refused_by_name(tmp_path, saved, named):
    causal(**saved).save_pretrained(tmp_path)
    for path in (tmp_path, tmp_path / "model.safetensors"):
        with pytest.raises(JobError, match=named) as refusal:
            load_checkpoint(causal(), path)
        assert "missing" not in str(refusal.value)


def test_what_only_describes_a_transformer_is_ignored(tmp_path):
    tuned = causal(
        attention_dropout=0.2, eos_token_id=5, use_cache=False, max_position_embeddings=99
    )
    tuned.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config |= {"transformers_version": "4.1.0", "trained_by": "a script", "torch_dtype": "float16"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    found = ends(model := causal(), [TEXT], [model, tmp_path])
    assert found[1] == pytest.approx(tuned(**TEXT).loss.item(), rel=1e-5)


class OnTheHub(nn.Linear, huggingface_hub.PyTorchModelHubMixin):
    def __init__(self, temperature: float = 1.0, dropout: float = 0.0):
        super().__init__(4, 3)
        self.temperature = temperature

    def forward(self, x):
        return super().forward(x) / self.temperature


def unet(**settings):
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    sizes = {"block_out_channels": [4], "layers_per_block": 1, "norm_num_groups": 2}
    return diffusers.UNet2DModel(**blocks, **sizes | settings, add_attention=False)


@pytest.mark.parametrize(
    ("build", "harmless", "harmful"),
    [
        (unet, {"dropout": 0.1, "sample_size": 64}, {"norm_num_groups": 1}),
        (OnTheHub, {"dropout": 0.1}, {"temperature": 2.0}),
    ],
)
def test_other_libraries_configs(tmp_path, build, harmless, harmful):
    (saved := build(**harmless)).save_pretrained(tmp_path / "a")
    load_checkpoint(model := build(), tmp_path / "a")
    torch.testing.assert_close(model.state_dict(), saved.state_dict())
    build(**harmful).save_pretrained(tmp_path / "b")
    with pytest.raises(JobError, match=next(iter(harmful))):
        load_checkpoint(model, tmp_path / "b")


def test_a_scale_beside_a_weight_that_moves_is_not_dropped(tmp_path):
    model, ((x, y),) = seeded(nets.mlp), nets.batches([9])
    tuned = copy.deepcopy(model)
    tuned[0].weight.data *= 2
    one = torch.ones(1)
    save_file(tuned.state_dict() | {"0.weight_scale": one}, scaled := tmp_path / "a.safetensors")
    save_file(tuned.state_dict() | {"aux.weight": one}, headed := tmp_path / "b.safetensors")
    with pytest.raises(JobError, match=r"extra: 0\.weight_scale"):
        ends(model, [(x, y)], [model, scaled], F.cross_entropy, vary=["0.weight"])
    found = ends(model, [(x, y)], [model, headed], F.cross_entropy, vary=["0.weight"])
    assert found[1] == pytest.approx(F.cross_entropy(tuned(x), y).item(), rel=1e-5)


class Applied(nn.Module):
    def __init__(self, function=F.relu, scale=1.0, lr=0.1):
        super().__init__()
        self.function, self.config = function, Namespace(scale=scale, lr=lr)

    def forward(self, x):
        return self.scaled(self.function(x))

    def scaled(self, x):
        return x * self.config.scale


def hooked(module):
    module.register_forward_hook(lambda module, inputs, outputs: -outputs)
    return module


@pytest.mark.parametrize(
    ("layers", "named"),
    [
        ((nn.Tanh(), nn.ReLU()), "1: 'ReLU' in the checkpoint, 'Tanh' in the model"),
        ((nn.LeakyReLU(0.1), nn.LeakyReLU(0.3)), "1.negative_slope"),
        ((nn.LayerNorm(8), nn.LayerNorm(8, eps=1.0)), "1.eps"),
        ((Applied(F.relu), Applied(torch.tanh)), "1.function"),
        ((Applied(lambda x: 2 * x), Applied(lambda x: 3 * x)), "1.function"),
        ((Applied(partial(F.elu, alpha=1)), Applied(partial(F.elu, alpha=2))), "1.function"),
        ((Applied(scale=1.0), Applied(scale=np.float32(2))), "1.config.scale"),
        ((nn.Tanh(), hooked(nn.Tanh())), "1.hooks"),
        ((Applied(lambda x: 2 * x, lr=1), Applied(lambda x: 2 * x, lr=2)), None),
        ((nn.Dropout(0.1), nn.Dropout(0.5)), None),
        ((nn.Identity(), nn.Dropout(0.5)), None),
    ],
)
def test_a_module_as_a_checkpoint(layers, named):
    models, ((x, y),) = [nets.mlp().eval(), nets.mlp().eval()], nets.batches([9])
    models[0][1], models[1][1] = (layer.eval() for layer in layers)
    if named:
        with pytest.raises(JobError, match=named):
            ends(models[0], [(x, y)], models, F.cross_entropy)
    else:
        found = ends(models[0], [(x, y)], models, F.cross_entropy)
        np.testing.assert_allclose(found, [F.cross_entropy(m(x), y).item() for m in models], 1e-5)


def test_a_transformer_as_a_checkpoint():
    with pytest.raises(JobError, match="rope_parameters"):
        ends(model := causal(), [TEXT], [model, causal(rope_parameters=ROPE)])


class Tempered(lightning.LightningModule):
    def __init__(self, temperature=1.0, lr=0.1):
        super().__init__()
        self.save_hyperparameters()
        self.net = nets.mlp()

    def forward(self, x):
        return self.net(x) / self.hparams.temperature


def test_a_lightning_checkpoints_hyperparameters(tmp_path):
    for name, saved in {"a": Tempered(lr=0.5), "b": Tempered(temperature=3.0)}.items():
        contents = {"state_dict": saved.state_dict(), "hyper_parameters": dict(saved.hparams)}
        torch.save(contents, tmp_path / f"{name}.ckpt")
    load_checkpoint(Tempered(), tmp_path / "a.ckpt")
    with pytest.raises(JobError, match=r"temperature: 3\.0 in the checkpoint"):
        load_checkpoint(Tempered(), tmp_path / "b.ckpt")


class Restoring(Tempered):
    def on_load_checkpoint(self, checkpoint):
        self.hparams.temperature = checkpoint["learnt"]


def test_state_that_a_lightning_hook_would_restore(tmp_path):
    model = Restoring()
    for value in (1.0, 3.0):
        torch.save({"state_dict": model.state_dict(), "learnt": value}, tmp_path / f"{value}.ckpt")
    load_checkpoint(model, tmp_path / "1.0.ckpt")
    with pytest.raises(JobError, match=r"temperature: 3\.0 in the checkpoint"):
        load_checkpoint(model, tmp_path / "3.0.ckpt")
    assert model.hparams.temperature == 1


def test_an_adapter_needs_its_own_base_unmerged(tmp_path):
    def adapted(name, seed):
        seeded(causal, seed).save_pretrained(tmp_path / name)
        base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name)
        model = peft.get_peft_model(base, peft.LoraConfig(r=2))
        model.save_pretrained(tmp_path / f"on {name}")
        return model

    model, *_ = adapted("base", 0), adapted("copy", 0), adapted("other", 1)
    load_checkpoint(model, tmp_path / "on copy")
    with pytest.raises(JobError, match="base model: "):
        load_checkpoint(model, tmp_path / "on other")
    model.merge_adapter()
    with pytest.raises(JobError, match="merged into the base"):
        load_checkpoint(model, tmp_path / "on base")


def test_a_folder_that_was_saved_to_twice(tmp_path):
    causal().save_pretrained(tmp_path, max_shard_size="2KB")
    (latest := causal()).save_pretrained(tmp_path)
    load_checkpoint(model := causal(), tmp_path)
    torch.testing.assert_close(model.state_dict(), latest.state_dict())
    peft.get_peft_model(causal(), peft.LoraConfig(r=2)).save_pretrained(tmp_path)
    with pytest.raises(JobError, match=r"model\.safetensors and adapter_model"):
        load_checkpoint(model, tmp_path)


def test_raw_weights_beside_their_average_can_be_chosen(tmp_path):
    raw, average = nets.mlp().state_dict(), nets.mlp().state_dict()
    torch.save(raw | {f"ema.{name}": value for name, value in average.items()}, tmp_path / "a.pt")
    for key, expected in {"": raw, "ema": average}.items():
        load_checkpoint(model := nets.mlp(), tmp_path / "a.pt", key)
        torch.testing.assert_close(model.state_dict(), expected)
