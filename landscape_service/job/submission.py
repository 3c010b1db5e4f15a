"""Where a job came from: its folder's git commit, and for a submitted job, who sent what."""

import json
import os
import subprocess
from dataclasses import asdict, dataclass
from pathlib import Path

from landscape_service.core.aliases import Json
from landscape_service.job.file import JobFile, Kind

_VARIABLE = "LANDSCAPE_SUBMISSION"
_GIT_SECONDS = 10


@dataclass(frozen=True)
class Submission:
    """What `submit` tells the job on the cluster, which runs in a temporary copy of its folder."""

    id: str
    folder: str
    commit: str | None
    command: list[str]
    """The words that submit it again, without `--output`."""

    def as_environment(self) -> dict[str, str]:
        return {_VARIABLE: json.dumps(asdict(self))}

    @classmethod
    def current(cls) -> "Submission | None":
        """The submission that started this process, if one did."""
        text = os.environ.get(_VARIABLE)
        return cls(**json.loads(text)) if text else None


def as_recorded(file: JobFile[Kind]) -> tuple[dict[str, Json], str]:
    """A job's keys and folder as its store records them: for a submitted job, the sender's."""
    document = file.as_json()
    if not (submission := Submission.current()):
        return document, str(file.folder)
    temporary = json.dumps(f"{file.folder}/").removesuffix('"')
    return json.loads(json.dumps(document).replace(temporary, '"')), submission.folder


def git_commit(folder: Path) -> str | None:
    """The commit that a folder has checked out, with "-dirty" if tracked files have changed."""

    def git(*words: str) -> str:
        command = ["git", "--no-optional-locks", "-C", str(folder), *words]
        done = subprocess.run(command, capture_output=True, check=True, timeout=_GIT_SECONDS)
        return done.stdout.decode(errors="replace").strip()

    try:
        commit = git("rev-parse", "HEAD")
        return f"{commit}-dirty" if git("status", "--porcelain", "--untracked-files=no") else commit
    except (OSError, subprocess.SubprocessError):  # It is no repository, or git is not installed.
        return None
