"""Llamas with random weights, and the script with which a researcher would sweep a line."""

import sys

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

SHAPES = {  # Those of TinyLlama and SmolLM2.
    "1.1B": {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22}
    | {"num_attention_heads": 32, "num_key_value_heads": 4, "vocab_size": 32000},
    "135M": {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
    | {"num_attention_heads": 9, "num_key_value_heads": 3, "vocab_size": 49152}
    | {"tie_word_embeddings": True},
}


def save(shape: str, folder: str) -> None:
    config = LlamaConfig(**SHAPES[shape])
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def batches(count: int, length: int) -> list[dict[str, torch.Tensor]]:
    tokens = torch.randint(32000, (count, 1, length), generator=torch.manual_seed(0))
    return [{"input_ids": ids, "labels": ids} for ids in tokens]


@torch.inference_mode()
def line(folder: str, count: str, length: str) -> None:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    weights, data = [p for p in model.parameters() if p.ndim > 1], batches(int(count), int(length))
    origin, direction = [w.clone() for w in weights], [torch.randn_like(w) for w in weights]
    for weight, step in zip(weights, direction, strict=True):
        step *= weight.norm(dim=1, keepdim=True) / step.norm(dim=1, keepdim=True)
    for x in torch.linspace(-1, 1, 21).tolist():
        for weight, start, step in zip(weights, origin, direction, strict=True):
            torch.add(start, step, alpha=x, out=weight)
        print(sum(model(**batch).loss.item() for batch in data) / len(data))


if __name__ == "__main__":
    {"save": save, "line": line}[sys.argv[1]](*sys.argv[2:])
