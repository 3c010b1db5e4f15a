"""Job files, identity, and the commands that run them."""

import json
import shutil
import subprocess
import sys

import nets
import numpy as np
import pytest
import torch
import xarray as xr
from support import CLASSIFIER, Folder, assert_bowl, axis, cli, plain_metrics, seeded, surface_job

from landscape_service import JobError, open_landscape, run, sweep


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"modle": {}}, "unknown key 'modle'. Did you mean 'model'?"),
        ({"space": {"sead": 1}}, "unknown key 'space.sead'. Did you mean 'seed'?"),
        ({"space": {"kind": "randon"}}, "Did you mean 'random'?"),
        ({"data": {"test": {"cal": "nets:batches"}}}, "'data.test.cal'. Did you mean 'call'?"),
        ({"model": {"call": "nets:mlp", "output": "a"}}, "top of the file"),
        ({"model": {"call": "nets.mlp"}}, "module:name"),
        ({"model": {"call": "nest:mlp"}}, "model.call: there is no module 'nest'"),
        ({"model": {"call": "nets:mpl"}}, "Did you mean 'mlp'?"),
        ({"model": {"call": "nets:batches"}}, "returned a list"),
        (
            {"model": {"call": "nets:mlp", "args": {"depth": 2}}},
            "unexpected keyword argument 'depth'",
        ),
        ({"model": {"call": "nets:mlp", "args": {"token": "hf_123"}}}, "looks like a secret"),
        ({"model": {"call": "nets:mlp", "checkpoint": "final.pt"}}, "final.pt does not exist"),
        ({"model": {"call": "mine:net"}, "code": "import absent"}, 'mine.py", line 3'),
        ({"grid": None}, "'grid' is missing"),
        ({"grid": {"x": axis(1, -1, 3)}}, "grid.x: min (1) must be below max (-1)"),
        ({"grid": {"x": {"min": 0, "points": 3}}}, "grid.x needs min and max"),
        ({"grid": {"x": axis(0, 1, 0)}}, "grid.x.points"),
        ({"grid": {"x": axis(0, 1, True)}}, "valid integer"),
        ({"grid": {"x": axis(0, 1, 10**6), "y": axis(0, 1, 10**6)}}, "limit is 2,000,000,000"),
        *(({"grid": {"x": axis(0, 1, 3), "tolerance": t}}, "grid.tolerance") for t in (0, 1, -0.1)),
        ({"data": {"../up": {"call": "nets:batches"}}}, "cannot name an array"),
        ({"data": {"test": {"call": "builtins:list"}}}, "data.test is empty"),
        ({"data": {"test": {"call": "nets:batches", "inputs": 1.5}}}, "data.test.inputs"),
        ({"better": {"loss": "up"}}, "'higher' or 'lower'"),
        ({"model": {"call": "mine:net"}, "code": "import sys\nsys.exit()"}, 'mine.py", line 4'),
        ({"output": "runs\new.zarr"}, "Write paths with /"),
        ({"output": "s3://key:secret@bucket/a"}, "may not hold a password"),
        ({"output": "s3://bucket/run[1].zarr"}, "cannot hold"),
        ({"numerics": {"batchnorm": "interpolate"}}, "made of checkpoints"),
    ],
)
def test_a_wrong_job_is_refused_with_cause_and_fix(folder, tables, message):
    assert message in folder.refusal(**tables)


def test_a_job_too_large_for_memory_is_refused_with_both_numbers(folder):
    code = "def huge():\n    return nn.ParameterList([torch.ones(1).expand(10**6, 10**6)])"
    message = folder.refusal(code=code, model={"call": "mine:huge"})
    assert "needs 4.0 TB" in message
    assert "B is available" in message


def test_a_file_saved_on_windows_gives_the_same_result(folder):
    expected = folder.run()
    text = folder.job.read_text().replace("\n", "\r\n")
    folder.job.write_bytes(text.encode("utf-8-sig"))
    np.testing.assert_array_equal(run(folder.job, inline=True).test_loss, expected.test_loss)
    folder.job.write_bytes(text.encode("utf-16"))
    with pytest.raises(JobError, match="Save it as UTF-8"):
        run(folder.job)


def test_paths_on_the_command_line_are_the_shells(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save(seeded(nets.mlp, 5).state_dict(), "here.pt")
    settings = "model.checkpoint=here.pt", "grid.y=", "grid.x.points=5"
    result = cli(
        "run",
        folder.write(),
        "--inline",
        "--output",
        "here.zarr",
        *(f"--set={s}" for s in settings),
    )
    assert f"landscape plot {tmp_path / 'here.zarr'}" in result.stdout
    assert "The weights are those" not in result.stderr
    expected = plain_metrics(seeded(nets.mlp, 5), nets.batches())[0]
    assert open_landscape("here.zarr").test_loss[2] == pytest.approx(expected)
    assert cli("resume", "here.zarr").exit_code == 0


def test_plain_xarray_opens_the_store(folder):
    result = folder.run()
    plain = xr.open_zarr(folder.store)
    assert set(plain.variables) == {"x", "y", "test_loss", "test_accuracy", "evaluated"}
    assert (plain.test_loss.dtype, plain.evaluated.dtype) == (np.float64, bool)
    xr.testing.assert_identical(plain.load(), result)


def test_a_first_batch_with_no_label_is_not_called_a_fault(caplog):
    model, batches = nets.mlp(), nets.batches()
    batches[0][1].fill_(-100)
    result = sweep(model, batches, torch.nn.CrossEntropyLoss(), x=(-1, 1, 3), y=None)
    assert result.data_loss[1] == pytest.approx(plain_metrics(model, batches[1:])[0])
    assert "not finite" not in caplog.text


def test_any_number_is_a_result(folder):
    code = "def wild(model, batch):\n    x, y = model.at\n    return x.log() + y * x.abs()"
    job = folder.write(surface_job("mine:wild", 5, 3), code=code)
    assert "not finite at the origin" in cli("run", job, "--inline").stderr
    assert "-inf (not finite)" in cli("check", job).stdout
    result = open_landscape(folder.store)
    assert result.evaluated.all()
    np.testing.assert_array_equal(
        result.test_loss[[0, 2, 4]], [[np.nan] * 3, [-np.inf] * 3, [-2, 0, 2]]
    )
    assert "Nothing is left" in cli("run", job).stderr


def test_an_exception_shows_the_users_traceback_and_the_point(folder):
    result = cli("run", folder.scripted("raise always 0.25 -1.5"), "--inline")
    assert result.exit_code == 1
    assert "x = 0.25, y = -1.5" in result.stderr
    assert 'nets.py", line' in result.stderr
    assert "ArithmeticError: a scripted failure" in result.stderr
    assert "landscape_service/" not in result.stderr


def test_a_resume_measures_only_what_is_missing(folder):
    job = folder.scripted("raise once 0.25 -1.75", delay=0.002)
    assert cli("run", job, "--inline").exit_code == 1
    stored = assert_bowl(folder.store, complete=False)
    status = json.loads(cli("status", folder.store, "--json").stdout)
    assert (status["points"], status["evaluated"], status["state"]) == (
        153,
        len(stored),
        "interrupted",
    )
    assert 0 < len(stored) < 153
    folder.forget_calls()
    moved = Folder(folder.path.rename(folder.path.with_name("moved")))
    assert "--job-dir" in cli("resume", moved.store, "--inline").stderr
    assert cli("resume", moved.store, "--inline", "--job-dir", moved.path).exit_code == 0
    assert_bowl(moved.store)
    assert stored.isdisjoint(moved.evaluations())
    assert set(moved.evaluations().values()) == {1}
    assert cli("status", moved.store).stdout.startswith("complete: 153 of 153")


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"loss": {"call": "torch.nn:NLLLoss"}}, "measure (loss and metrics)"),
        ({"model": {"call": "nets:mlp", "checkpoint": "other.pt"}}, "weights"),
        ({"data": {"test": {"call": "nets:batches", "args": {"seed": 1}}}}, "data.test"),
        ({"space": {"seed": 1}}, "directions (space)"),
        ({"grid": {"x": axis(-1, 1, 3)}}, "axes (grid)"),
        ({"numerics": {"precision": "bfloat16"}}, "numerics"),
    ],
)
def test_another_job_on_the_same_store_is_refused(folder, change, named):
    before = folder.run()
    torch.save(seeded(nets.mlp, 9).state_dict(), folder.path / "other.pt")
    result = cli("run", folder.write(**change), "--inline")
    assert result.exit_code == 2
    assert f"these differ: {named}" in result.stderr
    xr.testing.assert_identical(open_landscape(folder.store), before)


def test_code_is_identified_by_its_syntax_tree(folder, tmp_path):
    folder.run()
    source = folder.path / "nets.py"
    source.write_text(f"# A comment.\n{source.read_text()}\n\n")
    copied = shutil.copytree(folder.path, tmp_path / "copy")
    assert "Nothing is left" in cli("run", copied / "job.toml", "--workers", "7").stderr
    source.write_text(source.read_text().replace("nn.Tanh()", "nn.ReLU()"))
    assert "code (nets.py)" in cli("run", folder.job, "--inline").stderr


def test_live_code_is_identified_by_what_it_computes(tmp_path):
    model, hidden = nets.mlp(), {"scale": 1.0}

    def go(metric=lambda z, y: (z.argmax(1) == y).sum()):
        def loss(outputs, _):
            return hidden["scale"] * outputs.sum()

        options = {"metrics": {"hits": metric}, "output": tmp_path / "out", "y": None}
        return sweep(model, nets.batches([9]), loss, **options)

    xr.testing.assert_identical(go(), go(lambda z, y: (y == z.argmax(1)).sum()))
    with pytest.raises(JobError, match="now gives data_hits"):
        go(lambda z, y: (z.argmax(1) != y).sum())
    hidden["scale"] = 1.0005
    with pytest.raises(JobError, match="now gives data_loss"):
        go()


@pytest.mark.parametrize("augmented", [False, True])
def test_changed_data_is_noticed_behind_a_random_loader(tmp_path, augmented):
    class Loader:
        def __init__(self, x, y):
            self.x, self.y = x, y

        def __iter__(self):
            kept = torch.from_numpy(generator.permutation(500)[:490])
            noise = torch.from_numpy(generator.normal(0, 0.1 * augmented, (490, 4))).float()
            yield self.x[kept] + noise, self.y[kept]

    def go(*data):
        return sweep(
            model, Loader(*data), torch.nn.CrossEntropyLoss(), output=tmp_path / "out", y=None
        )

    model, ((x, y),), generator = nets.mlp(), nets.batches([500]), np.random.default_rng(0)
    y = model(x).argmax(1)  # On random labels, the loss hardly depends on the inputs.
    xr.testing.assert_identical(go(x, y), go(x, y))
    with pytest.raises(JobError, match=r"these differ: data\.data"):
        go(*((4 * x, y) if augmented else (x, y.roll(1))))


def test_data_that_cannot_be_drawn_again_is_kept_in_the_store(folder):
    first = folder.run(data={"test": {"call": "nets:unseeded_batches"}})
    shutil.rmtree(folder.store / "evaluated" / "c")
    np.testing.assert_array_equal(run(folder.job, inline=True).test_loss, first.test_loss)


def test_overwrite_removes_only_a_store_of_ours(folder):
    folder.run()
    (folder.store / "notes.txt").write_text("mine")
    job = folder.write(data={"other": CLASSIFIER["data"]["test"]})
    assert "other_loss" in run(job, inline=True, overwrite=True)
    assert not (folder.store / "test_loss").exists()
    assert (folder.store / "notes.txt").read_text() == "mine"
    xr.Dataset({"a": ("t", [1])}).to_zarr(folder.path / "theirs.zarr", consolidated=False)
    for output in (folder.path, folder.path / "theirs.zarr", folder.path / "nets.py"):
        before = sorted(folder.path.rglob("*"))
        assert cli("run", job, "--inline", "--overwrite", "--output", output).exit_code == 2
        assert sorted(folder.path.rglob("*")) == before


def test_check_reports_and_writes_nothing(folder):
    job = folder.write(
        code="def net():\n    import nets\n    print('chatter')\n    return nets.mlp()",
        model={"call": "mine:net"},
    )
    before = sorted(folder.path.rglob("*"))
    report = cli("check", job).stdout
    assert f"test_loss = {plain_metrics(seeded(nets.mlp), nets.batches())[0]:.6g}" in report
    assert "56 of 67 weights move" in report
    assert "chatter" not in report
    assert sorted(folder.path.rglob("*")) == before


@pytest.mark.heavy
def test_check_forecasts_a_sweep_of_days_and_mentions_the_tolerance(folder):
    job = folder.scripted(delay=0.05, x=10_001, y=10_001, execution={"workers": 1})
    report = cli("check", job).stdout
    days = float(report.split("Forecast")[1].split()[0])
    assert "days for 100,020,001 points" in report
    assert days >= 0.05 * 10_001**2 / 86400  # Sleeping alone takes this long.
    assert "tolerance = 0.01" in report


@pytest.mark.heavy
def test_reading_imports_neither_torch_nor_ray(folder):
    folder.run()
    commands = [
        ["status"],
        ["analyze"],
        *(["plot", "-o", f"a.{e}"] for e in ("png", "html")),
        ["export", "-o", "a.stl"],
    ]
    program = (
        "import sys; from landscape_service.cli.main import main\n"
        f"for words in {commands}: assert not main([*words, 'out.zarr'], standalone_mode=False)\n"
        "assert not {'torch', 'ray'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", program], cwd=folder.path, check=True)


@pytest.mark.parametrize(
    "args",
    [
        {"api_token": "made-up"},
        {"source": {"password": "made-up"}},
        {"db": "postgresql://me:made-up@db.invalid/x"},
        {"urls": ["https://b.invalid/d.npz?X-Amz-Signature=made-up"]},
        {"headers": {"Authorization": "Bearer made-up"}},
        {"connection": "host=db.invalid password=made-up"},
        {"passwd": "made-up"},
        {"hfToken": "made-up"},
        {"gitlab_instance_token": "made-up"},
        {"auth": ["me", "made-up"]},
        {"argv": ["--api-key", "made-up"]},
        {"overrides": ["logger.wandb_key=made-up"]},
        {"settings": '{"token": "made-up"}'},
        {"azure": "AccountName=a;AccountKey=made-up"},
        {"dsn": "me:made-up@db.invalid/x"},
    ],
)
def test_a_secret_is_refused_and_not_repeated(folder, args):
    message = folder.refusal(data={"test": {"call": "nets:batches", "args": args}})
    assert "looks like a secret" in message
    assert "made-up" not in message


def test_a_tokenizers_tokens_and_a_plain_url_are_no_secrets(folder):
    args = {
        "pad_token": "PAD",
        "image_token": "<image>",
        "url": "https://b.invalid/d.npz",
        "max_token": 5,
        "instance_token": "sks",
        "overrides": ["max_token=5", "--sort-key", "length"],
    }
    code = "import nets\ndef batches(**_):\n    return nets.batches()"
    assert folder.run(
        code=code, data={"test": {"call": "mine:batches", "args": args}}
    ).evaluated.all()


def test_the_page_names_no_path_of_this_machine(folder):
    torch.save(nets.mlp().state_dict(), path := folder.path / "final.pt")
    folder.run(model={"call": "nets:mlp", "checkpoint": str(path)})
    cli("plot", folder.store, "-o", page := folder.path / "page.html")
    assert "final.pt" in page.read_text()
    assert str(folder.path) not in page.read_text()


def test_a_training_script_that_parses_arguments_and_lives_under_src(folder, monkeypatch):
    expected = folder.run(output="expected")
    (package := folder.path / "src" / "project").mkdir(parents=True)
    script = "import argparse, nets\nparser = argparse.ArgumentParser()\n"
    script += "parser.add_argument('--width', default=8)\nwidth = parser.parse_args().width\n"
    (package / "train.py").write_text(f"{script}def build():\n    return nets.mlp(hidden=width)\n")
    monkeypatch.setattr(sys, "argv", ["landscape", "run", "--inline"])
    xr.testing.assert_equal(folder.run(model={"call": "project.train:build"}), expected)


def test_a_module_named_like_a_standard_one_is_named(folder):
    shutil.copy(nets.__file__, folder.path / "random.py")
    assert "random.py has the name of a module" in folder.refusal(model={"call": "random:mlp"})


def test_a_change_that_shows_only_far_out_is_noticed(tmp_path):
    model = seeded(nets.mlp)
    options = {"x": (-9, 9, 19), "y": (-9, 9, 19), "output": tmp_path / "a.zarr"}
    model[1] = torch.nn.ReLU()
    sweep(model, nets.batches(), torch.nn.CrossEntropyLoss(), **options)
    model[1] = torch.nn.ReLU6()
    with pytest.raises(JobError, match=r"at x = -?9, y = -?9 the code .* gives data_loss"):
        sweep(model, nets.batches(), torch.nn.CrossEntropyLoss(), **options)


def test_rounding_in_a_network_that_is_chaotic_far_out_does_not_bar_a_resume(tmp_path):
    class Chaotic(torch.nn.Linear):
        error = 0.0

        def forward(self, x):
            x = x * (1 + self.error)
            for _ in range(300):
                x = super().forward(x).tanh()
            return x

    model, data = seeded(lambda: Chaotic(64, 64)), [(torch.randn(4, 64), torch.arange(4))]
    options = {"x": (0, 5, 2), "y": None}
    stored = sweep(model, data, torch.nn.CrossEntropyLoss(), **options, output=tmp_path / "a.zarr")
    model.error = 2e-7
    fresh = sweep(model, data, torch.nn.CrossEntropyLoss(), **options)
    assert abs(fresh.data_loss[1] / stored.data_loss[1] - 1) > 2e-3
    again = sweep(model, data, torch.nn.CrossEntropyLoss(), **options, output=tmp_path / "a.zarr")
    assert again.data_loss.equals(stored.data_loss)


@pytest.mark.heavy
@pytest.mark.parametrize("is_complete", [True, False])
def test_a_changed_settings_file_is_noticed(folder, is_complete):
    code = "def top(z, y):\n    k = int(open('k.txt').read())\n"
    code += "    return (z.topk(k).indices == y[:, None]).sum()"
    (folder.path / "k.txt").write_text("1")
    before = folder.run(
        code=code,
        metrics={"top": {"call": "mine:top"}},
        grid={"x": axis(-1, 1, 300), "y": axis(-1, 1, 220)},
    )
    if not is_complete:
        (folder.store / "evaluated" / "c" / "0" / "0").unlink()
    (folder.path / "k.txt").write_text("3")
    result = cli("run", folder.job, "--inline")
    assert result.exit_code == 2
    assert "now gives test_top = 16 where it gave" in result.stderr
    assert open_landscape(folder.store).test_top.max() <= before.test_top.max()


def test_other_labels_behind_unseeded_augmentation_are_noticed(tmp_path):
    class Augmented:
        def __init__(self, y):
            self.y = y

        def __iter__(self):
            noise = torch.from_numpy(generator.normal(0, 0.01, x.shape)).float()
            return zip((x + noise).split(50), self.y.split(50), strict=True)

    def go(labels):
        return sweep(
            model, Augmented(labels), torch.nn.CrossEntropyLoss(), output=tmp_path / "out", y=None
        )

    model, ((x, y),), generator = nets.mlp(), nets.batches([200]), np.random.default_rng(0)
    first = go(y)
    for _ in range(20):
        xr.testing.assert_identical(go(y), first)
    with pytest.raises(JobError, match="by more than its draws differ"):
        go(y.roll(1))


def test_overwrite_keeps_the_old_store_until_the_new_job_has_measured_a_point(folder):
    before = folder.run()
    code = "import nets\ndef late():\n"
    code += "    return [*nets.batches(), (torch.zeros(2, 4), torch.tensor([0, 3]))]"
    job = folder.write(code=code, data={"test": {"call": "mine:late"}})
    assert "out of bounds" in cli("run", job, "--inline", "--overwrite").stderr
    xr.testing.assert_identical(open_landscape(folder.store), before)


def test_overwrite_never_erases_an_input(folder):
    folder.run()
    torch.save(nets.mlp().state_dict(), path := folder.store / "sweep" / "start.pt")
    job = folder.write(model={"call": "nets:mlp", "checkpoint": str(path)})
    assert "is an input of this job" in cli("run", job, "--inline", "--overwrite").stderr
    assert path.exists()
