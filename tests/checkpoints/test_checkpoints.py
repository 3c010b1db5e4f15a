import argparse
import os
import types

import nets
import numpy as np
import pytest
import torch
from support import seeded
from torch import nn

from landscape_service import JobError
from landscape_service.checkpoints.state_dicts import load_checkpoint


@pytest.fixture
def state():
    return seeded(nets.batchnorm_net, 1).state_dict()


@pytest.fixture
def load(tmp_path):
    def load(contents, key=None, model=None, **options):
        torch.save(contents, tmp_path / "saved.pt", **options)
        load_checkpoint(model := model or seeded(nets.batchnorm_net, 2), tmp_path / "saved.pt", key)
        return model.state_dict()

    return load


def renamed(state, rename):
    return {rename(name): tensor for name, tensor in state.items()}


@pytest.mark.parametrize(
    "wrapper", [None, "state_dict", "model", "model_state", "model_state_dict", "net"]
)
@pytest.mark.parametrize(
    "rename",
    [
        str,
        "module.{}".format,
        "_orig_mod.module.{}".format,
        "backbone._orig_mod.{}".format,
        lambda name: name.replace("0.", "0._orig_mod."),
        lambda name: "net." + name.replace("4.", "module.4."),
    ],
)
def test_wrapped_and_prefixed(load, state, wrapper, rename):
    contents = renamed(state, rename)
    if wrapper:
        optimizer = {"state": {0: {"momentum_buffer": torch.ones(8, 4)}}}
        extras = {"args": argparse.Namespace(lr=0.1), "best": np.float64(0.9), "rng": np.arange(3)}
        contents = {wrapper: contents, "optimizer": optimizer, "loss": torch.ones(()), **extras}
    torch.testing.assert_close(load(contents), state, rtol=0, atol=0)


def test_an_exact_match_comes_first(load):
    def build():
        return nn.ModuleDict(
            {"module": nn.Linear(2, 2), "inner": nn.ModuleDict({"module": nn.Linear(2, 2)})}
        )

    state = build().state_dict()
    torch.testing.assert_close(load(state, model=build()), state)


def test_the_old_format_saved_on_cuda_without_batch_counts(load, state, monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda _: "cuda:0")
    old = {name: tensor for name, tensor in state.items() if "tracked" not in name}
    torch.testing.assert_close(load(old, _use_new_zipfile_serialization=False), state)


def test_harmless_extras_load_and_a_newer_pickle_is_explained(load, state):
    extras = {"torch": torch.__version__, "options": types.SimpleNamespace(lr=0.1)}
    torch.testing.assert_close(load({"model": state, **extras}), state)
    with (
        pytest.raises(JobError, match="newer kind of pickle"),
        pytest.warns(UserWarning, match="protocol"),
    ):
        load(state, pickle_protocol=4)


def test_half_precision(load, state):
    halved = {name: t.half() if t.is_floating_point() else t for name, t in state.items()}
    assert torch.equal(load(halved)["0.weight"], halved["0.weight"].float())


def test_raw_and_averaged_weights_need_a_key(load, state):
    other = nets.batchnorm_net().state_dict()
    side_by_side = {"model": other, "ema": state}
    flat = {
        "state_dict": renamed(other, "model.{}".format) | renamed(state, "ema.module.{}".format)
    }
    for contents, keys in (
        (side_by_side, ("model", "ema")),
        (flat, ("state_dict.model", "state_dict.ema.module")),
    ):
        with pytest.raises(JobError, match=f'"{keys[0]}", "{keys[1]}".*checkpoint_key'):
            load(contents)
        torch.testing.assert_close(load(contents, keys[1]), state)
    with pytest.raises(JobError, match=r"nothing under.*model, ema"):
        load(side_by_side, "swa")


def test_a_misfit_is_listed_and_loads_nothing(load, state):
    del state["0.bias"]
    state |= {"head.weight": torch.ones(1), "4.weight": torch.ones(5, 8)}
    model = nets.batchnorm_net()
    before = model[0].weight.clone()
    listing = r"(?s)saved.pt.*missing: 0.bias.*extra: head.weight.*4.weight \(\[5, 8\].*\[3, 8\]"
    with pytest.raises(JobError, match=listing):
        load(state, model=model)
    assert torch.equal(model[0].weight, before)


def test_untied_weights_do_not_load_into_a_tied_model(load):
    untied, tied = (nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)) for _ in range(2))
    tied[1].weight = tied[0].weight
    with pytest.raises(JobError, match="ties"):
        load(untied.state_dict(), model=tied)


@pytest.mark.parametrize("zipped", [True, False])
def test_no_pickle_runs_code(load, state, tmp_path, zipped):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for contents in (nets.batchnorm_net(), {"model": state, "extra": MakesFolder()}):
        with pytest.raises(JobError, match=r"(?s)could run code.*\.state_dict\(\)"):
            load(contents, _use_new_zipfile_serialization=zipped)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["weights.pt", "weights.safetensors"])
def test_broken_files_are_named_with_the_cause(state, tmp_path, name):
    from safetensors.torch import save_file

    path = tmp_path / name
    (torch.save if name.endswith("pt") else save_file)(state, path)
    cases = {
        path.read_bytes()[:-40]: "truncated",
        b"": "truncated",
        b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n": "Git LFS pointer",
    }
    for contents, cause in cases.items():
        path.write_bytes(contents)
        with pytest.raises(JobError, match=f"{name}.*{cause}"):
            load_checkpoint(nets.batchnorm_net(), path)
