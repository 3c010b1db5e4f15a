"""Hugging Face models of one layer with random weights, and batches for them."""

import torch
import transformers
from torch import nn

SIZES = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
VOCABULARY = 23
IDS = torch.arange(28).view(4, 7) * 5 % VOCABULARY


def tiny(kind, **settings):
    """A text model of the class `kind`, in evaluation mode. `settings` go into its config."""
    config = kind.config_class(**SIZES | {"vocab_size": VOCABULARY} | settings)
    return kind(config).eval()


def gpt2(kind=transformers.GPT2LMHeadModel, initializer_range=0.5):
    config = transformers.GPT2Config(
        n_layer=1,
        n_head=2,
        n_embd=8,
        vocab_size=VOCABULARY,
        n_positions=16,
        bos_token_id=0,
        eos_token_id=0,
        initializer_range=initializer_range,
    )
    return kind(config).eval()


def padded(sequences):
    """One batch of sequences of any lengths, with no labels on its padding."""
    ids = nn.utils.rnn.pad_sequence(sequences, batch_first=True, padding_value=-100)
    fields = {"input_ids": ids.clamp(min=0), "attention_mask": (ids >= 0).long(), "labels": ids}
    return transformers.BatchEncoding(fields)
