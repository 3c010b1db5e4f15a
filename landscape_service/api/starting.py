"""`init`: writes a first job for a model of Hugging Face's and a data file."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from landscape_service import data
from landscape_service.core.errors import JobError, RunError, as_job_error, listed, require_exists
from landscape_service.data.files import TABLE_ENDINGS, library

_JOB = """\
# A plane of the loss around the model's weights. Run it with: landscape run {job}

[model]
call = "transformers:{model_class}.from_pretrained"
args.pretrained_model_name_or_path = {model}

# {about}
[data.test]
call = "landscape_service.data:{call}"
args.model = {model}
args.path = {path}
args.samples = {samples}  # Raise this to take more of the data. A point's time grows with it.
{measure}
# The range of each axis is found by trial. To choose it, add min and max.
[grid]
x = {{ points = 11 }}
y = {{ points = 11 }}
"""

_EXACT_MATCH = """
# The share of answers that the model generates exactly. Without these two tables it runs faster.
[measure]
call = "landscape_service.data:exact_match"
args.model = {model}

[better]
exact_match = "higher"
"""

_TEXT_ENDINGS = ("", ".txt", ".text", ".md", ".rst", ".tex", ".py", ".raw", ".tokens")


@dataclass(frozen=True)
class _Task:
    """A kind of model with a kind of data."""

    model_class: str
    batches: Callable[[str, str, int], object]
    samples: int
    about: str
    measure: str = ""


_TEXT = _Task(
    "AutoModelForCausalLM", data.text, 4, "Sequences of 128 tokens, from the file's start."
)
_ANSWERS = _Task(
    "AutoModelForCausalLM",
    data.answers,
    8,
    "The first prompts and answers. The loss is on the answers alone.",
    _EXACT_MATCH,
)
_IMAGES = _Task(
    "AutoModelForImageClassification", data.images, 16, "Images from each class in turn."
)


def init(model: str, source: Path, job: Path) -> None:
    """Writes a job file, once it has read a sample of the data. It never replaces a file."""
    if os.path.lexists(job):
        raise _exists(job)
    require_exists(source)
    task = _task_of(model, source)
    with as_job_error(f"Preparing {source} for {model}"):
        task.batches(model, str(source), task.samples)
    is_folder = os.path.isdir(model)
    named_model = _as_toml(_seen_from(job, Path(model)) if is_folder else model)
    contents = _JOB.format(
        job=job.name if job.name.isprintable() else "JOB",
        model_class=task.model_class,
        model=named_model,
        about=task.about,
        call=task.batches.__name__,
        path=_as_toml(_seen_from(job, source)),
        samples=task.samples,
        measure=task.measure.format(model=named_model),
    )
    try:
        with job.open("x", encoding="utf-8") as file:
            file.write(contents)
    except FileExistsError:
        raise _exists(job) from None
    except OSError as error:
        raise RunError(f"Could not write {job}: {error.strerror}.") from error


def _exists(job: Path) -> JobError:
    return JobError(f"{job} exists, and `init` replaces no file. Name another with -o.")


def _task_of(model: str, source: Path) -> _Task:
    """Chooses the task from the model's architecture and the kind of data."""
    transformers = library("transformers")
    try:
        config = transformers.AutoConfig.from_pretrained(model, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise JobError(
            f"'{model}' is neither a saved model's folder nor a model that transformers can get "
            f"from the Hub: {str(error).splitlines()[0]}"
        ) from error
    architectures, auto = config.architectures or [], transformers.models.auto.modeling_auto

    def is_among(classes: dict[str, str | tuple[str, ...]]) -> bool:
        known = classes.get(config.model_type, ())
        return not set(architectures).isdisjoint([known] if isinstance(known, str) else known)

    if is_among(auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES):
        if not source.is_dir():
            raise JobError(f"{model} classifies images, so {source} must be a folder of classes.")
        return _IMAGES
    if not is_among(auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        raise JobError(
            f"{model} is a {listed(architectures) or 'model of no known task'}. `init` knows the "
            "tasks of causal language models and image classifiers. For another, write the job by "
            "hand, as docs/models.md shows."
        )
    ending = source.suffix.lower()
    if source.is_dir() or ending not in (*TABLE_ENDINGS, *_TEXT_ENDINGS):
        raise JobError(
            f"{model} is a language model, so {source} must be a text file (.txt), or prompts and "
            "answers (.csv or .jsonl)."
        )
    return _ANSWERS if ending in TABLE_ENDINGS else _TEXT


def _seen_from(job: Path, path: Path) -> str:
    """A path as the job must name it, since a job runs in its own folder."""
    if path.is_absolute():
        return path.as_posix()
    return Path(os.path.relpath(path.resolve(), job.resolve().parent)).as_posix()


def _as_toml(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
