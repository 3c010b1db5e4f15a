"""Batches for a causal language model, from the documentation that ships with Python."""

from pydoc_data.topics import topics

from torch import Tensor
from transformers import AutoTokenizer


def batches(tokenizer: str, sequences: int, length: int) -> list[dict[str, Tensor]]:
    text = " ".join(topics["objects"].split())
    encode = AutoTokenizer.from_pretrained(tokenizer)
    tokens = encode(text, truncation=True, max_length=sequences * length, return_tensors="pt")
    ids = tokens["input_ids"].view(sequences, length)
    return [{"input_ids": ids, "labels": ids}]
