"""Models and checkpoints from transformers, peft and Lightning, made by those libraries."""

import argparse

import lightning
import nets
import numpy as np
import peft
import pytest
import torch
import transformers
from torch import nn

from landscape_service import JobError, open_directions, sweep
from landscape_service.spaces.state_dicts import load_checkpoint

LINE = {"x": (0, 1, 3), "y": None}


def gpt2():
    config = transformers.GPT2Config(
        n_layer=1,
        n_head=2,
        n_embd=8,
        vocab_size=23,
        n_positions=16,
        bos_token_id=0,
        eos_token_id=0,
        initializer_range=0.5,
    )
    return transformers.GPT2LMHeadModel(config).eval()


def padded(sequences):
    ids = nn.utils.rnn.pad_sequence(sequences, batch_first=True, padding_value=-100)
    fields = {"input_ids": ids.clamp(min=0), "attention_mask": (ids >= 0).long(), "labels": ids}
    return transformers.BatchEncoding(fields)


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
    class Task(lightning.LightningModule):
        def __init__(self, options):
            super().__init__()
            self.save_hyperparameters()
            self.net = nets.batchnorm_net()

        def training_step(self, batch, _):
            return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    task = Task(argparse.Namespace(rate=np.float32(0.1), folder=tmp_path))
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
