"""Turns SIGINT and SIGTERM into an exception, so that finished work is saved on the way out."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from landscape_service.core.errors import Interrupted


@contextmanager
def interruptible() -> Iterator[None]:
    """Raise `Interrupted` on SIGINT or SIGTERM. Outside the main thread it does nothing."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received: list[int] = []

    def interrupt(number: int, _: object) -> None:
        received.append(number)
        # A repeat, as when a whole process group is signalled, must not cut the saving short.
        if len(received) != 2:
            raise Interrupted(number)

    before = {n: signal.signal(n, interrupt) for n in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    except BaseException as error:
        if received and not isinstance(error, Interrupted):  # Ray replaces it with its own.
            raise Interrupted(received[0]) from None
        raise
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
