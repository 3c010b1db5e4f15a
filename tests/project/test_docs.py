"""The manual's examples run, and its job reference is the schema."""

import importlib
import re
import runpy
import shlex
import subprocess
import sys
import zipfile

import nbformat
import pytest
from nbclient import NotebookClient
from support import ROOT, cli

from docs.reference import api_reference, job_reference
from landscape_service.job.file import read_document, read_job
from landscape_service.job.schema import SweepJob
from landscape_service.job.training_schema import EnsembleJob, TrainJob
from landscape_service.objective.user_code import inside

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w+)([^\n]*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def test_the_job_reference_is_the_schema():
    assert job_reference() in (ROOT / "docs" / "job.md").read_text(), (
        "Run: python docs/reference.py"
    )


def test_the_api_reference_is_the_docstrings():
    assert api_reference() == (ROOT / "docs" / "api.md").read_text()


@pytest.mark.heavy
def test_the_notebook_shows_its_figures_in_a_fresh_kernel_with_no_warning(tmp_path):
    notebook = nbformat.read(ROOT / "docs" / "example.ipynb", 4)
    NotebookClient(notebook, timeout=120).execute(cwd=tmp_path)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 3
    assert not [output.text for output in outputs if output.get("name") == "stderr"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target


@pytest.mark.heavy
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_examples_run_in_an_empty_folder(page, tmp_path):
    """In order: a block whose first line names a file is saved, and any other is run.

    Blocks marked `skip` need a download or a cluster. Commands run as printed, but without Ray.
    """
    with inside(tmp_path):
        for language, marks, text in BLOCK.findall(page.read_text()):
            if "skip" in marks:
                continue
            if named := re.match(r"# (\S+\.(py|toml))\n", text):
                (tmp_path / named[1]).write_text(text)
                importlib.invalidate_caches()
            elif language == "python":
                exec(text, {"__name__": "__main__"})
            elif language == "sh":
                for line in text.splitlines():
                    run_command(shlex.split(line, comments=True))


def run_command(words):
    match words:
        case ["landscape", "run" | "resume" as command, *arguments]:
            result = cli(command, *arguments, "--inline")
        case ["landscape", *arguments]:
            result = cli(*arguments)
        case ["python", script]:
            runpy.run_path(script, run_name="__main__")
            return
        case _:
            assert not words, f"{words} cannot be tested. Mark its block `skip`."
            return
    assert result.exit_code == 0, f"{words}: {result.output}"


@pytest.mark.parametrize("job", sorted((ROOT / "jobs").rglob("*.toml")), ids=lambda job: job.stem)
def test_the_example_jobs_are_valid(job):
    kinds = {"grid": SweepJob, "train": TrainJob, "ensemble": EnsembleJob}
    (table,) = kinds.keys() & read_document(job).keys() or {"grid"}
    assert read_job(job, kinds[table]).job.data


@pytest.mark.heavy
def test_the_wheel_holds_the_whole_package(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path],
        cwd=ROOT,
        check=True,
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        packed = set(wheel.namelist())
    files = (path for path in (ROOT / "landscape_service").rglob("*.*") if path.suffix != ".pyc")
    assert {str(path.relative_to(ROOT)) for path in files} <= packed
