"""Compares the mix that `mix.toml` found with the best single scale of the fine-tunes' sum."""

from pathlib import Path

import fashion
import tasks
import torch

from landscape_service import analyze, open_landscape, sweep

RUNS = Path(__file__).resolve().parents[2] / "runs"
TASKS = list(tasks.CHANGES)[1:]

if __name__ == "__main__":
    model = fashion.mlp()
    model.load_state_dict(base := torch.load(RUNS / "tasks" / "base" / "epoch_3.pt"))
    tuned = [torch.load(RUNS / "tasks" / f"{task}.pt") for task in TASKS]
    total = {name: sum(each[name] - start for each in tuned) for name, start in base.items()}
    data = {task: tasks.batches(task) for task in TASKS}
    data |= {f"test_{task}": tasks.batches(task, skip=2000, count=8000) for task in TASKS}
    line = sweep(
        model, data, torch.nn.CrossEntropyLoss(), directions=[total], x=(0, 1.5, 151), y=None
    )
    choosing = sum(line[f"{task}_accuracy"] for task in TASKS) / len(TASKS)
    held_out = sum(line[f"test_{task}_accuracy"] for task in TASKS) / len(TASKS)
    scale = choosing.idxmax().item()
    print(f"The best single scale is {scale:.2f}: {choosing.max().item():.2%} where it was chosen,")
    print(f"and {held_out.sel(x=scale).item():.2%} held out.")
    for mix in analyze(open_landscape(RUNS / "mix.zarr"))["search"]["mixes"]:
        values = mix["values"]
        mean = sum(values[f"test_{task}_accuracy"] for task in TASKS) / len(TASKS)
        print(f"{mix['name']:<12}{values['mean_accuracy']:.2%}, and {mean:.2%} held out")
