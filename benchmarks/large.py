"""Large models: each process's memory, `check`'s forecast of it, and what crosses to a GPU."""

import itertools
import re
import shutil
import tempfile
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks import llama
from benchmarks.commands import landscape, python
from landscape_service import open_landscape, sweep
from landscape_service.store.location import Location
from landscape_service.store.store import Store
from tests.helpers.simulated_gpu import simulated_gpu

_INTERPRETER = 1e9
_LLAMA_7B = 6.74  # Billions of weights.
_UNITS = {"kB": 1e3, "MB": 1e6, "GB": 1e9}


def _job(folder: Path, shape: str, count: int, length: int, grid: dict[str, int]) -> Path:
    python(llama.__file__, shape, folder / "model")
    shutil.copy(llama.__file__, folder)
    lines = [
        'output = "out.zarr"',
        'model.call = "transformers:AutoModelForCausalLM.from_pretrained"',
        'model.args.pretrained_model_name_or_path = "model"',
        'data.test.call = "llama:batches"',
        f"data.test.args = {{ count = {count}, length = {length} }}",
        *(f"grid.{name} = {{ min = -1, max = 1, points = {n} }}" for name, n in grid.items()),
    ]
    (job := folder / "job.toml").write_text("\n".join(lines))
    return job


def _size(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def memory() -> None:
    print("\nmemory: a 3 x 3 plane of a 1.1B Llama in bfloat16, on two workers, killed and resumed")
    with tempfile.TemporaryDirectory() as name:
        job, store = _job(Path(name), "1.1B", 1, 16, {"x": 3, "y": 3}), Path(name, "out.zarr")
        published = _size(Path(name, "model"))

        def is_under_way() -> bool:
            found = Store.find(Location(store))
            return bool(found and found.status().evaluated >= 3)

        for precision, weights in (("float32", 2 * published), ("native", published)):
            flags = job, "--workers=2", f"--set=numerics.precision={precision}"
            shutil.rmtree(store, ignore_errors=True)
            told = re.findall(r"(\w+) +about ([\d.]+) (\w+)", landscape("check", *flags).output)
            forecast = {part: float(number) * _UNITS[unit] for part, number, unit in told}
            first = python("-m", "landscape_service", "run", *flags, kill_when=is_under_way)
            stored = int(open_landscape(store).evaluated.sum())
            second = landscape("run", *flags)
            assert stored < open_landscape(store).evaluated.sum() == 9
            print(
                f"  {precision}: killed at {stored} points; the store takes {_size(store):,} bytes"
            )
            for part, base, of in (
                ("Driver", published, "checkpoint"),
                ("Worker", weights, "weights"),
            ):
                peak = max(getattr(run, part.lower()) for run in (first, second))
                print(
                    f"    {part} {peak / 1e9:.2f} GB, or 1 GB and "
                    f"{max(peak - _INTERPRETER, 0) / base:.2f}x the {of}; "
                    f"check said {forecast[part] / 1e9:.2f} GB",
                    flush=True,
                )


def _bytes_sent(side: int, kind: str, card_gb: int) -> float:
    """For each weight, in a whole sweep."""
    config = LlamaConfig(**llama.SHAPES["21M"])
    torch.manual_seed(0)
    model, *others = (LlamaForCausalLM(config).bfloat16() for _ in range(3))
    space = {"kind": kind} if kind == "random" else {"kind": kind, "paths": [model, *others]}
    tokens, axis = torch.randint(config.vocab_size, (2, 8)), (0, 0.1, side)
    with simulated_gpu(capacity=int(model.num_parameters() * card_gb / _LLAMA_7B)) as card:
        batches = [{"input_ids": tokens, "labels": tokens}]
        sweep(model, batches, x=axis, y=axis, space=space, numerics={"precision": "native"})
    return card.bytes_sent / model.num_parameters()


def bus() -> None:
    print(
        "\nbus: bytes a weight that a further point sends to a simulated GPU, scaled down from 7B"
    )
    for kind, card_gb in itertools.product(("random", "checkpoints"), (80, 48, 32)):
        further = (_bytes_sent(4, kind, card_gb) - _bytes_sent(3, kind, card_gb)) / 7
        print(f"  {kind}, {card_gb} GB: {further:.2f}", flush=True)
