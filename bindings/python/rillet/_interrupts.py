"""Ctrl-C during a call. Python handles signals only on the main thread and between calls, so another thread makes them."""

import queue
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from ._platform import after_fork

T = TypeVar("T")

# A signal that comes just before a wait, or to another thread, does not end that wait.
_SECONDS_BETWEEN_LOOKS = 0.05


class _Job(Generic[T]):
    result: T

    def __init__(self, work: Callable[[], T]) -> None:
        self.work = work
        self.failures: list[BaseException] = []
        self.running = threading.Lock()
        self.running.acquire()
        self.finished = self.interrupted = False

    def run(self) -> None:
        _local.job = self
        try:
            self.result = self.work()
        except BaseException as failure:
            self.failures.append(failure)
        # The work's handles must not outlive the call on this thread.
        del self.work, _local.job
        self.finished = True
        self.running.release()


_local = threading.local()
_workers: list["queue.SimpleQueue[Callable[[], None]]"] = []
after_fork(_workers.clear)


def _serve(jobs: "queue.SimpleQueue[Callable[[], None]]") -> None:
    while True:
        jobs.get()()


def _start_worker() -> bool:
    jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
    try:
        threading.Thread(target=_serve, args=[jobs], name="rillet", daemon=True).start()
    except RuntimeError:
        return False
    _workers.append(jobs)
    return True


def is_interrupted() -> bool:
    """Whether the caller of this thread's work has stopped waiting for it."""
    return bool(getattr(getattr(_local, "job", None), "interrupted", False))


def interruptible(work: Callable[[], T], cancel: Callable[[], None] = lambda: None) -> T:
    """After an exception from a signal handler, this cancels `work`, waits for its end, and raises that exception."""
    main = threading.main_thread()
    # The main thread counts as dead once the interpreter is exiting, when the worker may no longer run.
    if threading.current_thread() is not main or not main.is_alive() or not (_workers or _start_worker()):
        return work()
    job = _Job(work)
    try:
        _workers[0].put(job.run)
        while not job.running.acquire(timeout=_SECONDS_BETWEEN_LOOKS):
            pass
    except BaseException:
        job.interrupted = True
        cancel()
        if not job.finished:
            job.running.acquire()
        job.failures.clear()
        raise
    if job.failures:
        raise job.failures.pop()
    try:
        return job.result
    finally:
        del job.result
