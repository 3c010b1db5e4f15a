"""Llamas with random weights."""

import sys

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

SHAPES = {  # The first is TinyLlama's.
    "1.1B": {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22}
    | {"num_attention_heads": 32, "num_key_value_heads": 4, "vocab_size": 32000},
    "21M": {"hidden_size": 512, "intermediate_size": 1376, "num_hidden_layers": 6}
    | {"num_attention_heads": 8, "vocab_size": 2000},
}


def save(shape: str, folder: str) -> None:
    config = LlamaConfig(**SHAPES[shape])
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def batches(count: int, length: int) -> list[dict[str, torch.Tensor]]:
    tokens = torch.randint(32000, (count, 1, length), generator=torch.manual_seed(0))
    return [{"input_ids": ids, "labels": ids} for ids in tokens]


if __name__ == "__main__":
    save(*sys.argv[1:])
