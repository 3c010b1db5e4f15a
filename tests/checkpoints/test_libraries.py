"""Models and checkpoints from other libraries, made by those libraries."""

import argparse
import pickle

import lightning
import nets
import numpy as np
import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from tiny_transformers import IDS, SIZES, gpt2, padded, tiny
from torch import nn

from landscape_service import JobError, open_directions, sweep
from landscape_service.checkpoints.state_dicts import load_checkpoint

pytestmark = pytest.mark.usefixtures("device")

LINE = {"x": (0, 1, 3), "y": None}


@pytest.fixture
def sequences():
    return [torch.randint(23, (length,)) for length in (2, 9, 5, 12, 3, 7, 4)]


@pytest.mark.parametrize("loss", [None, nn.CrossEntropyLoss()])
@pytest.mark.parametrize("size", [1, 3, 7])
def test_a_causal_models_loss_does_not_depend_on_batches_or_padding(sequences, size, loss):
    model = gpt2()
    with torch.no_grad():
        logits = torch.cat([model(ids[None]).logits[0, :-1] for ids in sequences])
    following = torch.cat([ids[1:] for ids in sequences])
    batches = [padded(sequences[i : i + size]) for i in range(0, 7, size)]
    result = sweep(model, batches, loss, **LINE)
    assert result.data_loss[0] == pytest.approx(
        nn.functional.cross_entropy(logits, following).item(), rel=1e-5
    )
    assert result.data_accuracy[0] == pytest.approx(
        (logits.argmax(1) == following).double().mean().item()
    )


def test_a_measure_around_a_causal_model_counts_labels_after_the_shift(sequences):
    model, batches = gpt2(), [padded(sequences[:4]), padded(sequences[4:])]
    found = sweep(model, batches, measure=lambda m, batch: m(**batch).loss, **LINE)
    np.testing.assert_allclose(found.data_loss, sweep(model, batches, **LINE).data_loss, rtol=1e-5)


def test_a_decoder_gets_its_labels(sequences):
    config = transformers.T5Config(
        vocab_size=23,
        d_model=8,
        d_kv=4,
        d_ff=8,
        num_layers=1,
        num_heads=2,
        decoder_start_token_id=0,
    )
    model = transformers.T5ForConditionalGeneration(config).eval()
    result = sweep(model, [padded(sequences[:2]), padded(sequences[2:])], **LINE)
    assert result.data_loss[0] == pytest.approx(model(**padded(sequences)).loss.item(), rel=1e-5)


def test_a_decoder_that_also_runs_without_labels_gets_them(sequences):
    sizes = {
        f"{side}_{key}": 1
        for side in ("encoder", "decoder")
        for key in ("layers", "attention_heads", "ffn_dim")
    }
    config = transformers.BartConfig(vocab_size=23, d_model=8, init_std=0.5, **sizes)
    model, batch = transformers.BartForConditionalGeneration(config).eval(), padded(sequences)
    batch["input_ids"] = (batch["input_ids"] + 1) % 23
    for loss in (None, nn.CrossEntropyLoss()):
        found = sweep(model, [batch], loss, **LINE).data_loss[0]
        assert found == pytest.approx(model(**batch).loss.item(), rel=1e-5)


def test_gpt2_is_normalised_per_output_unit_and_stays_tied(sequences, tmp_path):
    model = gpt2()
    result = sweep(model, [padded(sequences)], output=tmp_path / "out", **LINE)
    stacks = open_directions(tmp_path / "out")
    origin, direction = stacks["transformer.h.0.mlp.c_fc.weight"]
    np.testing.assert_allclose(
        np.linalg.norm(direction, axis=0), np.linalg.norm(origin, axis=0), rtol=1e-5
    )
    assert "lm_head.weight" not in stacks
    assert model.lm_head.weight is model.transformer.wte.weight
    with torch.no_grad():
        for name, stack in stacks.items():
            model.get_parameter(name).add_(torch.from_numpy(stack[1]))
        assert result.data_loss[2] == pytest.approx(
            model(**padded(sequences)).loss.item(), rel=1e-5
        )


def test_only_a_lora_adapter_moves_and_is_stored(sequences, tmp_path):
    config = peft.LoraConfig(
        r=2, target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False
    )
    model, batch = peft.get_peft_model(gpt2(), config).eval(), padded(sequences)
    sweep(model, [batch], vary=["*lora_*"], output=tmp_path / "out", **LINE)
    assert sorted(name.split(".")[-3] for name in open_directions(tmp_path / "out")) == [
        "lora_A",
        "lora_B",
    ]

    losses = []
    for name in ("first", "second"):
        for parameter in filter(lambda p: p.requires_grad, model.parameters()):
            nn.init.normal_(parameter)
        model.save_pretrained(tmp_path / name, save_embedding_layers=False)
        losses.append(model(**batch).loss.item())
    space = {"kind": "checkpoints", "paths": [tmp_path / "first", tmp_path / "second"]}
    line = sweep(model, [batch], vary=["*lora_*"], space=space, x=3, y=None)
    np.testing.assert_allclose(line.data_loss[::2], losses, rtol=1e-5)
    assert model(**batch).loss.item() == losses[1]


def test_an_untrained_adapter_does_not_give_a_flat_picture(sequences):
    config = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
    with pytest.raises(JobError, match=r"would be flat.*lora_B"):
        sweep(peft.get_peft_model(gpt2(), config), [padded(sequences)], vary=["*lora_*"])


def test_safetensors_without_the_tied_alias_and_in_shards(tmp_path):
    saved = gpt2()
    saved.save_pretrained(tmp_path / "whole")
    saved.save_pretrained(tmp_path / "shards", max_shard_size="2KB")
    for path in ("whole/model.safetensors", "shards", "shards/model.safetensors.index.json"):
        load_checkpoint(model := gpt2(), tmp_path / path)
        torch.testing.assert_close(model.state_dict(), saved.state_dict(), rtol=0, atol=0)
    (lost := sorted((tmp_path / "shards").glob("*.safetensors"))[1]).unlink()
    with pytest.raises(JobError, match=lost.name):
        load_checkpoint(gpt2(), tmp_path / "shards")


@pytest.mark.filterwarnings("ignore")
def test_a_lightning_checkpoint(tmp_path):
    class SweepTask(lightning.LightningModule):
        def __init__(self, options):
            super().__init__()
            self.save_hyperparameters()
            self.net = nets.batchnorm_net()

        def training_step(self, batch, _):
            return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    task = SweepTask(argparse.Namespace(rate=np.float32(0.1), folder=tmp_path))
    trainer = lightning.Trainer(
        max_steps=2,
        accelerator="cpu",
        logger=False,
        default_root_dir=tmp_path,
        enable_progress_bar=False,
    )
    trainer.fit(task, iter(nets.batches([8, 8])))
    (path,) = tmp_path.rglob("*.ckpt")
    load_checkpoint(model := nets.batchnorm_net(), path)
    torch.testing.assert_close(model.state_dict(), task.net.state_dict(), rtol=0, atol=0)


PICTURES = {"pixel_values": torch.arange(768.0).view(4, 3, 8, 8).sin(), "labels": IDS[:, 0] % 2}


def between_folders(model, batch, paths, **options):
    space = {"kind": "checkpoints", "paths": paths}
    return sweep(model, [batch], space=space, x=2, y=None, **options).data_loss.values


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        (transformers.ViTForImageClassification, {"image_size": 8, "patch_size": 4}),
        (transformers.GPTNeoXForCausalLM, {"vocab_size": 23}),
        (
            transformers.MixtralForCausalLM,
            {"vocab_size": 23, "num_key_value_heads": 2, "num_local_experts": 2},
        ),
    ],
)
def test_folders_that_hold_other_names_than_the_model(tmp_path, kind, sizes):
    config = kind.config_class(initializer_range=0.2, **SIZES, **sizes)
    batch = PICTURES if "image_size" in sizes else {"input_ids": IDS, "labels": IDS}
    saved = [kind(config).eval() for _ in range(2)]
    for name, model in zip("ab", saved, strict=True):
        model.save_pretrained(tmp_path / name)
    found = between_folders(kind(config), batch, [tmp_path / "a", tmp_path / "b/model.safetensors"])
    np.testing.assert_allclose(found, [model(**batch).loss.item() for model in saved], rtol=1e-5)
    deeper = kind.config_class(**SIZES | {"num_hidden_layers": 2}, **sizes)
    with pytest.raises(JobError, match="missing"):
        load_checkpoint(kind(deeper), tmp_path / "a")


def bert(kind=transformers.BertForSequenceClassification, **options):
    return tiny(kind, initializer_range=0.5, **options)


@pytest.mark.parametrize("body", [transformers.BertForPreTraining, transformers.BertModel, None])
def test_a_pretrained_body_with_other_heads_than_the_fine_tune(tmp_path, body):
    base, tuned = bert(body) if body else bert(num_labels=5), bert()
    batch = {"input_ids": IDS, "labels": IDS[:, 0] % 2}
    base.save_pretrained(tmp_path / "base")
    tuned.save_pretrained(tmp_path / "tuned")
    found = between_folders(tuned, batch, [tmp_path / "base", tmp_path / "tuned"], vary=["bert.*"])
    assert found[1] == pytest.approx(tuned(**batch).loss.item(), rel=1e-5)
    tuned.bert.load_state_dict(base.base_model.state_dict())
    assert found[0] == pytest.approx(tuned(**batch).loss.item(), rel=1e-5)


def test_an_adapter_with_its_saved_head(tmp_path):
    model = peft.get_peft_model(bert(), peft.LoraConfig(r=2, task_type="SEQ_CLS")).eval()
    batch, losses = {"input_ids": IDS, "labels": IDS[:, 0] % 2}, []
    for name in "ab":
        for parameter in filter(lambda p: p.requires_grad, model.parameters()):
            nn.init.normal_(parameter)
        model.save_pretrained(tmp_path / name, save_embedding_layers=False)
        losses.append(model(**batch).loss.item())
    np.testing.assert_allclose(
        between_folders(model, batch, [tmp_path / "a", tmp_path / "b"]), losses, rtol=1e-5
    )
    load_checkpoint(model, tmp_path / "a")
    assert model(**batch).loss.item() == losses[0]


def test_ids_on_the_hub(tmp_path, monkeypatch):
    """From the Hub client's own cache, as on a node with no network."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    saved, batch = [gpt2(), gpt2()], {"input_ids": IDS, "labels": IDS}
    for name, model in zip(("base", "tuned"), saved, strict=True):
        model.save_pretrained(
            (repository := tmp_path / f"models--lab--{name}") / "snapshots" / ("0" * 40)
        )
        (repository / "refs").mkdir()
        (repository / "refs" / ("main" if name == "base" else "v1.0")).write_text("0" * 40)
    found = between_folders(gpt2(), batch, ["lab/base", "lab/tuned@v1.0"])
    np.testing.assert_allclose(found, [model(**batch).loss.item() for model in saved], rtol=1e-5)
    with pytest.raises(JobError, match=r"lab/absent does not exist, and .* Hub"):
        between_folders(gpt2(), batch, ["lab/base", "lab/absent"])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("library", ["diffusers", "stable-baselines3", "distributed"])
def test_other_libraries_files(tmp_path, library):
    if library == "diffusers":
        import diffusers

        blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["UpBlock2D"]}
        saved, model = (
            diffusers.UNet2DModel(block_out_channels=[8], norm_num_groups=2, **blocks)
            for _ in range(2)
        )
        saved.save_pretrained(path := tmp_path / "unet")
    elif library == "stable-baselines3":
        from stable_baselines3 import PPO

        agent, other = (PPO("MlpPolicy", "CartPole-v1", device="cpu") for _ in range(2))
        agent.save(path := tmp_path / "agent.zip")
        saved, model = agent.policy, other.policy
    else:
        saved, model = nets.batchnorm_net(), nets.batchnorm_net()
        optimizer = torch.optim.Adam(saved.parameters())
        saved(torch.randn(5, 4)).sum().backward()
        optimizer.step()
        contents = {"model": saved.state_dict(), "optimizer": optimizer.state_dict(), "step": 7}
        dcp.save(contents, checkpoint_id=(path := tmp_path / "step_7"), no_dist=True)
    load_checkpoint(model, path)
    torch.testing.assert_close(model.state_dict(), saved.state_dict(), rtol=0, atol=0)


def test_the_index_of_a_distributed_checkpoint_runs_no_code(tmp_path):
    class Touching:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    (tmp_path / ".metadata").write_bytes(pickle.dumps(Touching()))
    with pytest.raises(JobError, match="could run code"):
        load_checkpoint(nets.mlp(), tmp_path)
    assert not (tmp_path / "ran").exists()
