"""The interpreter's exit, while daemon threads are in the library.

A callback into an interpreter that is gone would crash, as could CUDA's libraries if they were torn down under a call. So
the calls in progress are cancelled and waited for, and then end their threads.
"""

import atexit
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from ._platform import after_fork

T = TypeVar("T")

# Some calls cannot be cancelled, and a `progress` function may never return. The library copes with those by itself.
_MOST_SECONDS_TO_WAIT = 3.0
_SECONDS_BETWEEN_LOOKS = 0.005


class Calls:
    def __init__(self) -> None:
        # How each call in progress is cancelled, if it can be, by a key of its own.
        self._running: dict[object, Callable[[], None] | None] = {}
        self._exiting_thread: int | None = None
        self.after_stop: list[Callable[[], None]] = []

    def must_stop(self) -> bool:
        """Whether another thread is exiting the interpreter. That one goes on, since later exit handlers may make calls."""
        return self._exiting_thread is not None and self._exiting_thread != threading.get_ident()

    def are_stranded(self) -> bool:
        """Whether a call has outlasted the wait. It may hold locks for ever."""
        return self._exiting_thread is not None and bool(self._running)

    def run(self, call: Callable[[], T], cancel: Callable[[], None] | None) -> T:
        key = object()
        try:
            self._running[key] = cancel
            if not self.must_stop():
                result = call()
                if not self.must_stop():
                    return result
        finally:
            self._running.pop(key, None)
        # A thread ends on this exception without printing anything.
        raise SystemExit

    def stop(self) -> None:
        self._exiting_thread, deadline = threading.get_ident(), time.monotonic() + _MOST_SECONDS_TO_WAIT
        for cancel in filter(None, self._running.copy().values()):
            cancel()
        while self._running and time.monotonic() < deadline:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        for action in self.after_stop:
            action()

    def forget(self) -> None:
        self._running.clear()


CALLS = Calls()
atexit.register(CALLS.stop)
after_fork(CALLS.forget)
