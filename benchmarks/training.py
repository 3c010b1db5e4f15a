"""`train` and `ensemble` beside hand loops that do the same and write the same checkpoints."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.func import functional_call
from torch.nn import functional

import landscape_service
from benchmarks.hand import batches_of, model_of
from benchmarks.peers import timed

_SAMPLES = {"lenet": 8192, "resnet8": 1024}
_BATCH_SIZE, _EPOCHS, _MEMBERS, _RATE = 64, 2, 5, 0.01


def _descend(name: str, tensors: Any, outputs: Callable[..., Any], save: Callable[[], Any]) -> None:
    batches = batches_of(name, _SAMPLES[name], _BATCH_SIZE)
    optimizer = torch.optim.SGD(tensors, _RATE, 0.9)
    for _ in range(_EPOCHS):
        for inputs, labels in batches:
            optimizer.zero_grad()
            functional.cross_entropy(outputs(inputs), labels).backward()
            optimizer.step()
        save()


def fge_by_hand(name: str, folder: Path) -> None:
    model = model_of(name).train()
    model.load_state_dict(torch.load(folder / "0.pt"))
    _descend(
        name, model.parameters(), model, lambda: torch.save(model.state_dict(), folder / "hand")
    )


def curve_by_hand(name: str, folder: Path) -> None:
    model, (first, last) = model_of(name).train(), (torch.load(folder / f"{n}.pt") for n in (0, 1))
    bend = {k: ((first[k] + last[k]) / 2).requires_grad_() for k, _ in model.named_parameters()}

    def outputs(inputs: torch.Tensor) -> Any:
        t = float(torch.rand(()))
        point = {
            k: (1 - t) ** 2 * first[k] + 2 * t * (1 - t) * bend[k] + t**2 * last[k] for k in bend
        }
        return functional_call(model, point, (inputs,))

    _descend(name, bend.values(), outputs, lambda: torch.save(bend, folder / "hand"))


@torch.no_grad()
def ensemble_by_hand(name: str, folder: Path) -> float:
    """The NLL of the members together. It evaluates their averaged weights too, as we do."""
    model, batches = model_of(name), batches_of(name, _SAMPLES[name], _BATCH_SIZE)
    states = [torch.load(folder / f"{n}.pt") for n in range(_MEMBERS)]
    mean = {key: sum(state[key] for state in states) / _MEMBERS for key in states[0]}
    predictions = []
    for state in (*states, mean):
        model.load_state_dict(state)
        if state is mean:
            torch.optim.swa_utils.update_bn(batches, model)
        predictions.append(torch.cat([model(inputs).softmax(1) for inputs, _ in batches]))
    labels = torch.cat([labels for _, labels in batches])
    return float(functional.nll_loss((sum(predictions[:-1]) / _MEMBERS).log(), labels))


def _job(name: str, folder: Path, label: str, tables: str) -> Path:
    sizes = f"samples = {_SAMPLES[name]}, batch_size = {_BATCH_SIZE}"
    (path := folder / f"{label}.toml").write_text(f"""
        model = {{ call = "benchmarks.hand:model_of", args.name = "{name}", checkpoint = "0.pt" }}
        loss.call = "torch.nn:CrossEntropyLoss"
        data.train.call = "benchmarks.hand:batches_of"
        data.train.args = {{ name = "{name}", {sizes} }}
        {tables}
    """)
    return path


def _compare(name: str, folder: Path) -> None:
    for number in range(_MEMBERS):
        model = model_of(name)
        torch.manual_seed(number)
        for parameter in model.parameters():
            parameter.data += 0.01 * torch.randn_like(parameter)
        torch.save(model.state_dict(), folder / f"{number}.pt")
    train = partial(landscape_service.train, overwrite=True)
    fge = f'train = {{ kind = "fge", epochs = {_EPOCHS}, lr1 = {_RATE}, lr2 = 0.001 }}'
    ends = 'endpoints = ["0.pt", "1.pt"]'
    curve = f'train = {{ kind = "bezier", epochs = {_EPOCHS}, lr = {_RATE}, {ends} }}'
    for label, ours, tables, by_hand in (
        ("fge", train, fge, fge_by_hand),
        ("curve", train, curve, curve_by_hand),
        ("ensemble", landscape_service.ensemble, 'ensemble.paths = ["?.pt"]', ensemble_by_hand),
    ):
        job = _job(name, folder, label, f'{tables}\noutput = "{label}"')
        runs = [
            (timed(partial(ours, job)), timed(partial(by_hand, name, folder))) for _ in range(3)
        ]
        (_, found), (_, expected) = runs[0]
        if expected:
            torch.testing.assert_close(found["ensemble"]["nll"], expected, rtol=1e-4, atol=0)
        own, theirs = (min(seconds for seconds, _ in side) for side in zip(*runs, strict=True))
        print(f"  {name:<10}{label:<10}{own:>6.2f} s against {theirs:>6.2f} s{theirs / own:>7.2f}x")


def main() -> None:
    print("\ntraining: whole calls against hand loops, the best of three runs each")
    for name in _SAMPLES:
        with tempfile.TemporaryDirectory() as folder:
            _compare(name, Path(folder))
