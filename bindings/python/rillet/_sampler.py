"""`rillet_sampler`"""

from collections.abc import Iterator, Sequence
from ctypes import c_int32, c_void_p, sizeof
from typing import NamedTuple, Unpack

from . import _abi
from ._cache import Cache
from ._errors import CancelledError, Error
from ._interrupts import interruptible
from ._library import c_string, call, functions, take_error
from ._options import options_of
from ._saving import Stateful
from ._schemas import Updates
from ._tensors import Array, View, copy_of


class Step(NamedTuple):
    """The result of a step. `ready` names the output of which `count` items, from `first`, can now be read."""

    ready: str | None
    first: int
    count: int  # type: ignore[assignment]
    steps_left: int
    done: bool


class Sampler(Stateful):
    """One request in flight. Iterating takes its steps to the end."""

    _KIND = "sampler"
    latest: Step | None = None
    """The last step that was finished, even if Ctrl-C kept it from being returned."""
    # Ctrl-C may come too late for its step, and then its cancel awaits the next.
    _cancel_is_stale = False

    def step(self) -> Step:
        """One denoising step, token or frame. On CUDA it queues the work and returns."""
        return interruptible(self._step, self._interrupt)

    def _step(self) -> Step:
        raw, was_stale = _abi.Step(sizeof(_abi.Step)), self._begin_step()
        try:
            call("sampler_step", self._handle, raw)
        except CancelledError:
            if was_stale:
                return self._step()
            raise
        return self._end_step(raw)

    def _begin_step(self) -> bool:
        was_stale, self._cancel_is_stale = self._cancel_is_stale, False
        return was_stale

    def _end_step(self, raw: _abi.Step) -> Step:
        self.latest = Step(raw.ready and raw.ready.decode(), raw.first, raw.count, raw.steps_left, bool(raw.done))
        return self.latest

    def _interrupt(self) -> None:
        self._cancel_is_stale = True
        functions()["sampler_cancel"](self._open_handle)

    def __iter__(self) -> Iterator[Step]:
        while not (step := self.step()).done:
            yield step
        yield step

    def update(self, **updates: Unpack[Updates]) -> None:
        """Steers the request."""
        options = options_of(updates, self._place.cuda_stream)
        interruptible(lambda: call("sampler_update", self._handle, options))

    def read(self, name: str) -> Array:
        """A copy of an output, on the host."""
        return copy_of(self._output(name, _abi.DEVICE_CPU))

    def view(self, name: str) -> View:
        """A read-only copy of an output, where that is. One on the device does not wait for its step."""
        return self._view_of(self._output(name, _abi.DEVICE_ANY))

    def _output(self, name: str, device: int) -> _abi.Tensor:
        """An output, which the library lends until the next call."""
        tensor = _abi.Tensor()
        call("sampler_read", self._handle, c_string(name, "the output's name"), device, tensor)
        return tensor

    def is_idle(self) -> bool:
        """Whether all queued steps are done."""
        idle = c_int32()
        call("sampler_poll", self._handle, idle)
        return bool(idle.value)

    def wait(self) -> None:
        """Waits for all queued steps, and raises any fault in them."""
        call("sampler_wait", self._handle)

    def cancel(self) -> None:
        """Makes the step in progress, or else the next, raise `CancelledError`. Any thread may call it."""
        self._cancel_is_stale = False
        functions()["sampler_cancel"](self._open_handle)

    def reset(self) -> None:
        """Starts again from the first step, as last steered. It also mends a sampler that has failed."""
        interruptible(lambda: call("sampler_reset", self._handle))
        self.latest = None

    def fork_cache(self, name: str) -> Cache:
        """A fork of the cache that could have been given as the option `name`."""
        return Cache(self._child("cache", "sampler_fork_cache", c_string(name, "the cache's name")), self._place)


def step_batch(samplers: Sequence[Sampler]) -> list[Step | Error]:
    """One step of each, in shared passes where the family can. A sampler's own failure is returned in its place."""
    return interruptible(lambda: _step_batch(samplers))


def _step_batch(samplers: Sequence[Sampler]) -> list[Step | Error]:
    handles, count = [sampler._handle for sampler in samplers], len(samplers)
    steps, errors = (_abi.Step * count)(*[_abi.Step(sizeof(_abi.Step))] * count), (c_void_p * count)()
    stale = [sampler._begin_step() for sampler in samplers]
    call("sampler_step_batch", (c_void_p * count)(*[handle._as_parameter_ for handle in handles]), count, steps, errors)
    outcomes: list[Step | Error] = [
        take_error(error) if error else sampler._end_step(step)
        for sampler, step, error in zip(samplers, steps, errors, strict=True)
    ]
    return [
        _step_batch([sampler])[0] if was_stale and isinstance(outcome, CancelledError) else outcome
        for sampler, was_stale, outcome in zip(samplers, stale, outcomes, strict=True)
    ]
