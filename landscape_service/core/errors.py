"""The errors that users see, and the exit status of each."""

import difflib
import errno
import tempfile
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

_OUR_FILES = (str(Path(__file__).parents[1]) + "/", "<frozen importlib")


class LandscapeError(Exception):
    """An error whose message is complete without our traceback."""

    exit_status = 1


class JobError(LandscapeError, ValueError):
    """The job or one of its inputs is wrong."""

    exit_status = 2


class AnotherJob(JobError):
    """An output was made by a different job."""

    def __init__(self, message: str, is_reusable: bool = False) -> None:
        super().__init__(message)
        self.is_reusable = is_reusable
        """Whether a new store of this job could take values from that output."""


class RunError(LandscapeError, RuntimeError):
    """A valid job could not be finished."""


class WrongWorker(RunError):
    """A worker does not compute what the others do."""


class Interrupted(KeyboardInterrupt):
    """SIGINT or SIGTERM stopped the run."""

    def __init__(self, signal_number: int) -> None:
        super().__init__()
        self.exit_status = 128 + signal_number


def user_traceback(error: BaseException) -> str:
    """The traceback of `error` without this package's frames."""
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(_OUR_FILES)]
    return "".join(report.format()).rstrip()


@contextmanager
def as_job_error(action: str, advice: str = "") -> Iterator[None]:
    """Report an exception in the user's code as a fault of the job."""
    try:
        yield
    except LandscapeError:
        raise
    except (Exception, SystemExit) as error:
        raise JobError(f"{action} failed:\n{user_traceback(error)}\n{advice}".rstrip()) from error


@contextmanager
def scratch_space() -> Iterator[None]:
    """Report a disk that fills up with temporary files as a RunError."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EFBIG, errno.EDQUOT):
            raise
        raise RunError(
            f"There is no room for temporary files in {tempfile.gettempdir()} ({error.strerror}). "
            "Set TMPDIR to a folder on a larger disk."
        ) from error


def suggest(word: str, valid: Iterable[str]) -> str:
    """A sentence that offers the nearest valid word, or else lists them."""
    choices = list(valid)
    if nearest := difflib.get_close_matches(word, choices, n=1):
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {listed(choices, most=12)}."


def require_exists(path: Path) -> None:
    """Refuse a path that does not exist, and suggest a similar name beside it."""
    if not path.exists():
        neighbours = [p.name for p in path.parent.iterdir()] if path.parent.is_dir() else []
        advice = suggest(path.name, neighbours) if neighbours else "Check the path."
        raise JobError(f"{path} does not exist. {advice}")


def listed(names: Iterable[str], most: int = 8) -> str:
    """Join names for a message: the first `most`, and how many more there are."""
    everything = list(names)
    rest = f" and {len(everything) - most} more" if len(everything) > most else ""
    return ", ".join(everything[:most]) + rest
