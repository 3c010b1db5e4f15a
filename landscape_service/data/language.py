"""Batches for a causal language model, and a score for the answers that it generates."""

from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from landscape_service.core.errors import JobError
from landscape_service.data.files import library, read_exchanges, read_lines

Tokenizer: TypeAlias = Any
LanguageModel: TypeAlias = Any
"""Objects of transformers, which is an optional dependency."""

_UNLABELLED = -100
_MOST_CHARACTERS_IN_A_TOKEN = 16  # On average. It bounds how much of a file is read.
_SPARE_TOKENS = 4  # Generated beyond the answer's length, to see whether the model stops.

# For as long as the model lives. A name would not do, since "model" is another folder in each job.
_tokenizers: WeakKeyDictionary[LanguageModel, Tokenizer] = WeakKeyDictionary()


def text(
    model: str, path: str, samples: int = 8, length: int = 128, batch_size: int = 4
) -> list[dict[str, Tensor]]:
    """The start of a text file, as up to `samples` sequences of `length` tokens.

    Blank lines are left out. Every token but the first of a sequence is scored.
    """
    length = min(length, _context_length(model))
    wanted = samples * length * _MOST_CHARACTERS_IN_A_TOKEN
    lines, characters = [], 0
    for line in read_lines(Path(path)):
        lines.append(line)
        characters += len(line)
        if characters >= wanted:
            break
    tokenizer = _tokenizer(model)
    tokens = tokenizer("\n".join(lines)[:wanted], verbose=False).input_ids
    sequences = [tokens[start : start + length] for start in range(0, len(tokens), length)]
    sequences = [each for each in sequences[:samples] if len(each) > 1]
    if not sequences:
        raise JobError(f"{path} is empty, or has only one token. Give a file with more text.")
    return _batches(tokenizer, sequences, sequences, batch_size)


def answers(
    model: str, path: str, samples: int = 16, batch_size: int = 8
) -> list[dict[str, Tensor]]:
    """The first `samples` prompts and answers of a CSV or JSONL file. Only answers are scored.

    If the tokenizer has a chat template, each prompt is a user's message in it.
    """
    tokenizer, context = _tokenizer(model), _context_length(model)
    sequences: list[list[int]] = []
    labels = []
    for prompt, answer in islice(read_exchanges(Path(path)), samples):
        if tokenizer.chat_template:
            chat = [{"role": "user", "content": prompt}]
            rendered = tokenizer.apply_chat_template(
                chat, add_generation_prompt=True, tokenize=False
            )
            start = tokenizer(rendered, add_special_tokens=False).input_ids
            end = tokenizer(answer, add_special_tokens=False).input_ids
        else:
            start = tokenizer(prompt).input_ids
            end = tokenizer(f" {answer}", add_special_tokens=False).input_ids
        if len(start) + len(end) + _SPARE_TOKENS > context:
            raise JobError(
                f"Row {len(sequences) + 1} of {path} has {len(start) + len(end):,} tokens, and the "
                f"model takes {context - _SPARE_TOKENS:,}. Shorten it, or remove it."
            )
        sequences.append(start + end)
        labels.append([_UNLABELLED] * len(start) + end)
    if not sequences:
        raise JobError(f"{path} is empty but for its header. Add rows with a prompt and an answer.")
    return _batches(tokenizer, sequences, labels, batch_size)


def exact_match(
    language_model: LanguageModel, batch: Mapping[str, Tensor], model: str
) -> dict[str, float]:
    """A `[measure]` for `answers`: the share of prompts whose answer greedy decoding gives exactly.

    Space around an answer is ignored, and so are any lines that follow it.
    """
    if language_model not in _tokenizers:
        _tokenizers[language_model] = _tokenizer(model)
    tokenizer, prompts, wanted = _tokenizers[language_model], [], []
    for tokens, labels in zip(batch["input_ids"], batch["labels"], strict=True):
        is_answer = labels != _UNLABELLED
        prompts.append(tokens[: int(is_answer.int().argmax())])
        wanted.append(labels[is_answer])
    padding = _padding_token(tokenizer)
    inputs = pad_sequence(prompts, True, padding, "left")
    outputs = language_model.generate(
        input_ids=inputs,
        attention_mask=pad_sequence(list(map(torch.ones_like, prompts)), True, 0, "left"),
        max_new_tokens=max(map(len, wanted)) + _SPARE_TOKENS,
        do_sample=False,
        num_beams=1,
        pad_token_id=padding,
    )
    hits = 0
    for generated, answer in zip(outputs[:, inputs.shape[1] :], wanted, strict=True):
        # So that a score does not depend on the longest answer in its batch.
        given, right = (
            tokenizer.decode(tokens, skip_special_tokens=True).strip().splitlines()
            for tokens in (generated[: len(answer) + _SPARE_TOKENS], answer)
        )
        hits += [line.rstrip() for line in given[: len(right)]] == [line.rstrip() for line in right]
    return {"exact_match": hits / len(wanted), "weight": len(wanted)}


def _tokenizer(model: str) -> Tokenizer:
    return library("transformers").AutoTokenizer.from_pretrained(model)


def _context_length(model: str) -> int:
    """The most tokens that the model takes at once."""
    config = library("transformers").AutoConfig.from_pretrained(model).get_text_config()
    return int(getattr(config, "max_position_embeddings", None) or 1 << 30)


def _padding_token(tokenizer: Tokenizer) -> int:
    """The tokenizer's own, or else any other, since the attention mask hides it."""
    candidates = tokenizer.pad_token_id, tokenizer.eos_token_id, 0
    return next(int(token) for token in candidates if token is not None)


def _batches(
    tokenizer: Tokenizer, sequences: Sequence[list[int]], labels: Sequence[list[int]], size: int
) -> list[dict[str, Tensor]]:
    """Divides sequences and their labels into batches that are padded on the right."""

    def padded(rows: Sequence[list[int]], value: int) -> Tensor:
        return pad_sequence(list(map(torch.tensor, rows)), True, value)

    padding = _padding_token(tokenizer)
    masks = [[1] * len(sequence) for sequence in sequences]
    return [
        {
            "input_ids": padded(sequences[start : start + size], padding),
            "attention_mask": padded(masks[start : start + size], 0),
            "labels": padded(labels[start : start + size], _UNLABELLED),
        }
        for start in range(0, len(sequences), size)
    ]
