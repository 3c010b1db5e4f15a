"""Which edits of a job's code are a change of the job."""

import pytest
from support import CLASSIFIER, axis, cli

MINE = """
import helpers
from helpers import twice

SLOPE = 1.0
UNUSED = 3


class Net(nn.Linear):
    def forward(self, x):
        return twice(super().forward(x)) * SLOPE + helpers.offset()


def build():
    return Net(2, 3).eval().train()


def batches():
    return [(torch.ones(4, 2).cumsum(0), torch.arange(4) % 3)]


def train():
    return helpers.spare()


if __name__ == "__main__":
    train()
"""
HELPERS = """
def twice(x):
    return 2 * x.clamp(max=50)


def offset():
    return 0.0


def spare():
    return 1
"""
JOB = CLASSIFIER | {
    "model": {"call": "mine:build"},
    "data": {"test": {"call": "mine:batches"}},
    "grid": {"x": axis(-1, 1, 3)},
}
END = "    train()\n"


def edited(folder, file, old, new, before=""):
    """Runs the job, edits one file, and runs it again. `before` is added to its code at first."""
    (folder.path / "helpers.py").write_text(HELPERS)
    (folder.path / "patch.py").write_text("import helpers\nhelpers.offset = lambda: 0\n")
    folder.run(JOB, MINE + before)
    source = folder.path / file
    assert old in source.read_text()
    source.write_text(source.read_text().replace(old, new))
    return cli("run", folder.job, "--inline")


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        (
            "mine.py",
            END,
            f"{END}import os, helpers as h\n@torch.no_grad()\ndef new(): eval('os')\n",
        ),
        ("mine.py", END, f"{END}class Other(nn.Module):\n    size = 3\n"),
        ("mine.py", END, "    train()\n    print('done')\n"),
        ("mine.py", "helpers.spare()", "None"),
        ("mine.py", "UNUSED = 3", "UNUSED = lambda: print(4)"),
        ("mine.py", "import twice", "import twice, spare"),
        ("mine.py", "def train():", "def x(): pass\ndef train():"),
        ("mine.py", "def build():", "def build():\n    'A docstring.'"),
        ("helpers.py", "return 1", "return 2"),
    ],
)
def test_code_that_no_call_reaches_is_no_change(folder, file, old, new):
    assert "Nothing is left" in edited(folder, file, old, new).stderr


@pytest.mark.parametrize(
    ("file", "old", "new", "before"),
    [
        ("helpers.py", "max=50", "max=40", ""),  # No stored point would show it.
        ("helpers.py", "return 0.0", "return 0", ""),
        ("mine.py", "SLOPE = 1.0", "SLOPE = 1", ""),
        ("mine.py", END, f"{END}def twice(x): return x + x\n", ""),
        ("mine.py", END, f"{END}import patch\n", ""),
        ("mine.py", END, f"{END}@torch.jit.script\ndef new(x): return x\n", ""),
        ("mine.py", END, f"{END}Net.extra = 1\n", ""),
        ("helpers.py", "return 1", "return 2", "getattr(helpers, 'spa' + 're')"),
        ("mine.py", "UNUSED = 3", "UNUSED = 4", "globals()"),
        ("mine.py", "UNUSED = 3", "UNUSED = 4", "import sys\nsys.modules.get('mine')"),
        ("helpers.py", "return 1", "return 2", "from helpers import *\nspare()"),
        ("helpers.py", "return 1", "return 2", "print('helpers:spare')"),
        ("mine.py", "_: 7", "_: 8", "class Pickled: f = lambda _: 7\ndict(weights_only=False)"),
        (
            "mine.py",
            "= 2",
            "= 3",
            "def batches(real=batches):\n  helpers.offset.floor = 2\n  return real()",
        ),
        (
            "mine.py",
            "= 2",
            "= 3",
            "def batches(real=batches):\n  global SLOPE\n  SLOPE = 2\n  return real()",
        ),
        ("patch.py", "lambda: 0", "lambda: 0.0", "__import__('pat' + 'ch')"),
    ],
)
def test_code_that_may_be_reached_is_a_change(folder, file, old, new, before):
    result = edited(folder, file, old, new, before)
    assert result.exit_code == 2
    assert f"code ({file})" in result.stderr
    reusing = (
        "run",
        folder.job,
        "--inline",
        "--reuse",
        folder.store,
        "--output",
        folder.path / "new",
    )
    assert f"code ({file})" in cli(*reusing).stderr


@pytest.mark.parametrize(("new", "status"), [("max=40", 0), ("max=0.1", 2)])
@pytest.mark.parametrize("at", ["best", "0.7"])
def test_save_works_whenever_the_values_come_out_as_stored(folder, new, status, at):
    edited(folder, "helpers.py", "max=50", new)
    assert cli("save", folder.store, "--at", at, "-o", folder.path / "a.pt").exit_code == status
    assert (folder.path / "a.pt").exists() == (status == 0)


def test_a_module_that_is_imported_late_from_src_is_part_of_the_job(folder):
    (folder.path / "src").mkdir()
    (late := folder.path / "src" / "late.py").write_text("LIMIT = 50")
    code = (
        "def loss(z, y):\n    from late import LIMIT\n    return z.square().mean().clamp(max=LIMIT)"
    )
    folder.run(code=code, loss={"call": "mine:loss"})
    late.write_text("LIMIT = 60")
    assert "code (src/late.py)" in cli("run", folder.job, "--inline").stderr
