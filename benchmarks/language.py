"""Lines of language models, as whole calls, against a hand loop in the same run."""

import copy
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from landscape_service import sweep
from landscape_service.core.execution import usable_cores

Batch = dict[str, Tensor]
POINTS = 21
STEPS = np.linspace(-0.1, 0.1, POINTS)


def answers() -> tuple[nn.Module, list[Batch]]:
    """A four-layer GPT-2, on padded sequences of 40 to 64 tokens whose last 12 are labelled."""
    config = transformers.GPT2Config(n_layer=4, n_embd=384, n_head=6)
    ids, lengths = torch.randint(config.vocab_size, (32, 64)), torch.randint(40, 65, (32, 1))
    mask = torch.arange(64) < lengths
    labels = ids.where(mask & (torch.arange(64) >= lengths - 12), -100)
    parts = zip(ids.split(8), mask.long().split(8), labels.split(8), strict=True)
    names = "input_ids", "attention_mask", "labels"
    batches = [dict(zip(names, part, strict=True)) for part in parts]
    return transformers.GPT2LMHeadModel(config), batches


def _plain_text(classes: int, count: int, shape: tuple[int, int]) -> list[Batch]:
    return [{"input_ids": ids, "labels": ids} for ids in torch.randint(classes, (count, *shape))]


def distilgpt2() -> tuple[nn.Module, list[Batch]]:
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    return model, _plain_text(model.config.vocab_size, 2, (4, 128))


def llama_300m() -> tuple[nn.Module, list[Batch]]:
    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 18}
    config = transformers.LlamaConfig(num_attention_heads=16, **sizes)
    return transformers.LlamaForCausalLM(config), _plain_text(config.vocab_size, 8, (1, 96))


@torch.inference_mode()
def hand_loop(model: nn.Module, batches: list[Batch]) -> list[float]:
    """It makes a filter-normalised direction, and writes each point's weights in place."""
    weights = [weight for weight in model.parameters() if weight.ndim > 1]
    origin, direction = [w.clone() for w in weights], [torch.randn_like(w) for w in weights]
    for weight, step in zip(weights, direction, strict=True):
        step *= weight.norm(dim=1, keepdim=True) / step.norm(dim=1, keepdim=True)
    losses = []
    for x in STEPS:
        for weight, start, step in zip(weights, origin, direction, strict=True):
            torch.add(start, step, alpha=x, out=weight)
        losses.append(float(np.mean([model(**batch).loss.item() for batch in batches])))
    return losses


def _timed(call: Callable[[], object]) -> tuple[np.ndarray, float]:
    started = time.perf_counter()
    return np.asarray(call()), time.perf_counter() - started


def _ours(model: nn.Module, batches: list[Batch], workers: int | None) -> np.ndarray:
    line = sweep(model, batches, x=(STEPS[0], STEPS[-1], POINTS), y=None, workers=workers)
    return line.data_loss.values


def compare(build: Callable[[], tuple[nn.Module, list[Batch]]], on_ray: bool = False) -> None:
    """On Ray there is a worker for each core, and the hand loop has as many threads."""
    torch.manual_seed(0)
    model, batches = build()
    cores = usable_cores() if on_ray else 1
    ours, our_seconds = _timed(partial(_ours, model.eval(), batches, cores if on_ray else None))
    torch.set_num_threads(cores)
    theirs, their_seconds = _timed(partial(hand_loop, copy.deepcopy(model), batches))
    torch.set_num_threads(1)
    np.testing.assert_allclose(ours[POINTS // 2], theirs[POINTS // 2], rtol=1e-4)
    print(
        f"  {build.__name__}, {'on Ray' if on_ray else 'inline'}, {cores} core(s): "
        f"{our_seconds:.1f} s against {their_seconds:.1f} s, {their_seconds / our_seconds:.2f}x",
        flush=True,
    )


def main() -> None:
    print(f"\nlanguage: a line of {POINTS} points")
    for build in (answers, distilgpt2, llama_300m):
        compare(build)
    for build in (distilgpt2, llama_300m):
        compare(build, on_ray=True)
