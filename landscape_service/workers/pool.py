"""What the scheduler needs from a set of workers, wherever they run."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Concatenate, Generic, ParamSpec, Protocol, TypeVar

if TYPE_CHECKING:  # It needs torch, which the scheduler does not.
    from landscape_service.workers.worker import Worker

Parameters = ParamSpec("Parameters")
Result_co = TypeVar("Result_co", covariant=True)


@dataclass(frozen=True, eq=False)
class Request(Generic[Result_co]):
    """A function for a worker to run, with its arguments. Make one with `request`."""

    function: Callable[..., Result_co]
    """It is sent only once, so whatever is large should be bound into it."""
    arguments: tuple[object, ...]

    def __call__(self, worker: "Worker") -> Result_co:
        return self.function(worker, *self.arguments)


def request(
    function: Callable[Concatenate["Worker", Parameters], Result_co],
    *arguments: Parameters.args,
    **_: Parameters.kwargs,
) -> Request[Result_co]:
    """Makes the request for `function(worker, *arguments)`, with the arguments type-checked."""
    return Request(function, arguments)


@dataclass(frozen=True)
class Ready:
    """The worker has the model."""

    worker: int


@dataclass(frozen=True)
class Done:
    """The worker has finished the oldest request that it was given."""

    worker: int
    result: object
    seconds: float


@dataclass(frozen=True)
class Lost:
    """The worker has died, or has stopped answering."""

    worker: int
    cause: str


Event = Ready | Done | Lost


class Pool(Protocol):
    """A set of workers that may grow and shrink."""

    @property
    def starting(self) -> int:
        """How many workers have a place, or are sure to get one, and are not ready yet."""

    def submit(self, worker: int, work: Request[object]) -> None:
        """Queues a request on one worker."""

    def poll(self, timeout: float) -> list[Event]:
        """Waits for news, and starts workers where there is room for more."""

    def dismiss(self, worker: int, keep_place: bool = False) -> None:
        """Stops using a worker. With `keep_place`, no other starts where it was."""

    def expect(self, most_workers: int, seconds_of_work: float) -> None:
        """Tells the pool how much is left to do, so that it can grow and shrink."""

    def close(self) -> None:
        """Lets all the workers go."""
